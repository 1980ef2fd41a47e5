"""Tell the settings of optimizers and schedulers from the values that training moves, by watching both.

A counter looks like a setting. But a replayed script skips the training that moved it, so it must not be compared.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from composer.core import State
from torch.optim import Optimizer

from composer_ft.composer_adapter.clock import Clocked
from composer_ft.composer_adapter.fit_config.describe import scheduler_titles
from composer_ft.composer_adapter.fit_config.setting_text import is_computed
from composer_ft.composer_adapter.fit_config.settings import Settings, optimizer_settings, scheduler_settings
from composer_ft.composer_adapter.internals.timing import scheduler_function
from composer_ft.ledger.config_diff import ATTRIBUTE, Config
from composer_ft.utils.caching import cache_by_identity

_OWN_ARGUMENT = re.compile(r"\w+\.\w+")


class _History:
    """What is known of one object. It outlives a trainer, as a script may hand the object to another."""

    def __init__(self, now: Settings) -> None:
        self.first = now
        self.moved: set[str] = set()
        """The labels of the values that have changed within a fit."""
        self._is_in_a_fit = False
        self._before_the_fit = now

    def prepare_fit(self, now: Settings) -> None:
        self.end_fit(lambda: now)  # The last fit is still open if it has raised.
        self._before_the_fit = now

    def begin_fit(self) -> None:
        self._is_in_a_fit = True

    def note_moves(self, read: Callable[[], Settings]) -> None:
        if self._is_in_a_fit:
            self.moved |= {label for label, _ in self._before_the_fit.items() ^ read().items()}

    def end_fit(self, read: Callable[[], Settings]) -> None:
        self.note_moves(read)
        self._is_in_a_fit = False


@cache_by_identity
def _history(subject: Any, now: Settings) -> _History:
    return _History(now)


@dataclass(frozen=True)
class _Watched:
    """An optimizer or a scheduler of the present fit."""

    key: str
    """Its key in ``allow_changes``."""
    prefix: str
    subject: Any
    read: Callable[[], Settings]
    history: _History


class SettingWatch:
    """Follows the optimizer and the schedulers of one trainer from fit to fit."""

    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._is_first_fit = True

    def describe(self, state: State, is_first_fit: bool, weights_are_stale: bool) -> Config:
        """The settings of the fit that ``state`` is about to train.

        Args:
            state: The trainer's state.
            is_first_fit: Whether nothing can have been trained, so that each value counts as it was first seen.
            weights_are_stale: Whether what an optimizer has computed from the weights may differ from the first pass.
        """
        self._watched = []
        self._is_first_fit = is_first_fit
        config: Config = {"optimizer": {}, "scheduler": {}}
        for optimizer in state.optimizers[:1]:
            settings = self._watch("optimizer", "", optimizer, optimizer_settings)
            config["optimizer"] = {
                label: text
                for label, text in settings.items()
                if not (weights_are_stale and label.endswith(ATTRIBUTE) and is_computed(text))
            }
        for title, scheduler in zip(scheduler_titles(state.schedulers), state.schedulers, strict=True):
            function = scheduler_function(scheduler)
            subject = function.scheduler if isinstance(function, Clocked) else function or scheduler
            config["scheduler"] |= self._watch("scheduler", title, subject, scheduler_settings)
        return config

    def begin(self) -> None:
        """Begin a fit. From the last ``describe`` on, whatever changes is the work of training or of a checkpoint."""
        for watched in self._watched:
            watched.history.begin_fit()

    def end(self) -> None:
        """End a fit. From here on, whatever changes is an edit by the script."""
        for watched in self._watched:
            watched.history.end_fit(watched.read)

    def without_moved(self, config: Config) -> Config:
        """Return ``config`` without the values that training has moved, and that are therefore no settings."""
        kept = dict(config)
        for watched in self._watched:
            history = watched.history
            history.note_moves(watched.read)
            moved = {watched.prefix + label for label in history.moved if not self._still_counts(watched, label)}
            if moved and watched.key in kept:
                kept[watched.key] = {label: value for label, value in kept[watched.key].items() if label not in moved}
        return kept

    def _still_counts(self, watched: _Watched, label: str) -> bool:
        """Whether it is a plain argument of the run's first optimizer, whose first value no training has touched."""
        is_plain = not watched.history.first.get(label, "[").startswith(("[", "{"))
        is_argument = isinstance(watched.subject, Optimizer) and _OWN_ARGUMENT.fullmatch(label) is not None
        return self._is_first_fit and is_plain and is_argument

    def _watch(self, key: str, prefix: str, subject: Any, read: Callable[[Any], Settings]) -> Settings:
        now = read(subject)
        history = _history(subject, now=now)
        history.prepare_fit(now)
        self._watched.append(_Watched(key, prefix, subject, functools.partial(read, subject), history))
        settings = {label: text for label, text in now.items() if label not in history.moved}
        if self._is_first_fit:
            settings |= {label: text for label, text in history.first.items() if label in history.moved}
        return {prefix + label: text for label, text in settings.items()}
