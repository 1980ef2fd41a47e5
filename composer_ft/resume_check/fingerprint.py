"""Digests of a step's batch and RNG state. They take tens of microseconds, and never wait for a GPU."""

import ctypes
import dataclasses
import functools
import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

_HASHED_WHOLE = 1 << 16
"""Of an array with more bytes, ``_BLOCKS`` blocks are hashed, which are as many bytes."""
_BLOCKS = 16
_MOST_PARTS = 64
_DEPTH = 6
_WORDS_OF_A_TWISTER = 625
_WITHOUT_ROUNDING = (torch.int64, torch.int32, torch.int16, torch.bool)


def rng_digests() -> tuple[str, str, str]:
    """Digest the global RNG state of torch, NumPy and Python."""
    of_torch = xxhash.xxh32(torch.default_generator.get_state().numpy().data)
    if torch.cuda.is_initialized():  # Its state is a seed and an offset, which are on the host.
        of_torch.update(torch.cuda.get_rng_state().numpy().data)
    # A draw moves the position, and the first word changes whenever that wraps around.
    words = random.getstate()[1]
    return of_torch.hexdigest(), _numpy_digest(), f"{words[0] ^ words[-1]:08x}"


def _numpy_digest() -> str:
    generator = np.random.get_bit_generator()
    if type(generator) is np.random.MT19937:
        return xxhash.xxh32_hexdigest(_memory_of(generator))
    return xxhash.xxh32_hexdigest(pickle.dumps(generator.state))


@functools.lru_cache(maxsize=1)
def _memory_of(generator: np.random.MT19937) -> Any:
    """A view of the generator's state. Asking for its ``state`` copies each word, which is 2% of a short step."""
    return (ctypes.c_uint32 * _WORDS_OF_A_TWISTER).from_address(generator.ctypes.state_address)


def batch_digests(batch: Any) -> tuple[str, str]:
    """Digest a whole batch, and also its sizes, labels, tokens and texts alone, which no processor rounds."""
    whole = xxhash.xxh32()
    labels = xxhash.xxh32()
    waiting = [(batch, _DEPTH)]
    for _ in range(_MOST_PARTS):
        if not waiting:
            break
        value, depth = waiting.pop()
        if isinstance(value, torch.Tensor):
            (labels if value.dtype in _WITHOUT_ROUNDING else whole).update(_bytes_of_tensor(value))
            labels.update(b"%d" % value.numel())
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            is_exact = value.dtype.kind != "f" and value.dtype != np.uint8
            (labels if is_exact else whole).update(_bytes_of_array(value))
        elif isinstance(value, int | str):
            # Only a path's last part, as data can be mounted elsewhere after a restart.
            labels.update(str(value).rpartition("/")[2][:256].encode(errors="replace"))
        elif depth:
            waiting += [(part, depth - 1) for part in _parts_of(value)]
    whole.update(labels.digest())
    return whole.hexdigest(), labels.hexdigest()


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value[:: len(value) // _BLOCKS + 1])
    if isinstance(value, Mapping):
        # A set's order, and so that of a dict made from one, changes from process to process.
        return [value[key] for key in sorted(value, key=str)[:_MOST_PARTS]]
    if dataclasses.is_dataclass(value):
        return list(getattr(value, "__dict__", {}).values())
    return []


def _bytes_of_tensor(tensor: torch.Tensor) -> Any:
    if not tensor.is_cpu:
        return b""
    try:
        if tensor.dtype is torch.bfloat16:
            tensor = tensor.view(torch.int16)
        return _bytes_of_array(tensor.numpy(force=True))
    except (RuntimeError, TypeError):  # A sparse or nested one, or a type that NumPy lacks.
        return b""


def _bytes_of_array(array: np.ndarray) -> Any:
    if array.nbytes <= _HASHED_WHOLE:
        return array.tobytes()
    length = _HASHED_WHOLE // _BLOCKS // array.itemsize
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    starts = (block * (array.size - length) // (_BLOCKS - 1) for block in range(_BLOCKS))
    return b"".join(flat[start : start + length].tobytes() for start in starts)
