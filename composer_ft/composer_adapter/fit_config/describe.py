"""Describe a fit's configuration in values that are the same in every attempt of the same script."""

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

from composer_ft.composer_adapter.clock import Clocked, epoch_length, span_of
from composer_ft.composer_adapter.fit_config.setting_text import is_about_the_process, is_accidental
from composer_ft.composer_adapter.fit_config.settings import group_suffix
from composer_ft.composer_adapter.internals.timing import interval_of, scheduler_function
from composer_ft.composer_adapter.internals.trainer import ComposerTrainer
from composer_ft.composer_adapter.learning_rates import KERNEL_CHOICES, LEARNING_RATE_KEYS, names_parameters
from composer_ft.data.cursors.finished import FinishedData
from composer_ft.data.identity import dataset_of, describe_data
from composer_ft.ledger.config_diff import BITWISE, DATASET_ARGUMENT, OF_ALL_RANKS, Config
from composer_ft.ledger.records import Groups
from composer_ft.objects.fields import count_of
from composer_ft.objects.walk import outer_variables
from composer_ft.torch_utils.determinism import gpu_settings
from composer_ft.torch_utils.internals.distributed import sizes_under_fsdp1
from composer_ft.torch_utils.internals.optim import scheduler_parts
from composer_ft.utils.caching import cache_by_identity

_NOT_ARGUMENTS = ("self", "optimizer", "last_epoch", "verbose")
_NO_SETTING = (str, PurePath, dict, State, ComposerTrainer, torch.nn.Module, torch.Tensor, np.ndarray)
_MAX_DEPTH = 6
_MAX_ITEMS = 64


def describe_fit(state: State, groups: Groups, with_structure: bool) -> Config:
    """Describe what ``state`` is about to train.

    Args:
        state: The trainer's state, after ``fit()`` has processed its arguments.
        groups: The optimizer's settings.
        with_structure: Whether to say which parameters train. Callbacks can change that within a fit,
            so it is unknown after a fit that was passed without its checkpoint.
    """
    loader = state.dataloader
    assert loader is not None
    is_finished = isinstance(loader, FinishedData)
    config = describe_without_data(state, groups, with_structure and not is_finished)
    if is_finished:
        return {key: config[key] for key in ("seed", "optimizer", "lr")}
    # A changed argument may mean other data, or only another cache size.
    config[BITWISE] |= _dataset_arguments(dataset_of(loader))
    for key, values in describe_data(loader, epoch_length(state)).items():
        config.setdefault(key, {}).update(values)
    return config


def describe_without_data(state: State, groups: Groups, with_structure: bool) -> Config:
    """As ``describe_fit``, for a trainer that may have no loader yet."""
    optimizer = state.optimizers[0]
    lr_is_derived = any(isinstance(scheduler, LambdaLR) for scheduler in state.schedulers)
    config: Config = {
        "seed": {"seed": state.rank_zero_seed},
        "world_size": {"world size": dist.get_world_size()},
        "optimizer": {"optimizer": type(optimizer).__name__},
        "lr": describe_learning_rates(groups, bool(state.schedulers), not lr_is_derived),
        "scheduler": _describe_all("scheduler", state.schedulers),
        "algorithms": _describe_all("algorithms", sorted(state.algorithms, key=lambda item: type(item).__name__)),
        "trainable": {},
        BITWISE: {
            "microbatch size": "auto" if state.auto_microbatching else state.device_train_microbatch_size,
            "precision": state.precision.value,
            "device": torch.cuda.get_device_name() if state.device.name == "gpu" else state.device.name,
            **(gpu_settings() if state.device.name == "gpu" else {}),
            "threads": torch.get_num_threads() if state.device.name == "cpu" else None,
            "evaluators": [
                f"{evaluator.label} every {interval_of(evaluator.eval_interval) or 'so often'}"
                for evaluator in state.evaluators
            ],
            "torch": str(torch.__version__),
            "composer": composer.__version__,
            "numpy": np.__version__,
        },
    }
    for index, group in enumerate(groups):
        for name, value in group.items():
            is_of_this_attempt = is_accidental(value) or is_about_the_process(name, value)
            if name not in LEARNING_RATE_KEYS and not names_parameters(name) and not is_of_this_attempt:
                config[BITWISE if name in KERNEL_CHOICES else "optimizer"][name + group_suffix(index)] = value

    if with_structure:
        config["optimizer"]["tensors in each group"] = [len(group["params"]) for group in optimizer.param_groups]
        sizes = {} if state.fsdp_config is None else sizes_under_fsdp1(state.model)
        trainable = sum(sizes.get(id(p), count_of(p)) for p in state.model.parameters() if p.requires_grad)
        suffixes = [OF_ALL_RANKS] if sizes else ["", OF_ALL_RANKS]
        config["trainable"] = {f"trainable parameters{suffix}": trainable for suffix in suffixes}
    return config


