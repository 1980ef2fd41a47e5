"""Build a curriculum's optimizer, with the groups of parameters that the file asks for."""

import copy
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.optim import Optimizer

from composer_ft.checkpoint.state.parameters import bare_model, saved_name
from composer_ft.curriculum.build import as_numbers, build, takes_argument
from composer_ft.curriculum.config.schema import Component
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.curriculum.config.values import one_or_many
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import unknown

_KEY = "param_groups"
_EXAMPLE = '[{match: ["*.bias", "*norm*"], weight_decay: 0}]'


def build_optimizer(
    source: Source, keys: Keys, component: Component, model: torch.nn.Module, notes: list[str] | None = None
) -> Optimizer:
    """The parameters that no group matches are the first group. Each of the others is in the first that matches it.

    ``notes`` gets a line for each pattern that matches nothing.
    """
    optimizer: Optimizer
    if not _has_groups(source, component):
        optimizer = build(source, keys, "optimizer", component, model.parameters())
        return optimizer
    arguments = component.arguments
    groups = _groups(source, (*keys, _KEY), arguments.pop(_KEY) or [], model, [] if notes is None else notes)
    settings = [set(group) - {"params"} for group in groups]
    optimizer = build(source, keys, "optimizer", Component.of(component.name, **arguments), groups)
    if wrong := set().union(*settings) - optimizer.defaults.keys():
        raise source.error((*keys, _KEY), unknown(f"setting of {component.name}", min(wrong), optimizer.defaults))
    return optimizer


def _has_groups(source: Source, component: Component) -> bool:
    """Whether the file groups the parameters. An optimizer of the user's may have an argument of that name itself."""
    return _KEY in component.arguments and not takes_argument(source, "optimizer", component, _KEY)


class BaseRates:
    """An optimizer's own learning rates, which a stage's ``lr`` replaces. A group of the file keeps its ratio."""

    def __init__(self, source: Source, component: Component, optimizer: Optimizer) -> None:
        self._own = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
        self._base = getattr(optimizer, "defaults", {}).get("lr")
        given = (component.arguments[_KEY] or []) if _has_groups(source, component) else []
        first = len(self._own) - len(given)
        self._with_a_ratio = {first + number for number, group in enumerate(given) if "lr" in group}

    def apply(self, optimizer: Optimizer, stage_lr: float | None) -> None:
        for number, (group, own) in enumerate(zip(optimizer.param_groups, self._own, strict=False)):
            lr = own if stage_lr is None else stage_lr
            if stage_lr is not None and number in self._with_a_ratio:
                lr = stage_lr * (own / self._base) if self._base else own
            if lr is not None or "lr" in group:
                # Copies, as a tensor is filled in place.
                group.update(lr=copy.deepcopy(lr), initial_lr=copy.deepcopy(lr))


def _groups(source: Source, keys: Keys, given: Any, model: torch.nn.Module, notes: list[str]) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not all(isinstance(group, dict) and group.get("match") for group in given):
        raise source.error(keys, f"takes a list of groups, each with the names to match, such as {_EXAMPLE}")
    names: dict[torch.nn.Parameter, list[str]] = {}
    for name, parameter in bare_model(model).named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(saved_name(name))
    examples = first_few((own[0] for own in names.values()), 3)
    groups = []
    for number, group in enumerate(given):
        patterns = [str(pattern) for pattern in one_or_many(group["match"])]
        matched = [p for p, own in names.items() if any(_matches(own, pattern) for pattern in patterns)]
        if not matched:
            earlier = " that an earlier group has not taken" if number else ""
            raise source.error((*keys, number, "match"), f"matches no parameter{earlier}. Names are like {examples}")
        idle = [pattern for pattern in patterns if not any(_matches(own, pattern) for own in names.values())]
        notes += (f"{source.place((*keys, number))}: {pattern!r} matches no parameter." for pattern in idle)
        if not any(parameter.requires_grad for parameter in matched):
            notes.append(f"{source.place((*keys, number))}: all of its parameters are frozen.")
        settings = as_numbers({key: value for key, value in group.items() if key != "match"})
        for key, value in settings.items():
            if key in ("lr", "weight_decay") and not (isinstance(value, int | float) and value >= 0):
                raise source.error((*keys, number, key), f"must be a number of 0 or more, not {value!r}")
        groups.append({**settings, "params": matched})
        for parameter in matched:
            del names[parameter]
    return [{"params": list(names)}, *groups] if names else groups


def _matches(names: list[str], pattern: str) -> bool:
    """Case does not count, as one model's ``norm`` is another's ``LayerNorm``."""
    return any(fnmatchcase(name.lower(), pattern.lower()) for name in names)
