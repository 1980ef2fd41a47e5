"""Optimizer state by parameter name, in the layout that Composer writes.

Composer's own way takes a dummy step on an optimizer without state, fails on a parameter that never had a
gradient, and drops the state of frozen ones.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from composer.core import State
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from composer_ft import parallel, ranks
from composer_ft.errors import SetupChangedError
from composer_ft.notices import some

_OUTSIDE = "<outside the model>"
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def bare_model(state: State) -> torch.nn.Module:
    return state.model.module if isinstance(state.model, DistributedDataParallel) else state.model


def saved_name(name: str) -> str:
    """A tensor's name without the wrappers of compiling, activation checkpointing and FSDP1."""
    return _WRAPPERS.sub("", name) if "_mod" in name else name


def parameter_names(state: State) -> list[str]:
    """With each name of a tied parameter."""
    return [saved_name(name) for name, _ in bare_model(state).named_parameters(remove_duplicate=False)]


def named_parameters(state: State) -> dict[str, torch.Tensor]:
    """The model's parameters under their checkpoint names, then any others that the optimizer holds."""
    named: dict[str, torch.Tensor] = {
        saved_name(name): parameter for name, parameter in bare_model(state).named_parameters()
    }
    inside = set(map(id, named.values()))
    outside = [parameter for parameter in optimized(state) if id(parameter) not in inside]
    return named | {f"{_OUTSIDE}.{number}": parameter for number, parameter in enumerate(outside)}


def outside_the_model(parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in parameters.items() if name.startswith(_OUTSIDE)}


def optimized(state: State) -> Iterator[torch.Tensor]:
    return (parameter for each in state.optimizers for parameter in parameters_of(each))


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def capture(state: State, parameters: dict[str, torch.Tensor] | None = None) -> dict[str, Any]:
    optimizer, parameters = state.optimizers[0], parameters or named_parameters(state)
    if not parallel.is_fsdp1(state):
        return {type(optimizer).__qualname__: _capture(parameters, optimizer)}
    # FSDP1 cuts tensors anywhere, and only torch can put their state into shape. Without state it would take a step.
    has_state = ranks.highest(state, bool(optimizer.state))
    saved = get_optimizer_state_dict(state.model, optimizer) if has_state else _capture(parameters, optimizer)
    return {type(optimizer).__qualname__: saved}


def capture_wrapped(state: State, parameters: dict[str, torch.Tensor]) -> dict[str, Any]:
    """What a wrapper such as SAM's leaves out of its ``state_dict``: the real optimizer, and its own count of steps."""
    members = vars(state.optimizers[0])
    inner = {name: _capture(parameters, value) for name, value in members.items() if isinstance(value, Optimizer)}
    counts = {name: value for name, value in members.items() if inner and type(value) is int and "step" in name}
    return {"optimizers": inner, "counts": counts}


def restore_wrapped(state: State, saved: dict[str, Any]) -> None:
    members = vars(state.optimizers[0])
    members.update(saved["counts"])
    for name, inner in saved["optimizers"].items():
        _restore_state(state, members[name], inner)


def _capture(parameters: dict[str, torch.Tensor], optimizer: Optimizer) -> dict[str, Any]:
    name_of = {id(parameter): name for name, parameter in parameters.items()}
    # Layer freezing takes parameters out of their groups but leaves their state, on which state_dict() fails.
    in_groups = set(map(id, parameters_of(optimizer)))
    left = [key for key in optimizer.state if isinstance(key, torch.Tensor) and id(key) not in in_groups]
    left_behind = {parameter: optimizer.state.pop(parameter) for parameter in left}
    try:
        saved = optimizer.state_dict()
    finally:
        optimizer.state.update(left_behind)

    indices = (index for group in saved["param_groups"] for index in group["params"])
    names = {index: name_of[id(parameter)] for index, parameter in zip(indices, parameters_of(optimizer), strict=True)}
    # Every parameter gets an entry, as Composer's load_path needs one for each.
    states: dict[str, Any] = {name: {} for name in names.values()}
    states.update({names.get(key, key): value for key, value in saved["state"].items()})
    states.update({name_of[id(key)]: value for key, value in left_behind.items() if id(key) in name_of})
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in saved["param_groups"]]
    return {**saved, "state": states, "param_groups": groups}


def missing_parameters(state: State, saved: dict[str, Any]) -> list[str]:
    parameters = named_parameters(state)
    return [name for group in saved["param_groups"] for name in group["params"] if name not in parameters]


def restore_groups(state: State, saved: dict[str, Any]) -> None:
    """Put the parameters into the saved groups: callbacks may have added or frozen some within the fit."""
    if missing := missing_parameters(state, saved):
        raise SetupChangedError(f"The saved optimizer has parameters that the script does not build: {some(missing)}.")
    optimizer, parameters = state.optimizers[0], named_parameters(state)
    del optimizer.param_groups[len(saved["param_groups"]) :]
    for number, group in enumerate(saved["param_groups"]):
        if number == len(optimizer.param_groups):
            optimizer.param_groups.append({})
        optimizer.param_groups[number].update(group, params=[parameters[name] for name in group["params"]])


def restore_state(state: State, saved: dict[str, Any]) -> None:
    """Load each parameter's state by its name, and leave the groups as they are."""
    optimizer = state.optimizers[0]
    if not parallel.is_fsdp1(state) or not any(saved["state"].values()):
        _restore_state(state, optimizer, saved)
        return
    settings = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    set_optimizer_state_dict(state.model, optimizer, saved)
    for group, values in zip(optimizer.param_groups, settings, strict=True):
        group.update(values)


def _restore_state(state: State, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    parameters = named_parameters(state)
    gone = set(missing_parameters(state, saved))
    states = {name: value for name, value in saved["state"].items() if name not in gone and value != {}}

    # load_state_dict casts each state for its parameter, but only within a group. So lend the others one.
    groups, in_groups = optimizer.param_groups, set(map(id, parameters_of(optimizer)))
    others = [parameters[name] for name in states if name in parameters and id(parameters[name]) not in in_groups]
    optimizer.param_groups = [*groups, {**groups[0], "params": others}] if others else groups
    optimizer.state.clear()
    try:
        name_of = {id(parameter): name for name, parameter in parameters.items()}
        index_of = {name_of[id(parameter)]: index for index, parameter in enumerate(parameters_of(optimizer))}
        by_index = {index_of.get(name, name): value for name, value in states.items()}
        optimizer.load_state_dict({**saved, "state": by_index, "param_groups": optimizer.state_dict()["param_groups"]})
    finally:
        optimizer.param_groups = groups
