"""Turn one setting into text, unless it would differ between two attempts of the same script."""

import datetime
import decimal
import enum
import fractions
import hashlib
import os
import re
import time
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from composer.core import Time
from composer.utils import dist

_PRINTABLE = (Time, torch.dtype, np.dtype, range, complex, datetime.timedelta, decimal.Decimal, fractions.Fraction)
_PLACE = re.compile(r"^[.~]*/|/.*[/.]|0x[0-9a-f]{6}|^(cpu|cuda|mps)(:\d+)?$|^[0-9a-f-]{32,36}$")
"""A path, an address, a device or a UUID."""
_ADDRESSES = range(2**44, 2**63 - 1)
"""What ``id()`` and ``time_ns()`` give."""
_LONGEST = 80
_MONTHS = 1e7


def text_of(value: Any) -> str | None:
    """A value without parts as text. None for any other, and for a path, an address or the time of day."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        value = value.item()
    if is_accidental(value):
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float | str):
        return _short(str(value))
    if value is None or isinstance(value, _PRINTABLE):
        return str(value)
    if isinstance(value, re.Pattern):
        return _short(str(value.pattern))
    if isinstance(value, type | types.BuiltinFunctionType | types.MethodDescriptorType | np.ufunc):
        return value.__name__
    return None


def is_accidental(value: Any) -> bool:
    """Whether a plain value, or a list of them, holds a path, an address, a device or a clock's reading."""
    if isinstance(value, list):
        return any(map(is_accidental, value))
    if isinstance(value, str):
        # One slash also stands in "1/sqrt" and in "eval/loss".
        folder, slash, _ = value.partition("/")
        return _PLACE.search(value) is not None or (bool(slash) and os.access(folder.replace("\0", ""), os.F_OK))
    if isinstance(value, int) and int(value) in _ADDRESSES:
        return True
    return isinstance(value, int | float) and _is_clock_reading(value)


def text_of_numbers(numbers: Sequence[Any]) -> str | None:
    """A list of numbers as text. Computed tables round differently on another processor, so floats keep 12 digits."""
    if any(type(number) is int and number in _ADDRESSES for number in numbers):
        return None
    return listed([str(number) if type(number) is int else f"{number:.12g}" for number in numbers])


def listed(texts: Sequence[str], brackets: str = "[]") -> str:
    return _short(f"{brackets[0]}{', '.join(texts)}{brackets[1]}")


def is_about_the_process(name: str, value: Any) -> bool:
    """Whether a variable holds this process's rank, number of ranks or id. A matrix's ``rank`` is a setting."""
    if type(value) is not int:
        return False
    if re.search("world|replicas|ranks|gpus|procs|processes", name.lower()) and value == dist.get_world_size():
        return True
    return ("rank" in name.lower() and value == dist.get_global_rank()) or ("pid" in name and value == os.getpid())


def is_computed(text: str) -> bool:
    """Whether the text holds a number with more digits than a person types."""
    return re.search(r"\.0*[1-9]\d{6}", text) is not None


def _is_clock_reading(value: float) -> bool:
    if time.time() - _MONTHS < value <= time.time() and value % 100_000:  # A round number is a count of tokens.
        return True
    # A monotonic clock is small enough to pass for a setting, but for its digits.
    return time.monotonic() / 2 < value <= time.monotonic() and round(value, 4) != value


def _short(text: str) -> str:
    """Cut a long text, and end it with a digest of the whole."""
    if len(text) <= _LONGEST:
        return text
    return f"{text[: _LONGEST // 2]}... ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]})"
