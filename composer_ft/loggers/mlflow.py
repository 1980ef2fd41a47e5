"""``MLFlowLogger``: a restart opens the same run. MLflow cannot delete a value, so none that it has is sent again."""

import os
import threading
from typing import Any

import mlflow
from composer.core import State
from composer.loggers import Logger, MLFlowLogger
from mlflow.exceptions import MlflowException

from composer_ft._composer import loggers as insides
from composer_ft.loggers.backend import Backend, Outcome, Setting
from composer_ft.notices import say

_ID_VARIABLE = "MLFLOW_RUN_ID"
_STATUSES = {Outcome.FINISHED: "FINISHED", Outcome.STOPPED: "KILLED", Outcome.FAILED: "FAILED"}
_SECONDS_TO_FLUSH = 5
"""A server that is down must not hold up a save."""
_MOST_VALUES_TO_READ = 200_000


class MLflow(Backend):
    def __init__(self, logger: MLFlowLogger, note: dict[str, Any], setting: Setting) -> None:
        super().__init__(logger, note, setting)
        self._client = insides.mlflow_client(logger)
        self._id: Any = os.environ.get(_ID_VARIABLE) or note.get("id")
        self._found = None if self._id is None else self._look_up()
        """The run as it was before this start opened it."""
        self.goes_on = self._found is not None and self._id == note.get("id")
        if setting.has_checkpoints and not setting.is_taken_over:
            logger.resume = False  # It goes by the run's name, which a rewound run shares with the old one.
        self._parameters = set(() if self._found is None else self._found.data.params)
        self._has_up_to: dict[str, int] = {}
        self._flusher: threading.Thread | None = None
        self._backlog: list[tuple[dict[str, Any], int | None]] = []
        self._has_news = False
        self._is_synchronous = insides.as_given(logger, "synchronous")
        self.replace("init", self._init)
        self.replace("log_hyperparameters", self._log_hyperparameters)

    def opened(self) -> None:
        self._id = self.note["id"] = insides.mlflow_run_id(self.logger)

    def go_back(self, step: int | None) -> None:
        self.flush()
        last, first = insides.last_mlflow_steps(self._client.get_run(self._id)), step or 0
        last = {key: at for key, at in last.items() if at >= first and not key.startswith("system/")}
        if max(last.values(), default=0) > first:
            say(f"MLflow keeps the values that it has, up to step {max(last.values()):,}. They are not sent again.")
        # Its threads write out of order, so a kill can leave holes. Only the whole history shows those.
        if sum(last.values()) > _MOST_VALUES_TO_READ:
            self._has_up_to = last
            return
        given = {new: old for old, new in self.logger.rename_metrics.items()}
        values = (value for key in last for value in self._client.get_metric_history(self._id, key))
        self.logged = {(given.get(each.key, each.key), each.step) for each in values if each.step >= first}

    def begin_step(self, step: int) -> None:
        self.logger.synchronous = self._is_synchronous

    def fit_returned(self) -> None:
        self.logger.synchronous = True  # At exit, Python stops MLflow's threads before the trainer closes.

    def steps_repeat(self) -> None:
        super().steps_repeat()
        self._has_up_to = {}

    def send(self, metrics: dict[str, Any], step: int | None) -> None:
        if self._has_up_to and step is not None:
            rename = self.logger.rename
            metrics = {key: value for key, value in metrics.items() if step > self._has_up_to.get(rename(key), -1)}
        if metrics:
            self._backlog.append((dict(metrics), step))
            self._hand_over()

    def flush(self) -> None:
        self._hand_over()
        if self._has_news:
            self._has_news = False
            self._flusher = threading.Thread(target=mlflow.flush_async_logging, daemon=True)
            self._flusher.start()
            self._flusher.join(_SECONDS_TO_FLUSH)

    def end(self, outcome: Outcome, has_say: bool) -> None:
        if self._flusher is not None:
            self._flusher.join()
        self._hand_over()
        self.replace("post_close", lambda: self._close(outcome, has_say))

    def _look_up(self) -> Any:
        try:
            run = self._client.get_run(self._id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        else:
            if run.info.lifecycle_stage == "active":
                return run
        if _ID_VARIABLE not in os.environ:
            say(f"MLflow no longer has the run {self._id}, so the values go to a new one.")
        return None

    def _init(self, state: State, logger: Logger) -> None:
        lends_id = self._found is not None and _ID_VARIABLE not in os.environ
        if lends_id:
            os.environ[_ID_VARIABLE] = self._id
        try:
            self.stock("init")(state, logger)
        finally:
            if lends_id:
                os.environ.pop(_ID_VARIABLE, None)

    def _log_hyperparameters(self, values: dict[str, Any]) -> None:
        """MLflow refuses a second value, such as the next machine's name, and drops the metrics sent with it."""
        if new := {key: value for key, value in values.items() if key not in self._parameters}:
            self._parameters.update(new)
            if self._flusher is not None:
                self._flusher.join()
            self.stock("log_hyperparameters")(new)
            self._has_news = True

    def _hand_over(self) -> None:
        """MLflow's queue takes nothing while it is being flushed."""
        if self._flusher is None or not self._flusher.is_alive():
            backlog, self._backlog = self._backlog, []
            for metrics, step in backlog:
                super().send(metrics, step)
                self._has_news = True

    def _close(self, outcome: Outcome, has_say: bool) -> None:
        """In place of Composer's, which calls a preempted run finished or failed by how the trainer was closed."""
        mlflow.flush_async_logging()
        before: Any = self._found and self._found.info
        status = self._client.get_run(self._id).info.status
        keeps = before and (not has_say or (_STATUSES[outcome] == before.status and not self.has_logged))
        if status == "RUNNING":
            status = before.status if keeps else _STATUSES[outcome]
        if (active := mlflow.active_run()) is not None and active.info.run_id == self._id:
            mlflow.end_run(status)
        if keeps and before.end_time and status == before.status:
            self._client.set_terminated(self._id, status, before.end_time)
        if (monitor := getattr(self.logger, "monitor_process", None)) is not None:
            monitor.stop()
            monitor.join()
