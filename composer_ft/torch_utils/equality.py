"""Compare nested state bitwise, and compute cheap checksums of tensors."""

import math
import struct
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.distributed.tensor import DTensor

_SAMPLES = 4096
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def first_difference(one: Any, other: Any, path: str = "") -> str | None:
    """The path of the first value that differs, or None. A tensor's device is ignored."""
    if one is other:
        return None
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        if one.keys() != other.keys():
            return f"{path}/{min(map(str, one.keys() ^ other.keys()))}"
        items = [(key, one[key], other[key]) for key in one]
    elif isinstance(one, list | tuple | deque) and isinstance(other, list | tuple | deque):
        if len(one) != len(other):
            return f"{path} (length {len(one)} and {len(other)})"
        items = [(index, *pair) for index, pair in enumerate(zip(one, other, strict=True))]
    else:
        return None if _same(one, other) else path
    differences = (first_difference(left, right, f"{path}/{key}") for key, left, right in items)
    return next((difference for difference in differences if difference is not None), None)


def is_identical(one: Any, other: Any) -> bool:
    """Whether two values are bitwise equal, with the same container types and the same order of keys."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, Mapping):
        return is_identical(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple | deque):
        is_as_long = len(one) == len(other) and getattr(one, "maxlen", None) == getattr(other, "maxlen", None)
        return is_as_long and all(map(is_identical, one, other))
    return _same(one, other)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(bytes_of(one), bytes_of(other))
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray | np.generic):
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    if isinstance(one, float):
        return struct.pack("d", one) == struct.pack("d", other)
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # Times in different units, or objects that hold arrays.
        return False


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's bytes on the CPU. For a sharded tensor, those of this rank's shard."""
    return _flat(_values_of(tensor).cpu()).view(torch.uint8)


def bit_patterns(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a tensor's values as integers, on its device."""
    values = _flat(_values_of(tensor))
    size = values.element_size()
    if size == 2 and not values.numel() % 2 and not values.storage_offset() % 2:
        size = 4  # Summing them in a wider type would copy them.
    return values.view(_INTEGER_OF_SIZE[min(size, 8)])


def bit_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of a tensor's bit patterns. It stays on the device, so nothing waits for it."""
    integers = bit_patterns(tensor)
    return integers.sum(dtype=torch.int64 if integers.element_size() < 4 else integers.dtype)


def cheap_digest(values: torch.Tensor | np.ndarray) -> int:
    """A digest of the shape, the type, and a few thousand of the values. Its cost does not grow with the size."""
    described = f"{tuple(values.shape)} {values.dtype}".encode()
    if isinstance(values, torch.Tensor):
        values = _values_of(values)
    if (count := math.prod(values.shape)) > _SAMPLES:
        # An odd stride, so that the sample is not one column.
        values = values[np.unravel_index(np.arange(0, count, count // _SAMPLES | 1), values.shape)]
    content = bytes_of(values).numpy().tobytes() if isinstance(values, torch.Tensor) else values.tobytes()
    return xxhash.xxh3_64_intdigest(described + content)


def _flat(values: torch.Tensor) -> torch.Tensor:
    """A single value counts as contiguous whatever its stride, but only a stride of 1 can be viewed as bytes."""
    flat = values.reshape(-1).contiguous()
    return flat if flat.stride() == (1,) else flat.as_strided(flat.shape, (1,))


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to_local()
    return tensor.int_repr() if tensor.is_quantized else tensor.to_dense().resolve_conj().resolve_neg()
