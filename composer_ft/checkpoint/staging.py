"""Copy a state into reused host memory, so that it can be written while training continues.

The optimizer's state, most of the bytes, is copied during the next forward and backward pass. An
``OptimizerBarrier`` guards it until then. All else is copied at once, since a hook may change it at any time.
"""

import contextlib
import ctypes
import mmap
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from composer_ft.checkpoint import skeleton
from composer_ft.utils import host_memory

_ALIGNMENT = 64
_WORTH_SEVERAL_THREADS = 1 << 20


class Arena:
    """The block of host memory that one save after another is staged in. It is pinned if a GPU fills it."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None
        self._unpin: Any = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def reserve(self, size: int, pinned: bool, sharers: int = 1) -> mmap.mmap:
        """Return a block of at least ``size`` bytes: the last one, unless that is too small or far too large.

        ``sharers`` is the number of processes on this machine that reserve as much at the same moment.

        Raises:
            MemoryError: It cannot be pinned, or the system would kill the process for it.
        """
        if self._block is None or not len(self._block) // 2 - (1 << 20) <= size <= len(self._block):
            self.release()
            host_memory.give_back_freed()
            if (needed := size * sharers) > (left := host_memory.available()):
                raise MemoryError(f"it takes {needed / 1e6:,.0f} MB of host memory, and {left / 1e6:,.0f} MB are left")
            self._block = host_memory.block(size + size // 64 + (1 << 16), for_children=False)  # Small state may grow.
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
        self._block = None
        self._unpin = None

    def side_stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return self._streams[device]


def _address_of(block: mmap.mmap) -> int:
    return torch.frombuffer(block, dtype=torch.uint8).data_ptr()


def _unpin(block: mmap.mmap, address: int, owner: int) -> None:
    """Unregister pinned memory, but not in a fork. ``block`` is an argument so that it outlives its registration."""
    if os.getpid() == owner:
        torch.cuda.cudart().cudaHostUnregister(address)


class _Copy(NamedTuple):
    """One storage, and the place in the arena that it is copied to."""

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
        source = skeleton.bytes_in(self.source)
        self.target.copy_(source, non_blocking=source.is_cuda)

    def on_one_core(self) -> None:
        """Copy without the GIL, and leave torch's threads to the training."""
        ctypes.memmove(self.address + self.offset, self.source.data_ptr(), self.size)


class Staged:
    """A copy of ``value`` as it is now. The storages at the addresses ``later`` must not change until ``catch_up``."""

    def __init__(self, value: Any, arena: Arena, later: Collection[int], sharers: int = 1) -> None:
        self._skeleton, storages = skeleton.take_apart(value)
        self._copies: dict[int, _Copy] = {}
        self._left: deque[_Copy] = deque()
        self._writer_copies = threading.Lock()
        self._trainer_copies = threading.Lock()
        self._events: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        """The end of the copy, for the stream that trains on each GPU."""
        found = [(key, storage, storage.device, storage.nbytes()) for key, storage in storages.items()]
        on_gpus: dict[torch.device, list[_Copy]] = {device: [] for _, _, device, _ in found if device.type == "cuda"}
        began = time.monotonic()
        block = arena.reserve(sum(size + _ALIGNMENT for *_, size in found), bool(on_gpus), sharers)
        self.seconds_to_reserve = time.monotonic() - began
        offset = 0
        address = _address_of(block)
        has_threads = torch.get_num_threads() > 1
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
            training = torch.cuda.current_stream(device)
            side = arena.side_stream(device)
            side.wait_stream(training)
            with torch.cuda.stream(side):
                for copy in copies:
                    copy.by_torch()
            self._events[training] = torch.cuda.Event(blocking=True)
            self._events[training].record(side)

    def catch_up(self) -> None:
        """Finish the copy on the training thread, which may then change the state. It does not wait for a GPU."""
        self._share_the_copying(self._trainer_copies, self._writer_copies)
        for training, event in self._events.items():
            for stream in {training, torch.cuda.current_stream(training.device)}:
                stream.wait_event(event)

    def value(self) -> Any:
        """Finish the copy on the writing thread, and return it. Its tensors are valid until the arena is used again."""
        self._share_the_copying(self._writer_copies, self._trainer_copies)
        for event in self._events.values():
            event.synchronize()
        targets = {key: copy.target for key, copy in self._copies.items()}
        self._copies.clear()
        return self._skeleton.filled(targets)

    def _share_the_copying(self, own: threading.Lock, other: threading.Lock) -> None:
        """Copy storages until none is left. Both threads may do so at once, each under its ``own`` lock."""
        with own, contextlib.suppress(IndexError):
            while True:
                self._left.popleft().on_one_core()
        with other:  # The other thread may be within its last copy.
            pass
