"""Keep the running attempt's record up to date. No resume depends on it, so a failed write never stops a run."""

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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from composer_ft.attempts.record import ACTIVITIES, ATTEMPTS, HEARTBEAT_SECONDS, AttemptRecord, read_json, record_path
from composer_ft.attempts.trace import Trace, trace_path
from composer_ft.errors import Preempted
from composer_ft.ledger.config_diff import Config
from composer_ft.storage.backend import Backend
from composer_ft.storage.background import THREAD_NAME
from composer_ft.storage.manifest import stays_inside
from composer_ft.storage.retry import TransientError, may_pass

_HEARTBEAT_ON_A_DISK = 2
_TIME_IN_A_NAME = "%Y%m%dT%H%M%S.%fZ"
_PAUSE_FOR_THE_LAST_WRITE = 1.1
"""Some stores take only one write a second to a name."""
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SKYPILOT_TASK_ID")


def new_name(backend: Backend) -> str:
    """Make a unique name for an attempt. It sorts after those of earlier ones, also if the clock has been set back."""
    moments = [datetime.datetime.now(datetime.UTC).replace(tzinfo=None)]
    with contextlib.suppress(OSError, ValueError):
        newest = max(name for name in backend.names(ATTEMPTS) if name[:8].isdigit())
        moments.append(
            datetime.datetime.strptime(newest.partition("-")[0], _TIME_IN_A_NAME) + datetime.datetime.resolution
        )
    return f"{max(moments):{_TIME_IN_A_NAME}}-{secrets.token_hex(4)}"


