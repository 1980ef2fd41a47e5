"""Visit every object that a root holds, breadth first, and give each a path and a policy.

A path is the root's name and the attributes, keys and indices that lead to the object. It finds the same object after
a restart, so how paths are spelled and the order of the visits are part of the storage format.
"""

import contextlib
import functools
import inspect
import math
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from composer_ft.objects import fields
from composer_ft.torch_utils import ordinary
from composer_ft.torch_utils.internals import modules

_MAX_OBJECTS = 200_000
_MAX_SEARCH_DEPTH = 7  # Containers and transforms do not count, and nest to any depth.
_MAX_SHORT_LENGTH = 64
_READING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
PROCESS_LOCAL = ("_iterator", "_inner")
"""A loader's running iterator and its inner loader, which exist only in the process that has read from it."""
_boundaries: tuple[type, ...] = (type, types.ModuleType)


def every_field(*field: Any) -> bool:
    return True


def no_field(*field: Any) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class Policy:
    """How much of an object counts as state. Policies are compared by identity."""

    tracks: Callable[[Any, Any], bool] = every_field
    """Whether a field is state, by its name and value."""
    saves_alone: Callable[[Any, Any], bool] = every_field
    """Whether a field is saved even if another cannot be. A "cache is full" flag must not outlive its cache."""
    size_limit: float = math.inf
    """The most bytes to save of one object."""
    copy_limit: float = math.inf
    """A baseline copies tensors up to this many bytes. Of larger ones it keeps a digest."""
    always_saves_tensors: bool = False
    enters_long_containers: bool = False
    is_a_search: bool = False
    """Whether the walk only passes through, to find random generators and the fields that ``tracks`` names."""


PolicyOf = Callable[[Any, Policy], Policy | None]
"""Gives an object's policy from the object and its parent's policy. With None, the walk does not enter the object."""


class Visit(NamedTuple):
    path: str
    value: Any
    policy: Policy | None
    parent: "Visit | None"
    search_depth: int


def register_boundaries(*kinds: type) -> None:
    """Make every walk skip the instances of these classes, such as a trainer, from which all else can be reached."""
    global _boundaries
    _boundaries += kinds


def walk(root: Any, name: str, policy: Policy, policy_of: PolicyOf, limit: int = _MAX_OBJECTS) -> Iterator[Visit]:
    """Visit ``root``, whose path is ``name``, and all that it holds. Enter only the nearest ``limit`` objects."""
    waiting = deque([Visit(name, root, policy_of(root, policy), None, 0)])
    # An object that a search has passed through is visited once more if another path tracks it.
    seen = {(id(root), False): root}
    while waiting:
        visit = waiting.popleft()
        yield visit
        if visit.policy is None or visit.search_depth >= _MAX_SEARCH_DEPTH or limit < 0:
            continue
        if not visit.policy.enters_long_containers:  # A sampler's many batches must not crowd out the transforms.
            limit -= 1
        for key, child, child_policy in _children_with_policies(visit.value, visit.policy, policy_of):
            is_a_search = child_policy is not None and child_policy.is_a_search
            if (id(child), is_a_search) not in seen:
                seen[id(child), is_a_search] = child
                depth = visit.search_depth + _adds_depth(child) if is_a_search else 0
                waiting.append(Visit(f"{visit.path}.{key}", child, child_policy, visit, depth))


def outer_variables(function: types.FunctionType) -> dict[str, Any]:
    """The globals and the closure's variables that a function names."""
    try:
        outer = inspect.getclosurevars(function)
    except ValueError:  # One of them is not assigned yet.
        return {}
    return {**outer.globals, **outer.nonlocals}


def is_a_leaf(container: Any, policy: Policy) -> bool:
    """Whether the walk skips the members. A long container holds samples, unless it holds datasets or transforms."""
    if len(container) <= _MAX_SHORT_LENGTH or policy.enters_long_containers:
        return False
    first = next(iter(fields.members_of(container)))
    return not (isinstance(first, Dataset) or callable(first))


def _children_with_policies(value: Any, policy: Policy, policy_of: PolicyOf) -> list[tuple[Any, Any, Policy | None]]:
    children = []
    # A proxy may raise when it is inspected. That must not keep a run from starting.
    with contextlib.suppress(Exception):
        for key, child in _children(value, policy):
            with contextlib.suppress(Exception):
                if not (ordinary.is_immutable(child) or isinstance(child, _boundaries)):
                    children.append((key, child, policy_of(child, policy)))
    return children


def _adds_depth(value: Any) -> bool:
    is_free = callable(value) or isinstance(value, tuple) or fields.is_container(value)
    return isinstance(value, types.FunctionType) or not is_free


def _children(value: Any, policy: Policy) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple | dict | deque):
        return _items(value, policy)
    if isinstance(value, (torch.Tensor, set, *ordinary.GENERATORS)):
        return ()
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__), ("func", value.__func__)]
    if isinstance(value, types.FunctionType):
        return () if str(value.__module__).startswith("torch.") else sorted(outer_variables(value).items())
    if isinstance(value, torch.nn.Module):
        return [*modules.module_children(value), *_reading_methods(type(value))]
    attributes = (item for item in fields.attributes_of(value).items() if item[0] not in PROCESS_LOCAL)
    return [*attributes, *_reading_methods(type(value))]


def _items(container: Any, policy: Policy) -> Iterable[tuple[Any, Any]]:
    values = fields.members_of(container)
    if is_a_leaf(container, policy) or set(map(type, values)) <= ordinary.IMMUTABLE:
        return ()
    if not isinstance(container, dict):
        return enumerate(container)
    # An object as a key would bring its address into the path.
    keys = (key if ordinary.is_immutable(key) else f"#{index}" for index, key in enumerate(container))
    return zip(keys, values, strict=True)


@fields.cached_by_class
def _reading_methods(kind: type) -> tuple[tuple[str, types.FunctionType], ...]:
    """The methods that produce data. They may draw from a generator in a global or a closure."""
    methods = ((name, inspect.getattr_static(kind, name, None)) for name in _READING_METHODS)
    return tuple((name, method) for name, method in methods if isinstance(method, types.FunctionType))
