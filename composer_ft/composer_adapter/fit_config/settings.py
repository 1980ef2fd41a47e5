"""Find every setting of an optimizer or a scheduler, wherever it is kept, as text by label.

A value that cannot be told from the accidents of one process gets no label, which the check takes as no change.
"""

import argparse
import collections
import functools
import inspect
import os
import types
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from composer.core import Algorithm, Callback, State, Timestamp
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from composer_ft.composer_adapter.fit_config.setting_text import is_about_the_process, listed, text_of, text_of_numbers
from composer_ft.composer_adapter.internals.trainer import ComposerTrainer
from composer_ft.composer_adapter.learning_rates import (
    KERNEL_CHOICES,
    LEARNING_RATE_KEYS,
    PARAMETER_KEYS,
    names_parameters,
    settings_of,
)
from composer_ft.ledger.config_diff import ATTRIBUTE
from composer_ft.objects.fields import attributes_of, count_of
from composer_ft.torch_utils.internals.optim import is_bookkeeping
from composer_ft.utils.introspection import constants_of, is_from_a_library, is_standard, names_in, variables_of

Settings = dict[str, str]

WRAPPED = "wrapped optimizers"
"""The label of the classes of the optimizers within an optimizer."""

_NO_SETTING = (State, Timestamp, ComposerTrainer, Callback, Algorithm, torch.nn.Module, type(os.environ))
_MACHINERY = ("torch", "numpy", "composer.loggers", "composer.core", "composer_ft.composer_adapter.ledger_tracker")
"""Modules whose objects hold no settings. If one moves, its new name must be here, or old runs get other texts."""
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_ITERATING = frozenset({"items", "keys", "values"})
_MAX_DEPTH = 12
_MAX_LABELS = 64
"""A container with more gets one label for all."""
_MAX_VALUES = 20_000
_MAX_TENSOR_OF_AN_OPTIMIZER = 64
_MAX_TENSOR = 1_000_000


def optimizer_settings(optimizer: Optimizer) -> Settings:
    """The settings that ``settings_of`` leaves out: attributes, wrapped optimizers, and the groups' other values."""
    search = _Search(optimizer)
    top = _Place(type(optimizer).__name__, ancestors=(id(optimizer),))
    found = search.attributes(optimizer, top)
    plain = settings_of(optimizer.param_groups)
    for index, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            if key not in PARAMETER_KEYS and (key not in plain[index] or names_parameters(key)):
                parts = search.guarded(value, replace(top, label=str(key)))
                found |= {label + group_suffix(index): text for label, text in parts.items()}
    return found | {WRAPPED: ", ".join(search.wrapped) or "None"}


def scheduler_settings(scheduler: Any) -> Settings:
    """The settings of a torch scheduler, a Composer scheduler or a function. The labels lack the scheduler's name."""
    found = _Search(None).guarded(scheduler, _Place(""))
    return {label: text for label, text in found.items() if label}


def group_suffix(index: int) -> str:
    """The suffix of a parameter group's labels."""
    return f" (group {index + 1})" if index else ""


@dataclass(frozen=True)
class _Place:
    """Where the search stands."""

    label: str
    ancestors: tuple[int, ...] = ()
    names: frozenset[str] = frozenset()
    """The attributes and keys that the code on the way here can ask for."""
    is_shared: bool = False
    """Whether a function found it in its surroundings, where a script also keeps what has nothing to do with it."""
    is_attribute: bool = False
    """Whether it is below an attribute that is named after no argument."""
    is_item: bool = False

    def at(self, step: str, is_item: bool = False) -> "_Place":
        return replace(self, label=self.label + step, is_item=is_item)

    def holds(self, text: str | None) -> Settings:
        label = self.label + ATTRIBUTE if self.is_attribute else self.label
        return {} if text is None else {label: text}


