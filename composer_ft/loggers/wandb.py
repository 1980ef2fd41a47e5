"""``WandBLogger``: every start has the same run id, and sends only the steps that W&B lacks.

W&B cannot be told to flush, and a step that it has closed takes no more values. So each save leaves the latest rows
beside the checkpoint for a restart to send, and a step's row is held back until its batch begins.
"""

import contextlib
import json
import os
import secrets
import time
from collections import deque
from pathlib import Path
from typing import Any

import wandb
from composer.loggers import WandBLogger

from composer_ft._composer import loggers as insides
from composer_ft.checkpoint.attempts import ATTEMPTS, read_json
from composer_ft.loggers.backend import Backend, Outcome, Setting

_SECONDS_BETWEEN_WRITES = 1.0
_SECONDS_AT_RISK = 60
_MOST_ROWS = 1000
_EXIT_CODES = {Outcome.STOPPED: 75, Outcome.FAILED: 1}


class WandB(Backend):
    sends_late = True

    def __init__(self, logger: WandBLogger, note: dict[str, Any], setting: Setting) -> None:
        super().__init__(logger, note, setting)
        self._run: Any = None
        self._rows: deque[tuple[float, int, dict[str, Any]]] = deque(maxlen=_MOST_ROWS)
        self._held: list[tuple[dict[str, Any], int]] = []
        self._running_step: int | None = None
        self._first_open_step = 0
        self._earlier_id = note.get("id")
        self._choose_id(insides.wandb_arguments(logger))
        self.replace("log_hyperparameters", lambda values: wandb.config.update(values, allow_val_change=True))

    def opened(self) -> None:
        self._run = wandb.run
        self.note["id"] = self._run.id
        self.goes_on = self._run.id == self._earlier_id and not self._run.disabled

    def go_back(self, step: int | None) -> None:
        if self.has_logged:  # A fit is called again after an error.
            self._first_open_step, self._held = self._rows[-1][1] if self._rows else 0, []
            return
        if not self._run.offline:
            self._first_open_step = self._run.starting_step
        elif (row := self._last_offline_row()) is not None:
            self._first_open_step, self.logged = row[0], {(key, row[0]) for key in row[1]}
        for at, values in (read_json(self.setting.files, self._path) or {}).items():
            if step is not None and int(at) <= step:
                self.log(values, int(at))

    def begin_step(self, step: int) -> None:
        self._running_step = step
        self._hand_over()

    def log(self, metrics: dict[str, Any], step: int | None) -> None:
        if step is None or step >= self._first_open_step:
            super().log(metrics, step)

    def send(self, metrics: dict[str, Any], step: int | None) -> None:
        if step is not None:
            if not self._rows or self._rows[-1][1] != step:
                self._rows.append((time.monotonic(), step, {}))
            self._rows[-1][2].update(metrics)
        if step is not None and self._running_step is not None and step > self._running_step:
            self._held.append((dict(metrics), step))
        else:
            super().send(metrics, step)

    def flush(self) -> None:
        if not self._rows:
            return
        while self._rows[0][0] < self._rows[-1][0] - _SECONDS_AT_RISK:
            self._rows.popleft()
        rows = {step: _numbers(values) for _, step, values in self._rows}
        self.setting.files.overwrite(self._path, json.dumps(rows).encode())

    def fit_returned(self) -> None:
        self._running_step = None
        self._hand_over()

    def end(self, outcome: Outcome, has_say: bool) -> None:
        is_open = self._run is not None and wandb.run is self._run
        if not is_open or outcome not in _EXIT_CODES:
            return
        if outcome is Outcome.STOPPED:
            self._run.mark_preempting()
        self._run.finish(_EXIT_CODES[outcome])

    @property
    def _path(self) -> str:
        return f"{ATTEMPTS}/wandb-{self._run.id}.rows"

    def _choose_id(self, arguments: dict[str, Any]) -> None:
        settings = arguments.setdefault("settings", insides.wandb_flush_setting(_SECONDS_BETWEEN_WRITES)) or {}

        def given(name: str) -> Any:
            in_settings = settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)
            return arguments.get(name) or in_settings or os.environ.get(f"WANDB_{name.upper()}")

        if wandb.run is not None or given("resume_from") or given("fork_from"):
            return  # The script has chosen its run by other means.
        self.note["id"] = arguments["id"] = given("id") or given("run_id") or self._earlier_id or secrets.token_hex(6)
        if self.note["id"] == self._earlier_id:
            arguments["resume"] = "allow"

    def _last_offline_row(self) -> tuple[int, set[str]] | None:
        own = Path(self._run.settings.sync_file)
        paths = (path for path in own.parents[1].glob(f"offline-run-*/{own.name}") if path != own)
        rows = [row for row in map(insides.last_wandb_row, paths) if row is not None]
        last = max((step for step, _ in rows), default=None)
        return None if last is None else (last, {key for step, keys in rows if step == last for key in keys})

    def _hand_over(self) -> None:
        held, self._held = self._held, []
        for metrics, step in held:
            super().send(metrics, step)


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    numbers = {}
    for key, value in values.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            numbers[key] = value if isinstance(value, int | float | str) else float(value)
    return numbers
