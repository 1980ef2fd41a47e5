"""Copy a state into reused host memory, so that it can be written while training goes on.

The optimizer's state, most of the bytes, is copied during the next forward and backward pass. ``Fence`` keeps it
still until then. All else is copied at once, since hooks and forward passes may change it at any time.
"""

import contextlib
import ctypes
import io
import mmap
import os
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from composer_ft.checkpoint import memory

_ALIGNMENT = 64
_WORTH_SEVERAL_THREADS = 1 << 20


class Arena:
    """The memory of one snapshot. It is pinned if a GPU fills it."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None
        self._unpin: Any = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def reserve(self, size: int, pinned: bool) -> mmap.mmap:
        if self._block is None or not len(self._block) // 2 - (1 << 20) <= size <= len(self._block):
            self.release()
            self._block = memory.block(size + size // 64 + (1 << 16), for_children=False)  # Small state may grow.
        if pinned and self._unpin is None:
            # torch's own pinned memory is rounded up to a power of two, and never given back.
            address = _address_of(self._block)
            if code := int(torch.cuda.cudart().cudaHostRegister(address, len(self._block), 0)):
                with contextlib.suppress(RuntimeError):  # Or CUDA reports the error again at the next kernel.
                    torch.ones(1, device="cuda")
                raise MemoryError(f"CUDA error {code} in pinning {len(self._block):,} bytes")
            self._unpin = weakref.finalize(self, _unpin, self._block, address, os.getpid())
            self._unpin.atexit = False
        return self._block

    def release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        if self._block is not None:  # torch.save leaves cycles that hold its tensors until a collection.
            self._block.madvise(mmap.MADV_DONTNEED)
        self._block = self._unpin = None

    def side_stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]


def _address_of(block: mmap.mmap) -> int:
    return torch.frombuffer(block, dtype=torch.uint8).data_ptr()


def _unpin(block: mmap.mmap, address: int, owner: int) -> None:
    """``block`` is an argument so that it outlives its registration."""
    if os.getpid() == owner:
        torch.cuda.cudart().cudaHostUnregister(address)


class _Copy(NamedTuple):
    source: torch.UntypedStorage
    block: mmap.mmap
    address: int
    """Of the block."""
    offset: int
    size: int

    @property
    def target(self) -> torch.Tensor:
        return torch.frombuffer(self.block, dtype=torch.uint8, count=self.size, offset=self.offset)

    def by_torch(self) -> None:
        source = torch.empty(0, dtype=torch.uint8, device=self.source.device).set_(self.source)
        self.target.copy_(source, non_blocking=source.is_cuda)

    def on_one_core(self) -> None:
        """It frees the interpreter's lock, and leaves torch's threads to the training."""
        ctypes.memmove(self.address + self.offset, self.source.data_ptr(), self.size)


class Staged:
    """A copy of ``value`` as it is now. The storages at the addresses ``later`` must stay still until ``catch_up``."""

    def __init__(self, value: Any, arena: Arena, later: Collection[int]) -> None:
        self._pickle = _Pickler.of(value)
        self._copies: dict[int, _Copy] = {}
        self._left: deque[_Copy] = deque()
        self._writer_copies, self._trainer_copies = threading.Lock(), threading.Lock()
        self._events: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        """The end of the copy, for the stream that trains on each GPU."""
        found = [(key, each, each.device, each.nbytes()) for key, each in self._pickle.storages.items()]
        on_gpus: dict[torch.device, list[_Copy]] = {device: [] for _, _, device, _ in found if device.type == "cuda"}
        block, offset = arena.reserve(sum(size + _ALIGNMENT for *_, size in found), pinned=bool(on_gpus)), 0
        address, has_threads = _address_of(block), torch.get_num_threads() > 1
        for key, storage, device, size in found:
            copy = self._copies[key] = _Copy(storage, block, address, offset, size)
            offset += size + -size % _ALIGNMENT
            is_on_the_host = device.type == "cpu"
            if storage.data_ptr() in later and (is_on_the_host or device in on_gpus):
                (self._left if is_on_the_host else on_gpus[device]).append(copy)
            elif is_on_the_host and not (has_threads and size >= _WORTH_SEVERAL_THREADS):
                copy.on_one_core()
            else:
                copy.by_torch()
        for device, copies in on_gpus.items():
            training, side = torch.cuda.current_stream(device), arena.side_stream(device)
            side.wait_stream(training)
            with torch.cuda.stream(side):
                for copy in copies:
                    copy.by_torch()
            self._events[training] = torch.cuda.Event(blocking=True)
            self._events[training].record(side)

    def catch_up(self) -> None:
        """For the training thread: what it does from here on cannot reach the copy. It does not wait for a GPU."""
        self._share_the_copying(self._trainer_copies, self._writer_copies)
        for training, event in self._events.items():
            for stream in {training, torch.cuda.current_stream(training.device)}:
                stream.wait_event(event)

    def value(self) -> Any:
        """For the writing thread. Its tensors are valid until the arena is used again."""
        self._share_the_copying(self._writer_copies, self._trainer_copies)
        for event in self._events.values():
            event.synchronize()
        targets = {key: copy.target for key, copy in self._copies.items()}
        self._copies.clear()
        self._pickle.storages.clear()
        return _Unpickler(self._pickle, targets).load()

    def _share_the_copying(self, own: threading.Lock, other: threading.Lock) -> None:
        with own, contextlib.suppress(IndexError):
            while True:
                self._left.popleft().on_one_core()
        with other:  # The other thread may be within its last copy.
            pass


_View = tuple[int, torch.dtype, Any, torch.Size, tuple[int, ...], bool]
"""A tensor's storage, type, offset, shape, strides and ``requires_grad``."""


def _view_number(number: int) -> torch.Tensor:
    raise AssertionError("The unpickler puts its own function in this one's place.")


class _Pickler(pickle.Pickler):
    """Pickling is the quickest deep copy. Plain tensors are only noted; other kinds reduce to those or to bytes."""

    def __init__(self) -> None:
        self.content = io.BytesIO()
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.views: list[_View] = []
        super().__init__(self.content, protocol=4)

    @classmethod
    def of(cls, value: Any) -> "_Pickler":
        pickler = cls()
        pickler.dump(value)
        pickler.clear_memo()
        return pickler

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.numel() or value.is_meta:
            return NotImplemented
        if value.is_quantized or value.is_nested or value.is_conj() or value.is_neg():
            return NotImplemented
        storage = value.untyped_storage()
        self.storages[id(storage)] = storage
        self.views.append(
            (id(storage), value.dtype, value.storage_offset(), value.shape, value.stride(), value.requires_grad)
        )
        if attributes := vars(value):
            return _view_number, (len(self.views) - 1,), attributes, None, None, _set_attributes
        return _view_number, (len(self.views) - 1,)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: _Pickler, targets: dict[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled.content.getvalue()))
        self._views, self._targets = pickled.views, targets

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _view_maker(self._views, self._targets) if found is _view_number else found


def _view_maker(views: list[_View], targets: dict[int, torch.Tensor]) -> Any:
    def make(number: int) -> torch.Tensor:
        key, dtype, offset, shape, stride, requires_grad = views[number]
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(targets[key].untyped_storage(), offset, shape, stride)
        return tensor.requires_grad_() if requires_grad else tensor

    return make
