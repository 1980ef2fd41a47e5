"""The moments at which a ``KillTest`` can kill, and the callback that reports them from inside the script."""

import os
import signal as signals
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer.core import Callback, Event, State
from composer.loggers import Logger

from composer_ft.testing.harness import core_hooks
from composer_ft.testing.harness.digests import digest, learning_rates
from composer_ft.testing.harness.recorder import KillPoint, Recorder, Timing

_NON_EVENTS = ("file", "write", "exit")
_EVENTS_OF_EVERY_LAUNCH = (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD)


@dataclass(frozen=True)
class Kill:
    """A moment at which a ``KillTest`` sends a signal.

    Args:
        at: A Composer event such as ``"batch_end"``; ``"file"``, just before an operation that changes the run's
            folder; ``"write"``, part-way through writing a file there; or ``"exit"``, after the script's last line.
        count: Which occurrence within one launch, from 1.
        signal: The signal to send. With any but SIGKILL, the run must save, exit 75, and repeat no step.
        rank: The one rank that gets the signal, at its own moment. By default rank 0's moment counts, and every
            process gets it, loaders' workers too.

    Example:
        >>> Kill("batch_end", 7, signal=signal.SIGTERM)
    """

    at: str
    count: int = 1
    signal: int = signals.SIGKILL
    rank: int | None = None

    def __post_init__(self) -> None:
        if self.at not in (*_NON_EVENTS, *(event.value for event in Event)) or self.count < 1:
            raise ValueError(f"{self} needs a count from 1, and an event's name in lower case or one of {_NON_EVENTS}.")
        if self.at == "write" and (self.signal != signals.SIGKILL or self.rank is not None):
            raise ValueError(f"{self} is not possible: a torn write always kills every process.")


def kill_point(kill: Kill) -> KillPoint:
    """Translate a ``Kill`` for the harness."""
    timing = Timing.AFTER_PENDING_SAVES if kill.signal == signals.SIGKILL else Timing.AT_ONCE
    timing = {"file": Timing.AT_ONCE, "write": Timing.IN_THIS_WRITE}.get(kill.at, timing)
    return KillPoint(str(kill), frozenset([(kill.at, kill.count)]), timing, kill.signal, kill.rank)


class Probe(Callback):
    """Reports a script's events, steps, saves and file operations to the recorder.

    A checkpoint holds only how far the history had got, so that a restart records over the work that was lost.
    """

    def __init__(self, folder: Path, recorder: Recorder, is_reference: bool) -> None:
        self.state: State | None = None
        self._folder = folder
        self._recorder = recorder
        self._is_reference = is_reference
        self._pid = os.getpid()
        self._counts: Counter[str] = Counter()
        self._position = 0
        self._steps = 0
        self._step: dict[str, Any] = {}
        self._steps_at_batch: dict[int, int] = {}
        # Composer's own saver announces no commit. It has saved once it has taken the state and then written a file.
        self._saver_has_state = False
        self._saver_has_written = False
        core_hooks.watch(self._audit)

    def state_dict(self) -> dict[str, Any]:
        if self.state is not None:
            self._saver_has_state = core_hooks.resumes_from_composers_saver(self.state)
            self._steps_at_batch[int(self.state.timestamp.batch)] = self._steps
        return {"place": self._position, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["place"]
        self._steps = state["steps"]

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        self.state = state
        if self._is_reference:  # So that its moments come in one order.
            core_hooks.wait_for_all()
        self._record_composers_save()
        if event is Event.BATCH_START:
            self._step = {"step": self._steps, "samples": digest(state.batch, uses_repr=True)}
        elif event is Event.AFTER_TRAIN_BATCH:
            self._step["rates"] = learning_rates(state)
        if event not in _EVENTS_OF_EVERY_LAUNCH:
            entry = {"position": self._position, "event": f"{event.value} at batch {int(state.timestamp.batch)}"}
            if event is Event.BATCH_END:
                entry |= self._step
                self._steps += 1
            self._recorder.write("history", entry)
            self._position += 1
        self._reach(event.value)

    def script_has_ended(self) -> None:
        """Record the history's length, and reach the ``"exit"`` moment."""
        self._record_composers_save()
        self._recorder.write("length", self._position)
        self._reach("exit")

    def _record_composers_save(self) -> None:
        if self._saver_has_written:
            self._recorder.write("saved", self._steps)
        self._saver_has_state = False
        self._saver_has_written = False

    def _reach(self, at: str, in_upload: bool = False) -> None:
        self._counts[at] += 1
        moment = (at, self._counts[at])
        self._recorder.write("moment", moment)
        self._recorder.reach(moment, in_upload)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if os.getpid() != self._pid:
            return
        if (batch := core_hooks.committed_batch(event, arguments)) is not None:
            self._recorder.write("saved", self._steps_at_batch.get(batch, self._steps))
        for at in core_hooks.file_moments(event, arguments, self._folder):
            if at == "write":
                self._saver_has_written = self._saver_has_state
            self._reach(at, in_upload=event == core_hooks.UPLOAD_EVENT)
