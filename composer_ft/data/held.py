"""State that loaders and models hold outside any ``state_dict``: generators, epoch counters, a sampler's order."""

import copy
import functools
import inspect
import random
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeGuard

import composer
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from composer_ft.first_sight import at_first_sight

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_SEARCH_DEPTH = 7
_SEARCH_WIDTH = 64
"""Longer lists and dicts hold samples, unless they hold datasets."""
_READING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_GLOBAL_GENERATORS = (vars(random)["choice"].__self__, torch.default_generator)
_NOT_PART_OF_A_LOADER = (type, types.ModuleType, composer.State, composer.Trainer, torch.Tensor)


class Attributes:
    """Some attributes of an object. Only those that have changed are state, so a script's edits to others hold."""

    def __init__(self, owner: Any, is_followed: Callable[[str, Any], bool]) -> None:
        self._owner, self._is_followed = weakref.ref(owner), is_followed
        self._initial = copy.deepcopy(self._followed())

    def get_state(self) -> dict[str, Any]:
        changed = {name: each for name, each in self._followed().items() if not _equal(self._initial.get(name), each)}
        return changed and copy.deepcopy(changed)

    def set_state(self, state: dict[str, Any]) -> None:
        self._values.update(copy.deepcopy({**self._initial, **state}))

    @property
    def _values(self) -> dict[str, Any]:
        return getattr(self._owner(), "__dict__", {})

    def _followed(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if self._is_followed(name, value)}


class Epoch:
    """The epoch that a library's stream keeps behind a property. Its ``state_dict`` does not bring that back."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name = weakref.ref(stream), name

    def get_state(self) -> int | None:
        return getattr(self._stream(), self._name, None)

    def set_state(self, epoch: int | None) -> None:
        stream = self._stream()
        if stream is None or epoch in (None, self.get_state()):
            return
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        else:
            setattr(stream, self._name, epoch)


Held = Generator | Attributes | Epoch


def states_of(held: Mapping[str, Held]) -> dict[str, Any]:
    return {path: _state_of(each) for path, each in held.items()}


def set_states(held: Mapping[str, Held], states: Mapping[str, Any]) -> None:
    for path in held.keys() & states.keys():
        each, state = held[path], states[path]
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = state
        elif isinstance(each, random.Random):
            each.setstate(state)
        else:
            each.set_state(state)


def _state_of(each: Held) -> Any:
    if isinstance(each, np.random.Generator):
        return each.bit_generator.state
    return each.getstate() if isinstance(each, random.Random) else each.get_state()


def held_by_model(model: torch.nn.Module) -> dict[str, Held]:
    """The modules' generators, and their plain numbers, such as a dropout rate that a callback moves."""
    held: dict[str, Held] = {}
    for path, module in model.named_modules():
        held[path] = _attributes(module, is_followed=_is_setting)
        held.update({f"{path}.{name}": value for name, value in vars(module).items() if _is_generator(value)})
    return held


def held_by_loader(loader: Any) -> dict[str, Held]:
    """What is held by a loader, its sampler, its dataset and their transforms, by attribute path."""
    held: dict[str, Held] = {}
    samplers = []
    if isinstance(loader, DataLoader):
        samplers = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    for path, part in parts_of(loader):
        if _is_generator(part):
            # The key names the type, so that a state never meets a generator of another kind.
            held[f"{path}:{type(part).__name__}"] = part
        elif isinstance(part, IterableDataset) and (name := _epoch_property(part)):
            held[path] = _epoch(part, name=name)
        elif not _is_users_object(part):
            continue
        elif any(part is sampler for sampler in samplers) and not isinstance(part, DistributedSampler):
            held[path] = _attributes(part, is_followed=_is_order)
        elif any(_is_epoch(*item) for item in vars(part).items()):
            held[path] = _attributes(part, is_followed=_is_epoch)
    return held


def parts_of(loader: Any) -> Iterator[tuple[str, Any]]:
    """The objects that a loader is made of, nearest first, each once."""
    seen = {id(loader): loader}
    level = [("loader", loader)]
    for _ in range(_SEARCH_DEPTH):
        yield from level
        children = [(f"{path}.{name}", child) for path, part in level for name, child in _children(part)]
        level = []
        for path, child in children:
            if id(child) not in seen and not isinstance(child, _NOT_PART_OF_A_LOADER):
                seen[id(child)] = child
                level.append((path, child))


def _children(part: Any) -> list[tuple[Any, Any]]:
    if isinstance(part, list | tuple | dict):
        values = part.values() if isinstance(part, dict) else part
        if len(part) > _SEARCH_WIDTH and not isinstance(next(iter(values)), Dataset):
            return []
        return list(part.items() if isinstance(part, dict) else enumerate(part))
    if isinstance(part, functools.partial):
        return [("func", part.func), *enumerate(part.args), *part.keywords.items()]
    if isinstance(part, types.MethodType):
        return [("self", part.__self__), ("func", part.__func__)]
    if isinstance(part, types.FunctionType):
        return [] if _is_torchs(part) else sorted(outer_variables(part).items())
    methods = [(name, inspect.getattr_static(type(part), name, None)) for name in _READING_METHODS]
    # A loader's running iterator and its inner loader exist only in the process that has read from it.
    attributes = [item for item in getattr(part, "__dict__", {}).items() if item[0] not in ("_iterator", "_inner")]
    return attributes + [(name, method) for name, method in methods if isinstance(method, types.FunctionType)]


def outer_variables(function: types.FunctionType) -> dict[str, Any]:
    try:
        outer = inspect.getclosurevars(function)
    except ValueError:  # One of them is not assigned yet.
        return {}
    return {**outer.globals, **outer.nonlocals}


@at_first_sight
def _attributes(owner: Any, is_followed: Callable[[str, Any], bool]) -> Attributes:
    return Attributes(owner, is_followed)


@at_first_sight
def _epoch(stream: Any, name: str) -> Epoch:
    return Epoch(stream, name)


def _epoch_property(stream: Any) -> str | None:
    if isinstance(getattr(type(stream), "epoch", None), property) and hasattr(stream, "set_epoch"):
        return "epoch"
    return "next_epoch" if getattr(getattr(type(stream), "next_epoch", None), "fset", None) else None


def _is_users_object(part: Any) -> bool:
    """Whether it has attributes that nobody else looks after."""
    has_attributes = hasattr(part, "__weakref__") and hasattr(part, "__dict__")
    has_own_state = hasattr(type(part), "state_dict") and not isinstance(part, DataLoader)
    return has_attributes and not has_own_state and not _is_torchs(part)


def _is_torchs(part: Any) -> bool:
    return str(getattr(part, "__module__", "")).startswith("torch.")


def _is_generator(value: Any) -> TypeGuard[Generator]:
    is_global = any(value is each for each in _GLOBAL_GENERATORS)
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom) and not is_global


def _is_setting(name: str, value: Any) -> bool:
    # A cache's size must stay with the cache, which is not saved.
    return _is_number(value) and not name.startswith("_") and "cache" not in name


def _is_number(value: Any) -> bool:
    if type(value) is torch.Tensor:  # Such as the rate of Composer's StochasticDepth.
        return value.ndim == 0 and value.is_cpu and not value.requires_grad
    return type(value) in (int, float)


def _is_epoch(name: str, value: Any) -> bool:
    return type(value) is int and name.endswith("epoch")


def _is_order(name: str, value: Any) -> bool:
    while type(value) is list and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iuf"
    return type(value) in (int, float) or isinstance(value, np.integer | torch.Tensor)


def _equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    try:
        return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)
    except (RuntimeError, ValueError):  # Lists of arrays.
        return False
