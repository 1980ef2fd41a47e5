"""Summarise data as one number, which another processor's rounding barely moves."""

import math
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_VALUES_PER_ARRAY = 257
_ITEMS_PER_LIST = 17
_MAX_VALUES = 50_000
_MAX_DEPTH = 6


def fingerprint(*rows: Any) -> float | None:
    """A number in [-1, 1] from a spread of the numbers and texts in ``rows``, or None if they have none."""
    found = (number for row in rows for number in _numbers_in(row, _MAX_DEPTH))
    numbers = [number for number in islice(found, _MAX_VALUES) if math.isfinite(number)]
    if not numbers:
        return None
    # The logarithm keeps large values, such as ids, from drowning small ones.
    squashed = np.sign(numbers) * np.log1p(np.abs(numbers))
    weights = np.sin(np.arange(1, len(numbers) + 1) ** 2.0)
    return round(float(np.sin(squashed @ weights / math.sqrt(len(numbers)))), 8)


def spread(items: Any) -> list[Any]:
    return [items[index] for index in spread_indices(len(items), _ITEMS_PER_LIST)]


def spread_indices(length: int, count: int) -> list[int]:
    count = min(length, count)
    return [step * (length - 1) // max(count - 1, 1) for step in range(count)]


def _numbers_in(value: Any, depth: int) -> Iterator[float]:
    if isinstance(value, bool | int | float | np.integer | np.floating):
        yield float(value)
    elif isinstance(value, str | PurePath):
        # Only a path's last part, so that data can be mounted elsewhere after a restart.
        text = str(value).rsplit("/", 1)[-1] if "\n" not in str(value) else str(value)
        yield from _numbers_in(text.encode(errors="replace"), depth)
    elif isinstance(value, bytes):
        yield float(zlib.crc32(value) % 1001 - 500)
    elif depth == 0 or (isinstance(value, torch.Tensor) and value.layout != torch.strided):
        return
    elif isinstance(value, torch.Tensor | np.ndarray):
        if size := math.prod(value.shape):
            picked = np.unravel_index(spread_indices(size, _VALUES_PER_ARRAY), value.shape or (1,))
            for item in value.reshape(value.shape or (1,))[picked].tolist():
                yield from _numbers_in(item, depth - 1)
    elif isinstance(value, Mapping):
        for key in islice(sorted(value, key=str), _ITEMS_PER_LIST):
            yield from _numbers_in(value[key], depth - 1)
    elif isinstance(value, list | tuple | range):
        for item in spread(value):
            yield from _numbers_in(item, depth - 1)


class Digested:
    """A dataset that knows a digest of its contents, which is the same wherever its files lie."""

    digest: str
