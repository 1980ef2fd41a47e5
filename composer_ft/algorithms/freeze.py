"""Freeze parameters by name."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from composer.core import Algorithm, Event, State, Time
from composer.loggers import Logger

from composer_ft.algorithms.moments import has_come, moment
from composer_ft.checkpoint.state.parameters import bare_model, saved_name
from composer_ft.composer_adapter import parallel
from composer_ft.utils.parsing import closest


class Freeze(Algorithm):
    """Freezes parameters by name, for each whole fit or until a set time.

    At each fit's end it thaws what it has frozen. What the model itself freezes, such as LoRA's base, stays frozen.
    With several ``Freeze`` algorithms, a parameter trains only once none of them wants it frozen. Frozen parameters
    keep their optimizer state. Batch-norm statistics are not parameters, and still move.

    Args:
        patterns: Shell patterns for the parameters' names, as they are in a checkpoint. In a mapping, each has the time
            at which it thaws: a Composer time, a number of batches, or None for never. The first pattern that matches
            a name decides, and a tied parameter is frozen if any of its names is. It is an error if a pattern matches
            nothing, or if nothing is left to train.

    Example:
        >>> Freeze(["*.wte.*", "*.wpe.*"])
        >>> over_fit(Freeze({"*.fc.*": "0ba", "*.layer4.*": "0.25dur", "*": "0.5dur"}))  # gradual unfreezing
    """

    def __init__(self, patterns: str | Iterable[str] | Mapping[str, int | str | Time | None]) -> None:
        if not isinstance(patterns, Mapping):
            is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
            patterns = dict.fromkeys(patterns if is_many else [str(patterns)])
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(f"Freeze takes one or more patterns, such as '*.embedding.*', not {patterns!r}.")
        self._thaws_at = {pattern: None if at is None else moment(at, pattern) for pattern, at in patterns.items()}
        # As text, so that a restart can tell whether they have changed.
        self.patterns = ", ".join(f"{pattern} until {at or 'the end'}" for pattern, at in self._thaws_at.items())
        self._active: list[str] = []
        self._frozen: list[str] = []
        """Only these are thawed again, so what the model itself freezes stays frozen."""

    def state_dict(self) -> dict[str, Any]:
        return {"active": self._active, "frozen": self._frozen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._active = state["active"]
        self._frozen = state["frozen"]

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.FIT_START, Event.BATCH_START, Event.FIT_END)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.FIT_START:
            self.check(bare_model(state.model))
            self._set(self._active, state)  # Composer's own checkpoints do not say what is frozen.
            return
        active = [pattern for pattern, at in self._thaws_at.items() if at is None or not has_come(at, state)]
        active = [] if event is Event.FIT_END else active
        if active != self._active:
            self._set(active, state)

    def check(self, model: torch.nn.Module) -> None:
        """Raise a ``ValueError`` if a pattern matches nothing, or if nothing would be left to train.

        Args:
            model: The model whose parameters the patterns are meant for.
        """
        named = _named(model)
        for pattern in self._thaws_at:
            if not any(fnmatchcase(name, pattern) for name, _ in named):
                parts = {part for name, _ in named for part in name.split(".")}
                near = closest(pattern.strip("*."), parts)
                hint = f"Did you mean '*.{near}.*'? " if near else ""
                raise ValueError(f"{pattern!r} matches no parameter. {hint}Names look like {named[0][0]!r}.")
        at_first = [pattern for pattern, at in self._thaws_at.items() if at is None or at.value > 0]
        frozen = {id(parameter) for name, parameter in named if self._pattern_of(name) in at_first}
        trainable = {id(parameter) for name, parameter in named if parameter.requires_grad or name in self._frozen}
        if trainable <= frozen:
            raise ValueError(f"Freezing {self.patterns} leaves no parameter to train.")

    def _set(self, active: list[str], state: State) -> None:
        """Freeze by the ``active`` patterns, and by those of every other ``Freeze``, and thaw the rest."""
        parallel.reshard(state)
        self._active = active
        named = _named(bare_model(state.model))
        freezes = [algorithm for algorithm in state.algorithms if isinstance(algorithm, Freeze)]
        before = {name for freeze in freezes for name in freeze._frozen}
        for name, parameter in named:
            parameter.requires_grad_(parameter.requires_grad or name in before)
        trainable = [name for name, parameter in named if parameter.requires_grad]
        wanted = {name for freeze in freezes for name in freeze._claim(trainable)}
        for name, parameter in named:
            parameter.requires_grad_(parameter.requires_grad and name not in wanted)

    def _claim(self, trainable: list[str]) -> list[str]:
        """Note and return the names that this algorithm's active patterns freeze."""
        self._frozen = [name for name in trainable if self._pattern_of(name) in self._active]
        return self._frozen

    def _pattern_of(self, name: str) -> str | None:
        return next((pattern for pattern in self._thaws_at if fnmatchcase(name, pattern)), None)


def _named(model: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    return [(saved_name(name), parameter) for name, parameter in model.named_parameters(remove_duplicate=False)]
