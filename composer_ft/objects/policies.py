"""Decide which objects of a model, an optimizer and a loader are tracked, and how closely.

Tracked are the user's own objects, and the layers, optimizers, samplers, datasets and transforms of any library, with
the helpers that come from the same library. Other objects, such as a client of an object store, are only searched for
random generators: their attributes belong to the process, and may be secret.

Each ``Rules`` class is the ``policy_of`` argument of a ``walk``. It learns as the walk goes, so make one for each.
"""

import dataclasses
import functools
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from composer_ft.objects import fields
from composer_ft.objects.walk import PROCESS_LOCAL, Policy, no_field
from composer_ft.torch_utils import ordinary
from composer_ft.torch_utils.internals import modules
from composer_ft.utils.introspection import is_standard

_MEGABYTE = 1 << 20
_PACKAGES_WITH_OWN_STATE = frozenset(
    {"composer_ft", "datasets", "streaming", "litdata", "torchdata", "pandas", "polars", "pyarrow", "h5py", "zarr"}
)
_DATALOADER_ATTRIBUTES = frozenset(vars(DataLoader(Dataset())))
_TORCH_WRAPPERS = ("torch.distributed.", "torch._dynamo.")
_HELPERS = (*ordinary.NAMESPACES, *modules.TORCH_HOOK_CLASSES, LRScheduler, torch.quasirandom.SobolEngine)


def _is_a_setting(name: Any, value: Any) -> bool:
    """Whether a field is a public number, such as a dropout rate. A cache's size must stay with the cache."""
    is_scalar = type(value) is torch.Tensor and value.ndim == 0 and not value.requires_grad
    is_number = is_scalar or type(value) in (int, float)
    return is_number and isinstance(name, str) and not name.startswith("_") and "cache" not in name


def is_an_epoch(name: Any, value: Any) -> bool:
    return type(value) is int and isinstance(name, str) and name.endswith("epoch")


def _is_not_a_flag(name: Any, value: Any) -> bool:
    return not isinstance(value, bool)


def _is_loader_state(name: Any, value: Any) -> bool:
    return name == "collate_fn" or is_an_epoch(name, value)


def _is_user_loader_state(name: Any, value: Any) -> bool:
    return _is_loader_state(name, value) or not (name in _DATALOADER_ATTRIBUTES or name in PROCESS_LOCAL)


def _is_not_parameters(name: Any, value: Any) -> bool:
    return bool(name != modules.MEMBERS[0])


MODULE = Policy(saves_alone=_is_a_setting, size_limit=8 * _MEGABYTE, copy_limit=_MEGABYTE)
OPTIMIZER = Policy(saves_alone=_is_not_a_flag, always_saves_tensors=True, enters_long_containers=True)
DATA = Policy(saves_alone=is_an_epoch, size_limit=32 * _MEGABYTE, copy_limit=_MEGABYTE)
_STREAM = dataclasses.replace(DATA, copy_limit=DATA.size_limit)
SAMPLER = Policy(saves_alone=_is_not_a_flag, enters_long_containers=True)
_LOADER = dataclasses.replace(DATA, tracks=_is_loader_state)
_USER_LOADER = dataclasses.replace(DATA, tracks=_is_user_loader_state)
# FSDP2 swaps a module's parameters within each step, and FSDP1 its other attributes too.
_SHARDED_MODULE = dataclasses.replace(MODULE, tracks=_is_not_parameters)
_FSDP1_MODULE = Policy(tracks=_is_a_setting, is_a_search=True)
_PARAM_GROUP = Policy(tracks=no_field, enters_long_containers=True)
_SEARCH = Policy(tracks=is_an_epoch, is_a_search=True)
_PASS_THROUGH = Policy(tracks=no_field, is_a_search=True)
# These act like the two above. They are separate objects so that DataRules can tell what a value lies below.
_HAS_A_STATE_DICT = Policy(tracks=no_field, is_a_search=True)
_BELOW_A_STATE_DICT = Policy(tracks=is_an_epoch, is_a_search=True)
_CLOSURE = Policy(tracks=is_an_epoch, is_a_search=True)


class _Rules:
    """Gives each object of one walk its policy. ``stops`` has the ids of objects that are saved by other means."""

    def __init__(self, stops: Collection[int]) -> None:
        self._stops = stops
        self._packages: set[str] = set()

    def __call__(self, value: Any, parent: Policy) -> Policy | None:
        if id(value) in self._stops:
            return None
        if fields.is_data(value) or isinstance(value, tuple) or fields.is_generator(value):
            return self._for_data(value, parent)
        if isinstance(value, torch.jit.ScriptModule):
            return None
        policy = self._for_object(value, parent)
        if policy is not None and not policy.is_a_search:
            self._packages.add(fields.package_of(type(value)))
        return policy

    def _for_data(self, value: Any, parent: Policy) -> Policy | None:
        raise NotImplementedError

    def _for_object(self, value: Any, parent: Policy) -> Policy | None:
        raise NotImplementedError

    def _is_a_helper(self, value: Any) -> bool:
        """Whether an object with no known role is tracked: the user's own, or from a tracked object's library."""
        if isinstance(value, _HELPERS):
            return True
        package = fields.package_of(type(value))
        is_from_a_tracked_library = package in self._packages and package not in ("torch", "composer")
        return not _is_from_stdlib(value) and (fields.is_user_defined(type(value)) or is_from_a_tracked_library)


