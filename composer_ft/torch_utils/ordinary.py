"""Defines the *ordinary* values: those that a checkpoint may hold, because building them runs no arbitrary code.

They are the classes listed here, and enums, named tuples and dataclasses. The restricted unpickler allows these, and
``composer_ft.objects`` encodes everything else in terms of them.
"""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import pathlib
import random
import re
import sys
import types
import uuid
import zoneinfo
from typing import Any

import numpy as np
import torch

IMMUTABLE: set[type] = {
    *(type(None), bool, int, float, complex, str, bytes, range, slice, re.Pattern, uuid.UUID),
    *(decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone, zoneinfo.ZoneInfo),
    *(pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(torch.dtype, torch.device, torch.Size, torch.torch_version.TorchVersion),
    *(np.dtype(code).type for code in np.typecodes["All"] if code not in "OV"),
    *(type(np.dtype(code)) for code in np.typecodes["All"]),
}
SEQUENCES = (list, set, collections.deque)
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

CLASSES: set[type] = IMMUTABLE | {
    *SEQUENCES,
    *MAPPINGS,
    *NAMESPACES,
    *GENERATORS,
    *(tuple, frozenset, bytearray, array.array, itertools.count),
    *(collections.ChainMap, collections.UserDict, collections.UserList),
    *(np.ndarray, np.dtype, np.ma.MaskedArray, np.random.SeedSequence),
    *(np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64),
}

_EXAMPLES = (
    *(np.empty(0), np.float64(0), np.ma.array([])),
    *(np.random.SeedSequence(0), np.random.default_rng(0), np.random.RandomState(0), np.random.PCG64(0)),
)
FUNCTIONS: tuple[Any, ...] = (
    *(example.__reduce__()[0] for example in _EXAMPLES),
    sys.modules["copyreg"].dispatch_table[re.Pattern](re.compile(""))[0],
)
"""The private functions that pickle calls to build some of ``CLASSES``."""


def register_immutable(*kinds: type) -> None:
    """Add a training framework's value types, such as Composer's ``Time``. Unpickling them must be harmless."""
    IMMUTABLE.update(kinds)
    CLASSES.update(kinds)


def is_immutable(value: Any) -> bool:
    """Whether ``value`` is an ordinary value that holds no other and cannot change."""
    kind = type(value)
    return kind in IMMUTABLE or (isinstance(value, enum.Enum) and is_found_by_name(kind))


def is_record(kind: type) -> bool:
    """Whether ``kind`` is a named tuple or a dataclass that can be made and dropped without running its methods."""
    if hasattr(kind, "__del__"):
        return False
    if is_named_tuple(kind):
        return True
    setter = getattr(kind, "__setstate__", None)
    has_own_setter = setter is not None and setter.__module__ != dataclasses.__name__
    return dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__ and not has_own_setter


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def find_by_name(module: str, name: str) -> Any:
    """Look up a dotted name in a module that is already imported, or return None. This imports nothing."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def is_found_by_name(kind: type) -> bool:
    return find_by_name(kind.__module__, kind.__qualname__) is kind
