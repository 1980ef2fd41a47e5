"""Read and write the *structure* of a ``torch.nn.Module``: its class, parameters, buffers, children and hooks.

Only torch's own hooks count: those of pruning, weight and spectral norm, and quantisation.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any

import torch
from torch.ao.quantization.quantize import _observer_forward_hook, _observer_forward_pre_hook
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

CLASS = "__class__"
TORCH_HOOK_CLASSES = (prune.BasePruningMethod, SpectralNorm, WeightNorm)
TORCH_HOOK_FUNCTIONS = (_observer_forward_hook, _observer_forward_pre_hook)
MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_LAZY_HANDLES = ("_initialize_hook", "_load_hook")
_NOT_PERSISTENT = "_non_persistent_buffers_set"
STRUCTURE = frozenset({CLASS, _NOT_PERSISTENT, *MEMBERS, *_HOOKS})
_INTERNALS = frozenset(vars(torch.nn.Module()))


def module_fields(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own attributes, and its structure in tuples, under the names in ``STRUCTURE``."""
    values = vars(module)
    fields = {name: values[name] for name in values if name not in _INTERNALS}
    fields[CLASS] = _class_and_parametrized_names(module)
    fields[_NOT_PERSISTENT] = tuple(sorted(values[_NOT_PERSISTENT]))
    for name in MEMBERS:
        fields[name] = tuple(values[name].items())
    for name in _HOOKS:
        fields[name] = tuple(filter(_is_torch_hook, values[name].values())) if values[name] else ()
    return fields


def module_children(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The objects that a module holds, by names that are part of the storage format."""
    for name, value in vars(module).items():
        if name in MEMBERS:
            yield from ((f"{name}.{key}", member) for key, member in value.items())
        elif name in _HOOKS:
            yield from ((f"{name}.{key}", hook) for key, hook in enumerate(filter(_is_torch_hook, value.values())))
        elif name not in _INTERNALS:
            yield name, value


def set_structure(module: torch.nn.Module, name: str, value: Any) -> None:
    """Give a module one of the ``STRUCTURE`` fields, as ``module_fields`` has returned it."""
    if name == CLASS:
        _set_class(module, *value)
    elif name in _HOOKS:
        _set_hooks(vars(module)[name], value)
    elif name == _NOT_PERSISTENT:
        vars(module)[name] = set(value)
    elif isinstance(members := vars(module)[name], dict):
        members.clear()
        members.update(value)


def is_structure(module: torch.nn.Module, name: str) -> bool:
    """Whether a field is in ``STRUCTURE``, or is the tensor that one of torch's hooks computes from others."""
    hooks = filter(_is_torch_hook, module._forward_pre_hooks.values())
    return name in STRUCTURE or any(
        name == getattr(hook, "_tensor_name", getattr(hook, "name", None)) for hook in hooks
    )


def has_other_hooks(module: torch.nn.Module) -> bool:
    """Whether the forward pass runs hooks that ``module_fields`` leaves out."""
    return not all(_is_torch_hook(hook) for name in _HOOKS for hook in vars(module)[name].values())


def hook_ids(module: torch.nn.Module) -> set[int]:
    """The handle ids of all hooks on a module, its layers and its parameters."""
    return {key for table in hook_tables(module) for key in table}


def hook_tables(module: torch.nn.Module, *optimizers: torch.optim.Optimizer) -> list[dict[int, Any]]:
    """The dictionaries in which torch keeps those hooks, and the ``optimizers``' hooks around a step, by handle id."""
    tables = [vars(layer)[name] for layer in module.modules() for name in (*_HOOKS, *_BACKWARD_HOOKS)]
    for parameter in filterfalse(torch.nn.parameter.is_lazy, module.parameters()):
        tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    tables += [vars(optimizer).get(name) for optimizer in optimizers for name in _STEP_HOOKS]
    return [table for table in tables if isinstance(table, dict)]


def drop_lazy_hook(module: torch.nn.Module, name: str) -> None:
    """If attribute ``name`` is the handle of a lazy layer's hook, remove both, as torch does once it knows the size."""
    if name in _LAZY_HANDLES and name in vars(module):
        vars(module).pop(name).remove()


def persistent_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers of the module itself that belong in a ``state_dict``."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def persistent_buffers(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str]]:
    """The module and the name of each buffer that belongs in the model's ``state_dict``."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield module, name


def other_buffers(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str]]:
    """The same for the buffers that it leaves out."""
    for module in model.modules():
        for name in sorted(module._non_persistent_buffers_set):
            if module._buffers.get(name) is not None:
                yield module, name


def customises_loading(module: torch.nn.Module) -> bool:
    """Whether code from outside ``torch.nn`` changes how the module saves or loads its ``state_dict``."""
    kind = type(module)
    methods = (kind._load_from_state_dict, kind.load_state_dict, kind._save_to_state_dict, kind.state_dict)
    is_overridden = not all(method.__module__.startswith("torch.nn.modules.") for method in methods)
    hooks = (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks, module._state_dict_hooks)
    return is_overridden or any(hooks)


def _is_torch_hook(hook: Any) -> bool:
    # Any other belongs to the callback that has registered it, and which does so again in a new process.
    return isinstance(hook, TORCH_HOOK_CLASSES) or any(hook is function for function in TORCH_HOOK_FUNCTIONS)


def _class_and_parametrized_names(module: torch.nn.Module) -> tuple[type, tuple[str, ...]]:
    """torch generates a subclass for a parametrized module, which no other process has. So return its base."""
    kind = type(module)
    if kind.__module__ != parametrize.__name__ or kind is parametrize.ParametrizationList:
        return kind, ()
    return kind.__bases__[0], tuple(name for name, value in vars(kind).items() if isinstance(value, property))


def _set_class(module: torch.nn.Module, kind: type, parametrized: tuple[str, ...]) -> None:
    if _class_and_parametrized_names(module) == (kind, parametrized):
        return
    module.__class__ = kind
    if parametrized:
        parametrize._inject_new_class(module)
    for name in parametrized:
        module._parameters.pop(name, None)
        module._buffers.pop(name, None)
        vars(module).pop(name, None)
        parametrize._inject_property(module, name)


def _set_hooks(hooks: OrderedDict[int, Any], wanted: tuple[Any, ...]) -> None:
    for key in [key for key, hook in hooks.items() if _is_torch_hook(hook)]:
        del hooks[key]
    for hook in reversed(wanted):
        key = torch.utils.hooks.RemovableHandle(hooks).id
        hooks[key] = hook
        hooks.move_to_end(key, last=False)
