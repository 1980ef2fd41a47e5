"""Resume an ``MLFlowLogger``."""

import contextlib
import fnmatch
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import mlflow
from composer.loggers import MLFlowLogger
from mlflow.exceptions import MlflowException

from composer_ft.composer_adapter.internals import loggers
from composer_ft.composer_adapter.loggers.backend import LoggerBackend, Outcome, RunContext
from composer_ft.utils.logging import log_info, warn

_ID_VARIABLE = "MLFLOW_RUN_ID"
_STATUSES = {Outcome.FINISHED: "FINISHED", Outcome.STOPPED: "KILLED", Outcome.FAILED: "FAILED"}
_SECONDS_TO_FLUSH = 5
"""A server that is down must not hold up a save."""
_MOST_VALUES_TO_READ = 200_000
_BUSY = (408, 429)


class MLflow(LoggerBackend):
    """Opens the same run at each attempt. MLflow cannot delete a value, so none that it has is sent again."""

    def __init__(self, logger: MLFlowLogger, entry: dict[str, Any], context: RunContext) -> None:
        super().__init__(logger, entry, context)
        self._client = loggers.mlflow_client(logger)
        self._id: Any = os.environ.get(_ID_VARIABLE) or entry.get("id")
        self._found: Any = None
        """The run as it was before this attempt opened it."""
        self._is_open = False
        self._ending: tuple[Outcome, bool] | None = None
        if self.is_copy or (context.is_restart and not context.is_importing):
            logger.resume = False  # It goes by the run's name, which a rewound or copied run shares with the old one.
        self._parameters: set[str] = set()
        self._held_parameters: dict[str, Any] = {}
        self._refusals: dict[str, str | None] = {}
        """For each key seen, why MLflow does not take it."""
        self._reported: set[str] = set()
        self._last_steps: dict[str, int] = {}
        """Each key's last step, in place of ``logged`` if the history is too long to read."""
        self._flusher: threading.Thread | None = None
        self._needs_flush = False
        self._is_synchronous = loggers.as_given(logger, "synchronous")
        self._run_name = logger.run_name
        self.replace("log_hyperparameters", self._log_hyperparameters)
        self.replace("post_close", self._post_close)

    def open(self, init: Callable[[], None]) -> None:
        self._found = None if self._id is None else self._look_up()
        self._parameters = set(() if self._found is None else self._found.data.params)
        self.logger.run_name = self._run_name  # Each try appends the rank.
        before = loggers.mlflow_run_id(self.logger)
        try:
            with contextlib.nullcontext() if self._found is None else self._with_id_variable():
                init()
            self._is_open = True
        finally:
            # A try that fails may have created the run all the same.
            if self._is_open or loggers.mlflow_run_id(self.logger) != before:
                self._id = loggers.mlflow_run_id(self.logger)
                self.resumes = self.note_id(self._id) and self._found is not None

    def is_mistake(self, error: Exception) -> bool:
        status = error.get_http_status_code() if isinstance(error, MlflowException) else 0
        return 400 <= status < 500 and status not in _BUSY

    def roll_back(self, step: int | None) -> None:
        self.flush()
        last = loggers.last_mlflow_steps(self._client.get_run(self._id))
        first = step or 0
        last = {key: at for key, at in last.items() if at >= first and not key.startswith("system/")}
        if (latest := max(last.values(), default=0)) > first:
            log_info(f"MLflow keeps the values that it has, up to step {latest:,}. They are not sent again.")
        # Its threads write out of order, so a kill can leave holes. Only the whole history shows those.
        if sum(last.values()) > _MOST_VALUES_TO_READ:
            self._last_steps = last
            return
        given = {new: old for old, new in self.logger.rename_metrics.items()}
        history = (value for key in last for value in self._client.get_metric_history(self._id, key))
        self.logged = {(given.get(value.key, value.key), value.step) for value in history if value.step >= first}

    def begin_step(self, step: int) -> None:
        self.logger.synchronous = self._is_synchronous

    def fit_returned(self) -> None:
        self.logger.synchronous = True  # At exit, Python stops MLflow's threads before the trainer closes.

    def steps_repeat(self) -> None:
        super().steps_repeat()
        self._last_steps = {}

    def send(self, metrics: dict[str, Any], step: int | None) -> None:
        metrics = {key: value for key, value in metrics.items() if self._takes_metric(key, value)}
        if self._last_steps and step is not None:
            rename = self.logger.rename
            metrics = {key: value for key, value in metrics.items() if step > self._last_steps.get(rename(key), -1)}
        if metrics:
            self.held.append((dict(metrics), step))
            self.send_held()

    def flush(self) -> None:
        self.send_held()
        if self._needs_flush:
            self._needs_flush = False
            self._flusher = threading.Thread(target=mlflow.flush_async_logging, daemon=True)
            self._flusher.start()
            self._flusher.join(_SECONDS_TO_FLUSH)

    def end(self, outcome: Outcome, sets_status: bool) -> None:
        self._ending = outcome, sets_status
        if self._flusher is not None:
            self._flusher.join()
        self.send_held()

    def _look_up(self) -> Any:
        """Fetch the run, or return None if it has been deleted."""
        try:
            run = self._client.get_run(self._id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        else:
            if run.info.lifecycle_stage == "active":
                return run
        if _ID_VARIABLE not in os.environ:
            log_info(f"MLflow no longer has the run {self._id}, so the values go to a new one.")
        return None

    @contextlib.contextmanager
    def _with_id_variable(self) -> Iterator[None]:
        """Name the run in the environment, where Composer's logger looks for one to open."""
        is_ours = _ID_VARIABLE not in os.environ
        os.environ.setdefault(_ID_VARIABLE, self._id)
        try:
            yield
        finally:
            if is_ours:
                os.environ.pop(_ID_VARIABLE, None)

    def _takes_metric(self, key: str, value: Any) -> bool:
        if not self._takes_key(self.logger.rename(key)):
            return self._leave_out(key, self._refusals[self.logger.rename(key)], self.logger.ignore_metrics)
        try:
            float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return self._leave_out(key, "The value is not a number.", self.logger.ignore_metrics)
        return True

    def _takes_key(self, key: str) -> bool:
        """MLflow sends up to 1,000 values together, and drops them all for one key that it refuses."""
        if key not in self._refusals:
            has_own_rules = self.logger.tracking_uri.startswith("databricks")
            self._refusals[key] = None if has_own_rules else loggers.mlflow_refusal(key)
        return self._refusals[key] is None

    def _leave_out(self, key: str, why: str | None, ignored: list[str]) -> bool:
        if key not in self._reported:
            self._reported.add(key)
            if not any(fnmatch.fnmatch(str(key), pattern) for pattern in ignored):
                warn(f"MLflow does not take {key!r}, so that is left out. {why}")
        return False

    def _log_hyperparameters(self, values: dict[str, Any]) -> None:
        """Send new keys only. MLflow refuses a second value, such as a host name, and drops the metrics with it."""
        for key, value in values.items():
            if not self._takes_key(key):
                self._leave_out(key, self._refusals[key], self.logger.ignore_hyperparameters)
            elif key not in self._parameters:
                self._held_parameters.setdefault(key, value)
        self.send_held()

    def send_held(self) -> None:
        if self._flusher is not None and self._flusher.is_alive():
            return  # MLflow's queue takes nothing while it is being flushed.
        self._needs_flush |= bool(self.held or self._held_parameters)
        if parameters := self._held_parameters:
            self._held_parameters = {}
            loggers.original(self.logger, "log_hyperparameters")(parameters)
            self._parameters.update(parameters)
        super().send_held()

    def _post_close(self) -> None:
        if not self._is_open:
            return
        if self._ending is None:
            loggers.original(self.logger, "post_close")()
            return
        try:
            self._end_run(*self._ending)
        finally:
            if (monitor := getattr(self.logger, "monitor_process", None)) is not None:
                monitor.stop()
                monitor.join()

    def _end_run(self, outcome: Outcome, sets_status: bool) -> None:
        """Composer would call a preempted run finished or failed, by how the trainer was closed."""
        before = self._found and self._found.info
        keeps_status = before and (not sets_status or (_STATUSES[outcome] == before.status and not self.has_logged))
        status = before.status if keeps_status else _STATUSES[outcome]
        try:
            mlflow.flush_async_logging()
            if (current := self._client.get_run(self._id).info.status) != "RUNNING":
                status = current
        finally:  # A run that stays active would keep the process's next trainer from opening one.
            if (active := mlflow.active_run()) is not None and active.info.run_id == self._id:
                mlflow.end_run(status)
        if keeps_status and before.end_time and status == before.status:
            self._client.set_terminated(self._id, status, before.end_time)
