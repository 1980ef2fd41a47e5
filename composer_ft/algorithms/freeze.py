"""Freeze parameters by name."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from composer.core import Algorithm, Event, State, Time
from composer.loggers import Logger

from composer_ft import parallel
from composer_ft.algorithms.moments import has_come, moment
from composer_ft.checkpoint.optimizer import bare_model, saved_name


class Freeze(Algorithm):
    """Keeps parameters from training within each fit, for good or until a set time.

    Example:
        >>> Freeze(["*.wte.*", "*.wpe.*"])
        >>> over_fit(Freeze({"*.fc.*": "0ba", "*.layer4.*": "0.25dur", "*": "0.5dur"}))  # gradual unfreezing

    Args:
        patterns: Shell patterns for the parameters' names. In a mapping, each has the time at which it thaws, or
            None for never. The first pattern that matches a parameter decides.
    """

    def __init__(self, patterns: str | Iterable[str] | Mapping[str, int | str | Time | None]) -> None:
        if not isinstance(patterns, Mapping):
            is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
            patterns = dict.fromkeys(patterns if is_many else [str(patterns)])
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(f"Freeze takes one or more patterns, such as '*.embedding.*', not {patterns!r}.")
        self._thaws_at = {each: None if at is None else moment(at, each) for each, at in patterns.items()}
        # As text, so that a restart can tell whether they have changed.
        self.patterns = ", ".join(f"{each} until {at or 'the end'}" for each, at in self._thaws_at.items())
        self._active: list[str] = []
        self._frozen: list[str] = []
        """Only these are thawed again, so what the model itself freezes stays frozen."""

    def state_dict(self) -> dict[str, Any]:
        return {"active": self._active, "frozen": self._frozen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._active, self._frozen = state["active"], state["frozen"]

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.FIT_START, Event.BATCH_START, Event.FIT_END)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.FIT_START:
            self.check(bare_model(state))
            self._set(self._active, state)  # Composer's own checkpoints do not say what is frozen.
            return
        active = [each for each, at in self._thaws_at.items() if at is None or not has_come(at, state)]
        active = [] if event is Event.FIT_END else active
        if active != self._active:
            self._set(active, state)

    def check(self, model: torch.nn.Module) -> None:
        """Raise a ``ValueError`` if a pattern matches nothing, or if nothing would be left to train."""
        named = _named(model)
        for pattern in self._thaws_at:
            if not any(fnmatchcase(name, pattern) for name, _ in named):
                parts = {part for name, _ in named for part in name.split(".")}
                near = difflib.get_close_matches(pattern.strip("*."), parts, n=1)
                hint = f"Did you mean '*.{near[0]}.*'? " if near else ""
                raise ValueError(f"{pattern!r} matches no parameter. {hint}Names look like {named[0][0]!r}.")
        at_first = [each for each, at in self._thaws_at.items() if at is None or at.value > 0]
        frozen = {id(each) for name, each in named if self._pattern_of(name) in at_first}
        if all(id(each) in frozen or not (each.requires_grad or name in self._frozen) for name, each in named):
            raise ValueError(f"Freezing {self.patterns} leaves no parameter to train.")

    def _set(self, active: list[str], state: State) -> None:
        """Together with any other ``Freeze``, so that a parameter thaws only once none wants it frozen."""
        parallel.reshard(state)
        self._active, named = active, _named(bare_model(state))
        everyone = [each for each in state.algorithms if isinstance(each, Freeze)]
        before = {name for each in everyone for name in each._frozen}
        for name, parameter in named:
            parameter.requires_grad_(parameter.requires_grad or name in before)
        trainable = [name for name, parameter in named if parameter.requires_grad]
        for each in everyone:
            each._frozen = [name for name in trainable if each._pattern_of(name) in each._active]
        wanted = {name for each in everyone for name in each._frozen}
        for name, parameter in named:
            parameter.requires_grad_(parameter.requires_grad and name not in wanted)

    def _pattern_of(self, name: str) -> str | None:
        return next((pattern for pattern in self._thaws_at if fnmatchcase(name, pattern)), None)


def _named(model: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    return [(saved_name(name), each) for name, each in model.named_parameters(remove_duplicate=False)]
