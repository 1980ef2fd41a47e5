"""Read and set the optimizer's settings, and bring schedulers to a recorded step."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from composer.core import State
from torch.optim import Optimizer

from composer_ft import _composer
from composer_ft.ledger import Groups

RATE_KEYS = ("lr", "initial_lr")
_NOT_A_SETTING = object()


def settings_of(groups: Iterable[Mapping[str, Any]]) -> Groups:
    settings = [{key: _as_json(value) for key, value in group.items() if "param" not in key} for group in groups]
    return [{key: value for key, value in group.items() if value is not _NOT_A_SETTING} for group in settings]


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return value.item()
    if isinstance(value, tuple | list):
        items = [_as_json(item) for item in value]
        return _NOT_A_SETTING if any(item is _NOT_A_SETTING for item in items) else items
    return value if value is None or isinstance(value, bool | int | float | str) else _NOT_A_SETTING


def apply_settings(optimizer: Optimizer, settings: Groups) -> None:
    """Set the values that differ, in the types that the optimizer uses."""
    for group, wanted in zip(optimizer.param_groups, settings, strict=False):
        for key, value in wanted.items():
            present = group.get(key, _NOT_A_SETTING)
            if _as_json(present) == value:
                continue
            if isinstance(present, torch.Tensor):
                present.fill_(value)
            else:
                group[key] = tuple(value) if isinstance(present, tuple) else value


def with_edits(settings: Groups, before: Groups, after: Groups, keep: Sequence[str] = ()) -> Groups:
    """``settings``, plus whatever was edited between ``before`` and ``after`` outside the keys to ``keep``."""
    edited = [dict(group) for group in settings]
    for group, old, new in zip(edited, before, after, strict=False):
        group.update({key: value for key, value in new.items() if key not in keep and old.get(key) != value})
    return edited


def advance_schedulers(state: State, steps: Sequence[int]) -> None:
    """Step native schedulers up to their recorded count. Composer's own read the clock and need no stepping."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)`")
        for position, scheduler in enumerate(state.schedulers):
            wanted = steps[min(position, len(steps) - 1)] if steps else scheduler.last_epoch
            if _composer.scheduler_function(scheduler) is not None:
                scheduler.last_epoch = wanted
            for _ in range(wanted - scheduler.last_epoch):
                scheduler.step()


def recompute_rates(state: State, starting_with: Callable[[Any], bool] = lambda function: True) -> None:
    """Set the rates that Composer's schedulers give now. Each overwrites those before it, as at every step."""
    started = False
    for scheduler in state.schedulers:
        function = _composer.scheduler_function(scheduler)
        started = started or (function is not None and starting_with(function))
        if started and function is not None:
            factor = scheduler.lr_lambdas[0](scheduler.last_epoch)
            apply_settings(scheduler.optimizer, [{"lr": float(base) * factor} for base in scheduler.base_lrs])
            _composer.refresh_last_lr(scheduler)
