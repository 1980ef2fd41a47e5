"""Keep the ledger in step with a trainer's ``State``. ``FitTracker`` and ``Trainer`` both work through this."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from composer.core import State, Time, Timestamp
from composer.utils import dist

from composer_ft import _composer, clock, rates
from composer_ft.changes import Setup
from composer_ft.clock import Reading, to_span, to_stamp, to_time, to_timestamp
from composer_ft.counters import Span
from composer_ft.data.identity import global_batch_size, is_same_for_any_ranks, is_same_pass
from composer_ft.decision import Action, Call, Decision, Rules, budget_spent, decide, settle_total
from composer_ft.describe import describe_fit
from composer_ft.errors import ResumeError
from composer_ft.ledger import FitRecord, Ledger
from composer_ft.notices import say, some, warn


class Progress(NamedTuple):
    """The parts of ``State`` that a record follows. Cheap enough to take at every batch."""

    timestamp: Timestamp
    max_duration: Time
    groups: list[dict[str, Any]]
    scheduler_steps: list[int]

    @classmethod
    def of(cls, state: State) -> "Progress":
        groups = [dict(group) for group in state.optimizers[0].param_groups]
        return cls(state.timestamp, state.max_duration, groups, [each.last_epoch for each in state.schedulers])


class Bookkeeper:
    """Follows a script through its fits.

    While the script passes finished fits, the clock and the optimizer's settings are put where they stood
    in the first pass. Composer then computes the same ``max_duration`` again, whatever the arguments.
    """

    def __init__(self, total_duration: Span | None) -> None:
        self.given_total = total_duration
        self.ledger = Ledger(total_duration=total_duration)
        self.rules = Rules()
        self.driven_by_trainer = False
        self.position = 0
        """The number of records that the script has left behind."""
        self.is_open = False
        """Whether the fit at ``position`` is running, or has raised."""
        self.weights_are_stale = False
        """Whether the last finished fit was passed without loading its checkpoint."""
        self.expects_fits = True
        """Whether it is a surprise if the script ends before it has reached every record."""
        self.on_close: Callable[[], None] = lambda: None
        """Called when Composer closes the trainer, which it also does at exit."""
        self.call: Call | None = None
        self.progress: Progress | None = None
        self._last_step: Timestamp | None = None
        self._last_loader: Iterable[Any] | None = None
        self._loader_label: str | None = None
        self._setting_first_rate = False
        self._readings: dict[str, tuple[tuple[Any, ...], Reading]] = {}
        self._epoch_end_owed: tuple[Time, Time] | None = None

    @property
    def record(self) -> FitRecord:
        return self.ledger.records[self.position]

    @property
    def replaying(self) -> bool:
        return self.position + self.is_open < len(self.ledger.records)

    def adopt(self, ledger: Ledger, state: State) -> None:
        """Take over a saved ledger, and turn the clock back to the top of the script."""
        ledger.total_duration = settle_total(ledger.total_duration, self.given_total, self.rules)
        self.ledger = ledger
        state.timestamp, state.previous_timestamp = to_timestamp(ledger.origin), None
        say(_restart_line(ledger, self.rules.run))

    def meet(self, state: State, name: str | None = None, more_setup: Setup | None = None) -> Decision:
        """Decide what the call that ``state`` has just processed should do.

        ``more_setup`` is what only the trainer knows of it.
        """
        assert state.dataloader is not None
        if state.max_duration.unit.value == "iter" and _composer.iteration_length(state) is None:
            raise ValueError("This duration is in iterations, but iterations have no length: the fit would never end.")
        now, end = to_stamp(state.timestamp), to_span(state.max_duration)
        groups = rates.settings_of(state.optimizers[0].param_groups)
        setups = [describe_fit(state, groups, with_structure=self.driven_by_trainer and not self.weights_are_stale)]
        dist.broadcast_object_list(setups)
        setup: Setup = {
            "name": {"name": name} if self.driven_by_trainer else {},
            "duration": {"duration": str(now.until(end)), "reset_time": self.position > 0 and now.batch == 0},
            **setups[0],
        }
        for key, values in (more_setup or {}).items():
            setup[key] = {**setup.get(key, {}), **values}
        self.call = Call(
            name=name,
            clock=now,
            end=end,
            new_loader=self._last_loader is not None and not is_same_pass(self._last_loader, state.dataloader),
            epoch_length=clock.epoch_length(state),
            batch_size=global_batch_size(state.dataloader),
            setup=setup,
            groups=groups,
            suits_any_world_size=self.driven_by_trainer and is_same_for_any_ranks(state.dataloader),
        )
        self.expects_fits = False  # After a refusal, unreached fits need no second message.
        decision = decide(self.ledger, self.position, self.call, self.rules)
        for message in decision.warnings:
            warn(message)
        self.expects_fits = True
        return decision

    def enter(self, state: State, decision: Decision) -> None:
        """Open the decision's record, and put the clock and the rates where it stands."""
        assert self.call is not None
        record = decision.record
        if not self.ledger.records:
            self.ledger.origin = self.call.clock
        if decision.action is not Action.SKIP:
            self.ledger.seed = state.rank_zero_seed
        self.ledger.records[self.position : self.position + 1] = [record]
        self.is_open = True
        self._loader_label = state.dataloader_label
        self._last_step = to_timestamp(record.last_step)
        state.timestamp, state.max_duration = to_timestamp(record.now), to_time(record.stop_at)
        self.progress = Progress.of(state)
        if decision.action is Action.START:
            self._set_first_rate(state)
        else:
            self._restore_rates(state, decision)
        self.progress = Progress.of(state)

    def after_step(self, state: State, was_batch: bool) -> None:
        """Follow a batch or an epoch that has just ended, and stop a fit that has used up the budget."""
        if was_batch:
            self._last_step = state.previous_timestamp
        self.progress = Progress.of(state)
        total, record = self.ledger.budget, self.record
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

    def current(self, progress: Progress) -> FitRecord:
        """The open record, brought up to ``progress``."""
        assert self._last_step is not None
        return replace(
            self.record,
            now=to_stamp(progress.timestamp),
            last_step=to_stamp(self._last_step),
            stop_at=to_span(progress.max_duration),
            groups=rates.settings_of(progress.groups),
            scheduler_steps=progress.scheduler_steps,
        )

    def now(self, state: State) -> FitRecord:
        return self.current(Progress.of(state))

    def finished(self, state: State) -> FitRecord:
        """The open record as it is when the fit ends now."""
        record = self.now(state)
        stopped_early = not record.now.reached(record.target) and not budget_spent(self.ledger, record)
        return replace(record, finished=True, stopped_early=stopped_early)

    def ledger_with(self, record: FitRecord) -> Ledger:
        records = list(self.ledger.records)
        records[self.position] = record
        return replace(self.ledger, records=records)

    def leave(self, state: State, record: FitRecord) -> None:
        self.ledger.records[self.position] = record
        self.position += 1
        self.is_open = False
        self._last_loader = state.dataloader

    def reopen(self) -> None:
        """The call has raised after its fit had ended. The next call is a retry, and must meet the same record."""
        self.position -= 1
        self.is_open = True

    def stay(self, state: State) -> None:
        """Undo what a call that trains nothing did to the clock."""
        if self.position:
            last = self.ledger.records[self.position - 1]
            state.timestamp, state.max_duration = to_timestamp(last.now), to_time(last.stop_at)

    def rewind(self, state: State, record: FitRecord) -> None:
        """After a fit has raised, go back to its call, so that the next call meets ``record``."""
        assert self.call is not None and self.progress is not None
        optimizer = state.optimizers[0]
        since_the_error = rates.settings_of(self.progress.groups), rates.settings_of(optimizer.param_groups)
        rates.apply_settings(optimizer, rates.with_edits(self.call.groups, *since_the_error))
        state.timestamp, state.max_duration = to_timestamp(self.call.clock), to_time(self.call.end)
        if state.dataloader is not state.train_dataloader:  # The error came in an evaluation.
            state.set_dataloader(state.train_dataloader, self._loader_label, record.epoch_length or -1)
        # A fit that trained nothing is forgotten, so that a mistake in its arguments can simply be corrected.
        self.ledger.records[self.position : self.position + 1] = [record] if record.elapsed.batch else []
        self.is_open = False

    def owe_epoch_end(self, state: State) -> None:
        """If a fit stopped on an epoch's last batch, have Composer's loop run once more to end that epoch."""
        if state.timestamp >= state.max_duration and int(state.timestamp.batch_in_epoch) == clock.epoch_length(state):
            self._epoch_end_owed = state.max_duration, state.dataloader_len
            state.max_duration, state.dataloader_len = state.timestamp.epoch + 1, 0

    def before_batch(self, state: State) -> None:
        if self._epoch_end_owed is not None:
            state.max_duration, state.dataloader_len = self._epoch_end_owed
            self._epoch_end_owed = None

    def showing(self, span: str, state: State) -> AbstractContextManager[None]:
        """Within the block, ``state`` reads the clock of the ``fit`` or of the ``run``."""
        # An algorithm asks at every event, but the time moves only once a step.
        key = state.timestamp, self.record, self._setting_first_rate
        known = self._readings.get(span)
        if known is None or any(one is not other for one, other in zip(known[0], key, strict=True)):
            reading = clock.fit_reading(key[1], to_stamp(key[0])) if span == "fit" else self._run_reading(state)
            known = self._readings[span] = key, reading
        return clock.shown(state, known[1])

    def _run_reading(self, state: State) -> Reading:
        record, moment, horizon = self.record, to_stamp(state.timestamp), self.record.horizon
        if horizon is None:
            raise ResumeError(
                "over_run needs the length of the whole run. Pass total_duration= to composer_ft.Trainer "
                "or to FitTracker, or use over_fit."
            )
        if self._setting_first_rate and self.position:
            # Composer's rate lags the clock by a batch. Keep that lag, so that the curve has no seam.
            record = self.ledger.records[self.position - 1]
            moment = record.last_step
        return clock.run_reading(record, moment, horizon, self.ledger.records[0].epoch_length)

    def warn_of_unreached_fits(self) -> None:
        if self.replaying and self.expects_fits:
            self.expects_fits = False
            titles = [record.title(index) for index, record in enumerate(self.ledger.records)][self.position :]
            warn(
                f"The script ended without reaching {some(titles)} of {self.rules.run}. "
                "A restart must call every fit() again; finished ones return at once."
            )

    def _set_first_rate(self, state: State) -> None:
        self._setting_first_rate = True
        try:
            rates.recompute_rates(state, starting_with=lambda function: isinstance(function, clock.Clocked))
        finally:
            self._setting_first_rate = False
        previous, record = self.ledger.records[self.position - 1], self.record
        functions = map(_composer.scheduler_function, state.schedulers)
        if previous.horizon != record.horizon and any(getattr(each, "span", None) == "run" for each in functions):
            before, now = previous.groups[0]["lr"], float(state.optimizers[0].param_groups[0]["lr"])
            warn(
                f"The run's length went from {previous.horizon} to {record.horizon}, so the learning rate jumps "
                f"from {before:.3g} to {now:.3g} at the start of {record.title(self.position)}."
            )

    def _restore_rates(self, state: State, decision: Decision) -> None:
        """Put back the saved rates, which lag the clock and so cannot be computed from it, unless they must change."""
        assert self.call is not None
        saved, optimizer = decision.saved, state.optimizers[0]
        if restarts_schedule(decision):
            rates.apply_settings(optimizer, self.call.groups)
            rates.advance_schedulers(state, saved.scheduler_steps)
        else:
            rates.advance_schedulers(state, saved.scheduler_steps)
            edited = rates.with_edits(saved.groups, saved.groups_at_start, self.call.groups, keep=rates.RATE_KEYS)
            rates.apply_settings(optimizer, edited)
        if restarts_schedule(decision) or decision.changed & {"duration", "total_duration", "data", "batch_size"}:
            record = decision.record
            with clock.shown(state, Reading(record.last_step, record.target, record.epoch_length)):
                rates.recompute_rates(state)
        for scheduler in state.schedulers:
            _composer.refresh_last_lr(scheduler)


def restarts_schedule(decision: Decision) -> bool:
    """Whether the rates come from the script again, because the saved ones belong to another set-up."""
    return bool(decision.changed & {"lr", "scheduler"}) or replaces_optimizer(decision)


def replaces_optimizer(decision: Decision) -> bool:
    saved, now = decision.saved.setup, decision.record.accepted_setup or decision.record.setup
    return "optimizer" in decision.changed and any(
        saved["optimizer"].get(label, value) != value
        for label, value in now["optimizer"].items()
        if label in ("optimizer", "tensors in each group")
    )


def _restart_line(ledger: Ledger, run: str) -> str:
    done = [record.title(index) for index, record in enumerate(ledger.records) if record.finished]
    last = ledger.records[-1]
    steps = [f"skipping finished {some(done)}"] if done else []
    if last.finished:
        steps.append(f"anything further starts at batch {last.now.batch:,}")
    else:
        where = f"batch {last.now.batch:,}, with {last.now.until(last.stop_at)} to go"
        steps.append(f"resuming {last.title(len(ledger.records) - 1)} at {where}")
    return f"Restart of {run}: {'; '.join(steps)}."
