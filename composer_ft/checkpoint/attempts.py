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
import threading
import time
import traceback
from typing import Any

from composer_ft.changes import Setup
from composer_ft.checkpoint.files import Files
from composer_ft.checkpoint.flight import THREAD_NAME
from composer_ft.checkpoint.manifest import stays_inside
from composer_ft.checkpoint.trace import Trace
from composer_ft.errors import Preempted

ATTEMPTS = "attempts"
HEARTBEAT_SECONDS = 10
_HEARTBEAT_ON_A_DISK = 2
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SKYPILOT_TASK_ID")


def new_name() -> str:
    return f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(4)}"


class Attempt:
    """Rank 0 keeps the record. A rank that fails writes its traceback beside it, without waiting for any other."""

    def __init__(self, files: Files, name: str, rank: int, world_size: int, began: float) -> None:
        """``began`` is when the job took the machine, in seconds since the epoch."""
        self._files, self.name, self._rank = files, name, rank
        self._pid, self._written_at = os.getpid(), 0.0
        self._courier: threading.Thread | None = None
        self._heartbeat = HEARTBEAT_SECONDS if files.root is None else _HEARTBEAT_ON_A_DISK
        self._began = self._accounted_until = time.monotonic() - max(time.time() - began, 0)
        self.trace = Trace()
        self.earlier = (0.0, 0.0)
        """The seconds of the earlier starts: in steps that were kept, and in all."""
        self._record: dict[str, Any] = {
            "host": socket.gethostname(),
            "pid": self._pid,
            "world_size": world_size,
            "script": sys.argv[0] if sys.argv else None,
            "job": {key: os.environ[key] for key in _JOB_VARIABLES if key in os.environ},
            "began": _moment(began),
            "started": _moment(time.time()),
            "updated": None,
            "status": "running",
            "reason": None,
            "resumed_from": None,
            "fit": None,
            "first_batch": None,
            "last_batch": None,
            "first_step": None,
            "steps": 0,
            "startup_seconds": 0.0,
            "step_seconds": 0.0,
            "eval_seconds": 0.0,
            "saved_batch": None,
            "saves": 0,
            "save_seconds": 0.0,
            "longest_save": None,
            "save_cost": None,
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

    @property
    def goodput(self) -> float:
        """The share of the run's time so far that went into steps which are still part of the model."""
        kept, held = self.earlier
        return float((kept + self._record["step_seconds"]) / (held + time.monotonic() - self._began))

    def update(self, wait: bool = True, **values: Any) -> None:
        """Without ``wait`` a thread writes it, if none is at work: a slow store must not hold up a step."""
        self._record.update(values, updated=_moment(time.time()))
        if self._rank or os.getpid() != self._pid:
            return
        if self._courier is not None and self._courier.is_alive():
            if not wait:
                return
            self._courier.join()
        self._written_at, texts = time.monotonic(), {self.path: json.dumps(self._record) + "\n"}
        if self._record["steps"]:
            texts[f"{ATTEMPTS}/{self.name}.trace"] = self.trace.to_json()
        if wait:
            self._write(texts)
        else:
            self._courier = threading.Thread(target=self._write, args=(texts,), name=THREAD_NAME)
            self._courier.start()

    def begin_fit(self, title: str, batch: int, step: int, setup: Setup) -> None:
        """``batch`` is on the trainer's clock, and ``step`` on the run's."""
        self.account(None if self._record["steps"] else "startup_seconds")
        first = {"first_batch": batch, "first_step": step} if self._record["first_batch"] is None else {}
        self.update(True, fit=title, setup=setup, last_batch=batch, **first)

    def account(self, key: str | None) -> None:
        """Put the time since the last call down to ``key``."""
        now, before = time.monotonic(), self._accounted_until
        self._accounted_until = now
        if key is not None:
            self._record[key] += now - before
        if now - self._written_at > self._heartbeat and key in ("step_seconds", "eval_seconds") and not self._rank:
            self.update(wait=False)

    def count_step(self, batch: int) -> None:
        self._record["steps"] += 1
        self._record["last_batch"] = batch
        self.account("step_seconds")

    def count_save(self, batch: int, seconds: float, waited: float, cost: float | None) -> None:
        self._record["save_seconds"] += waited
        self._record["step_seconds"] = max(self._record["step_seconds"] - waited, 0)
        longest = round(max(seconds, self._record["longest_save"] or 0), 4)
        self.update(False, saves=self._record["saves"] + 1, saved_batch=batch, longest_save=longest, save_cost=cost)

    def end(self, error: BaseException | None) -> None:
        if error is None:
            self.update(status="finished", reason=None)
        elif isinstance(error, Preempted | KeyboardInterrupt):
            self.update(status="stopped", reason=error.reason if isinstance(error, Preempted) else "Ctrl-C")
        else:
            self._write({f"{ATTEMPTS}/{self.name}.rank{self._rank}.txt": "".join(traceback.format_exception(error))})
            self.update(status="failed", reason=f"{type(error).__name__}: {error}".splitlines()[0])

    def follow(self, name: Any) -> None:
        """Mark the start that had the lock as killed, if it never said otherwise."""
        path = f"{ATTEMPTS}/{name}.json"
        record = read_json(self._files, path) if name != self.name and stays_inside(path) else None
        if record is not None and record.get("status") == "running":
            self._write({path: json.dumps(record | {"status": "killed"}) + "\n"})

    def _write(self, texts: dict[str, str]) -> None:
        if os.getpid() == self._pid:  # A forked process closes its copy of the trainer too.
            with contextlib.suppress(OSError):
                for path, text in texts.items():
                    self._files.overwrite(path, text.encode(errors="backslashreplace"))


def read_json(files: Files, path: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, TypeError), files.read(path) as file:
        return dict(json.load(file))
    return None


def _moment(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="milliseconds")
