"""End a job that has lost a rank: stop this rank's training, have one survivor save, and exit with code 75.

The training thread may be waiting in a collective that never ends, so all of this runs on threads of its own.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NoReturn

from composer_ft.attempts.recorder import AttemptRecorder
from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.manager import CheckpointManager
from composer_ft.checkpoint.safe_point import CannotRollBack, Rollback
from composer_ft.errors import Preempted
from composer_ft.preemption import launcher_link
from composer_ft.preemption.hang_exit import exit_at_once
from composer_ft.preemption.watchdog import Watchdog
from composer_ft.storage.background import SaveFuture
from composer_ft.survivors.election import save_in_turn
from composer_ft.survivors.keeper import Keeper
from composer_ft.survivors.ring import News, Ring
from composer_ft.torch_utils.distributed import SideStream, TorchCoordinator, is_a_lost_connection
from composer_ft.utils.coordinator import Result, on_a_thread
from composer_ft.utils.logging import first_few, log_info

_LONGEST_SILENCE = 60.0
_AFTER_THE_WATCHDOG = 2.0
_SECONDS_TO_SETTLE = 1.0
"""A collective that the lost rank has done its part of ends within this, and so does the way of the news."""
_POLL_SECONDS = 0.02


def silence_limit(dist_timeout: float, hang_timeout: float | None) -> float:
    """For how many seconds a rank may be silent. That is well before a collective times out and NCCL aborts."""
    return min(_LONGEST_SILENCE, dist_timeout / 2, (hang_timeout or _LONGEST_SILENCE) + _AFTER_THE_WATCHDOG)


class Survivors:
    """One rank's part in saving a fit after a loss. On a single rank it does nothing.

    Args:
        manager: It writes the checkpoint.
        coordinator: The ranks.
        attempt: Where the loss is recorded.
        watchdog: It must not end the process meanwhile.
        timeout: The ``silence_limit``.
    """

    def __init__(
        self,
        manager: CheckpointManager,
        coordinator: TorchCoordinator,
        attempt: AttemptRecorder,
        watchdog: Watchdog,
        timeout: float,
    ) -> None:
        self._manager = manager
        self._coordinator = coordinator
        self._attempt = attempt
        self._watchdog = watchdog
        self._timeout = timeout
        self._fit: FitState | None = None
        self._ring: Ring | None = None
        self._keeper: Keeper | None = None
        self._stream = SideStream()
        self._before_the_update = threading.Lock()
        """A rescue takes it for good, so that no update overwrites the step that it saves."""
        self._is_updating = False
        self._has_failed = threading.Event()
        """Whether the training thread has left its loop."""
        self._future = SaveFuture()
        self._refusal = "each rank holds only its own part of the state"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround a call of ``fit()``. If a rank is lost after ``begin_training``, the block never ends."""
        has_failed = True
        try:
            yield
            has_failed = False
        except Preempted:
            has_failed = False
            raise
        except Exception as error:
            self._after_error(error)
            raise
        finally:
            if self._ring is not None:
                self._watchdog.wait_if_exiting()
                self._ring.leave(has_failed)
                self._watchdog.wait_if_exiting()  # A loss may have come in between.
            self._fit = None
            self._ring = None
            self._keeper = None

    def begin_training(self, fit: FitState) -> None:
        """All ranks call it together."""
        if self._coordinator.size == 1:
            return
        self._fit = fit
        self._is_updating = False
        self._has_failed.clear()
        self._keeper = Keeper(fit, self._coordinator) if fit.can_be_saved_by_one_rank else None
        self._ring = Ring(self._coordinator, self._timeout, self._on_loss)
        if (problem := self._ring.connect()) is not None:
            log_info(f"The ranks cannot link up ({problem}), so only a collective's error will show that one is lost.")

    def message(self) -> Any:
        """What this rank has to send to all others before the update."""
        return None if self._keeper is None else self._keeper.message()

    def begin_update(self, messages: list[Any]) -> None:
        """Call it with all ranks' messages. No collective may follow until ``end_step``."""
        if self._keeper is not None:
            with self._before_the_update:
                self._is_updating = True
                self._keeper.begin_update(messages)

    def end_step(self, pending: Callable[[], dict[str, Any] | None]) -> None:
        """Keep the step that has finished, unless ``pending`` gives None, as no restart could resume from it."""
        if self._keeper is not None:
            self._manager.writer.remove_barrier()  # Or its hook would pass for a part of this rank's optimizer.
            if (work := pending()) is not None:
                self._keeper.keep(work)
            self._stream.note_work_so_far()
            self._is_updating = False

    def before_evaluation(self, rollback: Rollback) -> None:
        if self._keeper is not None:
            self._keeper.keep_too(rollback)

    def save_after_a_hang(self) -> None:
        """The watchdog calls it on each rank that it ends."""
        if self._ring is not None and self._keeper is not None and (batch := self._save(self._ring)) is not None:
            self._report(self._ring, f"Batch {batch:,} is saved.", batch)

    def _after_error(self, error: Exception) -> None:
        if (ring := self._ring) is None:
            return
        self._has_failed.set()
        if is_a_lost_connection(error):
            ring.wait(lambda: ring.heard(News.LOST) | ring.heard(News.FAILED), _SECONDS_TO_SETTLE)
            self._on_loss()

    def _on_loss(self) -> None:
        ring = self._ring
        if ring is not None and self._watchdog.claim_exit():
            threading.Thread(target=self._exit, args=(ring,), name="composer_ft rescue", daemon=True).start()

    def _exit(self, ring: Ring) -> NoReturn:
        failed = ring.heard(News.FAILED)
        lost = failed or ring.heard(News.LOST)
        who = f"rank {first_few(map(str, sorted(lost)))}" if lost else "a rank"
        try:
            batch = self._save(ring)
            if failed:
                line = f"{who.capitalize()} has failed, and its output has the error. {self._outcome(batch)}"
                self._report(ring, line, batch, status="failed", reason=f"an error on {who}")
            else:
                line = f"{who.capitalize()} {next(iter(lost.values()), 'has died')}. {self._outcome(batch)}"
                ending = {"status": "killed" if batch is None else "stopped", "reason": f"the loss of {who}"}
                self._report(ring, f"{line} Run the same command again to resume.", batch, **ending)
        finally:
            # After an error a restart would fail in the same way, and a launcher may report this rank's code.
            exit_at_once(1 if failed else Preempted.EXIT_CODE)

    def _save(self, ring: Ring) -> int | None:
        """Return the batch that is safe now, or None if no survivor could save its last step."""
        self._stop_training()
        offer = self._patiently(self._prepare)
        batch, write = offer or (None, lambda: False)
        patience = 2 * self._timeout
        return save_in_turn(
            ring, self._coordinator.rank, batch, lambda: bool(self._patiently(write)), patience, self._keep_alive
        )

    def _stop_training(self) -> None:
        """An update that has begun needs no other rank, so it is left to finish its step."""
        self._has_failed.wait(_SECONDS_TO_SETTLE)
        give_up = time.monotonic() + self._timeout
        while self._before_the_update.acquire():
            if not self._is_updating or self._has_failed.is_set() or time.monotonic() > give_up:
                return
            self._before_the_update.release()
            self._keep_alive()
            time.sleep(_POLL_SECONDS)

    def _prepare(self) -> tuple[int, Callable[[], bool]]:
        """The batch that this rank can save, and the way to."""
        fit = self._fit
        manager = self._manager
        self._future = SaveFuture()
        missing = manager.end_running_save(self._future.raise_if_cancelled)
        if fit is None or self._keeper is None:
            raise CannotRollBack(self._refusal)
        step, snapshot = self._keeper.savable()
        batch = step.record.now.batch
        if missing is not None and missing < batch:
            raise CannotRollBack(f"the checkpoint of batch {missing:,} has to be kept, and was not complete")
        ledger = fit.ledger_with(step.record)
        return batch, functools.partial(
            manager.save_alone, snapshot, ledger, self._keeper.guard, step.is_intact, self._future
        )

    def _patiently(self, work: Callable[[], Result]) -> Result | None:
        """Run ``work`` beside a GPU that may be stuck, for as long as it makes progress. None stands for a failure."""
        future = on_a_thread(self._coordinator.for_a_thread(self._stream.running(work)))
        progress = None
        while not futures.wait([future], _POLL_SECONDS).done:
            self._keep_alive()
            if progress != self._future.progress:
                progress = self._future.progress
                give_up = time.monotonic() + self._timeout
            if time.monotonic() > give_up:
                self._future.cancel()
                self._refusal = f"the save has stood still for {self._timeout:g} s"
                return None
        if (error := future.exception()) is not None:
            self._refusal = str(error).splitlines()[0].rstrip(".") if str(error) else type(error).__name__
            return None
        return future.result()

    def _keep_alive(self) -> None:
        self._watchdog.postpone()
        launcher_link.show_life()

    def _outcome(self, batch: int | None) -> str:
        if batch is not None:
            return f"Batch {batch:,} is saved."
        return f"The others cannot save, as {self._refusal}. {self._manager.newest_in_words()}"

    def _report(self, ring: Ring, line: str, batch: int | None, **ending: Any) -> None:
        """The rank that has saved speaks for all, or else the lowest that is left."""
        if self._coordinator.rank == min(ring.heard(News.SAVED) or ring.reachable()):
            log_info(line, any_rank=True)
            self._patiently(lambda: self._attempt.note_rescue(batch, **ending))
