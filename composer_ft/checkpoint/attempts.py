"""The record that each start of a run leaves in ``attempts/``. It needs no torch.

No resume depends on these files, so a failure to write one never stops a run.
"""

import contextlib
import datetime
import json
import os
import secrets
import socket
import sys
import time
import traceback
from typing import Any

from composer_ft.changes import Setup
from composer_ft.checkpoint.files import LocalFiles
from composer_ft.checkpoint.manifest import stays_inside
from composer_ft.errors import Preempted

ATTEMPTS = "attempts"
_HEARTBEAT_SECONDS = 30
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SKYPILOT_TASK_ID")


def new_name() -> str:
    return f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(4)}"


class Attempt:
    """Rank 0 keeps the record. A rank that fails writes its traceback beside it, without waiting for any other."""

    def __init__(self, files: LocalFiles, name: str, rank: int, world_size: int) -> None:
        self._files, self.name, self._rank = files, name, rank
        self._pid, self._written_at = os.getpid(), 0.0
        self._record: dict[str, Any] = {
            "host": socket.gethostname(),
            "pid": self._pid,
            "world_size": world_size,
            "script": sys.argv[0] if sys.argv else None,
            "job": {key: os.environ[key] for key in _JOB_VARIABLES if key in os.environ},
            "started": _now(),
            "updated": None,
            "status": "running",
            "reason": None,
            "resumed_from": None,
            "fit": None,
            "first_batch": None,
            "last_batch": None,
            "steps": 0,
            "saved_batch": None,
            "saves": 0,
            "save_seconds": 0.0,
            "setup": None,
        }

    @property
    def path(self) -> str:
        return f"{ATTEMPTS}/{self.name}.json"

    @property
    def identity(self) -> dict[str, Any]:
        return {"attempt": self.name, **{key: self._record[key] for key in ("host", "pid", "started")}}

    @property
    def is_running(self) -> bool:
        return bool(self._record["status"] == "running")

    def update(self, **values: Any) -> None:
        self._record.update(values, updated=_now())
        self._written_at = time.monotonic()
        if self._rank == 0:
            self._write(self.path, json.dumps(self._record, indent=1) + "\n")

    def begin_fit(self, title: str, batch: int, setup: Setup) -> None:
        first = self._record["first_batch"]
        self.update(fit=title, setup=setup, first_batch=batch if first is None else first, last_batch=batch)

    def count_step(self, batch: int) -> None:
        self._record.update(steps=self._record["steps"] + 1, last_batch=batch)
        if time.monotonic() - self._written_at > _HEARTBEAT_SECONDS:
            self.update()

    def count_save(self, batch: int, seconds: float) -> None:
        total = round(self._record["save_seconds"] + seconds, 3)
        self.update(saves=self._record["saves"] + 1, saved_batch=batch, save_seconds=total)

    def end(self, error: BaseException | None) -> None:
        if error is None:
            self.update(status="finished", reason=None)
        elif isinstance(error, Preempted | KeyboardInterrupt):
            self.update(status="stopped", reason=error.reason if isinstance(error, Preempted) else "Ctrl-C")
        else:
            self._write(f"{ATTEMPTS}/{self.name}.rank{self._rank}.txt", "".join(traceback.format_exception(error)))
            self.update(status="failed", reason=f"{type(error).__name__}: {error}".splitlines()[0])

    def follow(self, name: Any) -> float | None:
        """Mark the start that had the lock as killed, if it never said otherwise. Gives its time for a save."""
        path = f"{ATTEMPTS}/{name}.json"
        if name == self.name or not stays_inside(path):
            return None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
            with self._files.read(path) as file:
                record = json.load(file)
            if record["status"] == "running":
                self._write(path, json.dumps(record | {"status": "killed"}, indent=1) + "\n")
            return float(record["save_seconds"] / record["saves"])
        return None

    def _write(self, path: str, text: str) -> None:
        if os.getpid() == self._pid:  # A forked process closes its copy of the trainer too.
            with contextlib.suppress(OSError):
                self._files.overwrite(path, text.encode(errors="backslashreplace"))


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
