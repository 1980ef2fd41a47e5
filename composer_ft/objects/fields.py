"""Read and write any mutable object in one way, as a dict of *fields*, so that the other modules need no case for each.

An object's fields are its attributes, and a module's include its structure. A dict's are its entries and ``KEYS``.
A list, a set, a deque, a tensor, an array or a random generator has the single field ``CONTENT``.
"""

import functools
import os
import random
import types
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from composer_ft.torch_utils import ordinary, rng
from composer_ft.torch_utils.internals import modules
from composer_ft.utils.introspection import is_from_a_library

Result = TypeVar("Result")
Fields = dict[Any, Any]

CONTENT = "composer_ft content"
KEYS = "composer_ft keys"
"""The extra field of a dict that lists its keys in order."""
MISSING: Any = object()
"""The value of a field that does not exist. Writing it deletes the field."""

# transformers' collators seed their generator anew in each process, and know a new one by this attribute. A restart
# must pass for the process that saved. Other such attributes may guard an open file, and are left as they are.
_GENERATOR_PID = "_generator_pid"
_THIS_PROCESS = "composer_ft this process"

_GLOBAL_GENERATORS = (vars(random)["choice"].__self__, torch.default_generator, vars(np.random)["rand"].__self__)
_TENSORS = (torch.Tensor, torch.nn.Parameter, DTensor)


def is_generator(value: Any) -> bool:
    """Whether it is a random generator that has a state, and is not one of the global ones."""
    if not isinstance(value, ordinary.GENERATORS) or isinstance(value, random.SystemRandom):
        return False
    return not any(value is generator for generator in _GLOBAL_GENERATORS)


def is_tensor(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor, a parameter or a ``DTensor``. Other subclasses may hold state that we cannot see."""
    return type(value) in _TENSORS


def is_array(value: Any) -> TypeGuard[np.ndarray]:
    return type(value) is np.ndarray and not value.dtype.hasobject


def has_no_values(tensor: Any) -> bool:
    """Whether a tensor or an array is not materialised yet, or is of a kind whose values we cannot read."""
    if isinstance(tensor, np.ndarray):
        return not is_array(tensor)
    return not is_tensor(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided


def count_of(tensor: torch.Tensor) -> int:
    """``tensor.numel()``, or 0 for a lazy layer's parameter, whose ``numel`` raises before the first batch."""
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel()


def form_of(values: torch.Tensor | np.ndarray) -> tuple[Any, ...]:
    """A tensor's *form*: its shape, dtype and strides. Strides select the kernel, and so affect rounding."""
    if isinstance(values, np.ndarray | DTensor) or values.layout != torch.strided:
        return tuple(values.shape), values.dtype, None
    return tuple(values.shape), values.dtype, values.stride()


def is_container(value: Any) -> bool:
    return isinstance(value, list | set | deque | dict)


def members_of(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def is_data(value: Any) -> bool:
    """Whether it is a container, a tensor or an array. These count as part of the object that holds them."""
    return isinstance(value, (list, set, deque, dict, torch.Tensor, np.ndarray))


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def cached_by_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    return functools.lru_cache(maxsize=4096)(function)  # Wrapped, as mypy does not take a class for hashable.


@cached_by_class
def is_user_defined(kind: type) -> bool:
    """Whether a class is the user's own, and not one of Python or of an installed library."""
    return package_of(kind) != "composer_ft" and not is_from_a_library(kind.__module__)


def fields_of(value: Any) -> Fields:
    """A shallow copy of the fields of ``value``. A tensor or an array is its own ``CONTENT``, and is not copied."""
    if isinstance(value, torch.nn.Module):
        return modules.module_fields(value)
    if isinstance(value, dict):
        return {**value, KEYS: tuple(value)}
    if isinstance(value, list | set | deque):
        return {CONTENT: tuple(value)}
    if isinstance(value, torch.Tensor | np.ndarray):
        return {CONTENT: value}
    if isinstance(value, ordinary.GENERATORS):
        return {CONTENT: rng.generator_state(value)}
    return attributes_of(value)


def attributes_of(value: Any) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for name in _slots_of(type(value)):
        if (held := getattr(value, name, MISSING)) is not MISSING:
            attributes[name] = held
    if type(pid := attributes.get(_GENERATOR_PID)) is int and pid == os.getpid():
        attributes[_GENERATOR_PID] = _THIS_PROCESS
    return attributes


def set_fields(target: Any, fields: Fields) -> None:
    """Write these fields in place, bypassing properties and ``__setattr__``. Other fields stay as they are."""
    if isinstance(target, dict):
        _set_entries(target, fields)
    elif CONTENT in fields:
        _set_content(target, fields[CONTENT])
    else:
        # A module's class comes first, because changing it takes tensors out of the other fields.
        for name in sorted(fields, key=lambda name: name != modules.CLASS):
            _set_attribute(target, name, fields[name])


def replace_fields(target: Any, fields: Fields) -> None:
    """Give ``target`` these fields and no others."""
    set_fields(target, {**dict.fromkeys(fields_of(target), MISSING), **fields})


def fill_tensor(target: torch.Tensor, source: torch.Tensor) -> None:
    """Give ``target`` the shape, dtype and values of ``source``. It stays the same object, on the same device."""
    if isinstance(target, DTensor) and not isinstance(source, DTensor):
        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)
    has_another_form = (target.shape, target.dtype, target.layout) != (source.shape, source.dtype, torch.strided)
    # The elements of an expanded tensor share their memory, so it cannot be written in place.
    if has_another_form or (0 in target.stride() and not target.is_contiguous()):
        target.data = source.detach().to(target.device, copy=True)
    else:
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(source.detach())


@cached_by_class
def _slots_of(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def _set_attribute(target: Any, name: str, value: Any) -> None:
    if name == _GENERATOR_PID and value == _THIS_PROCESS:
        value = os.getpid()
    if value is MISSING and isinstance(target, torch.nn.Module):
        modules.drop_lazy_hook(target, name)
    if name in modules.STRUCTURE and isinstance(target, torch.nn.Module):
        modules.set_structure(target, name, value)
    elif name not in _slots_of(type(target)):
        _set_entries(vars(target), {name: value})
    elif value is not MISSING:
        object.__setattr__(target, name, value)
    elif hasattr(target, name):
        object.__delattr__(target, name)


def _set_entries(target: dict[Any, Any], fields: Fields) -> None:
    for key, value in fields.items():
        if value is MISSING:
            target.pop(key, None)
        elif not (isinstance(key, str) and key == KEYS):
            target[key] = value
    for key in fields.get(KEYS, ()):
        if key in target:
            target[key] = target.pop(key)


def _set_content(target: Any, content: Any) -> None:
    if isinstance(target, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
        target.materialize(content.shape, dtype=content.dtype)
    if isinstance(target, torch.Tensor) and content.is_meta:  # Only a form: the values are loaded later.
        target.data = torch.zeros_like(content, device=target.device)
    elif isinstance(target, torch.Tensor):
        fill_tensor(target, content)
    elif isinstance(target, np.ndarray):
        target[...] = content
    elif isinstance(target, list):
        target[:] = content
    elif isinstance(target, set | deque):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(content)
    else:
        rng.set_generator_state(target, content)
