"""Keep the ledger in step with a trainer's ``State``. ``FitTracker`` and ``Trainer`` both work through this."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from composer.core import Callback, State, Time, Timestamp
from composer.utils import dist

from composer_ft.composer_adapter import clock, learning_rates
from composer_ft.composer_adapter.clock import Reading, to_span, to_stamp, to_time, to_timestamp
from composer_ft.composer_adapter.fit_config.describe import describe_fit, describe_without_data
from composer_ft.composer_adapter.fit_config.setting_watch import SettingWatch
from composer_ft.composer_adapter.internals.timing import iteration_length
from composer_ft.composer_adapter.own_callbacks import OwnCallback
from composer_ft.composer_adapter.resumed_schedule import ResumedSchedule
from composer_ft.composer_adapter.spent_schedule import SpentSchedule
from composer_ft.data.cursors.finished import FinishedData
from composer_ft.data.identity import global_batch_size, is_same_for_any_ranks
from composer_ft.data.position import is_same_pass
from composer_ft.errors import Preempted, ResumeError, SetupChangedError, StaleWeightsError
from composer_ft.ledger.config_diff import Config
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.ledger.resume_plan import (
    Action,
    FitRequest,
    ResumePlan,
    Rules,
    budget_spent,
    plan_fit,
    plan_trunk,
    resolve_total,
)
from composer_ft.ledger.same_data import data_changes, is_the_same_data
from composer_ft.ledger.time import Span, Stamp
from composer_ft.utils.logging import first_few, log_info, warn

_OF_THE_TRUNK = (
    "With its max_duration, this is the trunk's fit. To begin a new one here, give fit() a duration instead."
)


class Phase(enum.Enum):
    """Where the script stands."""

    BETWEEN_FITS = enum.auto()
    CALLED = enum.auto()
    """Within a call of ``fit()`` whose record is not open yet."""
    RUNNING = enum.auto()
    """A fit trains or is being skipped. Composer's own trainer stays here if it raises, as it tells no callback."""
    FINISHED = enum.auto()
    """The fit has ended, and its call is about to return."""
    FAILED = enum.auto()
    """The fit has raised. The next call is a retry of it."""
    REFUSED = enum.auto()
    """The last call could not begin, and has said why."""


class Progress(NamedTuple):
    """The parts of ``State`` that a record follows. Cheap enough to take at every batch."""

    timestamp: Timestamp
    max_duration: Time
    groups: list[dict[str, Any]]
    scheduler_steps: list[int]

    @classmethod
    def of(cls, state: State) -> "Progress":
        groups = [dict(group) for group in state.optimizers[0].param_groups]
        steps = [scheduler.last_epoch for scheduler in state.schedulers]
        return cls(state.timestamp, state.max_duration, groups, steps)


