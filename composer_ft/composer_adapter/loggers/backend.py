"""The base classes that keep one logger writing to the same run across restarts.

Composer logs a batch's loss under the step at which the batch began, and an evaluation under the step that it follows.
So a checkpoint of batch N lies in the middle of step N: later values are void, and those that step N already has must
not be logged again.
"""

import enum
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, filterfalse
from pathlib import Path
from typing import Any

from composer.core import State
from composer.loggers import Logger

from composer_ft.composer_adapter.internals import loggers
from composer_ft.storage.backend import Backend
from composer_ft.utils.logging import warn

FIT_KEY = "composer_ft/fit"
"""The first value that is logged in each batch."""
CLOCK_KEY = "time/batch"
"""Composer logs it before each batch. Users' own keys may have steps of any kind."""
ORIGINAL = "original"
"""In a copy of a folder, each entry has the entry of the original under this key."""


class Outcome(enum.Enum):
    """How an attempt ended."""

    FINISHED = enum.auto()
    STOPPED = enum.auto()
    FAILED = enum.auto()


@dataclass(frozen=True)
class RunContext:
    """What a ``LoggerBackend`` knows of the run and of its folder."""

    run_name: str
    backend: Backend
    is_restart: bool
    is_importing: bool
    """Whether the checkpoints are Composer's own, so that logs at the usual place are this run's."""


class LoggerBackend:
    """Patches one of Composer's loggers so that it resumes its run. It is built before the logger's ``init``."""

    sends_late = False
    """Whether a restart may have to send values of steps that it does not train."""
    reopens_after: tuple[type[Exception], ...] = ()
    """The errors after which the logger needs another ``init``."""

    def __init__(self, logger: Any, entry: dict[str, Any], context: RunContext) -> None:
        self.logger = logger
        self.entry = entry
        """Its entry in ``RunIds``: what earlier attempts have stored, to be edited for later ones."""
        self.context = context
        self.resumes = False
        """Whether an earlier attempt may have logged to the same place, and is not rolled back yet."""
        self.logged: set[tuple[str, int | None]] = set()
        """Keys with steps that the backend holds, and must not get again."""
        self.has_logged = False
        self.held: deque[tuple[dict[str, Any], int | None]] = deque()
        """Values with their steps that wait for ``send_held``."""
        self._replaced: list[str] = []
        self._has_claimed = False
        self.replace("init", self._init)

    @property
    def is_copy(self) -> bool:
        """Whether the folder is a copy, so that logs at the usual place may be the original's."""
        return ORIGINAL in self.entry

    def claim_once(self) -> None:
        if not self._has_claimed:
            self.claim()
            self._has_claimed = True

    def claim(self) -> None:
        """Choose the run's place and note it in ``entry``, as far as that goes before the logger's ``init``."""

    def open(self, init: Callable[[], None]) -> None:
        """Call ``init``, which is the logger's own. After an error, this is called again later."""
        init()

    def is_mistake(self, error: Exception) -> bool:
        """Whether this error of the library's own, raised by ``open``, means that the arguments are wrong."""
        return False

    def roll_back(self, step: int | None) -> None:
        """Prepare to resume from the checkpoint of batch ``step``, or from the very beginning if it is None."""

    def dismiss_rollback(self) -> None:
        """Note that what earlier attempts logged needs no further rollback."""
        self.resumes = False

    def steps_repeat(self) -> None:
        """Called once a fit has reset the clock, so that a step no longer tells whether a value is known."""
        self.logged.clear()

    def begin_step(self, step: int) -> None:
        """Called when a batch starts."""

    def log(self, metrics: dict[str, Any], step: int | None) -> None:
        if self.logged:
            metrics = {key: value for key, value in metrics.items() if (key, step) not in self.logged}
        if metrics:
            self.send(metrics, step)

    def send(self, metrics: dict[str, Any], step: int | None) -> None:
        loggers.original(self.logger, "log_metrics")(metrics, step)
        self.has_logged = True

    def send_held(self) -> None:
        while self.held:  # One by one, so that an error loses no others.
            LoggerBackend.send(self, *self.held.popleft())  # A subclass's ``send`` would hold them again.

    def flush(self) -> None:
        """Make all values so far survive a kill."""

    def fit_returned(self) -> None:
        """Called when a ``fit()`` returns, and the ledger has no later fit."""

    def end(self, outcome: Outcome, sets_status: bool) -> None:
        """Called when the trainer closes. ``sets_status`` is false if the attempt only evaluated, or was refused."""

    def replace(self, name: str, method: Callable[..., Any]) -> None:
        """Replace a method of the logger until ``release``."""
        vars(self.logger)[name] = method
        self._replaced.append(name)

    def release(self) -> None:
        for name in self._replaced:
            vars(self.logger).pop(name, None)

    def claim_number(self, place: Path, is_taken: Callable[[int], bool]) -> int:
        """Choose this run's numbered variant of ``place``. A new run takes the first that is free."""
        inside = _within(self.context.backend.root, place)
        earlier = self.entry if "place" in self.entry else self.entry.get(ORIGINAL, {})
        # A log within the run's folder is moved or copied with it.
        is_known = earlier["inside"] == inside if earlier.get("inside") else self.entry.get("place") == str(place)
        self.resumes = is_known or (self.context.is_importing and not self.is_copy)
        if is_known:
            number = int(earlier["number"])
        elif self.resumes:
            number = 1
        else:
            number = next(filterfalse(is_taken, count(1)))
        self.entry.update(place=str(place), inside=inside, number=number)
        return number

    def note_id(self, run_id: str) -> bool:
        """Store the id of the run that is logged to, and say whether an earlier attempt has had the same."""
        is_own = run_id == self.entry.get("id")
        is_originals = run_id == self.entry.get(ORIGINAL, {}).get("id")
        self.entry["id"] = run_id
        if is_originals and not is_own:
            warn(
                f"{type(self.logger).__name__} was given the id {run_id}, which belongs to the folder that "
                f"{self.context.backend.location} came from. If both are in use, give another id or none."
            )
        return is_own or is_originals

    def _init(self, state: State, logger: Logger) -> None:
        self.claim_once()
        self.open(lambda: loggers.original(self.logger, "init")(state, logger))


