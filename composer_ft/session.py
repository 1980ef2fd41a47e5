"""One launch of a training script: its lock on the run's folder, its record, its saves and its stop.

Signals, timers, notices and intervals only ask for a save or a stop. The session alone carries them out, at the safe
points of the training loop, where all ranks have finished a step and none has begun the next.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from composer_ft.attempts import earlier
from composer_ft.attempts import record as attempts
from composer_ft.attempts.progress import ProgressLog
from composer_ft.attempts.recorder import AttemptRecorder, new_name
from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.manager import CheckpointManager
from composer_ft.checkpoint.safe_point import CannotRollBack, LastSafePoint
from composer_ft.checkpoint.save_policy import REPLACEABLE, SavePolicy, SaveReason
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.errors import CheckpointError, DivergedError, Preempted, ResumeError
from composer_ft.ledger.records import FitRecord
from composer_ft.preemption.deadline import process_start
from composer_ft.preemption.monitor import PreemptionMonitor, Vote
from composer_ft.preemption.signals import NOTHING_LOST, in_notebook
from composer_ft.preemption.watchdog import Watchdog
from composer_ft.resume_check.check import ResumeCheck
from composer_ft.storage.retention import Facts, milestone
from composer_ft.storage.retry import asking_for_a_restart, checkpoint_error
from composer_ft.storage.shared_folder import FolderLock
from composer_ft.survivors.rescue import Survivors, silence_limit
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.utils.coordinator import PatientCoordinator
from composer_ft.utils.logging import log, log_info, warn

_ATTEMPTS_TO_LEARN_FROM = 50
_processes_with_a_trainer: set[int] = set()


@dataclass(eq=False)
class Session:
    """Saves and stops one trainer's fits. All ranks call each method together."""

    manager: CheckpointManager
    policy: SavePolicy
    monitor: PreemptionMonitor
    coordinator: TorchCoordinator
    allowed: Collection[str]
    """The keys of ``allow_changes``."""
    saves_on_exception: bool
    """Whether an error saves the last completed step."""
    hang_timeout: float | None
    max_attempts_without_progress: int | None
    dist_timeout: float

    def __post_init__(self) -> None:
        coordinator = self.coordinator
        backend = self.manager.backend
        self._patient = PatientCoordinator(coordinator)
        self.lock = FolderLock(backend, coordinator)
        name = self._patient.broadcast("Starting", lambda: new_name(backend))
        self.attempt = AttemptRecorder(backend, name, coordinator.rank, coordinator.size, _launch_time())
        watched = (self.manager.writer.activity, self.monitor.unanswered_stop, self._save_after_a_hang)
        self.watchdog = Watchdog(self.hang_timeout, self.attempt, coordinator, *watched)
        silence = silence_limit(self.dist_timeout, self.hang_timeout)
        self._survivors = Survivors(self.manager, coordinator, self.attempt, self.watchdog, silence)
        self._progress = ProgressLog(coordinator.rank)
        self._period = self.manager.options.retention.period
        self._check = ResumeCheck(backend, self.attempt, coordinator, self.allowed)
        self._last_safe_point = LastSafePoint(coordinator)
        self._state: FitState | None = None
        """Only within a fit, so that the session does not keep the model alive."""
        self._fits = 0
        self._has_trained = False
        self._saved_batch = 0
        self._earlier_error = getattr(sys, "last_value", None)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surround the trainer's constructor. The lock comes first, so that the checkpoint found stays the newest."""
        try:
            with self.watching():
                self.monitor.open(self.manager.backend, self.coordinator)
                self.attempt.update()
                self._try_lock()
                self.manager.check_that_all_ranks_see(self.attempt.path)
                if (most := self.max_attempts_without_progress) is not None and self.lock.is_acquired:
                    earlier.refuse_without_progress(self._earlier_attempts(), most, self.manager.name)
                yield
                latest = self.manager.latest()
                self.attempt.update(resumed_from=None if latest is None else latest.number)
        except BaseException:
            self.monitor.close()
            raise

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround work whose error or hang ends the attempt."""
        with self._recording_errors(), self.watchdog.watching():
            yield

    def refuse_if_checkpoints_are_gone(self, is_a_branch: bool) -> None:
        """Call it if ``autoresume`` has found nothing to resume. A branch can copy its trunk's checkpoint again."""
        found = [attempt for attempt in self._earlier_attempts() if attempt.saves or not is_a_branch]
        if found and not self.manager.has_moved_on("Reading the folder"):
            earlier.refuse_if_checkpoints_are_gone(found, self.manager.name)

    def require_lock(self) -> None:
        """Raise ``Preempted`` unless this process alone has the run, and knows its newest checkpoint."""
        if holder := self._try_lock():
            reason = f"{self.manager.name} is in use by {holder}"
        elif self.manager.has_moved_on("Reading the folder"):
            reason = f"another process has saved to {self.manager.name} since this trainer was built"
        else:
            return
        self.attempt.update(refused=not self._has_trained)
        log_info(f"Nothing is trained, as {reason}. Run the same command again once that one has ended.")
        self.monitor.ignore_signals()
        raise Preempted(reason)

    @contextlib.contextmanager
    def fit(self, state: FitState) -> Iterator[None]:
        """Surround a whole call of ``fit()``, whether it trains or not.

        Raises:
            Preempted: Another process has the run, or this one was asked to stop.
        """
        with self.watching():
            self._fits += 1
            self.coordinator.use_channel(f"composer_ft/{self.attempt.name}/{self._fits}")
            # Without a lock, an old copy of the job may have saved on its way out since this one looked.
            if not self.lock.is_acquired or (self.manager.backend.root is None and self._fits == 1):
                self.require_lock()
            if not self.attempt.is_running:
                self.attempt.update(status="running", reason=None, refused=False, restartable=False)
            with self._check.around_a_fit(), self.monitor.deferring(state.bytes_to_save), self._saving(state):
                yield

    def restored(self, saved_by: str | None, problems: list[str], suspects: Sequence[str]) -> None:
        """Tell the resume check of a checkpoint that has just been loaded."""
        self._check.restored(saved_by, problems, suspects)

    def begin_training(self, record: FitRecord, index: int, exactness_warnings: Sequence[str]) -> None:
        """Call it once the state of fit number ``index`` is in place, if that fit trains."""
        state = self._fit_state
        self._saved_batch = state.batch
        if not self._has_trained:
            self._prepare_to_write(record.on_run_clock(record.now).batch)
            if self.manager.options.retention.last < 0:
                self.policy.note_if_many(record)
        self.manager.divergence.begin_fit(state, self.manager.latest(), has_trained=bool(record.elapsed.batch))
        self._progress.begin_fit(record, record.title(index))
        self.policy.begin_fit()
        if self.monitor.stop_time.needs_measuring:
            self.policy.propose(SaveReason.MEASURE)
        step = record.run_start.batch + state.batch - record.start.batch
        self.attempt.begin_fit(record.title(index), state.batch, step, record.setup)
        if self.saves_on_exception and not state.can_capture_within_a_step:
            warn("save_on_exception has no effect under FSDP1, whose state cannot be read within a step.")
        self._stop_if_asked()
        self._check.begin_fit(state, record, index, exactness_warnings, self.manager.replaces_a_run)
        self._survivors.begin_training(state)

    def see_batch(self, batch: Any) -> None:
        """Call it before any hook has seen the batch."""
        self._check.see_batch(self._fit_state, batch)

    def begin_step(self) -> None:
        state = self._fit_state
        self.monitor.begin_step()
        self.attempt.begin_step(state.learning_rate)
        self._check.begin_step(state)

    def message_to_all(self) -> Any:
        """What ``begin_update`` needs from this rank."""
        return self._survivors.message()

    def begin_update(self, messages: list[Any]) -> None:
        """Call it after the step's last collective, with every rank's ``message_to_all``."""
        self._survivors.begin_update(messages)

    def end_step(self) -> None:
        state = self._fit_state
        batch = state.batch
        loss = state.loss
        self.watchdog.started(self.attempt.step_of(batch))
        self.attempt.count_step(batch, loss)
        self._check.end_step(state)
        if self.manager.divergence.wants_a_look(batch, loss) and state.guard_view() is None:
            self.policy.propose(SaveReason.BAD_LOSS)
        if self._progress.is_due_after(loss):
            self._progress.show_progress(state.record(), state.learning_rate())

    def keep_step(self, pending: Callable[[], dict[str, Any] | None]) -> None:
        """Call it after ``end_step``, before any evaluation. A restart from here would do what ``pending`` gives."""
        self._survivors.end_step(pending)
        self._check.compare()

    def safe_point(self, is_due: bool, is_after_step: bool) -> None:
        """Save if that is pending, and stop if the ranks vote for it.

        ``is_due`` tells that the loop's own ``save_interval`` asks for a save. The ranks vote after a step. At the
        end of an epoch they follow that interval, and vote only if a save is still running.
        """
        state = self._fit_state
        policy = self.policy
        writer = self.manager.writer
        if is_after_step:
            policy.on_step(self.coordinator.rank)
        if self._period is not None:
            policy.on_milestone(milestone(Facts.of(state.record(), {}), self._period))
        if is_after_step or self.coordinator.size == 1 or (is_due and writer.is_busy):
            policy.on_interval(is_due, writer.has_room)
            if self._vote(policy.has_proposal, writer.is_done) is Vote.FINISH_SAVE:
                self.wait_until_finished()
        elif is_due:
            policy.request(SaveReason.INTERVAL)

        if policy.should_save() and state.can_save():
            self.save(state.record(), wait=self.monitor.stop_reason is not None)
            # A request that came during the save must not cost a second one.
            if self.monitor.vote() is Vote.STOP:
                self.wait_until_finished()
                self.save_if_pending()
                raise self.monitor.stop(f"Batch {self._saved_batch:,} is saved.")
        elif self.saves_on_exception and state.can_save() and state.can_capture_within_a_step:
            self._last_safe_point.take_after_step(state)

    def before_evaluation(self, pending: dict[str, Any]) -> None:
        """Remember this moment, so that a stop need not wait for the evaluation. A restart then does ``pending``."""
        self._survivors.before_evaluation(self._last_safe_point.take_before_evaluation(self._fit_state, pending))
        self._leave_evaluation_if_asked()

    def end_evaluation_batch(self) -> None:
        self.attempt.account("eval_seconds")
        if self._last_safe_point.precedes_evaluation:
            self._leave_evaluation_if_asked()

    def end_evaluation(self, scores: dict[str, float]) -> None:
        self.attempt.count_evaluation(self._fit_state.batch, scores)
        self._progress.show_evaluation(self.attempt.step_of(self._fit_state.batch), scores)
        self._last_safe_point.end_evaluation(keep=self.saves_on_exception)

    def save(self, record: FitRecord, snapshot: Snapshot | None = None, wait: bool = True) -> None:
        """Save the live state, or an earlier ``snapshot`` of it. Nothing is copied for a save that is waited for."""
        began = time.monotonic()
        state = self._fit_state
        is_a_stop = self.monitor.stop_reason is not None
        if is_a_stop:
            self._make_way_for_a_stop()
        self.wait_until_finished()
        self._last_safe_point.forget()
        reasons = self.policy.take_reasons()
        because = " and ".join(reason.value for reason in reasons)
        log.debug("Saving batch %d, because %s.", record.now.batch, because or "the fit is ending")
        # Until a rewind is committed, a restart resumes the steps that it has given up, and compares them.
        wait = wait or SaveReason.REWIND in reasons
        self.monitor.hold(False)
        is_irreplaceable = not {SaveReason.MILESTONE, SaveReason.REWIND_POINT}.isdisjoint(reasons)
        scores = state.take_scores() if snapshot is None else {}
        snapshot = snapshot or self.coordinator.run_on_all("Capturing the state", state.capture)
        ledger = state.ledger_with(record)
        in_background = self.manager.options.in_background and not wait
        is_needed = bool(scores) or not REPLACEABLE.issuperset(reasons)
        self.manager.save(state, snapshot, ledger, scores, in_background, is_irreplaceable, is_needed, is_a_stop)
        self._check.save_began(record.now.batch)
        self.policy.timer.save_began(time.monotonic() - began)
        self.attempt.account("save_seconds")
        self.monitor.paused_for_a_save()
        if not in_background:
            self.wait_until_finished()

    def save_if_pending(self) -> None:
        if self.policy.should_save():
            self.save(self._fit_state.record())

    def rewind(self, step: int) -> None:
        """Have the fit's next call resume from the checkpoint of ``step``."""
        self.wait_until_finished()
        self.watchdog.expect_a_load()
        self.manager.go_back_to(step, self._fit_state.record().run_start.batch)
        self._check.rewound()
        self.monitor.hold(True)  # Or a job whose time is always up by now would never get past this rewind.

    def save_fit_end(self, record: FitRecord) -> FitRecord:
        """Save a fit's last checkpoint, and return its record with that checkpoint's number."""
        self.wait_until_finished()
        record = replace(record, checkpoint=self.manager.store.next_number)
        self._progress.show_progress(record, self._fit_state.learning_rate())
        self.save(record)
        self._progress.show_end(record)
        return record

    def wait_until_finished(self) -> None:
        """Wait for the running save, if there is one, and raise its error."""
        if not self.manager.writer.is_busy:
            return
        try:
            result = self.manager.wait_until_finished()
        finally:
            self.policy.timer.save_ended()
            self.attempt.account("save_seconds")
        self.policy.on_saved(is_torn=result.manifest is None and not result.nonfinite)
        if result.manifest is not None:
            self._saved_batch = result.manifest.batch
            self._check.saved(self._saved_batch)
            self._progress.show_save(result.manifest.number, self.attempt.step_of(self._saved_batch), result.seconds)
            least = result.seconds - result.seconds_to_reserve
            self.attempt.count_save(
                self._saved_batch, result.seconds, least, result.waited, self.policy.timer.save_cost
            )
            self._note_saves(result.seconds, least)

    def only_read(self) -> None:
        """Give up the lock and the signals. A script that evaluates a run must not keep it from training."""
        self.lock.release()
        self.monitor.close()
        self.attempt.update(status="read")

    def close(self) -> None:
        """Record how the launch has ended, and free the lock."""
        if self.attempt.is_running:
            # Python sets this before its exit hooks, if the script ended with an error outside any fit.
            error = getattr(sys, "last_value", None)
            error = None if error is self._earlier_error or hasattr(sys, "ps1") else error
            signal = self.monitor.received_signal
            self.attempt.end(error if signal is None else Preempted(signal.name))
        self.manager.free_memory()
        self.lock.release()

    @property
    def _fit_state(self) -> FitState:
        assert self._state is not None
        return self._state

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        with asking_for_a_restart():
            try:
                yield
            except BaseException as error:
                self.attempt.end(error)
                self.lock.release()
                raise

    @contextlib.contextmanager
    def _saving(self, state: FitState) -> Iterator[None]:
        self._state = state
        try:
            with self._finishing_the_save_on_error(), self._survivors.watching():
                yield
                if self.monitor.has_stepped:
                    self._stop_if_asked()
        except Exception as error:
            if self.monitor.has_stepped or state.open_step is not None:
                self._progress.show_failure(state.batch, state.open_step, error)
            is_from_a_save = isinstance(error, CheckpointError | DivergedError)
            if self.saves_on_exception and self.monitor.has_stepped and not is_from_a_save:
                outcome = f"save_on_exception {self._save_last_step()}"
                log_info(outcome, any_rank=True)
                error.add_note(outcome)
            raise
        finally:
            self._last_safe_point.forget()
            self._state = None

    @contextlib.contextmanager
    def _finishing_the_save_on_error(self) -> Iterator[None]:
        """No save outlives its fit, however that ends."""
        try:
            yield
        except BaseException as error:
            if failure := self.manager.writer.finish_after_error(cancel=isinstance(error, KeyboardInterrupt)):
                error.add_note(f"The running save has failed too: {failure}")
            if self.coordinator.size == 1:  # Several ranks collect the result when they are next known to be in step.
                try:
                    self.wait_until_finished()
                except ResumeError as problem:
                    error.add_note(f"The running save has failed too: {problem}")
            raise

    def _save_after_a_hang(self) -> None:
        self._survivors.save_after_a_hang()

    def _save_last_step(self) -> str:
        """After an error, save the last completed step if that can be exact. Return what has happened, in words."""
        stays = self.manager.newest_in_words()
        try:
            with self.coordinator.after_failure():
                rollback = self._last_safe_point.before_error()
                self.save(rollback.record, rollback.snapshot)
        except CannotRollBack as refusal:
            return f"{refusal}. {stays}"
        except Exception as problem:
            return f"saved nothing: {problem}. {stays}"
        return f"saved batch {self._saved_batch:,}."

    def _note_saves(self, longest: float, quickest: float | None) -> None:
        monitor = self.monitor
        monitor.note_saves(longest, quickest)
        self.policy.timer.note_notice(monitor.stop_time.is_too_slow)
        if monitor.stop_reason is None and self.coordinator.rank == 0 and (problem := monitor.stop_time.take_warning()):
            warn(problem)

    def _make_way_for_a_stop(self) -> None:
        """Give up the running save, unless it has to be kept, or is the last that can end in time."""
        stop_time = self.monitor.stop_time
        is_expected = self.policy.saves_known_steps and self.manager.options.retention.last < 0
        running = self.manager.writer.running
        waits = (running is not None and running.is_needed) or stop_time.is_too_slow
        waits |= is_expected and stop_time.has_time_for_two_saves
        if self.manager.writer.is_busy and not self.coordinator.max(waits):
            self.manager.writer.cancel()

    def _vote(self, wants_save: bool = False, save_is_done: bool = False) -> Vote:
        vote = self.monitor.vote(wants_save, save_is_done)
        if vote >= Vote.SAVE:
            self.policy.request(SaveReason.STOP if vote is Vote.STOP else SaveReason.VOTE)
        return vote

    def _stop_if_asked(self) -> None:
        """For moments at which all is saved."""
        if not self.monitor.is_held and self._vote() is Vote.STOP:
            raise self.monitor.stop(NOTHING_LOST)

    def _leave_evaluation_if_asked(self) -> None:
        if self._vote() is not Vote.STOP:
            return
        if (rollback := self._last_safe_point.before_evaluation(self._fit_state)) is None:
            log_info(
                "A hook of the evaluation has changed the state to save, so the run stops only after the evaluation."
            )
            self._last_safe_point.end_evaluation(keep=True)
            return
        self.save(rollback.record, rollback.snapshot)
        raise self.monitor.stop(f"Batch {self._saved_batch:,} is saved, and the restart runs its evaluation.")

    def _try_lock(self) -> str | None:
        return self.lock.acquire(self.attempt.identity, on_acquired=self.attempt.mark_killed)

    def _prepare_to_write(self, step: int) -> None:
        """Only once a fit trains, from ``step``: a script that replays or evaluates may have no right to write."""
        self._patient.broadcast("Reading the folder", self._check_writable)
        if self.manager.replaces_a_run:
            self.attempt.update(replaces_run=True)
        found = [] if self.manager.replaces_a_run else attempts.without_no_ops(self._earlier_attempts())
        found = attempts.with_kept_steps(found, step)
        self._has_trained = True
        self.attempt.continue_after(found)
        trained = [attempt for attempt in found if attempt.fit][-_ATTEMPTS_TO_LEARN_FROM:]
        saving = next((attempt for attempt in reversed(trained) if attempt.saves), None)
        seconds = sum(attempt.allocated_seconds for attempt in trained)
        failures = sum(attempt.status in attempts.MAY_LOSE_STEPS for attempt in trained)
        stops = sum(attempt.status == "stopped" for attempt in trained)
        self.policy.timer.learn(seconds, failures, None if saving is None else saving.save_cost, stops)
        if saving is not None:
            self._note_saves(saving.longest_save, saving.quickest_save)

    def _check_writable(self) -> None:
        backend = self.manager.backend
        try:
            backend.check_writable()
        except OSError as error:
            raise checkpoint_error(f"Cannot write to {backend.location}: {error.strerror or error}", error) from error

    def _earlier_attempts(self) -> list[attempts.AttemptRecord]:
        def read() -> list[attempts.AttemptRecord]:
            with contextlib.suppress(OSError):
                return attempts.read_attempts(self.manager.backend, but=self.attempt.name)
            return []

        return self._patient.broadcast("Reading the folder", read)


class NullSession:
    """Stands in for a ``Session`` where there is no ``save_folder``. It never saves, and never stops a fit."""

    saves_on_exception = False

    def __init__(self, coordinator: TorchCoordinator) -> None:
        self.coordinator = coordinator
        self.policy = SavePolicy()

    def _surround(self, *args: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _ignore(self, *args: Any) -> None:
        pass

    starting = fit = _surround
    restored = begin_training = rewind = see_batch = begin_step = end_step = _ignore
    message_to_all = begin_update = keep_step = _ignore
    before_evaluation = end_evaluation_batch = end_evaluation = _ignore
    save_if_pending = wait_until_finished = close = _ignore

    def save_fit_end(self, record: FitRecord) -> FitRecord:
        return record


def _launch_time() -> float:
    """When the job took the machine. Its first trainer answers for the imports too."""
    is_first = os.getpid() not in _processes_with_a_trainer and not in_notebook()
    _processes_with_a_trainer.add(os.getpid())
    return process_start() if is_first else time.time()