class _Search:
    """One walk through an optimizer or, given None, through a scheduler."""

    def __init__(self, optimizer: Optimizer | None) -> None:
        self.wrapped: list[str] = []
        self._optimizer = optimizer
        self._groups = [] if optimizer is None else list(optimizer.param_groups)
        self._met = {id(optimizer), *map(id, self._groups)}
        self._values = 0

    def guarded(self, value: Any, place: _Place) -> Settings:
        """Walk a value, and give up quietly if it is too large or raises. It must not keep a run from starting."""
        before = self._values
        try:
            return self._walk(value, place)
        except Exception:
            return {}
        finally:
            self._values = before

    def attributes(self, owner: Any, place: _Place) -> Settings:
        """The settings among the attributes of an optimizer or a scheduler."""
        arguments = _argument_names(type(owner))
        place = replace(place, names=place.names | names_in(owner))
        found: Settings = {}
        for name, value in _members(owner).items():
            is_kernel = any(choice in name for choice in KERNEL_CHOICES)
            if is_kernel or is_bookkeeping(owner, name) or is_about_the_process(name, value):
                continue
            is_argument = name.lstrip("_") in arguments and name.lstrip("_") not in LEARNING_RATE_KEYS
            is_derived = not is_argument and not isinstance(value, Optimizer) and name != "lr_lambdas"
            found |= self.guarded(value, replace(place.at(f".{name}"), is_attribute=is_derived))
        if isinstance(owner, Optimizer):
            found |= self._groups_of(owner, place)
        return found

    def _groups_of(self, optimizer: Optimizer, place: _Place) -> Settings:
        """The groups that the outermost optimizer does not show, and the defaults that are in no group."""
        groups = getattr(optimizer, "param_groups", [])
        defaults = getattr(optimizer, "defaults", {})
        others = {key: value for key, value in defaults.items() if all(key not in group for group in groups)}
        tables = {f".param_groups[{index}]": group for index, group in enumerate(groups) if id(group) not in self._met}
        self._met.update(map(id, groups))
        found: Settings = {}
        for step, table in (tables | {".defaults": others}).items():
            for key, value in table.items():
                if key not in (*PARAMETER_KEYS, *KERNEL_CHOICES):
                    below = replace(place.at(f"{step}[{key}]"), is_attribute=key in LEARNING_RATE_KEYS)
                    found |= self.guarded(value, below)
        return found

    def _walk(self, value: Any, place: _Place) -> Settings:
        """The settings within a value of any kind."""
        self._values += 1
        if self._values > _MAX_VALUES:
            raise OverflowError
        is_a_table = isinstance(value, type) and place.is_shared and not is_from_a_library(value.__module__)
        if (text := text_of(value)) is not None and not is_a_table:
            return place.holds(text)
        if id(value) in place.ancestors or len(place.ancestors) > _MAX_DEPTH or isinstance(value, _NO_SETTING):
            return {}
        place = replace(place, ancestors=(*place.ancestors, id(value)))
        if isinstance(value, torch.Tensor | np.ndarray):
            return place.holds(self._array(value, place))
        if isinstance(value, Mapping):
            return {} if id(value) in self._met else self._mapping(value, place)
        if isinstance(value, Set):
            return place.holds(listed(sorted(self._summary(item, place) for item in value), "{}"))
        if isinstance(value, list | tuple | collections.deque):
            return self._sequence(list(value), place)
        if isinstance(value, Optimizer):
            return self._wrapped(value, place)
        if isinstance(value, LRScheduler):
            return place.holds(type(value).__name__) | self.attributes(value, place)
        if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            return self._callable(value, place)
        return self._object(value, place)

    def _array(self, array: torch.Tensor | np.ndarray, place: _Place) -> str | None:
        if type(array) not in (torch.Tensor, np.ndarray) or getattr(array, "requires_grad", False):
            return None
        # An optimizer's copies of the weights come one to a parameter, or all in one.
        if self._optimizer is not None and place.is_item and (array.ndim or not getattr(array, "is_cpu", True)):
            return None
        if array.ndim == 0:
            return text_of(array.item())
        size = int(np.prod(array.shape))
        if self._optimizer is not None:
            total = sum(count_of(parameter) for group in self._groups for parameter in group["params"])
            if size > _MAX_TENSOR_OF_AN_OPTIMIZER or size == total:
                return None
        return text_of_numbers(array.reshape(-1).tolist()) if size <= _MAX_TENSOR else None

    def _sequence(self, items: list[Any], place: _Place) -> Settings:
        if all(isinstance(item, int | float) for item in items):
            return place.holds(text_of_numbers(items))
        texts = [text_of(item) for item in items]
        if None not in texts:
            return place.holds(listed([str(text) for text in texts]))
        parts = self._parts(((f"[{index}]", item) for index, item in enumerate(items)), place, are_items=True)
        return self._container(f"{len(items)} items", parts, place) if parts else {}

    def _mapping(self, mapping: Mapping[Any, Any], place: _Place) -> Settings:
        named = [key for key in mapping if isinstance(key, str) and key in place.names]
        if place.is_shared and named and not place.names & _ITERATING:
            return self._parts(((f"[{key}]", mapping[key]) for key in named), place, are_items=True)
        keyed = [(self._summary(key, place), value) for key, value in mapping.items()]
        items = sorted((item for item in keyed if item[0] != "?"), key=lambda item: item[0])
        if keyed and not items:  # It is by parameter, or by address.
            return {}
        parts = self._parts(((f"[{key}]", value) for key, value in items), place, are_items=True)
        return self._container(listed([key for key, _ in items], "{}"), parts, place)

    def _container(self, outline: str, parts: Settings, place: _Place) -> Settings:
        """Label a container's outline and its items. The outline shows an added item, whose label is new."""
        if len(parts) > _MAX_LABELS:
            outline = listed([outline, *(label.removeprefix(place.label) + text for label, text in parts.items())])
            return place.holds(outline)
        return place.holds(outline) | parts

    def _summary(self, value: Any, place: _Place) -> str:
        """A key, or a member of a set, in one text."""
        if isinstance(value, torch.Tensor):
            return "?"
        if isinstance(value, str):  # Names of parameters and metrics can hold slashes.
            return "?" if value.startswith("/") or (value.isdecimal() and text_of(int(value)) is None) else value
        return " ".join(self._walk(value, place).values()) or "?"

    def _parts(self, parts: Iterable[tuple[str, Any]], place: _Place, are_items: bool = False) -> Settings:
        found: Settings = {}
        for step, value in parts:
            if not is_about_the_process(step, value):
                found |= self._walk(value, place.at(step, are_items))
        return found

    def _wrapped(self, optimizer: Optimizer, place: _Place) -> Settings:
        if self._optimizer is None or id(optimizer) in self._met:
            return {}
        self._met.add(id(optimizer))
        self.wrapped.append(type(optimizer).__name__)
        return self.attributes(optimizer, place)

    def _callable(self, function: Any, place: _Place) -> Settings:
        """The settings of a function: its name, its constants, and the variables that it reads."""
        if isinstance(function, functools.partial):
            place = replace(place, names=place.names | names_in(function.func))
            given = {f".{name}": value for name, value in function.keywords.items()}
            given |= {f".args[{index}]": value for index, value in enumerate(function.args)}
            # A keyword takes the place of the function's default, under the same label.
            return self._walk(function.func, place) | self._parts(given.items(), place)
        if isinstance(function, types.MethodType):
            owner = self._walk(function.__self__, place.at(".self"))
            return self._walk(function.__func__, place) | owner

        variables = variables_of(function)
        names = place.names | names_in(function)
        for value in variables.values():
            if isinstance(value, types.FunctionType):  # It may be handed any of the others.
                names |= names_in(value)
            elif isinstance(value, str):
                names |= {value}
        found = place.holds(function.__name__)
        if not is_from_a_library(function.__module__):
            constants = [text_of(constant) or "?" for constant in constants_of(function)]
            found |= place.at(".constants").holds(listed(constants))
        for name, value in variables.items():
            if not is_about_the_process(name, value):
                found |= self.guarded(value, replace(place.at(f".{name}"), names=names, is_shared=True))
        return found

    def _object(self, value: Any, place: _Place) -> Settings:
        if (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:  # Such as a cache.
            return self._walk(wrapped, place)
        kind = value if isinstance(value, type) else type(value)
        is_foreign = is_from_a_library(value.__name__) if isinstance(value, types.ModuleType) else _is_machinery(kind)
        if is_foreign:
            return {}
        place = replace(place, names=place.names | names_in(value))
        members = _class_values(kind) | ({} if value is kind else _members(value))
        # A script's whole configuration also says where to save, and what may change.
        if place.is_shared or isinstance(value, argparse.Namespace | types.ModuleType):
            members = {name: member for name, member in members.items() if name in place.names}
        parts = ((f".{name}", member) for name, member in members.items())
        return place.holds(kind.__name__) | self._parts(parts, place)


def _is_machinery(kind: type) -> bool:
    """Whether a class holds no settings, such as a logger, a file, a lock, an RNG or a process group."""
    module = kind.__module__
    is_listed = any(module == name or module.startswith(f"{name}.") for name in _MACHINERY)
    return kind not in _NAMESPACES and (is_listed or is_standard(module))


def _class_values(kind: type) -> dict[str, Any]:
    """What the script's own classes define beside their methods."""
    own = [base for base in reversed(kind.__mro__) if not is_from_a_library(base.__module__)]
    members = {name: member for base in own for name, member in vars(base).items() if not name.startswith("__")}
    return {name: member for name, member in members.items() if not hasattr(member, "__get__")}


def _members(value: Any) -> dict[str, Any]:
    return {name: member for name, member in attributes_of(value).items() if not name.startswith("__")}


def _argument_names(kind: type) -> frozenset[str]:
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    signatures = (inspect.signature(constructor) for constructor in constructors if inspect.isfunction(constructor))
    return frozenset(name for signature in signatures for name in signature.parameters)