class OrderedLoggerBackend(LoggerBackend):
    """A backend that keeps values in the order in which they came, so that step N can be completed exactly.

    A key can rightly have two values in a step: from the end of an epoch, and from the next batch.
    """

    def __init__(self, logger: Any, entry: dict[str, Any], context: RunContext) -> None:
        super().__init__(logger, entry, context)
        self._step: int | None = None
        self._expected = Counter[str]()
        self._within_the_batch = Counter[str]()

    def expect_again(self, step: int | None, keys: Sequence[str]) -> None:
        """Drop these values when they are logged again. ``keys`` are those held at ``step``, oldest first."""
        batch_began = keys.index(FIT_KEY) if FIT_KEY in keys else len(keys)
        self._step = step
        self._expected = Counter(keys[:batch_began])
        self._within_the_batch = Counter(keys[batch_began:])

    def begin_step(self, step: int) -> None:
        self._expected = self._within_the_batch
        self._within_the_batch = Counter()

    def log(self, metrics: dict[str, Any], step: int | None) -> None:
        if self._expected and step == self._step:
            known = {key for key in metrics if key in self._expected}
            self._expected -= Counter(known)
            metrics = {key: value for key, value in metrics.items() if key not in known}
        super().log(metrics, step)


def _within(folder: Path | None, path: Path) -> str | None:
    """The path relative to ``folder``, or None if it lies elsewhere."""
    if folder is None or not path.resolve().is_relative_to(folder.resolve()):
        return None
    return str(path.resolve().relative_to(folder.resolve()))
