"""Write and read the file in which one rank of an attempt records its steps.

``attempts/<attempt>.rank<N>.steps`` has a line of JSON where a fit begins, and then a line for each step. No resume
depends on it, so a failure to read or write it never stops a run.
"""

import contextlib
import json
import os
import threading
from typing import Any, NamedTuple

from composer_ft.attempts.record import ATTEMPTS, HEARTBEAT_SECONDS
from composer_ft.ledger.config_diff import Config
from composer_ft.resume_check.comparison import Step
from composer_ft.storage.backend import Backend
from composer_ft.storage.manifest import stays_inside

STEPS_AFTER_A_SAVE = 2048
"""A restart begins at a checkpoint, so only this many steps after each are recorded."""
_ENDING = ".steps"
_SECONDS_TO_A_SYNC = 1.0
_OTHER_ATTEMPTS_READ = 3


class Origin(NamedTuple):
    """The checkpoint from which an attempt resumes."""

    saved_by: str | None
    """The attempt that has saved it, or None at the run's beginning."""
    step: int


Recorded = dict[int, tuple[Config, Step]]


class StepRecord:
    """Writes one rank's file, and drops the steps that a checkpoint has saved.

    On a disk each line is appended at once, and synced within a second. Elsewhere a thread replaces the file.
    """

    def __init__(self, backend: Backend, attempt: str, rank: int) -> None:
        self._backend = backend
        self._attempt = attempt
        self._rank = rank
        self._path = _path_of(attempt, rank)
        self._lines: list[tuple[int, bytes]] = []
        """Each line with its step. A fit's first line has the step at which the fit begins."""
        self._saved = 0
        self._limit = 0
        self._descriptor: int | None = None
        self._needs_flush = False
        self._exists = False
        self._has_committed = False
        self._has_deleted_older = False
        self._thread: threading.Thread | None = None
        self._fit_has_ended = threading.Event()

    def begin_fit(self, step: int, origin: Origin, config: Config) -> None:
        # A fit that is called again after an error goes back to its checkpoint.
        self._lines = [line for line in self._lines if line[0] < step]
        self._lines.append((step, json.dumps({"origin": origin, "setup": config}).encode() + b"\n"))
        self._limit = step + STEPS_AFTER_A_SAVE
        self._compact()
        self._fit_has_ended.clear()
        self._thread = threading.Thread(target=self._flush_periodically, name="composer_ft steps", daemon=True)
        self._thread.start()

    def wants(self, step: int) -> bool:
        return step < self._limit

    def add(self, step: int, fingerprint: Step) -> None:
        line = f"{step} {' '.join(fingerprint)}\n".encode()
        self._lines.append((step, line))
        self._needs_flush = True
        if self._descriptor is not None:
            try:
                os.write(self._descriptor, line)
            except OSError:
                self._close()

    def save_began(self, step: int) -> None:
        self._limit = step + STEPS_AFTER_A_SAVE

    def saved(self, step: int) -> None:
        self._saved = step
        self._has_committed = True
        if len(self._lines) > STEPS_AFTER_A_SAVE:
            self._compact()

    def end_fit(self) -> None:
        """Stop the thread. The file stays only if it has steps that no checkpoint has saved."""
        if self._thread is None:
            return
        self._fit_has_ended.set()
        self._thread.join()
        self._thread = None
        self._delete_older()
        if any(step >= self._saved and not _begins_a_fit(line) for step, line in self._lines):
            self._flush()
        elif self._exists:
            self._exists = False
            with contextlib.suppress(OSError):
                self._backend.delete(self._path)
        self._close()

    def _compact(self) -> None:
        """Drop the steps that are saved, and begin the file anew."""
        fits = [place for place, (step, line) in enumerate(self._lines) if _begins_a_fit(line) and step <= self._saved]
        lines = self._lines[max(fits, default=0) :]
        self._lines = [(step, line) for step, line in lines if step >= self._saved or _begins_a_fit(line)]
        self._close()
        if self._backend.can_append:
            assert self._backend.root is not None
            with contextlib.suppress(OSError):
                self._write_whole()
                self._descriptor = os.open(self._backend.root / self._path, os.O_WRONLY | os.O_APPEND)

    def _flush_periodically(self) -> None:
        seconds = _SECONDS_TO_A_SYNC
        while not self._fit_has_ended.wait(seconds):
            is_slow = self._needs_flush and not self._backend.can_append
            self._flush()
            self._delete_older()
            seconds = HEARTBEAT_SECONDS if is_slow else _SECONDS_TO_A_SYNC

    def _flush(self) -> None:
        if not self._needs_flush:
            return
        self._needs_flush = False
        with contextlib.suppress(OSError):
            if not self._backend.can_append:
                self._write_whole()
                return
            assert self._backend.root is not None
            with (self._backend.root / self._path).open("rb") as file:
                os.fsync(file.fileno())

    def _write_whole(self) -> None:
        self._exists = True
        self._backend.overwrite(self._path, b"".join(line for _, line in list(self._lines)))

    def _delete_older(self) -> None:
        """Delete the files of earlier attempts, once this one has committed a checkpoint."""
        if not self._has_committed or self._has_deleted_older or self._rank:
            return
        self._has_deleted_older = True
        with contextlib.suppress(OSError):
            for name in self._backend.names(ATTEMPTS):
                if name.endswith(_ENDING) and name < self._attempt:
                    self._backend.delete(f"{ATTEMPTS}/{name}")

    def _close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
        self._descriptor = None


def read_steps(backend: Backend, origin: Origin, rank: int, but: str) -> Recorded:
    """Read the steps after a checkpoint: those of the attempt that saved it, or else those of an earlier restart.

    ``but`` names this attempt, whose own file is left out.
    """
    if origin.saved_by is not None and (steps := _read(backend, origin.saved_by, rank, origin.step)[1]):
        return steps
    ending = f".rank{rank}{_ENDING}"
    attempts: list[str] = []
    with contextlib.suppress(OSError):
        attempts = [name.removesuffix(ending) for name in backend.names(ATTEMPTS) if name.endswith(ending)]
    others = [attempt for attempt in reversed(attempts) if attempt not in (but, origin.saved_by)]
    found = (_read(backend, attempt, rank, origin.step) for attempt in others[:_OTHER_ATTEMPTS_READ])
    return max((steps for its_origin, steps in found if its_origin == list(origin)), key=len, default={})


def _read(backend: Backend, attempt: str, rank: int, first_step: int) -> tuple[Any, Recorded]:
    """Read an attempt's origin, and its steps from ``first_step`` up to any line that is torn or missing."""
    origin = None
    config: Config | None = None
    steps: Recorded = {}
    if not stays_inside(path := _path_of(attempt, rank)):
        return origin, steps
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError), backend.read(path) as file:
        for line in file.read().split(b"\n")[:-1]:
            if _begins_a_fit(line):
                header = json.loads(line)
                origin = header["origin"]
                config = {key: dict(values) for key, values in header["setup"].items()}
                continue
            number, *texts = line.decode().split()
            step = Step(*texts)
            float(step.loss)  # It raises if the line is damaged.
            if int(number) == first_step + len(steps) and config is not None:
                steps[int(number)] = config, step
    return origin, steps


def _path_of(attempt: str, rank: int) -> str:
    return f"{ATTEMPTS}/{attempt}.rank{rank}{_ENDING}"


def _begins_a_fit(line: bytes) -> bool:
    return line.startswith(b"{")
