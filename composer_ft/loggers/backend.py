"""What it takes to keep one logger's run going.

Composer logs a batch's loss under the step at which the batch began, and an evaluation under the step that it follows.
So a checkpoint of batch N lies in the middle of step N: what is later is void, and what step N holds already must
not come again.
"""

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from composer_ft._composer import loggers as insides
from composer_ft.checkpoint.files import Files

FIT_KEY, GOODPUT_KEY = "composer_ft/fit", "composer_ft/goodput"
"""The first values of each batch."""
CLOCK_KEY = "time/batch"
"""Composer logs it before each batch. Users' own keys may have steps of any kind."""


class Outcome(enum.Enum):
    FINISHED = enum.auto()
    STOPPED = enum.auto()
    FAILED = enum.auto()


@dataclass(frozen=True)
class Setting:
    run_name: str
    files: Files
    has_checkpoints: bool
    is_taken_over: bool
    """Whether the checkpoints are Composer's own, so that logs at the usual place are this run's."""


class Backend:
    sends_late = False
    """Whether a restart may have to send values of steps that it does not train."""

    def __init__(self, logger: Any, note: dict[str, Any], setting: Setting) -> None:
        """Runs before the logger's ``init``. ``note`` is what earlier starts have left, to be edited for later ones."""
        self.logger, self.note, self.setting = logger, note, setting
        self.goes_on = False
        """Whether an earlier start may have logged to the same place."""
        self.logged: set[tuple[str, int | None]] = set()
        """Keys with steps that the back end holds, and must not get again."""
        self.has_logged = False
        self._replaced: list[str] = []

    def opened(self) -> None:
        """The logger's ``init`` has run."""

    def go_back(self, step: int | None) -> None:
        """Values are about to come from the checkpoint of batch ``step`` on, or from the very beginning."""

    def steps_repeat(self) -> None:
        """A fit has reset the clock, so a step no longer tells whether a value is known."""
        self.logged.clear()

    def begin_step(self, step: int) -> None:
        pass

    def log(self, metrics: dict[str, Any], step: int | None) -> None:
        if self.logged:
            metrics = {key: value for key, value in metrics.items() if (key, step) not in self.logged}
        if metrics:
            self.send(metrics, step)

    def send(self, metrics: dict[str, Any], step: int | None) -> None:
        self.stock("log_metrics")(metrics, step)
        self.has_logged = True

    def flush(self) -> None:
        """Put all values so far beyond the reach of a kill."""

    def fit_returned(self) -> None:
        """A call of ``fit()`` has returned, and nothing later is recorded."""

    def end(self, outcome: Outcome, has_say: bool) -> None:
        """The trainer is closing. A start that only evaluated, or was refused, has no say in how the run stands."""

    def stock(self, name: str) -> Any:
        return insides.stock(self.logger, name)

    def replace(self, name: str, method: Callable[..., Any]) -> None:
        vars(self.logger)[name] = method
        self._replaced.append(name)

    def release(self) -> None:
        for name in self._replaced:
            vars(self.logger).pop(name, None)

    def claim_number(self, place: str, is_taken: Callable[[int], bool]) -> int:
        """Which of the numbered variants of ``place`` is this run's. A new run takes the first that is free."""
        self.goes_on = self.note.get("place") == place or self.setting.is_taken_over
        if self.note.get("place") != place:
            number = 1 if self.goes_on else next(each for each in count(1) if not is_taken(each))
            self.note.update(place=place, number=number)
        return int(self.note["number"])


class OrderedBackend(Backend):
    """One that keeps values in the order in which they came, so that step N can be made up exactly.

    A key can rightly have two values in a step: from the end of an epoch, and from the next batch.
    """

    def __init__(self, logger: Any, note: dict[str, Any], setting: Setting) -> None:
        super().__init__(logger, note, setting)
        self._step: int | None = None
        self._expected, self._within_the_batch = Counter[str](), Counter[str]()

    def expect_again(self, step: int | None, keys: Sequence[str]) -> None:
        """``keys`` are those that the back end holds at ``step``, oldest first."""
        batch_began = keys.index(FIT_KEY) if FIT_KEY in keys else len(keys)
        self._step = step
        self._expected, self._within_the_batch = Counter(keys[:batch_began]), Counter(keys[batch_began:])

    def begin_step(self, step: int) -> None:
        if self._expected or self._within_the_batch:
            self._expected, self._within_the_batch = self._within_the_batch, Counter()

    def log(self, metrics: dict[str, Any], step: int | None) -> None:
        if self._expected and step == self._step:
            known = {key for key in metrics if key in self._expected}
            self._expected -= Counter(known)
            metrics = {key: value for key, value in metrics.items() if key not in known}
        super().log(metrics, step)
