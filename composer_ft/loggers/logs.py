"""The callback that leads a trainer's loggers through restarts, and logs the goodput and the fit."""

import atexit
import functools
import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from composer.core import Callback, State
from composer.loggers import (
    ConsoleLogger,
    FileLogger,
    Logger,
    LoggerDestination,
    MLFlowLogger,
    ProgressBarLogger,
    RemoteUploaderDownloader,
    TensorboardLogger,
    WandBLogger,
)

from composer_ft._composer import loggers as insides
from composer_ft.bookkeeper import Bookkeeper
from composer_ft.errors import Preempted
from composer_ft.loggers.backend import FIT_KEY, GOODPUT_KEY, Backend, Outcome, Setting
from composer_ft.loggers.notes import Notes
from composer_ft.notices import warn
from composer_ft.tenure import Tenure

_BACKENDS = {FileLogger: "File", TensorboardLogger: "Tensorboard", MLFlowLogger: "MLflow", WandBLogger: "WandB"}
"""Each is in the module of its name, which imports the back end's library."""


def any_records(loggers: Sequence[LoggerDestination]) -> bool:
    return not all(isinstance(each, ProgressBarLogger | ConsoleLogger | RemoteUploaderDownloader) for each in loggers)


class Logs(Callback):
    """It keeps nothing in the checkpoint. A trainer has one only if a logger records metrics."""

    def __init__(self, keeper: Bookkeeper, tenure: Tenure | None) -> None:
        self._keeper, self._tenure, self._pid = keeper, tenure, os.getpid()
        self._backends: list[Backend] = []
        self._notes: Notes | None = None
        self._is_heard = True
        self._owes_rewind = False
        self._is_shut_out = False
        """Whether another copy of the job has the run, and so its logs."""
        self._has_taken_part = self._has_ended = False
        self._ending: Outcome | None = None
        """Of a fit that has raised. The error itself would keep the trainer alive, through its traceback."""
        self._earlier_error = getattr(sys, "last_value", None)
        self._saved_step: int | None = None

    def claim(self, loggers: Sequence[LoggerDestination], run_name: str, is_restart: bool, begins_anew: bool) -> None:
        """Before the loggers' ``init``: aim each at this run's place in its back end."""
        assert self._tenure is not None
        folder, team = self._tenure.folder, self._tenure.team
        known = [(name, each) for each in loggers for kind, name in _BACKENDS.items() if isinstance(each, kind)]
        if not known:
            return
        self._is_shut_out = not self._tenure.has_lock
        notes = self._notes = Notes(folder.files, team, begins_anew)
        setting, counts = Setting(run_name, folder.files, is_restart, folder.is_taken_over), Counter[str]()
        for name, logger in known:
            counts[name] += 1
            if not isinstance(logger, MLFlowLogger | WandBLogger) or insides.is_enabled(logger):
                kind = getattr(importlib.import_module(f"{__package__}.{name.lower()}"), name)
                self._follow(kind(logger, notes.of(f"{name} {counts[name]}"), setting))
        notes.write()
        # What hooks log in the constructor, they have logged at the first start.
        self._is_heard, self._owes_rewind = not is_restart, True
        folder.before_save = self.flush

    def restarted(self) -> None:
        """The keeper has the saved ledger."""
        records = self._keeper.ledger.records
        self._is_heard, self._saved_step = True, records[-1].now.batch if records else None

    def only_reads(self) -> None:
        """The run may be training in another process, whose newest values must stay."""
        self._owes_rewind = self._is_shut_out = False

    def fit_ended(self, error: BaseException | None) -> None:
        """At the end of each call of ``fit()``, whether it has trained or not."""
        self._ending = None if error is None else _outcome_of(error)
        if error is None and not self._keeper.replaying:
            self._has_taken_part, self._is_shut_out = True, False
            self._rewind_if_owed(only_if=lambda backend: backend.sends_late)
            self._for_each(lambda backend: backend.fit_returned())
        self.flush()

    def flush(self) -> None:
        self._for_each(lambda backend: backend.flush())

    def init(self, state: State, logger: Logger) -> None:
        if self._notes is not None:
            for backend in self._backends:
                backend.opened()
            self._notes.write()
            atexit.register(self._end)  # After W&B's own exit hook, and so to run before it.

    def fit_start(self, state: State, logger: Logger) -> None:
        if self._ending is not None and self._has_taken_part:
            step = int(state.timestamp.batch)
            self._for_each(lambda backend: backend.go_back(step))
        self._ending, self._has_taken_part, self._is_shut_out = None, True, False
        self._rewind_if_owed()
        if any(each.setup.get("duration", {}).get("reset_time") for each in self._keeper.ledger.records):
            self._for_each(lambda backend: backend.steps_repeat())

    def batch_start(self, state: State, logger: Logger) -> None:
        for backend in self._backends:
            backend.begin_step(state.timestamp.batch.value)
        values: dict[str, float] = {FIT_KEY: self._keeper.position + 1}
        if self._tenure is not None and self._tenure.team.rank == 0:
            values[GOODPUT_KEY] = self._tenure.attempt.goodput
        logger.log_metrics(values)

    def eval_standalone_end(self, state: State, logger: Logger) -> None:
        self.flush()  # No save may follow.

    def close(self, state: State, logger: Logger) -> None:
        atexit.unregister(self._end)
        self._end()

    def post_close(self) -> None:
        for backend in self._backends:
            backend.release()

    def _follow(self, backend: Backend) -> None:
        def log_metrics(metrics: dict[str, Any], step: int | None = None) -> None:
            if self._is_heard and not self._is_shut_out:
                self._rewind_if_owed()
                backend.log(metrics, step)

        backend.replace("log_metrics", log_metrics)
        self._backends.append(backend)

    def _rewind_if_owed(self, only_if: Callable[[Backend], bool] = lambda backend: True) -> None:
        """As late as can be, so that a start which logs nothing changes nothing."""
        for backend in self._backends if self._owes_rewind else ():
            if backend.goes_on and only_if(backend):
                backend.goes_on = False
                _guarded(backend, functools.partial(backend.go_back, self._saved_step))

    def _for_each(self, action: Callable[[Backend], None]) -> None:
        for backend in self._backends:
            _guarded(backend, functools.partial(action, backend))

    def _end(self) -> None:
        if self._backends and not self._has_ended and os.getpid() == self._pid:
            self._has_ended, outcome = True, self._outcome()
            self._for_each(lambda backend: backend.end(outcome, self._has_taken_part))

    def _outcome(self) -> Outcome:
        assert self._tenure is not None
        # Python sets this before its exit hooks, if the script ended with an error outside any fit.
        last = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if self._tenure.requests.listener.received is not None:
            return Outcome.STOPPED
        if self._ending is not None:
            return self._ending
        return _outcome_of(sys.exc_info()[1] or (None if last is self._earlier_error else last))


def _outcome_of(error: BaseException | None) -> Outcome:
    if isinstance(error, Preempted | KeyboardInterrupt):
        return Outcome.STOPPED
    is_fine = error is None or (isinstance(error, SystemExit) and not error.code)
    return Outcome.FINISHED if is_fine else Outcome.FAILED


def _guarded(backend: Backend, action: Callable[[], None]) -> None:
    """Untidy logs are no reason to lose a save or a restart."""
    try:
        action()
    except Exception as error:
        warn(f"{type(backend.logger).__name__} may lack or repeat values around a restart: {error!r}")
