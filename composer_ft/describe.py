"""Describe a fit's set-up in values that are the same at every start of the same script."""

import functools
import inspect
import types
from collections import Counter
from typing import Any

import composer
import numpy as np
import torch
from composer.core import State, Time
from composer.utils import dist
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from composer_ft import _composer
from composer_ft.changes import BITS, Setup
from composer_ft.clock import Clocked, epoch_length
from composer_ft.data.identity import dataset_of, describe_data
from composer_ft.first_sight import at_first_sight
from composer_ft.ledger import Groups
from composer_ft.rates import RATE_KEYS

_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
_NOT_ARGUMENTS = ("self", "optimizer", "last_epoch", "verbose")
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
    setup: Setup = {
        "seed": {"seed": state.rank_zero_seed},
        "world_size": {"world size": dist.get_world_size()},
        "optimizer": {"optimizer": type(optimizer).__name__},
        "lr": {},
        "scheduler": {"scheduler": ", ".join(map(describe_object, state.schedulers)) or None},
        "algorithms": {"algorithms": ", ".join(sorted(map(describe_object, state.algorithms))) or None},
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
            "dataset arguments": describe_object(dataset_of(state.dataloader), shallow=True),
            "torch": str(torch.__version__),
            "composer": composer.__version__,
            "numpy": np.__version__,
        },
    }
    for key, values in describe_data(state.dataloader, epoch_length(state)).items():
        setup.setdefault(key, {}).update(values)

    rate_is_derived = any(isinstance(scheduler, LambdaLR) for scheduler in state.schedulers)
    for number, group in enumerate(groups, start=1):
        suffix = f" (group {number})" if number > 1 else ""
        for name, value in group.items():
            if name not in RATE_KEYS:
                setup[BITS if name in _KERNEL_CHOICES else "optimizer"][name + suffix] = value
        if not rate_is_derived:
            setup["lr"]["learning rate" + suffix] = group.get("lr")
        if state.schedulers:
            setup["lr"]["base learning rate" + suffix] = group.get("initial_lr")

    if with_structure:
        setup["optimizer"]["tensors in each group"] = [len(group["params"]) for group in optimizer.param_groups]
        trainable = sum(parameter.numel() for parameter in state.model.parameters() if parameter.requires_grad)
        setup["trainable"]["trainable parameters"] = trainable
    return setup


@at_first_sight
def describe_object(value: Any, shallow: bool = False) -> str:
    """Name an object by its class and constructor arguments, or a function by the numbers in it."""
    return _describe(value, 1 if shallow else _MAX_DEPTH) or type(value).__name__


def _describe(value: Any, depth: int) -> str | None:
    """None stands for a value that may differ between two starts, such as a path."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, bool | int | float | Time):
        return str(value)
    if isinstance(value, str):
        return None if "/" in value else value
    if depth == 0 or isinstance(value, State | composer.Trainer | torch.nn.Module | torch.Tensor | np.ndarray | dict):
        return str(sorted(value.elements())) if isinstance(value, Counter) else None
    if isinstance(value, list | tuple):
        return f"[{_arguments(value[:_MAX_ITEMS], {}, depth)}]" if depth > 1 else None
    if isinstance(value, Clocked):
        return f"over_{value.span}({describe_object(value.scheduler)})"
    if isinstance(value, functools.partial):
        return f"partial({_arguments([value.func, *value.args], value.keywords, depth)})"
    if isinstance(value, types.FunctionType):
        return f"{value.__name__}({_arguments(_numbers_in(value), {}, depth)})"
    if isinstance(value, LRScheduler) and (function := _composer.scheduler_function(value)) is not None:
        return describe_object(function)

    names = [name for name in _parameter_names(type(value)) if name not in _NOT_ARGUMENTS]
    attributes = getattr(value, "__dict__", {})
    keywords = {name: attributes[name] for name in names if name in attributes}
    if isinstance(value, LambdaLR):
        keywords["lr_lambda"] = value.lr_lambdas[0]
    elif isinstance(value, LRScheduler):
        keywords.update(_composer.scheduler_parts(value))
    return f"{type(value).__name__}({_arguments([], keywords, depth)})"


def _arguments(values: Any, keywords: dict[str, Any], depth: int) -> str:
    parts = [("", value) for value in values] + [(f"{name}=", value) for name, value in keywords.items()]
    return ", ".join(prefix + text for prefix, value in parts if (text := _describe(value, depth - 1)) is not None)


def _parameter_names(kind: type) -> list[str]:
    constructor = inspect.getattr_static(kind, "__init__")
    return list(inspect.signature(constructor).parameters) if inspect.isfunction(constructor) else []


def _numbers_in(function: types.FunctionType) -> list[int | float]:
    """The constants, defaults and outer variables of a function. Its bytecode would change with Python's version."""
    outer = inspect.getclosurevars(function)
    variables = {**outer.globals, **outer.nonlocals}
    candidates = [*function.__code__.co_consts, *(function.__defaults__ or ()), *map(variables.get, sorted(variables))]
    return [value for value in candidates if isinstance(value, int | float)]
