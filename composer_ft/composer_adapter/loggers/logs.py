"""The callback that resumes a trainer's loggers."""

import atexit
import contextlib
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

from composer_ft.composer_adapter.internals.loggers import give_libraries_their_own_rng, is_enabled
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker
from composer_ft.composer_adapter.loggers.backend import FIT_KEY, LoggerBackend, Outcome, RunContext
from composer_ft.composer_adapter.loggers.guard import Guard, guard_of
from composer_ft.composer_adapter.loggers.run_ids import RunIds
from composer_ft.errors import Preempted
from composer_ft.session import Session

_GOODPUT_KEY = "composer_ft/goodput"
_BACKENDS = {FileLogger: "File", TensorboardLogger: "Tensorboard", MLFlowLogger: "MLflow", WandBLogger: "WandB"}
"""Class names, which are also keys in ``loggers.ids``. Each is imported on demand, from the module of its name."""


def any_records(loggers: Sequence[LoggerDestination]) -> bool:
    """Whether any of the loggers keeps metrics."""
    keeps_none = ProgressBarLogger | ConsoleLogger | RemoteUploaderDownloader
    return not all(isinstance(logger, keeps_none) for logger in loggers)


class Logs(Callback):
    """Passes the trainer's events on to a ``LoggerBackend`` for each logger, and logs the goodput and the fit's number.

    It keeps nothing in the checkpoint. A trainer has one only if a logger records metrics.
    """

    def __init__(self, tracker: LedgerTracker, session: Session | None) -> None:
        self._tracker = tracker
        self._session = session
        self._pid = os.getpid()
        self._backends: list[tuple[LoggerBackend, Guard]] = []
        self._run_ids: RunIds | None = None
        self._is_muted = False
        self._is_locked_out = False
        """Whether another copy of the job has the run, and so its logs."""
        self._has_fitted = False
        self._has_ended = False
        self._raised: Outcome | None = None
        """How the last fit ended, if it raised. The error itself would keep the trainer alive, by its traceback."""
        self._earlier_error = getattr(sys, "last_value", None)
        self._saved_step: int | None = None

    def claim(self, loggers: Sequence[LoggerDestination], context: RunContext, begins_anew: bool) -> None:
        """Guard each logger, and point it at this run's place in its backend. Call it before the loggers' ``init``."""
        session = self._session
        assert session is not None
        if any(map(_backend_name, loggers)):
            self._is_locked_out = not session.lock.is_acquired
            self._run_ids = RunIds(context.backend, session.coordinator, begins_anew, session.attempt.path)
            session.manager.call_before_each_save(self._before_save)
        counts = Counter[str]()
        for logger in loggers:
            if (stale := guard_of(logger)) is not None:  # From a trainer whose constructor has failed.
                stale.release()
            backend = None
            if self._run_ids is not None and (name := _backend_name(logger)):
                counts[name] += 1
                if is_enabled(logger):
                    kind = getattr(importlib.import_module(f"{__package__}.{name.lower()}"), name)
                    backend = kind(logger, self._run_ids.entry(f"{name} {counts[name]}"), context)
                    self._attach(backend)
            self._add_guard(logger, backend, raises_mistakes=not context.is_restart)
        if loggers:
            give_libraries_their_own_rng()
        self._store_ids(is_complete=False, trains=False)
        # What hooks log in the constructor, they have logged in the first attempt.
        self._is_muted = context.is_restart

    def guard(self, loggers: Sequence[LoggerDestination]) -> None:
        """Guard the loggers that Composer has added by itself, such as the progress bar."""
        if self._session is not None:
            for logger in loggers:
                if guard_of(logger) is None:
                    self._add_guard(logger, None, raises_mistakes=False)

    def restarted(self) -> None:
        """Note the step to roll back to. Call it once the tracker has the saved ledger."""
        records = self._tracker.ledger.records
        self._is_muted = False
        self._saved_step = records[-1].now.batch if records else None

    def only_reads(self) -> None:
        """Roll nothing back. The run may be training in another process, whose newest values must stay."""
        self._is_locked_out = False
        for backend, _ in self._backends:
            backend.dismiss_rollback()

    def fit_ended(self, error: BaseException | None) -> None:
        """Flush, and note the outcome. Call it after each ``fit()``, whether that has trained or not."""
        self._raised = None if error is None else _outcome_of(error)
        if error is None and not self._tracker.replaying:
            self._has_fitted = True
            self._is_locked_out = False
            self._roll_back(only_late_senders=True)
            self._for_each("log_metrics", lambda backend: backend.fit_returned())
        self.flush()

    def flush(self) -> None:
        self._for_each("flush", lambda backend: backend.flush())

    def init(self, state: State, logger: Logger) -> None:
        self.guard(logger.destinations)
        if self._run_ids is not None:
            self._store_ids(self._are_all_open(), trains=False)
            atexit.register(self._end)  # After W&B's own exit hook, and so to run before it.

    def fit_start(self, state: State, logger: Logger) -> None:
        if self._raised is not None and self._has_fitted:
            step = int(state.timestamp.batch)
            self._for_each("rollback", lambda backend: backend.roll_back(step))
        self._raised = None
        self._has_fitted = True
        self._is_locked_out = False
        self._prepare_to_train()

    def batch_start(self, state: State, logger: Logger) -> None:
        for backend, guard in self._backends:
            if guard.is_down and guard.reopen(state, logger):
                self._prepare_to_train()
                atexit.unregister(self._end)
                atexit.register(self._end)  # Behind the exit hook that W&B has only now.
            guard.call("log_metrics", backend.begin_step, state.timestamp.batch.value)
        values: dict[str, float] = {FIT_KEY: self._tracker.position + 1}
        if self._session is not None and self._session.coordinator.rank == 0:
            values[_GOODPUT_KEY] = self._session.attempt.goodput
        logger.log_metrics(values)

    def eval_standalone_end(self, state: State, logger: Logger) -> None:
        self.flush()  # No save may follow.

    def close(self, state: State, logger: Logger) -> None:
        atexit.unregister(self._end)
        self._end()

    def post_close(self) -> None:
        for backend, _ in self._backends:
            backend.release()

    def _attach(self, backend: LoggerBackend) -> None:
        def log_metrics(metrics: dict[str, Any], step: int | None = None) -> None:
            if not self._is_muted and not self._is_locked_out:
                self._roll_back()
                backend.log(metrics, step)

        backend.replace("log_metrics", log_metrics)
        with contextlib.suppress(Exception):  # Its ``init`` tries again, under the guard.
            backend.claim_once()

    def _add_guard(self, logger: LoggerDestination, backend: LoggerBackend | None, raises_mistakes: bool) -> None:
        assert self._session is not None
        acts_alone = self._session.coordinator.size == 1 or _backend_name(logger) is not None
        guard = Guard(logger, backend, acts_alone, raises_mistakes)
        if backend is not None:
            self._backends.append((backend, guard))

    def _are_all_open(self) -> bool:
        return not any(guard.is_down for _, guard in self._backends)

    def _store_ids(self, is_complete: bool, trains: bool) -> None:
        """All ranks call it together."""
        if self._run_ids is not None:
            self._run_ids.gather(is_complete)
            self._run_ids.store(trains)

    def _before_save(self) -> None:
        self._store_ids(self._are_all_open(), trains=True)
        self.flush()

    def _prepare_to_train(self) -> None:
        if self._run_ids is not None:
            self._run_ids.store(trains=True)
        self._roll_back()
        if any(record.setup.get("duration", {}).get("reset_time") for record in self._tracker.ledger.records):
            self._for_each("rollback", lambda backend: backend.steps_repeat())

    def _roll_back(self, only_late_senders: bool = False) -> None:
        """Roll back what earlier attempts logged. Call it late, so that a silent attempt changes nothing."""

        def roll_back(backend: LoggerBackend) -> None:
            if backend.resumes and (backend.sends_late or not only_late_senders):
                backend.dismiss_rollback()
                backend.roll_back(self._saved_step)

        self._for_each("rollback", roll_back)

    def _for_each(self, what: str, action: Callable[[LoggerBackend], None]) -> None:
        for backend, guard in self._backends:
            guard.call(what, action, backend)

    def _end(self) -> None:
        if self._backends and not self._has_ended and os.getpid() == self._pid:
            self._has_ended = True
            outcome = self._outcome()
            for backend, guard in self._backends:
                guard.call_always("close", backend.end, outcome, self._has_fitted)

    def _outcome(self) -> Outcome:
        assert self._session is not None
        # Python sets this before its exit hooks, if the script ended with an error outside any fit.
        last = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if self._session.monitor.received_signal is not None:
            return Outcome.STOPPED
        if self._raised is not None:
            return self._raised
        return _outcome_of(sys.exc_info()[1] or (None if last is self._earlier_error else last))


def _backend_name(logger: LoggerDestination) -> str | None:
    return next((name for kind, name in _BACKENDS.items() if isinstance(logger, kind)), None)


def _outcome_of(error: BaseException | None) -> Outcome:
    if isinstance(error, Preempted | KeyboardInterrupt):
        return Outcome.STOPPED
    is_fine = error is None or (isinstance(error, SystemExit) and not error.code)
    return Outcome.FINISHED if is_fine else Outcome.FAILED
