"""One start's hold on a run's folder: the lock, the signals, and the record of how it went."""

import contextlib
import sys
import time
from collections.abc import Iterator

from composer_ft.checkpoint import attempts
from composer_ft.checkpoint.folder import RunFolder, SaveOptions
from composer_ft.checkpoint.lock import Lock
from composer_ft.errors import Preempted
from composer_ft.notices import say, warn
from composer_ft.preemption.requests import Requests
from composer_ft.ranks import Ranks

_SECONDS_FOR_A_FILE_TO_SHOW = 5


class Tenure:
    def __init__(self, options: SaveOptions, run_name: str, requests: Requests) -> None:
        self.team, self.requests = Ranks(), requests
        self.folder = RunFolder(options, run_name, self.team)
        name = self.team.first("Starting", attempts.new_name)
        self.attempt = attempts.Attempt(self.folder.files, name, self.team.rank, self.team.size)
        self._lock = Lock(self.folder.files.root)
        self._has_lock = False
        self._fits = 0
        self._earlier_error = getattr(sys, "last_value", None)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around the trainer's constructor. The lock comes first, so that the checkpoint found stays the newest."""
        try:
            with self._recording():
                self.requests.open(self.folder.files.root)
                self.attempt.update()
                self._try_lock()
                self._warn_unless_all_see_the_folder()
                yield
                self.attempt.update(resumed_from=self.folder.newest_number)
        except BaseException:
            self.requests.close()
            raise

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Around a fit.

        Raises:
            Preempted: Another process has the run.
        """
        with self._recording():
            self._fits += 1
            self.team.channel = f"composer_ft/{self.attempt.name}/{self._fits}"
            if not self._has_lock:
                self._require_lock()
            if not self.attempt.is_running:
                self.attempt.update(status="running", reason=None)
            yield

    def only_reads(self) -> None:
        """A script that evaluates a run must not keep it from training."""
        self._release()
        self.requests.close()
        self.attempt.update(status="read")

    def close(self) -> None:
        if self.attempt.is_running:
            # Python sets this before its exit hooks, if the script ended with an error outside any fit.
            error = getattr(sys, "last_value", None)
            error = None if error is self._earlier_error or hasattr(sys, "ps1") else error
            signal = self.requests.listener.received
            self.attempt.end(error if signal is None else Preempted(signal.name))
        self._release()

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.attempt.end(error)
            self._release()
            raise

    def _try_lock(self) -> str | None:
        """Take the lock, or say who has it."""

        def attempt() -> tuple[str | None, float | None]:
            if self._lock.acquire(self.attempt.identity):
                self.folder.is_sole_writer = self._lock.is_held
                return None, self.attempt.follow(self._lock.holder.get("attempt")) if self._lock.is_held else None
            known = {"pid": "?", "host": "?", "started": "?"} | self._lock.holder
            return "process {pid} on {host}, started {started}".format_map(known), None

        holder, save_seconds = self.team.first("Locking the folder", attempt)
        self._has_lock = holder is None
        if save_seconds is not None:
            self.requests.note_save(save_seconds)
        return holder

    def _require_lock(self) -> None:
        if holder := self._try_lock():
            reason = f"{self.folder.name} is in use by {holder}"
        elif self.team.first("Reading the folder", self.folder.has_moved_on):
            reason = f"another process has saved to {self.folder.name} since this trainer was built"
        else:
            return
        say(f"Nothing is trained, as {reason}. Run the same command again once that one has ended.")
        self.requests.listener.mark_stopped()
        raise Preempted(reason)

    def _release(self) -> None:
        self._lock.release()
        self._has_lock = self.folder.is_sole_writer = False

    def _warn_unless_all_see_the_folder(self) -> None:
        record = self.folder.files.root / self.attempt.path
        if self.team.size == 1 or not self.team.first("Reading the folder", record.exists):
            return

        def sees_it() -> bool:
            give_up = time.monotonic() + _SECONDS_FOR_A_FILE_TO_SHOW
            while not record.exists() and time.monotonic() < give_up:
                time.sleep(0.1)
            return record.exists()

        if blind := [str(rank) for rank, sees in enumerate(self.team.each("Reading the folder", sees_it)) if not sees]:
            warn(
                f"Rank {', '.join(blind)} does not see what rank 0 writes to {self.folder.name}, so a restart "
                "cannot load it. Choose a save_folder that all nodes share."
            )
