"""Resume a ``WandBLogger``."""

import contextlib
import json
import os
import re
import secrets
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb
from composer.loggers import WandBLogger

from composer_ft.attempts.record import ATTEMPTS, read_json
from composer_ft.composer_adapter.internals import loggers
from composer_ft.composer_adapter.loggers.backend import LoggerBackend, Outcome, RunContext
from composer_ft.composer_adapter.loggers.small_files import store_durably
from composer_ft.composer_adapter.loggers.wandb_offline import last_offline_values
from composer_ft.utils.logging import log_info

_SETTINGS = {"x_transaction_log_flush_interval": 1.0}
"""Have W&B write to the disk every second, if this version of it can."""
_SECONDS_AT_RISK = 60
_MOST_ROWS = 1000
_EXIT_CODES = {Outcome.STOPPED: 75, Outcome.FAILED: 1}
_DELETED = "previously created and deleted"
"""From the answer of the server, which never takes the id of a deleted run again."""
_GAVE_UP = re.compile("timed out|timeout|deadline|giving up", re.IGNORECASE)
"""The client retries whatever may pass, so any other ``CommError`` is the server's refusal, as of a wrong key."""


class WandB(LoggerBackend):
    """Uses the same run id at each attempt, and sends only the steps that W&B lacks.

    W&B cannot be told to flush, and a step that it has closed takes no more values. So each save leaves the latest rows
    beside the checkpoint for a restart to send, and a step's row is held back until its batch begins.
    """

    sends_late = True

    def __init__(self, logger: WandBLogger, entry: dict[str, Any], context: RunContext) -> None:
        super().__init__(logger, entry, context)
        self._run: Any = None
        self._rows: deque[tuple[float, int, dict[str, Any]]] = deque(maxlen=_MOST_ROWS)
        """The latest rows, each with its time and its step."""
        self._running_step: int | None = None
        self._first_open_step = 0
        self._stored_rows = b""
        self._chosen_id: str | None = None
        self._is_id_given = False
        self._may_exist = False
        self.replace("log_hyperparameters", lambda values: wandb.config.update(values, allow_val_change=True))

    def claim(self) -> None:
        given = self._given("id") or self._given("run_id")
        self._is_id_given = given is not None
        # The script may have chosen its run by other means.
        if wandb.run is None and not self._given("resume_from") and not self._given("fork_from"):
            self._chosen_id = given or self.entry.get("id") or secrets.token_hex(6)
            self._may_exist = self.note_id(self._chosen_id)
        self.resumes = self._may_exist

    def open(self, init: Callable[[], None]) -> None:
        try:
            self._init_with_id(init)
        except wandb.Error as error:
            if _DELETED not in str(error) or self._is_id_given or self._chosen_id is None:
                raise
            log_info(f"W&B no longer has the run {self._chosen_id}, so the values go to a new one.", any_rank=True)
            self._chosen_id = secrets.token_hex(6)
            self.resumes = self.note_id(self._chosen_id)
            self._init_with_id(init)
        self._run = wandb.run
        if self._run.id != self._chosen_id:
            self.resumes = self.note_id(self._run.id)
        self.resumes = self.resumes and not self._run.disabled

    def is_mistake(self, error: Exception) -> bool:
        is_refused = isinstance(error, wandb.errors.CommError) and not _GAVE_UP.search(str(error))
        return is_refused or isinstance(error, wandb.errors.UsageError) or _DELETED in str(error)

    def roll_back(self, step: int | None) -> None:
        if self.has_logged:  # A fit is called again after an error.
            self._first_open_step = self._rows[-1][1] if self._rows else 0
            self.held.clear()
            return
        if self._run.settings.mode == "shared":
            return  # Such a run has no steps to go by.
        if not self._run.offline:
            self._first_open_step = self._run.step
        elif logged := last_offline_values(Path(self._run.settings.sync_file)):
            self._first_open_step = max(at for _, at in logged)
            self.logged = set(logged)
        for at, values in (read_json(self.context.backend, self._path) or {}).items():
            if step is not None and int(at) <= step:
                self.log(values, int(at))

    def begin_step(self, step: int) -> None:
        self._running_step = step
        self.send_held()

    def log(self, metrics: dict[str, Any], step: int | None) -> None:
        if step is None or step >= self._first_open_step:
            super().log(metrics, step)

    def send(self, metrics: dict[str, Any], step: int | None) -> None:
        if step is not None:
            if not self._rows or self._rows[-1][1] != step:
                self._rows.append((time.monotonic(), step, {}))
            self._rows[-1][2].update(metrics)
        if step is not None and self._running_step is not None and step > self._running_step:
            self.held.append((dict(metrics), step))
        else:
            super().send(metrics, step)

    def flush(self) -> None:
        if not self._rows:
            return
        while self._rows[0][0] < self._rows[-1][0] - _SECONDS_AT_RISK:
            self._rows.popleft()
        rows = {step: _numbers(values) for _, step, values in self._rows}
        if (content := json.dumps(rows).encode()) != self._stored_rows:
            store_durably(self.context.backend, self._path, content)
            self._stored_rows = content

    def fit_returned(self) -> None:
        self._running_step = None
        self.send_held()

    def end(self, outcome: Outcome, sets_status: bool) -> None:
        is_open = self._run is not None and wandb.run is self._run
        if not is_open or outcome not in _EXIT_CODES:
            return
        if outcome is Outcome.STOPPED:
            self._run.mark_preempting()
        self._run.finish(_EXIT_CODES[outcome])

    @property
    def _path(self) -> str:
        return f"{ATTEMPTS}/wandb-{self._run.id}.rows"

    def _given(self, name: str) -> Any:
        """An argument of ``wandb.init``, wherever the user has set it."""
        arguments = loggers.wandb_arguments(self.logger)
        settings = arguments.get("settings")
        in_settings = settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)
        return arguments.get(name) or in_settings or os.environ.get(f"WANDB_{name.upper()}") or None

    def _init_with_id(self, init: Callable[[], None]) -> None:
        arguments = loggers.wandb_arguments(self.logger)
        known = getattr(wandb.Settings, "model_fields", ())
        arguments.setdefault("settings", {name: value for name, value in _SETTINGS.items() if name in known})
        if self._chosen_id is not None:
            arguments["id"] = self._chosen_id
            if self._may_exist:
                arguments["resume"] = "allow"
            self._may_exist |= not self._is_id_given  # A try that fails may have created the run all the same.
        try:
            init()
        except wandb.Error:
            if self._chosen_id is not None and wandb.run is None:
                loggers.free_wandb_id(self._chosen_id)
            raise


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    """Keep the values that JSON can hold."""
    numbers = {}
    for key, value in values.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            numbers[key] = value if isinstance(value, int | float | str) else float(value)
    return numbers
