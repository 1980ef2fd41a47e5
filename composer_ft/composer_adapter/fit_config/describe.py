"""Describe a fit's set-up in values that are the same at every start of the same script."""

import functools
import inspect
import types
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import composer
import numpy as np
import torch
from composer.core import State, Time
from composer.utils import dist
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from composer_ft import _composer
from composer_ft.changes import BITS, Setup
from composer_ft.clock import Clocked, epoch_length, span_of
from composer_ft.data.finished import FinishedData
from composer_ft.data.held import outer_variables
from composer_ft.data.identity import dataset_of, describe_data
from composer_ft.first_sight import at_first_sight
from composer_ft.ledger import Groups
from composer_ft.rates import RATE_KEYS

_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
_NOT_ARGUMENTS = ("self", "optimizer", "last_epoch", "verbose")
_NO_SETTING = (str, PurePath, dict, State, composer.Trainer, torch.nn.Module, torch.Tensor, np.ndarray)
_MAX_DEPTH = 6
_MAX_ITEMS = 64


def describe_fit(state: State, groups: Groups, with_structure: bool) -> Setup:
    """Describe what ``state`` is about to train.

    Args:
        state: The trainer's state, after ``fit()`` has processed its arguments.
        groups: The optimizer's settings.
        with_structure: Whether to say which parameters train. Callbacks can change that within a fit,
            so it is unknown after a fit that was passed without its checkpoint.
    """
    optimizer = state.optimizers[0]
    assert state.dataloader is not None
    rate_is_derived = any(isinstance(scheduler, LambdaLR) for scheduler in state.schedulers)
    setup: Setup = {
        "seed": {"seed": state.rank_zero_seed},
        "world_size": {"world size": dist.get_world_size()},
        "optimizer": {"optimizer": type(optimizer).__name__},
        "lr": describe_rates(groups, bool(state.schedulers), not rate_is_derived),
        "scheduler": _describe_all("scheduler", state.schedulers),
        "algorithms": _describe_all("algorithms", sorted(state.algorithms, key=lambda each: type(each).__name__)),
        "trainable": {},
        BITS: {
            "microbatch size": "auto" if state.auto_microbatching else state.device_train_microbatch_size,
            "precision": state.precision.value,
            "device": torch.cuda.get_device_name() if state.device.name == "gpu" else state.device.name,
            "threads": torch.get_num_threads() if state.device.name == "cpu" else None,
            "evaluators": [
                f"{evaluator.label} every {_composer.interval_of(evaluator.eval_interval) or 'so often'}"
                for evaluator in state.evaluators
            ],
            # A changed argument may mean other data, or only another cache size.
            **{f"dataset{path}": text for path, text in _dataset_arguments(dataset_of(state.dataloader)).items()},
            "torch": str(torch.__version__),
            "composer": composer.__version__,
            "numpy": np.__version__,
        },
    }
    for key, values in describe_data(state.dataloader, epoch_length(state)).items():
        setup.setdefault(key, {}).update(values)

    for suffix, group in _labelled(groups):
        for name, value in group.items():
            if name not in RATE_KEYS:
                setup[BITS if name in _KERNEL_CHOICES else "optimizer"][name + suffix] = value

    if isinstance(state.dataloader, FinishedData):
        return {key: setup[key] for key in ("seed", "optimizer", "lr")}
    if with_structure:
        setup["optimizer"]["tensors in each group"] = [len(group["params"]) for group in optimizer.param_groups]
        trainable = sum(parameter.numel() for parameter in state.model.parameters() if parameter.requires_grad)
        setup["trainable"]["trainable parameters"] = trainable
    return setup


def describe_rates(groups: Groups, with_base: bool, with_first: bool) -> dict[str, Any]:
    labels = {"initial_lr": "base learning rate"} if with_base else {}
    labels |= {"lr": "learning rate"} if with_first else {}
    return {label + suffix: group.get(key) for suffix, group in _labelled(groups) for key, label in labels.items()}