class ModelRules(_Rules):
    """For a model. ``is_sharded`` is true under any FSDP, and ``is_flattened`` under FSDP1."""

    def __init__(self, stops: Collection[int], is_sharded: bool, is_flattened: bool) -> None:
        super().__init__(stops)
        self._module_policy = _FSDP1_MODULE if is_flattened else _SHARDED_MODULE if is_sharded else MODULE

    def _for_data(self, value: Any, parent: Policy) -> Policy | None:
        return MODULE if parent is _SHARDED_MODULE else parent

    def _for_object(self, value: Any, parent: Policy) -> Policy | None:
        if isinstance(value, torch.nn.Module):
            is_a_wrapper = type(value).__module__.startswith(_TORCH_WRAPPERS) and not isinstance(value, FSDPModule)
            return _PASS_THROUGH if is_a_wrapper else self._module_policy
        if is_an_optimizer(value):  # Such as a discriminator's, which the model steps by itself.
            return OPTIMIZER
        if self._is_a_helper(value):
            return self._for_data(value, parent)
        is_opaque = _is_from_stdlib(value) or fields.package_of(type(value)) in ("torch", "composer", "composer_ft")
        return None if is_opaque else _PASS_THROUGH


class OptimizerRules(_Rules):
    """For an optimizer or a scheduler. ``groups`` has the ids of the trainer's parameter groups and of their list."""

    def __init__(self, stops: Collection[int], groups: Collection[int] = ()) -> None:
        super().__init__(stops)
        self._groups = groups

    def _for_data(self, value: Any, parent: Policy) -> Policy | None:
        if id(value) in self._groups:
            return _PARAM_GROUP
        return None if parent is _PARAM_GROUP else parent

    def _for_object(self, value: Any, parent: Policy) -> Policy | None:
        is_tracked = is_an_optimizer(value) or isinstance(value, torch.nn.Module) or self._is_a_helper(value)
        return OPTIMIZER if is_tracked else None


class DataRules(_Rules):
    """For a loader, with its samplers, datasets, transforms and collate function."""

    def __init__(self, stops: Collection[int] = ()) -> None:
        super().__init__(stops)
        self._samplers: set[int] = set()
        self._with_unused_state_dict: set[int] = set()  # Their loader never asks for it, so they are tracked.

    def _for_data(self, value: Any, parent: Policy) -> Policy | None:
        if id(value) in self._samplers and parent is not _CLOSURE:
            return SAMPLER
        return DATA if parent in (_LOADER, _USER_LOADER) else parent

    def _for_object(self, value: Any, parent: Policy) -> Policy | None:
        if isinstance(value, types.FunctionType):
            return _CLOSURE
        if isinstance(value, functools.partial | types.MethodType):
            return parent if parent.is_a_search else _PASS_THROUGH
        if _is_from_stdlib(value) and not isinstance(value, ordinary.NAMESPACES):
            return None
        if parent is _CLOSURE:
            return _CLOSURE
        # No loader asks a transform or a collate function for its state_dict.
        is_a_transform = callable(value) and not parent.is_a_search
        if _has_own_state(value) and not is_a_transform and id(value) not in self._with_unused_state_dict:
            return _HAS_A_STATE_DICT
        if parent in (_HAS_A_STATE_DICT, _BELOW_A_STATE_DICT) and not callable(value):
            return _BELOW_A_STATE_DICT
        if isinstance(value, DataLoader):
            return self._for_loader(value)
        if any(fields.package_of(base) in _PACKAGES_WITH_OWN_STATE for base in type(value).__mro__):
            return _SEARCH
        if isinstance(value, Sampler) or id(value) in self._samplers:
            return SAMPLER
        if isinstance(value, IterableDataset):
            return _STREAM
        if isinstance(value, Dataset) or callable(value):
            return DATA
        if not self._is_a_helper(value):
            return _SEARCH
        return parent if parent in (SAMPLER, _STREAM) and not is_map_style(value) else DATA

    def _for_loader(self, loader: DataLoader[Any]) -> Policy:
        self._samplers.update(map(id, (loader.sampler, loader.batch_sampler)))
        if type(loader).__iter__ is DataLoader.__iter__ and not isinstance(loader.dataset, IterableDataset):
            self._with_unused_state_dict.update(map(id, (loader.dataset, loader.sampler, loader.batch_sampler)))
        elif not hasattr(loader.dataset, "state_dict"):
            self._with_unused_state_dict.add(id(loader.dataset))
        is_user_loader = fields.is_user_defined(type(loader)) and not hasattr(loader, "state_dict")
        return _USER_LOADER if is_user_loader else _LOADER


class HookRules(DataRules):
    """For a callback or an algorithm, which may hold samplers, transforms and layers for later use."""

    def __init__(self, hook: Any, stops: Collection[int]) -> None:
        super().__init__(stops)
        self._hook = hook

    def _for_object(self, value: Any, parent: Policy) -> Policy | None:
        if value is self._hook:
            return DATA
        policy = super()._for_object(value, parent)
        return None if policy is None or policy.is_a_search else policy


def is_an_optimizer(value: Any) -> bool:
    """Whether it is an ``Optimizer``, or a wrapper that acts as one without deriving from it."""
    if isinstance(value, Optimizer):
        return True
    kind = type(value)
    return hasattr(kind, "step") and hasattr(kind, "zero_grad") and hasattr(value, "param_groups")


def is_map_style(value: Any) -> bool:
    """Whether it is a dataset whose samples are asked for by index."""
    return hasattr(type(value), "__getitem__") and not isinstance(value, IterableDataset) and not callable(value)


def _is_from_stdlib(value: Any) -> bool:
    return is_standard(str(type(value).__module__))


def _has_own_state(value: Any) -> bool:
    """Whether a data cursor advances it, by its ``state_dict`` or by reading. The cursor needs it as it was built."""
    has_state_dict = hasattr(type(value), "state_dict") and not isinstance(value, DataLoader | torch.nn.Module)
    return has_state_dict or isinstance(value, Iterator)
