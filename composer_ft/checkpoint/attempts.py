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
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from composer_ft.changes import Setup
from composer_ft.checkpoint.files import Files
from composer_ft.checkpoint.flight import THREAD_NAME
from composer_ft.checkpoint.manifest import stays_inside
from composer_ft.errors import Preempted

ATTEMPTS = "attempts"
_HEARTBEAT_SECONDS = 30
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SKYPILOT_TASK_ID")


def new_name() -> str:
    return f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(4)}"


class Attempt:
    """Rank 0 keeps the record. A rank that fails writes its traceback beside it, without waiting for any other."""

    def __init__(self, files: Files, name: str, rank: int, world_size: int) -> None:
        self._files, self.name, self._rank = files, name, rank
        self._pid, self._written_at = os.getpid(), 0.0
        self._courier: threading.Thread | None = None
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

    def update(self, wait: bool = True, **values: Any) -> None:
        """Without ``wait`` a thread writes it, if none is at work: a slow store must not hold up a step."""
        self._record.update(values, updated=_now())
        if self._rank or os.getpid() != self._pid:
            return
        if self._courier is not None and self._courier.is_alive():
            if not wait:
                return
            self._courier.join()
        self._written_at, text = time.monotonic(), json.dumps(self._record) + "\n"
        if wait:
            self._write(self.path, text)
        else:
            self._courier = threading.Thread(target=self._write, args=(self.path, text), name=THREAD_NAME)
            self._courier.start()

    def begin_fit(self, title: str, batch: int, setup: Setup) -> None:
        first = self._record["first_batch"]
        self.update(fit=title, setup=setup, first_batch=batch if first is None else first, last_batch=batch)

    def count_step(self, batch: int) -> None:
        self._record.update(steps=self._record["steps"] + 1, last_batch=batch)
        if not self._rank and time.monotonic() - self._written_at > _HEARTBEAT_SECONDS:
            self.update(wait=False)

    def count_pause(self, seconds: float) -> None:
        self._record["save_seconds"] = round(self._record["save_seconds"] + seconds, 4)

    def count_save(self, batch: int, seconds: float, waited: float, cost: float | None) -> None:
        self.count_pause(waited)
        longest = round(max(seconds, self._record["longest_save"] or 0), 4)
        self.update(False, saves=self._record["saves"] + 1, saved_batch=batch, longest_save=longest, save_cost=cost)

    def end(self, error: BaseException | None) -> None:
        if error is None:
            self.update(status="finished", reason=None)
        elif isinstance(error, Preempted | KeyboardInterrupt):
            self.update(status="stopped", reason=error.reason if isinstance(error, Preempted) else "Ctrl-C")
        else:
            self._write(f"{ATTEMPTS}/{self.name}.rank{self._rank}.txt", "".join(traceback.format_exception(error)))
            self.update(status="failed", reason=f"{type(error).__name__}: {error}".splitlines()[0])

    def follow(self, name: Any) -> None:
        """Mark the start that had the lock as killed, if it never said otherwise."""
        path = f"{ATTEMPTS}/{name}.json"
        record = _read(self._files, path) if name != self.name and stays_inside(path) else None
        if record is not None and record.get("status") == "running":
            self._write(path, json.dumps(record | {"status": "killed"}) + "\n")

    def _write(self, path: str, text: str) -> None:
        if os.getpid() == self._pid:  # A forked process closes its copy of the trainer too.
            with contextlib.suppress(OSError):
                self._files.overwrite(path, text.encode(errors="backslashreplace"))


class Experience(NamedTuple):
    """What earlier starts tell of this run's luck and of its saves."""

    seconds: float = 0.0
    failures: int = 0
    save_cost: float | None = None
    longest_save: float | None = None


def experience(files: Files, own_name: str, most: int) -> Experience:
    try:
        trained = [each for name, each in records(files, most).items() if name != own_name and each.get("fit")]
        saving: dict[str, Any] = next((each for each in reversed(trained) if each["saves"]), {})
        return Experience(
            sum(map(seconds_held, trained)),
            sum(each["status"] in ("running", "killed", "failed") for each in trained),
            float(saving.get("save_cost") or 0) or None,
            float(saving.get("longest_save") or saving["save_seconds"] / saving["saves"]) if saving else None,
        )
    except (OSError, ValueError, KeyError, TypeError):
        return Experience()


def records(files: Files, most: int | None = None) -> dict[str, dict[str, Any]]:
    """The newest that can be read, by name, oldest first."""
    names = [name.removesuffix(".json") for name in files.names(ATTEMPTS) if name.endswith(".json")][-(most or 0) :]
    with ThreadPoolExecutor(16) as threads:
        found = (threads.map if files.root is None else map)(
            lambda name: _read(files, f"{ATTEMPTS}/{name}.json"), names
        )
        return {name: record for name, record in zip(names, found, strict=True) if record is not None}


def seconds_held(record: dict[str, Any]) -> float:
    started, updated = (datetime.datetime.fromisoformat(record[key]) for key in ("started", "updated"))
    return max((updated - started).total_seconds(), 0)


def _read(files: Files, path: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, TypeError), files.read(path) as file:
        return dict(json.load(file))
    return None


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
