"""One start's hold on a run's folder: the lock, the signals, and the record of how it went."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from composer_ft.checkpoint import attempts
from composer_ft.checkpoint.folder import RunFolder
from composer_ft.checkpoint.lock import Lock
from composer_ft.checkpoint.options import SaveOptions
from composer_ft.checkpoint.policy import WhenToSave
from composer_ft.errors import CheckpointError, Preempted
from composer_ft.history import starts
from composer_ft.notices import say, warn
from composer_ft.preemption.deadline import process_start
from composer_ft.preemption.requests import Requests
from composer_ft.preemption.signals import in_notebook
from composer_ft.ranks import Ranks

_SECONDS_FOR_A_FILE_TO_SHOW = 5
_STARTS_TO_LEARN_FROM = 50
_processes_with_a_trainer: set[int] = set()


class Tenure:
    def __init__(self, options: SaveOptions, run_name: str, requests: Requests, when: WhenToSave) -> None:
        self.team, self.requests, self._when = Ranks(), requests, when
        self.folder = RunFolder(options, run_name, self.team)
        name = self.team.first("Starting", attempts.new_name)
        self.attempt = attempts.Attempt(self.folder.files, name, self.team.rank, self.team.size, _began())
        self._lock = Lock(self.folder.files.root)
        self._has_lock = self._is_prepared = False
        self._fits = 0
        self._earlier_error = getattr(sys, "last_value", None)

    @property
    def has_lock(self) -> bool:
        return self._has_lock

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around the trainer's constructor. The lock comes first, so that the checkpoint found stays the newest."""
        try:
            with self._recording():
                self.requests.open(self.folder.files)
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
            # Without a lock, an old copy of the job may have saved on its way out since this one looked.
            if not self._has_lock or (self.folder.files.root is None and self._fits == 1):
                self._require_lock()
            if not self.attempt.is_running:
                self.attempt.update(status="running", reason=None, refused=False)
            yield

    def prepare_to_write(self, step: int) -> None:
        """Only when a fit trains on from ``step``, since a script that replays or evaluates may have no right to."""
        if not self._is_prepared:
            earlier = self.team.first("Reading the folder", self._check_and_read_starts)
            self._is_prepared = True
            self._learn_from(starts.with_kept_steps(earlier, step))

    def _check_and_read_starts(self) -> list[starts.Start]:
        files = self.folder.files
        try:
            files.check_writable()
        except OSError as error:
            raise CheckpointError(f"Cannot write to {files.location}: {error.strerror or error}") from error
        if self.folder.replaces_a_run:
            self.attempt.update(replaces_run=True)
            return []
        with contextlib.suppress(OSError):
            return starts.that_held_the_run(starts.read_starts(files, but=self.attempt.name))
        return []

    def _learn_from(self, earlier: list[starts.Start]) -> None:
        self.attempt.earlier = sum(each.kept_seconds for each in earlier), sum(each.held for each in earlier)
        trained = [each for each in earlier if each.fit][-_STARTS_TO_LEARN_FROM:]
        saving = next((each for each in reversed(trained) if each.saves), None)
        failures = sum(each.status in starts.LOSING for each in trained)
        self._when.pace.learn(
            sum(each.held for each in trained), failures, None if saving is None else saving.save_cost
        )
        if saving is not None:
            self.requests.note_save(saving.longest_save)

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
        self.folder.free_memory()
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

        def attempt() -> str | None:
            if self._lock.acquire(self.attempt.identity):
                self.folder.is_sole_writer = self._lock.is_held
                if self._lock.is_held:
                    self.attempt.follow(self._lock.holder.get("attempt"))
                return None
            known = {"pid": "?", "host": "?", "started": "?"} | self._lock.holder
            return "process {pid} on {host}, started {started}".format_map(known)

        holder = self.team.first("Locking the folder", attempt)
        self._has_lock = holder is None
        return holder

    def _require_lock(self) -> None:
        if holder := self._try_lock():
            reason = f"{self.folder.name} is in use by {holder}"
        elif self.team.first("Reading the folder", self.folder.has_moved_on):
            reason = f"another process has saved to {self.folder.name} since this trainer was built"
        else:
            return
        self.attempt.update(refused=not self._is_prepared)
        say(f"Nothing is trained, as {reason}. Run the same command again once that one has ended.")
        self.requests.listener.mark_stopped()
        raise Preempted(reason)

    def _release(self) -> None:
        self._lock.release()
        self._has_lock = self.folder.is_sole_writer = False

    def _warn_unless_all_see_the_folder(self) -> None:
        if self.team.size == 1 or self.folder.files.root is None:
            return
        record = self.folder.files.root / self.attempt.path
        if not self.team.first("Reading the folder", record.exists):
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


def _began() -> float:
    """A job's first trainer answers for the imports too."""
    is_first = os.getpid() not in _processes_with_a_trainer and not in_notebook()
    _processes_with_a_trainer.add(os.getpid())
    return process_start() if is_first else time.time()