def describe_learning_rates(groups: Groups, with_base: bool, with_first: bool) -> dict[str, Any]:
    """Label each group's base learning rate, its first one, or both."""
    labels = {"initial_lr": "base learning rate"} if with_base else {}
    labels |= {"lr": "learning rate"} if with_first else {}
    return {labels[key] + group_suffix(index): group.get(key) for index, group in enumerate(groups) for key in labels}


def _describe_all(label: str, values: Sequence[Any]) -> dict[str, Any]:
    """Describe objects with one label for each argument, so that an argument which a library adds is no change."""
    described = [describe_object(value) for value in values]
    names = [arguments[""] for arguments in described]
    config: dict[str, Any] = {label: ", ".join(names) or None}
    for title, arguments in zip(_titles(names), described, strict=True):
        config |= {f"{title} {path[1:]}": text for path, text in arguments.items() if path}
    return config


def scheduler_titles(schedulers: Sequence[LRScheduler]) -> list[str]:
    """The prefix of each scheduler's labels."""
    return _titles([_name_of(scheduler_function(scheduler) or scheduler) for scheduler in schedulers])


def _name_of(scheduler: Any) -> str:
    if isinstance(scheduler, Clocked):
        return f"over_{scheduler.span}({_name_of(scheduler.scheduler)})"
    return scheduler.__name__ if isinstance(scheduler, types.FunctionType) else type(scheduler).__name__


def _titles(names: Sequence[str]) -> list[str]:
    return [f"{name} (no. {number})" if len(names) > 1 else name for number, name in enumerate(names, start=1)]


@cache_by_identity
def describe_object(value: Any) -> dict[str, str]:
    """An object's name under the key ``""``, and its constructor's arguments by their paths."""
    described = {"": type(value).__name__} | _describe(value, _MAX_DEPTH)
    return described | {"": f"over_{span}({described['']})"} if (span := span_of(value)) else described


@cache_by_identity
def _dataset_arguments(dataset: Any) -> dict[str, str]:
    arguments = {
        name: PurePath(value).name if isinstance(value, str | PurePath) else value
        for name, value in _arguments_of(dataset).items()
    }
    return {DATASET_ARGUMENT + name: text for name, value in arguments.items() if (text := _plain(value)) is not None}


def _plain(value: Any) -> str | None:
    """A simple value as text. None for any other, and for a path, which may differ between two attempts."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, bool | int | float | Time):
        return str(value)
    return value if isinstance(value, str) and "/" not in value else None


def _describe(value: Any, depth: int) -> dict[str, str]:
    """Describe a value as texts by path. Its own text has the path ``""``."""
    if (text := _plain(value)) is not None:
        return {"": text}
    if isinstance(value, Counter):
        return _describe(sorted(value.elements()), depth)
    if depth == 0 or isinstance(value, _NO_SETTING):
        return {}
    if isinstance(value, LRScheduler) and (function := scheduler_function(value)) is not None:
        return describe_object(function)
    if isinstance(value, Clocked):
        inner = describe_object(value.scheduler)
        return inner | {"": f"over_{value.span}({inner['']})"}
    if isinstance(value, types.FunctionType):
        return {"": value.__name__, ".numbers": ", ".join(str(_plain(number)) for number in _numbers_in(value))}

    if isinstance(value, list | tuple):
        items = [_describe(item, depth - 1) for item in value[:_MAX_ITEMS]]
        inside = {f".{index}{path}": text for index, item in enumerate(items) for path, text in item.items() if path}
        return {"": f"[{', '.join(item.get('', '?') for item in items)}]"} | inside
    parts = {name: _describe(part, depth - 1) for name, part in _arguments_of(value).items()}
    return {"": type(value).__name__} | {
        f".{name}{path}": text for name, part in parts.items() for path, text in part.items()
    }


def _arguments_of(value: Any) -> dict[str, Any]:
    """The constructor's arguments that an object keeps in attributes of the same name."""
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    constructor = inspect.getattr_static(type(value), "__init__")
    attributes = getattr(value, "__dict__", {})
    names = inspect.signature(constructor).parameters if inspect.isfunction(constructor) else {}
    arguments = {name: attributes[name] for name in names if name in attributes and name not in _NOT_ARGUMENTS}
    if isinstance(value, LambdaLR):
        return arguments | {"lr_lambda": value.lr_lambdas[0]}
    return arguments | (scheduler_parts(value) if isinstance(value, LRScheduler) else {})


def _numbers_in(function: types.FunctionType) -> list[int | float]:
    """The constants, defaults and outer variables of a function. Its bytecode would change with Python's version."""
    code = function.__code__
    variables = outer_variables(function)
    candidates = [*code.co_consts, *(function.__defaults__ or ()), *map(variables.get, sorted(variables))]
    sequences = tuple if "append" in code.co_names else tuple | list  # A list that it appends to is a log.
    flat = (item for value in candidates for item in (value[:_MAX_ITEMS] if isinstance(value, sequences) else [value]))
    return [value for value in flat if isinstance(value, int | float)]
