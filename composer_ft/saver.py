"""The one place that saves and stops. Signals, timers, notices and intervals only ask it to."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from composer.core import Event, State

from composer_ft import parallel
from composer_ft.bookkeeper import Bookkeeper
from composer_ft.checkpoint import optimizer, payload, policy
from composer_ft.checkpoint.payload import Snapshot
from composer_ft.checkpoint.policy import WhenToSave
from composer_ft.checkpoint.rollback import Rollback
from composer_ft.checkpoint.scores import Scores
from composer_ft.errors import CheckpointError, ResumeError
from composer_ft.ledger import FitRecord
from composer_ft.notices import say, warn
from composer_ft.preemption.signals import NOTHING_LOST
from composer_ft.tenure import Tenure
from composer_ft.timesheet import Timesheet

_OPTIMIZER_STATE = [("optimizers",), ("resume", "wrapped")]


class Saver:
    FOLLOWED = (
        *(Event.BATCH_START, Event.BATCH_END, Event.EVAL_BATCH_END, Event.EVAL_END, Event.EVAL_AFTER_ALL),
        *policy.SAFE_EVENTS,
    )
    """The events for ``after_event``."""

    def __init__(
        self,
        tenure: Tenure,
        keeper: Bookkeeper,
        when: WhenToSave,
        capture: Callable[[State], Snapshot],
        on_exception: bool,
    ) -> None:
        self._folder, self._team, self._requests = tenure.folder, tenure.team, tenure.requests
        self._timesheet, self._keeper, self._when, self._capture = Timesheet(tenure.attempt), keeper, when, capture
        self.on_exception, self._prepare_to_write = on_exception, tenure.prepare_to_write
        self._rollback: Rollback | None = None
        """The last safe point, if it is newer than the last save."""
        self._can_leave_evaluation = False
        self._saved_batch = 0
        self._has_stepped = False
        self._scores = Scores(tenure.folder.options.retention.metric)

    @contextlib.contextmanager
    def guarding(self, state: State) -> Iterator[None]:
        """Around a whole call of ``fit()``, whether it trains or not."""
        requests, self._has_stepped = self._requests, False
        requests.begin_fit(state)
        try:
            with self._winding_up():
                yield
            if self._has_stepped:
                self._stop_if_asked(state)
            requests.listener.defers = False
            if requests.listener.received is not None:  # It came after the ranks had last agreed.
                requests.listener.answer()
        except Exception as error:
            received = requests.listener.received
            if received is not None and not self._has_stepped and not isinstance(error, ResumeError):
                # The same signal has ended ranks that were not yet within the fit.
                raise requests.listener.stop(received.name, NOTHING_LOST) from error
            if self.on_exception and self._has_stepped and not isinstance(error, CheckpointError):
                self._save_after(error, state)
            raise
        finally:
            self._rollback, self._can_leave_evaluation = None, False
            requests.end_fit()

    def begin_fit(self, state: State, pending: dict[str, Any] | None = None) -> None:
        """Called when the state of a fit that trains is in place. ``pending`` is as it was saved."""
        record, self._saved_batch = self._keeper.record, int(state.timestamp.batch)
        self._prepare_to_write(record.on_run_clock(record.now).batch)
        self._scores.begin_fit(state)
        self._when.owed |= self._scores.go_on_with(state, (pending or {}).get("scores", {}))
        self._when.pace.begin_fit()
        self._timesheet.begin_fit(record.title(self._keeper.position), record, self._saved_batch)
        if self.on_exception and parallel.is_fsdp1(state):
            warn("save_on_exception has no effect under FSDP1, whose state cannot be read within a step.")
        self._stop_if_asked(state)

    def after_event(self, event: Event, state: State) -> None:
        if event is Event.BATCH_START:
            self._requests.begin_step()
            self._timesheet.begin_step(state)
            self._has_stepped = True
        elif event is Event.BATCH_END:
            self._timesheet.end_step(state)
        elif event is Event.EVAL_BATCH_END:
            self._timesheet.evaluated()
            if self._can_leave_evaluation:
                self._leave_evaluation_if_asked(state)
        elif event is Event.EVAL_END:
            self._when.owed |= self._scores.note(state)
        elif event is Event.EVAL_AFTER_ALL:
            self._timesheet.evaluated()
            self._can_leave_evaluation = False
            self._rollback = self._rollback if self.on_exception else None
        else:
            self._at_safe_point(event, state)

    def before_evaluation(self, state: State, pending: dict[str, Any]) -> None:
        """Remember this moment, so that a stop need not wait for the evaluation. A restart then does ``pending``."""
        if policy.iteration_is_ending(state):
            return
        # Hooks such as EMA's evaluate other weights, so these are copied, by each rank that would write them.
        writes_weights = self._team.rank == 0 or state.fsdp_config is not None
        pending = {**pending, "scores": self._scores.so_far(state)}
        self._remember(state, pending, _OPTIMIZER_STATE + ([] if writes_weights else _parameters(state)))
        self._can_leave_evaluation = True
        self._leave_evaluation_if_asked(state)

    def save_fit_end(self, state: State, record: FitRecord) -> FitRecord:
        self.settle()
        record = replace(record, checkpoint=self._folder.next_number)
        self.save(state, record)
        return record

    def save(self, state: State, record: FitRecord, snapshot: Snapshot | None = None, wait: bool = True) -> None:
        """Nothing is copied for a save that is waited for."""
        began, folder = time.monotonic(), self._folder
        self.settle()
        self._rollback, self._can_leave_evaluation = None, False
        self._when.owed = self._when.requested = False
        scores = self._scores.take(state) if snapshot is None else {}
        snapshot = snapshot or self._team.keep("Capturing the state", lambda: self._capture(state))
        ledger, in_background = self._keeper.ledger_with(record), folder.options.in_background and not wait
        folder.begin_save(state, payload.complete(snapshot, ledger, self._team), ledger, scores, in_background)
        self._when.pace.save_began(time.monotonic() - began)
        self._timesheet.paused_for_a_save()
        self._requests.deadline.pause()
        if not in_background:
            self.settle()

    def settle(self) -> None:
        """Wait for the save in flight, on all ranks together, and raise its error."""
        if not self._folder.writer.is_busy:
            return
        try:
            landing = self._folder.settle()
        finally:
            self._when.pace.save_ended()
            self._timesheet.paused_for_a_save()
        if landing.manifest is None:
            self._when.owed = True
            return
        self._saved_batch = landing.manifest.batch
        self._requests.note_save(landing.seconds)
        self._timesheet.saved(self._saved_batch, landing.seconds, landing.waited, self._when.pace.save_cost)

    @contextlib.contextmanager
    def _winding_up(self) -> Iterator[None]:
        """No save outlives its fit, however that ends."""
        try:
            yield
        except BaseException as error:
            if (failure := self._folder.writer.wind_up(at_once=isinstance(error, KeyboardInterrupt))) is not None:
                error.add_note(f"The save in flight has failed too: {failure}")
            if self._team.size == 1:  # Several ranks settle when they are next known to be in step.
                with contextlib.suppress(CheckpointError):
                    self.settle()
            raise

    def _save_after(self, error: Exception, state: State) -> None:
        """Save the last completed step if that can be exact. Either way, say so, also in a note on ``error``."""
        rollback, ledger = self._rollback, self._folder.ledger()
        stays = (
            f"The newest checkpoint is of batch {ledger.records[-1].now.batch:,}."
            if ledger
            else "There is no checkpoint."
        )
        try:
            with self._team.after_failure():
                points = self._team.each(
                    "Rolling back", lambda: rollback and (rollback.record.now, rollback.is_intact())
                )
                if not any(points):
                    outcome = f"save_on_exception found no completed step to save. {stays}"
                elif rollback is None or any(each != (rollback.record.now, True) for each in points):
                    outcome = (
                        "save_on_exception saved nothing, as the weights or the optimizer had changed since the last "
                        f"completed step. {stays}"
                    )
                else:
                    self.save(state, rollback.record, rollback.snapshot)
                    outcome = f"save_on_exception saved batch {self._saved_batch:,}."
        except Exception as problem:
            outcome = f"save_on_exception saved nothing: {problem}. {stays}"
        say(outcome, any_rank=True)
        error.add_note(outcome)

    def _at_safe_point(self, event: Event, state: State) -> None:
        when, is_due = self._when, self._when.is_due(state, event)
        # The ranks agree once a step. At an epoch's end they follow the interval, which is the same for all.
        if event is Event.BATCH_CHECKPOINT and when.pace.is_due_after_step():
            is_due |= when.goes_by_the_wall_clock and self._team.rank == 0
        if event is Event.BATCH_CHECKPOINT or self._team.size == 1:
            is_due = self._requests.agree(state, is_due or when.requested, self._folder.writer.can_settle)
            if self._requests.settles:
                self.settle()
        when.owed |= is_due
        if not (when.owed or self.on_exception) or not policy.can_save(state):
            return
        if when.owed:
            self.save(state, self._keeper.now(state), wait=self._requests.reason is not None)
            self._requests.agree(state)  # A request that came during the save must not cost a second one.
            if self._requests.reason is not None:
                self.settle()
                if when.owed:
                    self.save(state, self._keeper.now(state))
            self._stop_if_agreed()
        elif self.on_exception and not parallel.is_fsdp1(state):
            self._remember(state, None, [*_OPTIMIZER_STATE, ("algorithms",), *_parameters(state)])

    def _remember(self, state: State, pending: dict[str, Any] | None, borrowed: list[tuple[str, ...]]) -> None:
        self._rollback = None  # Free its copies first.
        snapshot = self._capture(state)
        snapshot.resume["pending"] = pending
        self._rollback = Rollback(snapshot, self._keeper.now(state), borrowed)

    def _leave_evaluation_if_asked(self, state: State) -> None:
        self._when.owed |= self._requests.agree(state)
        if self._requests.reason is None:
            return
        rollback = self._rollback
        assert rollback is not None
        # Only rank 0 writes what the ranks have in common.
        counts = self._team.rank == 0 or state.fsdp_config is not None
        if not all(self._team.each("Rolling back", lambda: not counts or rollback.is_intact())):
            say("A hook of the evaluation has changed the optimizer, so the run stops only after the evaluation.")
            self._can_leave_evaluation = False
            return
        self.save(state, rollback.record, rollback.snapshot)
        self._stop_if_agreed(", and the restart runs its evaluation")

    def _stop_if_asked(self, state: State) -> None:
        """For moments at which all is saved."""
        self._when.owed |= self._requests.agree(state)
        if self._requests.reason is not None:
            raise self._requests.stop(NOTHING_LOST)

    def _stop_if_agreed(self, remark: str = "") -> None:
        if self._requests.reason is not None:
            raise self._requests.stop(f"Batch {self._saved_batch:,} is saved{remark}.")


def _parameters(state: State) -> list[tuple[str, ...]]:
    return [("model", name) for name in optimizer.parameter_names(state)]