def _labelled(groups: Groups) -> list[tuple[str, dict[str, Any]]]:
    return [(f" (group {number})" if number > 1 else "", group) for number, group in enumerate(groups, start=1)]


def _describe_all(label: str, values: Sequence[Any]) -> dict[str, Any]:
    """One label for each argument, so that an argument which a library adds later is no change."""
    described = [describe_object(value) for value in values]
    setup: dict[str, Any] = {label: ", ".join(each[""] for each in described) or None}
    for number, each in enumerate(described, start=1):
        owner = each[""] + (f" (no. {number})" if len(described) > 1 else "")
        setup |= {f"{owner} {path[1:]}": text for path, text in each.items() if path}
    return setup


@at_first_sight
def describe_object(value: Any) -> dict[str, str]:
    """An object's name under the key ``""``, and its constructor's arguments by their paths."""
    described = {"": type(value).__name__} | _describe(value, _MAX_DEPTH)
    return described | {"": f"over_{span}({described['']})"} if (span := span_of(value)) else described


@at_first_sight
def _dataset_arguments(dataset: Any) -> dict[str, str]:
    arguments = {
        name: PurePath(value).name if isinstance(value, str | PurePath) else value
        for name, value in _arguments_of(dataset).items()
    }
    return {f".{name}": text for name, value in arguments.items() if (text := _plain(value)) is not None}


def _plain(value: Any) -> str | None:
    """A simple value as text. None for any other, and for a path, which may differ between two starts."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, bool | int | float | Time):
        return str(value)
    return value if isinstance(value, str) and "/" not in value else None


def _describe(value: Any, depth: int) -> dict[str, str]:
    if (text := _plain(value)) is not None:
        return {"": text}
    if isinstance(value, Counter):
        return _describe(sorted(value.elements()), depth)
    if depth == 0 or isinstance(value, _NO_SETTING):
        return {}
    if isinstance(value, LRScheduler) and (function := _composer.scheduler_function(value)) is not None:
        return describe_object(function)
    if isinstance(value, Clocked):
        inner = describe_object(value.scheduler)
        return inner | {"": f"over_{value.span}({inner['']})"}
    if isinstance(value, types.FunctionType):
        return {"": value.__name__, ".numbers": ", ".join(str(_plain(each)) for each in _numbers_in(value))}

    if isinstance(value, list | tuple):
        items = [_describe(item, depth - 1) for item in value[:_MAX_ITEMS]]
        inside = {f".{index}{path}": text for index, item in enumerate(items) for path, text in item.items() if path}
        return {"": f"[{', '.join(item.get('', '?') for item in items)}]"} | inside
    parts = {name: _describe(part, depth - 1) for name, part in _arguments_of(value).items()}
    return {"": type(value).__name__} | {
        f".{name}{path}": text for name, part in parts.items() for path, text in part.items()
    }


def _arguments_of(value: Any) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    constructor, attributes = inspect.getattr_static(type(value), "__init__"), getattr(value, "__dict__", {})
    names = inspect.signature(constructor).parameters if inspect.isfunction(constructor) else {}
    arguments = {name: attributes[name] for name in names if name in attributes and name not in _NOT_ARGUMENTS}
    if isinstance(value, LambdaLR):
        return arguments | {"lr_lambda": value.lr_lambdas[0]}
    return arguments | (_composer.scheduler_parts(value) if isinstance(value, LRScheduler) else {})


def _numbers_in(function: types.FunctionType) -> list[int | float]:
    """The constants, defaults and outer variables of a function. Its bytecode would change with Python's version."""
    code, variables = function.__code__, outer_variables(function)
    candidates = [*code.co_consts, *(function.__defaults__ or ()), *map(variables.get, sorted(variables))]
    sequences = tuple if "append" in code.co_names else tuple | list  # A list that it appends to is a log.
    flat = (item for value in candidates for item in (value[:_MAX_ITEMS] if isinstance(value, sequences) else [value]))
    return [value for value in flat if isinstance(value, int | float)]
