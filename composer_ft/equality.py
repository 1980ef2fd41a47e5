"""Compare nested state bit for bit."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def first_difference(one: Any, other: Any, path: str = "") -> str | None:
    """The path of the first value that differs, or None. Where a tensor lives makes no difference."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        if one.keys() != other.keys():
            return f"{path}/{min(map(str, one.keys() ^ other.keys()))}"
        items = [(key, one[key], other[key]) for key in one]
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple):
        if len(one) != len(other):
            return f"{path} (length {len(one)} and {len(other)})"
        items = [(index, *pair) for index, pair in enumerate(zip(one, other, strict=True))]
    else:
        return None if _same(one, other) else path
    differences = (first_difference(left, right, f"{path}/{key}") for key, left, right in items)
    return next((difference for difference in differences if difference is not None), None)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(bytes_of(one), bytes_of(other))
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    if isinstance(one, float):
        return struct.pack("d", one) == struct.pack("d", other)
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # Times in different units, or objects that hold arrays.
        return False


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
