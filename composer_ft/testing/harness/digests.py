"""Digest any value into a short text, so that runs can be compared without keeping their tensors."""

import dataclasses
import enum
import itertools
import numbers
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import composer
import numpy as np
import torch
import xxhash
from composer.core import Algorithm, Callback, Time, Timestamp
from torch.utils.data import Dataset
from torchmetrics import Metric

from composer_ft.checkpoint import sharded
from composer_ft.composer_adapter.internals.trainer import ComposerTrainer
from composer_ft.composer_adapter.learning_rates import learning_rate_of
from composer_ft.torch_utils.equality import bytes_of
from composer_ft.torch_utils.internals.metrics import metric_state

HASHED = "#"
"""Begins a digest that is not the value itself."""
_MOST_ITEMS = 2000
_MOST_NUMBERS = 2**16
_WATCHED_ELSEWHERE = (Algorithm, Callback, Dataset, composer.State, ComposerTrainer, composer.Logger)
_WITHOUT_PLAIN_STATE = {*sys.stdlib_module_names, "torch", "tqdm", "rich", "transformers", "composer_ft"} - {"__main__"}


def digest(value: Any, whole: bool = True, uses_repr: bool = False, depth: int = 6) -> str:
    """Make a text that is equal for equal values. A number or a short string is its own digest.

    Unless ``whole``, large tensors and long lists are only sampled. An object that cannot be looked into, or lies
    deeper than ``depth``, counts only with ``uses_repr``.
    """
    if value is None or isinstance(value, numbers.Number | np.generic | Time | enum.Enum):
        return repr(value)
    if isinstance(value, str | bytes):
        return repr(value) if len(value) < 40 else _hashed(repr(value).encode())
    if isinstance(value, torch.Tensor):
        return _of_tensor(sharded.local_part(value), whole)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _hashed((value if whole else value.flat[:: value.size // _MOST_NUMBERS + 1]).tobytes())
    if not depth or (items := _items_of(value)) is None:
        return _hashed(repr(value).encode() if uses_repr else b"")
    items = itertools.islice(items, None if whole else _MOST_ITEMS)
    texts = [digest(item, whole, uses_repr, depth - 1) for item in items]
    return _hashed(" ".join(sorted(texts) if isinstance(value, set | frozenset | Mapping) else texts).encode())


def learning_rates(state: composer.State) -> list[float | None]:
    """The learning rate of each parameter group, which is recorded as it is."""
    return [learning_rate_of(group) for optimizer in state.optimizers for group in optimizer.param_groups]


def _of_tensor(tensor: torch.Tensor, whole: bool) -> str:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or not tensor.numel():
        return HASHED
    if not whole and tensor.numel() > _MOST_NUMBERS and not tensor.is_sparse:
        tensor = tensor.detach().reshape(-1)[:: tensor.numel() // _MOST_NUMBERS + 1]
    return _hashed(bytes_of(tensor).numpy())


def _items_of(value: Any) -> Iterable[Any] | None:
    """List the values that make up an object's state, or return None if it cannot be looked into."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset | deque | np.ndarray):
        return value
    if isinstance(value, Timestamp):  # Without its wall times.
        return value.epoch, value.batch, value.sample, value.token
    if isinstance(value, torch.Generator | np.random.RandomState):
        return [value.get_state()]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if type(value) is random.Random:
        return [repr(value.getstate())]
    if isinstance(value, Metric):
        return [part[name] for part in metric_state(value).values() for name in part if name[0] != "_"]
    if isinstance(value, torch.nn.Module):
        return itertools.chain(value.parameters(), value.buffers())
    if isinstance(value, itertools.count):
        return [repr(value)]
    is_record = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(value)
    is_opaque = type(value).__module__.partition(".")[0] in _WITHOUT_PLAIN_STATE and not is_record
    if is_opaque or isinstance(value, _WATCHED_ELSEWHERE) or not hasattr(value, "__dict__"):
        return None
    return vars(value).items()


def _hashed(data: Any) -> str:
    return HASHED + xxhash.xxh3_64_hexdigest(data)