class AttemptRecorder:
    """Writes an ``AttemptRecord`` on rank 0. A rank that fails writes its traceback beside it, and waits for no other.

    ``began`` is the Unix time at which the job took the machine.
    """

    def __init__(self, backend: Backend, name: str, rank: int, world_size: int, began: float) -> None:
        self.name = name
        self.path = record_path(name)
        self._trace = Trace()
        self._backend = backend
        self._rank = rank
        self._writes = not rank
        self._heartbeat = HEARTBEAT_SECONDS if backend.root is None else _HEARTBEAT_ON_A_DISK
        self._thread: threading.Thread | None = None
        self._changing = threading.Lock()
        """The watchdog's thread changes the record too."""
        self._written_at = 0.0
        now = time.time()
        self._accounted_until = time.monotonic() - max(now - began, 0)
        self._allocated_since = self._accounted_until
        """The origin from which the monotonic clock gives the allocated time of all attempts."""
        self._kept_earlier = 0.0
        script = sys.argv[0] if sys.argv else None
        job = {key: os.environ[key] for key in _JOB_VARIABLES if key in os.environ}
        self._record = AttemptRecord(name, socket.gethostname(), began, now, now, os.getpid(), world_size, script, job)
        # What changes at every step is counted here, and goes into the record only when that is written.
        self._steps = 0
        self._last_batch: int | None = None
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._offset = 0
        self._learning_rate = 0.0
        self._is_starting = True

    @property
    def identity(self) -> dict[str, Any]:
        """What the lock file says of its holder."""
        saved = self._record.to_dict()
        return {"attempt": self.name, **{key: saved[key] for key in ("host", "pid", "started")}}

    @property
    def is_running(self) -> bool:
        return self._record.status == "running"

    @property
    def goodput(self) -> float:
        """The share of the run's allocated time so far that went into steps which are still part of the model."""
        return (self._kept_earlier + self._seconds["step_seconds"]) / (time.monotonic() - self._allocated_since)

    def continue_after(self, earlier: Sequence[AttemptRecord]) -> None:
        """Count the run's earlier attempts in ``goodput``. Call it once, with the result of ``with_kept_steps``."""
        self._kept_earlier += sum(attempt.kept_seconds for attempt in earlier)
        self._allocated_since -= sum(attempt.allocated_seconds for attempt in earlier)

    def update(self, wait: bool = True, **values: Any) -> None:
        """Set fields of the record, and write it.

        Without ``wait`` a thread writes it, unless one is still at work: a slow store must not hold up a step.
        """
        counted: dict[str, Any] = {"steps": self._steps, "last_batch": self._last_batch, **self._seconds}
        is_forked = os.getpid() != self._record.pid
        with contextlib.nullcontext() if is_forked else self._changing:
            self._record = replace(self._record, updated=time.time(), **counted, **values)
        if not self._writes or is_forked:
            return
        if (thread := self._thread) is not None and thread.is_alive():
            if not wait:
                return
            thread.join()
        self._written_at = time.monotonic()
        texts = {self.path: json.dumps(self._record.to_dict()) + "\n"}
        if self._steps or self._trace.scores:
            texts[trace_path(self.name)] = self._trace.to_json()
        if wait:
            self._write(texts, is_last=not self.is_running)
        else:
            thread = threading.Thread(target=self._write, args=(texts,), name=THREAD_NAME)
            thread.start()
            self._thread = thread

    def begin_fit(self, title: str, batch: int, step: int, setup: Config) -> None:
        """Record that a fit begins to train, at ``batch`` on the trainer's clock and ``step`` on the run's."""
        self.account(None if self._steps else "startup_seconds")
        self._last_batch = batch
        self._offset = step - batch
        self._trace.go_on_from(step)
        if (first_step := self._record.first_step) is None:
            self.update(fit=title, setup=setup, first_batch=batch, first_step=step)
        else:
            self.update(fit=title, setup=setup, rewound=max(first_step + self._steps - step, 0))

    def step_of(self, batch: int) -> int:
        """Convert a batch of the running fit from the trainer's clock to the run's."""
        return batch + self._offset

    def account(self, key: str | None) -> None:
        """Add the time since the last call to one of the ``ACTIVITIES``, or to none, and keep up the heartbeat."""
        now = time.monotonic()
        if key is not None:
            self._seconds[key] += now - self._accounted_until
        self._accounted_until = now
        if now - self._written_at > self._heartbeat and key in ("step_seconds", "eval_seconds") and not self._rank:
            self.update(wait=False)

    def begin_step(self, learning_rate: Callable[[], float]) -> None:
        if self._is_starting:  # Finding the place in the data is part of the start-up.
            self._is_starting = False
            self.account("startup_seconds")
        if self._trace.wants_learning_rate:
            self._learning_rate = learning_rate()

    def count_step(self, batch: int, loss: float) -> None:
        self._trace.add_step(self.step_of(batch), loss, self._learning_rate)
        self._steps += 1
        self._last_batch = batch
        self.account("step_seconds")

    def count_evaluation(self, batch: int, scores: Mapping[str, float]) -> None:
        """Record the scores of a step, which no manifest has unless that step is saved and kept."""
        if self._record.first_step is not None:
            self._trace.add_scores(self.step_of(batch), scores)
        self.account("eval_seconds")

    def count_save(self, batch: int, seconds: float, least: float, waited: float, cost: float | None) -> None:
        """Record a save that took ``seconds`` to commit, or ``least`` if repeated, and for which a step ``waited``."""
        self._trace.add_save(self.step_of(batch))
        self._seconds["save_seconds"] += waited
        self._seconds["step_seconds"] = max(self._seconds["step_seconds"] - waited, 0)
        self.update(
            False,
            saves=self._record.saves + 1,
            saved_batch=batch,
            longest_save=round(max(seconds, self._record.longest_save), 4),
            quickest_save=round(min(least, self._record.quickest_save or least), 4),
            save_cost=cost,
        )

    def end(self, error: BaseException | None) -> None:
        """Record that the attempt has finished, was stopped, or has failed with ``error``."""
        if error is None:
            self.update(status="finished", reason=None)
        elif isinstance(error, Preempted | KeyboardInterrupt):
            self.update(status="stopped", reason=error.reason if isinstance(error, Preempted) else "Ctrl-C")
        else:
            self._write_stacks("".join(traceback.format_exception(error)))
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            self.update(status="failed", reason=reason, restartable=isinstance(error, TransientError))

    def end_stalled(self, reason: str, stacks: str) -> None:
        """Record that the watchdog is ending the attempt."""
        self._write_stacks(stacks)
        self.update(status="stalled", reason=reason)

    def note_rescue(self, batch: int | None, **ending: Any) -> None:
        """Record, on any rank, that survivors have saved ``batch`` or nothing, and how the attempt ends."""
        self._writes = True
        if batch is not None and batch != self._record.saved_batch:
            self._trace.add_save(self.step_of(batch))
            ending |= {"saves": self._record.saves + 1, "saved_batch": batch}
        self.update(stalled_since=None, **ending)

    def mark_killed(self, name: Any) -> None:
        """Mark the attempt that had the lock before as killed, if its record still says that it is running."""
        path = record_path(name)
        saved = read_json(self._backend, path) if name != self.name and stays_inside(path) else None
        if saved is not None and saved.get("status") == "running":  # As JSON, so that another release's keys stay.
            self._write({path: json.dumps(saved | {"status": "killed"}) + "\n"})

    def _write_stacks(self, text: str) -> None:
        self._write({f"{ATTEMPTS}/{self.name}.rank{self._rank}.txt": text})

    def _write(self, texts: dict[str, str], is_last: bool = False) -> None:
        """No later write makes up for the last one, so that is tried twice."""
        if os.getpid() != self._record.pid:  # A forked process closes its copy of the trainer too.
            return
        try:
            for path, text in texts.items():
                self._backend.overwrite(path, text.encode(errors="backslashreplace"))
        except OSError as error:
            if is_last and may_pass(error):
                time.sleep(_PAUSE_FOR_THE_LAST_WRITE)
                self._write(texts)
