"""Read and set an optimizer's learning rates and other settings, and bring schedulers to a recorded step."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from composer.core import State
from torch.optim import Optimizer

from composer_ft.composer_adapter.internals.timing import scheduler_function
from composer_ft.ledger.records import Groups
from composer_ft.torch_utils.internals.optim import refresh_last_lr
from composer_ft.utils import tree

LEARNING_RATE_KEYS = ("lr", "initial_lr")
SCHEDULED_KEYS = (*LEARNING_RATE_KEYS, "momentum", "betas")
"""What torch's schedulers set."""
PARAMETER_KEYS = ("params", "param_names")
KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
_NOT_A_SETTING = object()
_STEPPED_FIRST = r"Detected call of `lr_scheduler\.step\(\)`"


def learning_rate_of(group: Mapping[str, Any]) -> float | None:
    """A parameter group's learning rate, or None if the optimizer chooses its own."""
    lr = _as_json(group.get("lr"))
    return float(lr) if isinstance(lr, int | float) else None


def names_parameters(key: Any) -> bool:
    """Whether a group's key is one that older ledgers lack. Its value may be a setting, or a list of addresses."""
    return "param" in str(key)


def settings_of(groups: Iterable[Mapping[str, Any]]) -> Groups:
    """The values of parameter groups that JSON can hold."""
    settings = [{key: _as_json(value) for key, value in group.items() if key not in PARAMETER_KEYS} for group in groups]
    return [{key: value for key, value in group.items() if value is not _NOT_A_SETTING} for group in settings]


def copy_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a group with its lists and dicts, as a step may fill those in place. Tensors stay shared."""
    return {
        key: value if key in PARAMETER_KEYS else tree.mapped(value, lambda path, leaf: leaf)
        for key, value in group.items()
    }


def beyond_the_ledger(group: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a group, other than its learning rates, that a ledger may lack or hold in another type."""
    return {
        key: value
        for key, value in group.items()
        if key not in (*PARAMETER_KEYS, *LEARNING_RATE_KEYS)
        and (names_parameters(key) or isinstance(value, torch.Tensor) or _as_json(value) is _NOT_A_SETTING)
    }


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return value.item()
    if isinstance(value, tuple | list):
        items = [_as_json(item) for item in value]
        return _NOT_A_SETTING if any(item is _NOT_A_SETTING for item in items) else items
    return value if value is None or isinstance(value, bool | int | float | str) else _NOT_A_SETTING


def apply_settings(optimizer: Optimizer, settings: Groups) -> None:
    """Write ``settings`` into the optimizer's groups where they differ, in the types that the optimizer uses."""
    for group, wanted in zip(optimizer.param_groups, settings, strict=False):
        for key, value in wanted.items():
            present = group.get(key, _NOT_A_SETTING)
            if _as_json(present) == value:
                continue
            if isinstance(present, torch.Tensor) and present.numel() == 1 and isinstance(value, int | float):
                present.fill_(value)
            else:
                group[key] = tuple(value) if isinstance(present, tuple) else value


def with_edits(settings: Groups, before: Groups, after: Groups, keep: Collection[str] = ()) -> Groups:
    """``settings``, plus whatever was edited between ``before`` and ``after`` outside the keys to ``keep``."""
    edited = [dict(group) for group in settings]
    for group, old, new in zip(edited, before, after, strict=False):
        group.update({key: value for key, value in new.items() if key not in keep and old.get(key) != value})
    return edited


def advance_schedulers(state: State, steps: Sequence[int]) -> None:
    """Step native schedulers up to their recorded count. Composer's own read the clock and need no stepping."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _STEPPED_FIRST)
        for position, scheduler in enumerate(state.schedulers):
            wanted = steps[min(position, len(steps) - 1)] if steps else scheduler.last_epoch
            if scheduler_function(scheduler) is not None:
                scheduler.last_epoch = wanted
            for _ in range(wanted - scheduler.last_epoch):
                scheduler.step()


def step_schedulers(state: State) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _STEPPED_FIRST)
        for scheduler in state.schedulers:
            scheduler.step()


def factors(state: State) -> list[float]:
    """What Composer's schedulers give at the state's clock, without setting a learning rate."""
    compiled = (scheduler for scheduler in state.schedulers if scheduler_function(scheduler) is not None)
    return [scheduler.lr_lambdas[0](scheduler.last_epoch) for scheduler in compiled]


def recompute_learning_rates(state: State, starting_with: Callable[[Any], bool] = lambda function: True) -> None:
    """Set the learning rates that Composer's schedulers give now, from the first that ``starting_with`` accepts.

    Each scheduler overwrites those before it, as at every step.
    """
    started = False
    for scheduler in state.schedulers:
        function = scheduler_function(scheduler)
        started = started or (function is not None and starting_with(function))
        if started and function is not None:
            factor = scheduler.lr_lambdas[0](scheduler.last_epoch)
            apply_settings(scheduler.optimizer, [{"lr": float(base) * factor} for base in scheduler.base_lrs])
            refresh_last_lr(scheduler)
