"""The ledger as a callback, which also makes Composer's own trainer resume at the right place."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer.core import State, Time, Timestamp
from composer.loggers import Logger
from composer.utils import format_name_with_dist

from composer_ft.callbacks.preemption import Preemption, monitor_among
from composer_ft.composer_adapter import learning_rates
from composer_ft.composer_adapter.clock import parse_total, to_stamp, to_time, to_timestamp
from composer_ft.composer_adapter.compat.savers import savers_among
from composer_ft.composer_adapter.import_checkpoint import ledger_of_one_fit, whole_ledger
from composer_ft.composer_adapter.internals.timing import last_batch_due
from composer_ft.composer_adapter.internals.trainer import expecting_no_batch
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker, TrackingCallback
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.ledger.resume_plan import Action, ResumePlan


@dataclass(frozen=True)
class Fit:
    """What the ledger says of one call of ``fit()``."""

    name: str | None
    """The ``name`` that it was given, if any."""
    finished: bool
    stopped_early: bool
    """Whether a callback ended it before its duration."""
    elapsed: Timestamp
    """How much it has trained."""


class FitTracker(TrackingCallback):
    """Keeps a ledger of ``fit()`` calls in the checkpoint, so that a restart trains only what is left.

    On Composer's own trainer it gives the right length, and the right learning rate at every step.
    ``composer_ft.Trainer`` adds one by itself; pass your own to read it.

    Example:
        >>> trainer = composer.Trainer(model=model, callbacks=[FitTracker()],
        ...                            run_name="demo", save_folder="runs/demo", autoresume=True)
        >>> trainer.fit(train_dataloader=loader, duration="10ep")  # 10 epochs, however often it is restarted

    Args:
        total_duration: The budget of the whole run, and the horizon of ``over_run``. A restart may omit it.
    """

    def __init__(self, total_duration: int | str | Time | None = None) -> None:
        self._tracker = LedgerTracker(parse_total(total_duration))
        self._state: State | None = None
        self._plan: ResumePlan | None = None
        self._loaded_values: list[dict[str, Any]] = []
        """What only the checkpoint knows of the optimizer's groups, until the script has reached its fit."""
        self._has_loaded_ledger = False
        self._end_at_last_batch: Time | None = None
        self._while_resuming = contextlib.ExitStack()

    @property
    def records(self) -> tuple[Fit, ...]:
        """Every fit that the run has begun, also those that a restarted script has not reached yet."""
        records = self._ledger().records
        return tuple(Fit(fit.name, fit.finished, fit.stopped_early, to_timestamp(fit.elapsed)) for fit in records)

    @property
    def fit_count(self) -> int:
        """The completed fits up to where the script stands. After a restart it counts from 0 again."""
        return self._tracker.position

    @property
    def elapsed(self) -> Timestamp:
        """How much the current fit has trained. Between fits, that is the one just left."""
        record = self._current()
        return Timestamp() if record is None else to_timestamp(record.elapsed)

    @property
    def remaining(self) -> Time | None:
        """How much the current fit has left, or None before the first fit."""
        if (record := self._current()) is None:
            return None
        left = to_time(record.now.until(record.stop_at))
        return Time(max(left.value, 0), left.unit)

    def state_dict(self) -> dict[str, Any]:
        # One string, because Composer's sharded loader takes the live state as its template.
        return {"ledger": self._ledger().to_json()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tracker.load(Ledger.from_json(state["ledger"]))
        self._has_loaded_ledger = True

    def init(self, state: State, logger: Logger) -> None:
        if any(isinstance(other, FitTracker) and other is not self for other in state.callbacks):
            raise ValueError("A trainer takes one FitTracker, but this one has several.")
        if self._state is not None:
            raise ValueError("This FitTracker holds the ledger of another trainer. Make a new one for each trainer.")
        self._state = state
        # Go first, so that other callbacks see the corrected clock.
        state.callbacks = [self, *(other for other in state.callbacks if other is not self)]
        has_saver = bool(savers_among(state.callbacks))
        if not self._tracker.driven_by_trainer and has_saver and monitor_among(state.callbacks) is None:
            Preemption().init(state, logger)

    def before_load(self, state: State, logger: Logger) -> None:
        self._tracker.before_load(state)

    def after_load(self, state: State, logger: Logger) -> None:
        tracker = self._tracker
        if tracker.is_open:
            return
        tracker.after_load()
        if tracker.driven_by_trainer or not (state.timestamp.batch > 0 and _loaded_its_own_checkpoint(state)):
            tracker.start_run()
            return
        groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
        ledger = whole_ledger(tracker.ledger, str(state.load_path))
        if not self._has_loaded_ledger:
            now = to_stamp(state.timestamp)
            steps = [scheduler.last_epoch for scheduler in state.schedulers]
            source = str(state.load_path)
            ledger = ledger_of_one_fit(now, state.max_duration, tracker.given_total, groups, steps, source)
        if not ledger.records:
            return
        tracker.adopt(ledger, state)
        for group, before in zip(groups, tracker.groups_before_load, strict=False):
            self._loaded_values.append(learning_rates.beyond_the_ledger(group))
            group.clear()
            group.update(before)

    def fit_start(self, state: State, logger: Logger) -> None:
        tracker = self._tracker
        if tracker.driven_by_trainer:
            return
        if tracker.is_open:
            self._rewind_failed_fit(state)
        plan = tracker.plan(state)
        self._plan = plan
        if plan.action is Action.NOTHING:
            tracker.stay(state)
        else:
            tracker.begin(state, plan)
            if not tracker.replaying:
                for group, values in zip(state.optimizers[0].param_groups, self._loaded_values, strict=False):
                    group.update(values)
                self._loaded_values = []

        if plan.action is Action.RESUME:
            for saver in savers_among(state.callbacks):
                saver.last_checkpoint_batch = state.timestamp.batch
            self._end_at_last_batch = state.max_duration
            self._while_resuming.enter_context(expecting_no_batch(state))
            tracker.reenter_last_epoch(state)
        elif plan.action is Action.SKIP:
            # Composer's saver refuses a clock that is behind the files in its folder.
            state.timestamp = to_timestamp(tracker.ledger.records[-1].now)
            state.max_duration = state.timestamp.batch

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._tracker.before_batch(state)

    def batch_end(self, state: State, logger: Logger) -> None:
        self._tracker.after_step(state, was_batch=True)

    def epoch_end(self, state: State, logger: Logger) -> None:
        self._tracker.after_step(state, was_batch=False)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        # Composer's saver skips a batch that it has saved, even if the fit has been stopped since.
        if state.max_duration is not self._end_at_last_batch and state.timestamp >= state.max_duration:
            for saver in savers_among(state.callbacks):
                saver.last_checkpoint_batch = None
                if (cell := last_batch_due(saver.save_interval)) is not None:
                    cell.cell_contents = -1

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self._end_at_last_batch = state.max_duration

    def fit_end(self, state: State, logger: Logger) -> None:
        self._while_resuming.close()
        tracker = self._tracker
        plan = self._plan
        if plan is None or plan.action is Action.NOTHING:
            return
        tracker.finish(state, plan.record if plan.action is Action.SKIP else tracker.finished_record(state))
        if plan.action is Action.SKIP:
            tracker.stay(state)

    def close(self, state: State, logger: Logger) -> None:
        self._while_resuming.close()
        self._tracker.close()

    def _rewind_failed_fit(self, state: State) -> None:
        """Composer has already counted this call's duration from where the failed one stopped."""
        end = state.max_duration
        duration = None if end is self._tracker.progress.max_duration else end - state.timestamp.get(end.unit)
        self._tracker.rewind(state)
        if duration is not None:
            state.max_duration = duration + state.timestamp.get(duration.unit)

    def _current(self) -> FitRecord | None:
        tracker = self._tracker
        if not tracker.is_open:
            return tracker.ledger.records[tracker.position - 1] if tracker.position else None
        assert self._state is not None
        return tracker.record if tracker.record.finished else tracker.now(self._state)

    def _ledger(self) -> Ledger:
        record = self._current() if self._tracker.is_open else None
        return self._tracker.ledger if record is None else self._tracker.ledger_with(record)


def _loaded_its_own_checkpoint(state: State) -> bool:
    """Tell a restart from a new run that begins with another run's ``load_path``."""
    if state.load_path is None:
        return False
    for saver in savers_among(state.callbacks):
        folder = Path(format_name_with_dist(saver.folder, state.run_name)).resolve()
        if folder in Path(state.load_path).resolve().parents:
            return True
        if saver.remote_uploader is not None:
            remote = format_name_with_dist(saver.remote_uploader.remote_folder, state.run_name)
            return state.load_path.startswith(remote.rstrip("/") + "/")
    return False