class LedgerTracker:
    """Follows a script through its fits: ``plan`` each call, ``begin`` it, and ``finish`` or ``fail`` it.

    While the script passes finished fits, the clock and the optimizer's settings are put where they stood
    in the first pass. Composer then computes the same ``max_duration`` again, whatever the arguments.
    """

    call: FitRequest
    """The last call that was planned."""
    progress: Progress
    """Where the fit that was begun last has got to."""

    def __init__(self, total_duration: Span | None) -> None:
        self.given_total = total_duration
        self.ledger = Ledger(total_duration=total_duration)
        self.rules = Rules()
        self.driven_by_trainer = False
        """Whether ``composer_ft.Trainer`` calls this, and not the events of Composer's own."""
        self.phase = Phase.BETWEEN_FITS
        self.is_read_only = False
        """Whether the script has loaded the newest checkpoint, in any phase, and so trains no more."""
        self.position = 0
        """The number of records that the script has left behind."""
        self.has_weights = True
        """False if the last finished fit was skipped without loading its checkpoint."""
        self.settings = SettingWatch()
        self.groups_before_load: list[dict[str, Any]] = []
        """The optimizer's groups as the script built them."""
        self._schedule = ResumedSchedule()
        self._on_close: Callable[[], None] = lambda: None
        self._is_closed = False
        self._calls_before_fit = 0
        self._last_step: Timestamp | None = None
        self._last_loader: Iterable[Any] | None = None
        self._loader_label: str | None = None
        self._is_setting_first_lr = False
        self._spent_schedule: SpentSchedule | None = None
        self._readings: dict[str, tuple[tuple[Any, ...], Reading]] = {}
        self._real_limits: tuple[Time, Time] | None = None
        """The ``max_duration`` and the ``dataloader_len`` that ``reenter_last_epoch`` has replaced."""

    @property
    def record(self) -> FitRecord:
        """The record of the open fit."""
        return self.ledger.records[self.position]

    @property
    def is_open(self) -> bool:
        """Whether the fit at ``position`` is running, or has raised."""
        return self.phase is Phase.RUNNING or self.phase is Phase.FAILED

    @property
    def is_within_a_call(self) -> bool:
        return self.phase in (Phase.CALLED, Phase.RUNNING, Phase.FINISHED)

    @property
    def replaying(self) -> bool:
        """Whether the script has yet to reach a fit that is recorded."""
        ahead = max(self.position + self.is_open, self.ledger.inherited)
        return not self.is_read_only and ahead < len(self.ledger.records)

    def set_total(self, total: Span | None) -> None:
        """Take the ``total_duration`` that the trainer was given, if any."""
        if total is not None and self.given_total not in (None, total):
            raise ValueError(f"total_duration is {total} for the Trainer but {self.given_total} for its FitTracker.")
        self.given_total = total or self.given_total

    def attach_trainer(self, rules: Rules, on_close: Callable[[], None]) -> None:
        """Hand the tracker to a ``composer_ft.Trainer``. ``on_close`` runs when Composer closes that, as at exit."""
        self.driven_by_trainer = True
        self.rules = rules
        self._on_close = on_close

    def before_load(self, state: State) -> None:
        """Note what the script has given, as Composer's load overwrites it."""
        groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
        self.groups_before_load = [learning_rates.copy_of(group) for group in groups]
        if not self.driven_by_trainer:
            self.settings.describe(state, is_first_fit=True, weights_are_stale=False)
            self.settings.begin()

    def after_load(self) -> None:
        """Note that the load is over. What it has changed does not count as the script's settings."""
        self.settings.end()

    def start_run(self, **fields: Any) -> None:
        """Begin an empty ledger, with these fields."""
        self.ledger = Ledger(total_duration=self.given_total, **fields)

    def load(self, ledger: Ledger) -> None:
        """Hold a saved ledger, for ``adopt`` to take up."""
        self.ledger = ledger

    def adopt(self, ledger: Ledger, state: State) -> None:
        """Take up a saved ledger, and turn the clock back to the top of the script."""
        self.ledger = replace(ledger, total_duration=resolve_total(ledger.total_duration, self.given_total, self.rules))
        state.timestamp = to_timestamp(ledger.origin)
        state.previous_timestamp = None
        log_info(_restart_line(ledger, self.rules.run))

    def set_horizon(self, horizon: Span | None) -> None:
        """Give ``over_run`` the run's length for the next fit, without making that a budget."""
        self.ledger = replace(self.ledger, total_duration=horizon, has_budget=False)

    @contextlib.contextmanager
    def calling(self, state: State, can_replay: bool) -> Iterator[None]:
        """Surround a call of ``fit()``. ``can_replay`` says whether a finished fit can be loaded again."""
        before = (state.timestamp, state.max_duration)
        self.phase = Phase.CALLED
        try:
            yield
        except BaseException as error:
            if self.phase is Phase.CALLED and isinstance(error, Preempted):  # Another process has the run.
                self.phase = Phase.REFUSED
            if self.phase in (Phase.CALLED, Phase.REFUSED):
                state.timestamp, state.max_duration = before
            self.fail(can_replay)
            raise
        self.phase = Phase.BETWEEN_FITS

    def plan(
        self, state: State, name: str | None = None, more_setup: Config | None = None, is_same_call: bool = False
    ) -> ResumePlan:
        """Decide what the call that ``state`` has just processed should do.

        ``more_setup`` is the part of its configuration that only the trainer knows. ``is_same_call`` says that the
        trainer repeats the last call by itself, so that whatever differs now is the work of training.
        """
        call = self._describe_call(state, name, more_setup or {})
        self.call = replace(call, setup=self.call.setup, groups=self.call.groups) if is_same_call else call
        self.phase = Phase.REFUSED  # Unless all of this passes.
        try:
            plan = plan_fit(self.ledger, self.position, self.call, self.rules)
        except SetupChangedError as error:
            if self.ledger.is_the_trunks(self.record):
                error.add_note(_OF_THE_TRUNK)
            raise
        for message in plan.warnings:
            warn(message)
        self._schedule.note_plan(state, plan, self.call, self.position)
        self.phase = Phase.CALLED
        return plan

    def plan_trunk(self, state: State, more_setup: Config) -> ResumePlan:
        """As ``plan``, for the last fit of a branch's trunk, which the script does not call."""
        self.position = self.ledger.inherited - 1
        groups = learning_rates.settings_of(state.optimizers[0].param_groups)
        setup = self._completed(describe_without_data(state, groups, with_structure=True), state, True, more_setup)
        end = self.record.target if state.max_duration is None else to_span(state.max_duration)
        self.call = FitRequest(None, self.record.start, end, False, None, None, setup, groups)
        plan = plan_trunk(self.ledger, self.call)
        self._schedule.note_plan(state, plan, self.call, self.position)
        return plan

    def leave_trunk(self, state: State, record: FitRecord, data: FinishedData, has_weights: bool) -> None:
        """As ``finish``, with the ``record`` as the trunk had it."""
        self.finish(state, record, has_weights)
        self.phase = Phase.BETWEEN_FITS
        self._last_loader = data
        self._schedule = ResumedSchedule()  # What a branch changes is no allowed change, and needs no warning.

    def note_trunks_weights(self, are_loaded: bool) -> None:
        """For a branch that takes only the weights."""
        self.has_weights = are_loaded

    def trunks_fits_alike(self) -> list[int]:
        """The fits of the trunk that had the data of the call that was planned last."""
        records = enumerate(self.ledger.records[: self.ledger.inherited])
        return [index for index, record in records if is_the_same_data(record, self.call.setup)]

    def begin(self, state: State, plan: ResumePlan) -> None:
        """Open the plan's record, and put the clock and the learning rates where it stands."""
        record = plan.record
        if not self.ledger.records:
            self.ledger = replace(self.ledger, origin=self.call.clock)
        if plan.action is not Action.SKIP:
            self.ledger = replace(self.ledger, seed=state.rank_zero_seed)
            self.has_weights = True
        self.ledger.records[self.position : self.position + 1] = [record]
        self.phase = Phase.RUNNING
        self.settings.begin()
        self._loader_label = state.dataloader_label
        self._last_step = to_timestamp(record.last_step)
        state.timestamp = to_timestamp(record.now)
        state.max_duration = to_time(record.stop_at)
        self.progress = Progress.of(state)
        curve = functools.partial(self._factors, state)
        self._spent_schedule = SpentSchedule(record.title(self.position)) if self.ledger.inherited else None
        if plan.action is Action.START:
            self._set_first_learning_rate(state)
        else:
            self._schedule.restore(state, plan, self.call, curve)
        self.progress = Progress.of(state)
        self._schedule.warn_if_moved(state, plan, self.ledger.records[: self.position], curve)

    def after_step(self, state: State, was_batch: bool) -> None:
        """Follow a batch or an epoch that has just ended, and stop a fit that has used up the budget."""
        if was_batch:
            self._last_step = state.previous_timestamp
        if was_batch and self._spent_schedule is not None:
            self._spent_schedule.after_step(state)
        self.progress = Progress.of(state)
        total = self.ledger.budget
        record = self.record
        if not was_batch and record.stop_at.unit == "tok" and int(state.timestamp.token) == record.start.token:
            raise ValueError(
                "This duration is in tokens, but a whole epoch had none, so the fit would never end. "
                "Pass a DataSpec with get_num_tokens_in_batch."
            )
        if total is None:
            return
        trained = int(state.timestamp.get(total.unit)) - record.start.count(total.unit)
        if trained >= record.run_start.until(total).value and not clock.is_at_last_step(state):
            warn(f"total_duration={total} is used up, so {record.title(self.position)} ends here.")
            state.stop_training()

    def end_loop(self, state: State) -> None:
        """Note where Composer's loop has ended, with or without an error."""
        self.progress = Progress.of(state)
        self.settings.end()

    def finish(self, state: State, record: FitRecord, has_weights: bool = True) -> None:
        """Close the open fit with its last ``record``."""
        self.settings.end()
        self.ledger = self.ledger_with(record)
        self.position += 1
        self.phase = Phase.FINISHED
        self.has_weights = has_weights
        self._last_loader = state.dataloader

    def fail(self, can_replay: bool = True) -> None:
        """Note that the call raises. The next one is a retry, and meets the same record, even a finished one."""
        if self.phase is Phase.FINISHED and can_replay:
            self.position -= 1
            self.phase = Phase.FAILED
        elif self.phase is Phase.RUNNING:
            self.phase = Phase.FAILED
        elif self.phase is not Phase.REFUSED:
            self.phase = Phase.BETWEEN_FITS

    def stay(self, state: State) -> None:
        """Undo what a call that trains nothing did to the clock."""
        if self.position:
            last = self.ledger.records[self.position - 1]
            state.timestamp = to_timestamp(last.now)
            state.max_duration = to_time(last.stop_at)

    def rewind(self, state: State, saved: Ledger | None = None) -> None:
        """After a fit has raised, go back to its call. The retry resumes from ``saved``, or else from the error."""
        records = self.ledger.records
        if saved is not None:
            records[self.position :] = saved.records[self.position :]
        record = self.record_at(self.progress) if saved is None else self.record
        optimizer = state.optimizers[0]
        at_the_error = learning_rates.settings_of(self.progress.groups)
        now = learning_rates.settings_of(optimizer.param_groups)
        learning_rates.apply_settings(optimizer, learning_rates.with_edits(self.call.groups, at_the_error, now))
        state.timestamp = to_timestamp(self.call.clock)
        state.max_duration = to_time(self.call.end)
        if state.dataloader is not state.train_dataloader:  # The error came in an evaluation.
            state.set_dataloader(state.train_dataloader, self._loader_label, record.epoch_length or -1)
        # A fit that trained nothing is forgotten, so that a mistake in its arguments can simply be corrected.
        records[self.position : self.position + 1] = [record] if record.elapsed.batch else []
        self.phase = Phase.BETWEEN_FITS

    def only_read(self) -> None:
        """Note that the script has loaded the newest checkpoint, and calls no ``fit()``."""
        self.is_read_only = True
        self.has_weights = True

    def require_weights(self, method: str) -> None:
        """Refuse a call of the trainer's ``method`` that would see other weights than in the first pass."""
        if not self.has_weights:
            raise StaleWeightsError(
                f"{method}() would use stale weights: the fit before it was skipped without loading its end. "
                "Guard it with `if not trainer.replaying:`, or keep fit ends (keep_fit_ends=True) from the run's start."
            )
        if self.position or self.is_open or self.is_read_only:
            return
        recorded = self.ledger.calls_before_fit
        place = self._calls_before_fit
        if not self.replaying:
            recorded.append(method)
        elif recorded[place : place + 1] != [method]:
            self.phase = Phase.REFUSED
            raise StaleWeightsError(
                f"{method}() would use untrained weights: {self.rules.run} has checkpoints, but only fit() loads "
                "them. To use the newest, call trainer.load_latest() first."
            )
        self._calls_before_fit += 1

    def close(self) -> None:
        """End the session, and warn if the script has not reached all recorded fits."""
        self._on_close()
        needs_warning = self.replaying and self.phase is not Phase.REFUSED and not self._is_closed
        self._is_closed = True
        if needs_warning:
            titles = [record.title(index) for index, record in enumerate(self.ledger.records)][self.position :]
            warn(
                f"The script ended without reaching {first_few(titles)} of {self.rules.run}. "
                "A restart must call every fit() again; finished ones return at once."
            )

    def now(self, state: State) -> FitRecord:
        """The open record, brought up to this moment."""
        return self.record_at(Progress.of(state))

    def record_at(self, progress: Progress) -> FitRecord:
        """The open record, brought up to ``progress``."""
        assert self._last_step is not None
        return replace(
            self.record,
            now=to_stamp(progress.timestamp),
            last_step=to_stamp(self._last_step),
            stop_at=to_span(progress.max_duration),
            groups=learning_rates.settings_of(progress.groups),
            scheduler_steps=progress.scheduler_steps,
        )

    def finished_record(self, state: State) -> FitRecord:
        """The open record as it is when the fit ends now."""
        record = self.now(state)
        stopped_early = not record.now.reached(record.target) and not budget_spent(self.ledger, record)
        return replace(record, finished=True, stopped_early=stopped_early)

    def ledger_with(self, record: FitRecord) -> Ledger:
        """A copy of the ledger, with ``record`` for the open fit."""
        records = list(self.ledger.records)
        records[self.position] = replace(record, setup=self.settings.without_moved(record.setup))
        return replace(self.ledger, records=records)

    def reenter_last_epoch(self, state: State) -> None:
        """If a fit stopped on an epoch's last batch, have Composer's loop run once more to end that epoch."""
        if state.timestamp >= state.max_duration and int(state.timestamp.batch_in_epoch) == clock.epoch_length(state):
            self._real_limits = (state.max_duration, state.dataloader_len)
            state.max_duration = state.timestamp.epoch + 1
            state.dataloader_len = 0

    def before_batch(self, state: State) -> None:
        """Undo ``reenter_last_epoch``, now that the loop is within the epoch."""
        if self._real_limits is not None:
            state.max_duration, state.dataloader_len = self._real_limits
            self._real_limits = None

    def showing(self, span: str, state: State) -> contextlib.AbstractContextManager[None]:
        """Within the block, ``state`` reads the clock of the ``fit`` or of the ``run``."""
        # An algorithm asks at every event, but the time moves only once a step.
        key = (state.timestamp, self.record, self._is_setting_first_lr)
        known = self._readings.get(span)
        if known is None or any(one is not other for one, other in zip(known[0], key, strict=True)):
            moment = to_stamp(state.timestamp)
            known = (key, clock.fit_reading(self.record, moment) if span == "fit" else self._run_reading(moment))
            self._readings[span] = known
        return clock.shown(state, known[1])

    def _describe_call(self, state: State, name: str | None, more_setup: Config) -> FitRequest:
        assert state.dataloader is not None
        if state.max_duration.unit.value == "iter" and iteration_length(state) is None:
            raise ValueError("This duration is in iterations, but iterations have no length: the fit would never end.")
        now = to_stamp(state.timestamp)
        end = to_span(state.max_duration)
        groups = learning_rates.settings_of(state.optimizers[0].param_groups)
        described = describe_fit(state, groups, with_structure=self.driven_by_trainer and self.has_weights)
        setup: Config = {
            "name": {"name": name} if self.driven_by_trainer else {},
            "duration": {"duration": str(now.until(end)), "reset_time": self.position > 0 and now.batch == 0},
        }
        setup = self._completed(setup | described, state, self.position == 0, more_setup)
        suits_any_world_size = self.driven_by_trainer and is_same_for_any_ranks(state.dataloader)
        is_new = self._last_loader is not None and not is_same_pass(self._last_loader, state.dataloader)
        if self.position == self.ledger.inherited and (trunks := self.ledger.trunks_last) is not None:
            changed = {change.key for change in data_changes(trunks, setup)}
            is_new |= bool(changed - {"world_size"} if suits_any_world_size else changed)
        return FitRequest(
            name=name,
            clock=now,
            end=end,
            new_loader=is_new,
            epoch_length=clock.epoch_length(state),
            batch_size=global_batch_size(state.dataloader),
            setup=setup,
            groups=groups,
            suits_any_world_size=suits_any_world_size,
        )

    def _completed(self, setup: Config, state: State, is_first_fit: bool, more_setup: Config) -> Config:
        """Add the watched settings and ``more_setup``. All ranks get rank 0's description."""
        watched = self.settings.describe(state, is_first_fit, not self.has_weights)
        setups = [{key: values | watched.get(key, {}) for key, values in setup.items()}]
        dist.broadcast_object_list(setups)
        return setups[0] | {key: setups[0].get(key, {}) | values for key, values in more_setup.items()}

    def _run_reading(self, moment: Stamp) -> Reading:
        record = self.record
        horizon = record.horizon
        if horizon is None:
            raise ResumeError(
                "over_run needs the length of the whole run. Pass total_duration= to composer_ft.Trainer "
                "or to FitTracker, or use over_fit."
            )
        if self._is_setting_first_lr and self.position:
            # Composer's learning rate lags the clock by a batch. Keep that lag, so that the curve has no jump.
            record = self.ledger.records[self.position - 1]
            moment = record.last_step
        return clock.run_reading(record, moment, horizon, self.ledger.records[0].epoch_length)

    def _set_first_learning_rate(self, state: State) -> None:
        self._is_setting_first_lr = True
        try:
            learning_rates.recompute_learning_rates(state, lambda function: isinstance(function, clock.Clocked))
        finally:
            self._is_setting_first_lr = False

    def _factors(self, state: State, record: FitRecord, moment: Stamp) -> list[float]:
        """What the schedulers would give at ``moment``, if the open fit had that ``record``."""
        real = self.record
        self.ledger.records[self.position] = record
        try:
            with clock.shown(state, Reading(moment, record.target, record.epoch_length)):
                return learning_rates.factors(state)
        finally:
            self.ledger.records[self.position] = real


class TrackingCallback(OwnCallback):
    """The base of ``FitTracker``, by which the layers below that find a trainer's tracker."""

    _tracker: LedgerTracker


def tracker_among(callbacks: Iterable[Callback]) -> LedgerTracker | None:
    """The tracker of the ``FitTracker`` among ``callbacks``, if there is one."""
    holders = (callback for callback in callbacks if isinstance(callback, TrackingCallback))
    return next((holder._tracker for holder in holders), None)  # noqa: SLF001


def _restart_line(ledger: Ledger, run: str) -> str:
    if not ledger.own_records:
        return f"{run} begins at {ledger.branch}."
    *earlier, title = [record.title(index) for index, record in enumerate(ledger.records)][ledger.inherited :]
    last = ledger.records[-1]
    steps = [f"skipping finished {first_few(earlier)}"] if earlier else []
    if last.finished:  # The script may still extend it.
        steps.append(f"{title} is finished, and anything further starts at batch {last.now.batch:,}")
    else:
        steps.append(f"resuming {title} at batch {last.now.batch:,}, with {last.now.until(last.stop_at)} to go")
    return f"Restart of {run}: {'; '.join(steps)}."
