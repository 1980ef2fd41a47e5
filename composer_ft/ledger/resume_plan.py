"""Decide whether a call of ``fit()`` starts, resumes or skips a fit, as a pure function of the call and the ledger."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, replace

from composer_ft.errors import SetupChangedError
from composer_ft.ledger.config_diff import BITWISE, Change, Config, compare, option_for, side_by_side
from composer_ft.ledger.records import FitRecord, Groups, Ledger
from composer_ft.ledger.time import Span, Stamp


class Action(enum.Enum):
    """What a call of ``fit()`` does."""

    START = enum.auto()
    RESUME = enum.auto()
    SKIP = enum.auto()
    """The fit is finished."""
    NOTHING = enum.auto()
    """The fit has no time to train in. It gets no record, so a larger budget can still reopen the fit before it."""


@dataclass(frozen=True)
class FitRequest:
    """A call of ``fit()``, after Composer has processed its arguments."""

    name: str | None
    clock: Stamp
    end: Span
    """The ``max_duration`` that Composer computed."""
    new_loader: bool
    epoch_length: int | None
    batch_size: int | None
    """The global batch size, where the loader tells it."""
    setup: Config
    groups: Groups
    suits_any_world_size: bool = False
    """Whether the loader gives the same global batches on any number of ranks."""


@dataclass(frozen=True)
class Rules:
    """Which changes a restart accepts, and how its errors are worded."""

    allowed: Collection[str] = ()
    """The keys of ``allow_changes``."""
    can_allow: bool = False
    """Whether the trainer has that option at all."""
    keep_horizons: bool = False
    """Whether the total may change freely, as a fit that has begun keeps its ``over_run`` horizon."""
    run: str = "this run"
    """How messages name the run."""
    in_order: str = "Calls match the saved fits in order: a restart must not insert, remove, reorder or skip a fit()."

    def how_to_allow(self, keys: Collection[str]) -> str:
        option = option_for({*self.allowed, *keys})
        return f"pass {option}" if self.can_allow else f"switch to composer_ft.Trainer and pass {option}"


@dataclass(frozen=True)
class ResumePlan:
    """The decision for one call of ``fit()``."""

    action: Action
    record: FitRecord
    """The record from here on."""
    saved: FitRecord
    """The record as the ledger had it."""
    changed: frozenset[str] = frozenset()
    """The keys in which the script differs from what the fit was trained with."""
    warnings: tuple[str, ...] = ()
    allowed: tuple[Change, ...] = ()
    """The changes that this attempt accepts. They are shown once their effect on the learning rate is known."""

    def changes_in(self, *keys: str) -> list[Change]:
        """The values under ``keys`` in which the accepted configuration differs from what the fit was trained with."""
        accepted = self.record.accepted_setup or self.record.setup
        return [change for change in compare(self.saved.setup, accepted) if change.key in keys]


def plan_fit(ledger: Ledger, index: int, call: FitRequest, rules: Rules) -> ResumePlan:
    """Decide what to do with the call that corresponds to record ``index``.

    Raises:
        SetupChangedError: The call would train something other than the record, and that is not allowed.
    """
    if index == len(ledger.records) or call.clock.reached(call.end):
        return _begin(ledger, index, call)

    saved = ledger.records[index]
    can_resume = saved.can_resume(is_last=index == len(ledger.records) - 1)
    differences = compare(saved.accepted_setup or saved.setup, call.setup)
    bitwise = [change for change in differences if change.key in _bitwise_keys(call)]
    changes = [change for change in differences if change.key not in _bitwise_keys(call)]
    refuse_unless_allowed(saved, index, changes, can_resume, rules)

    changed = {change.key for change in compare(saved.setup, call.setup)}
    log = [{"batch": saved.now.batch, **vars(change)} for change in changes]
    noted = replace(saved, accepted_changes=saved.accepted_changes + log)
    if can_resume:
        record, warnings = _resumed(ledger, noted, index, call, changed, rules)
        if not saved.finished or (not record.now.reached(record.stop_at) and not budget_spent(ledger, record)):
            if bitwise:
                warnings.append(
                    f"Resuming {saved.title(index)} with settings that can make the result differ bitwise:\n"
                    + side_by_side(bitwise)
                )
            if record.horizon != saved.horizon:
                changed.add("total_duration")
            return ResumePlan(Action.RESUME, record, saved, frozenset(changed), tuple(warnings), tuple(changes))

    if not changes:
        return ResumePlan(Action.SKIP, saved, saved, frozenset(changed))
    warning = f"Finished {saved.title(index)} is not trained again for these allowed changes:\n{side_by_side(changes)}"
    record = replace(noted, name=call.name, accepted_setup=call.setup)
    return ResumePlan(Action.SKIP, record, saved, frozenset(changed), (warning,))


def plan_trunk(ledger: Ledger, call: FitRequest) -> ResumePlan:
    """Pass the trunk's last fit. ``call`` describes the branch's trainer, which may differ from it in anything."""
    saved = ledger.records[ledger.inherited - 1]
    changed = frozenset(change.key for change in compare(saved.setup, call.setup))
    if "scheduler" in changed:  # A new scheduler has taken no steps, and its curve ends where the branch does.
        saved = replace(saved, scheduler_steps=[], target=call.end, horizon=ledger.total_duration or saved.horizon)
    return ResumePlan(Action.SKIP, replace(saved, accepted_setup=call.setup), saved, changed)


def resolve_total(saved: Span | None, given: Span | None, rules: Rules) -> Span | None:
    """The run's budget after a restart: the saved one, unless another is given and allowed."""
    if given is None or given == saved:
        return saved
    if "total_duration" in rules.allowed or rules.keep_horizons:
        return given
    raise SetupChangedError(
        f"Cannot resume {rules.run}: its total duration changed.\n"
        f"{side_by_side([Change('total_duration', 'total_duration', saved, given)])}\n"
        f"Leave total_duration out to keep the saved value, or {rules.how_to_allow(['total_duration'])}."
    )


def budget_spent(ledger: Ledger, record: FitRecord) -> bool:
    return ledger.budget is not None and record.on_run_clock(record.now).reached(ledger.budget)


def _bitwise_keys(call: FitRequest) -> set[str]:
    """The keys whose changes only warn."""
    return {BITWISE, "world_size"} if call.suits_any_world_size else {BITWISE}


def _begin(ledger: Ledger, index: int, call: FitRequest) -> ResumePlan:
    """Plan a fit that has no record yet."""
    start = call.clock
    end = call.end
    past_the_end = call.epoch_length is not None and start.batch_in_epoch >= call.epoch_length
    if start.batch_in_epoch and (call.new_loader or past_the_end):
        start = start.at_next_epoch()
        end = replace(end, value=end.value + 1) if end.unit == "ep" else end

    run_start = Stamp()
    if index:
        previous = ledger.records[index - 1]
        run_start = previous.on_run_clock(previous.now)
        if run_start.batch_in_epoch and not start.batch_in_epoch:
            run_start = run_start.at_next_epoch()

    record = FitRecord(
        name=call.name,
        start=start,
        run_start=run_start,
        now=start,
        last_step=start,
        target=end,
        stop_at=end,
        horizon=ledger.total_duration,
        epoch_length=call.epoch_length,
        setup=call.setup,
        groups_at_start=call.groups,
        groups=call.groups,
    )
    if start.reached(end):
        reason = f"scale_schedule_ratio puts its end at {end}, which the run has passed"
    elif budget_spent(ledger, record):
        reason = f"total_duration={ledger.total_duration} is used up"
    else:
        record, warnings = _within_budget(ledger, record, index, end)
        return ResumePlan(Action.START, record, record, warnings=tuple(warnings))
    warning = f"Nothing is trained in {record.title(index)}: {reason}."
    return ResumePlan(Action.NOTHING, record, record, warnings=(warning,))


def _resumed(
    ledger: Ledger, saved: FitRecord, index: int, call: FitRequest, changed: set[str], rules: Rules
) -> tuple[FitRecord, list[str]]:
    """The record of a fit that resumes under the script's present configuration, and any warnings."""
    now = saved.now
    if changed & {"data", "workers"}:
        now = now.at_epoch_start()
    elif changed & {"batch_size", "world_size"} and call.batch_size != saved.setup["batch_size"]["global batch size"]:
        now = replace(now, batch_in_epoch=now.sample_in_epoch // call.batch_size if call.batch_size else 0)
        now = replace(now, sample_in_epoch=now.batch_in_epoch * (call.batch_size or 0))

    keeps_horizon = rules.keep_horizons and not changed - _bitwise_keys(call)
    record = replace(
        saved,
        name=call.name,
        now=now,
        horizon=saved.horizon if keeps_horizon else ledger.total_duration,
        epoch_length=call.epoch_length,
        finished=False,
        checkpoint=None,
        setup=call.setup,
        accepted_setup=None,
        groups_at_start=call.groups,
    )
    if "duration" not in changed and record.horizon == saved.horizon:
        return record, []
    length = call.clock.until(call.end)
    return _within_budget(ledger, record, index, Span(saved.start.count(length.unit) + length.value, length.unit))


def _within_budget(ledger: Ledger, record: FitRecord, index: int, end: Span) -> tuple[FitRecord, list[str]]:
    """Aim the fit at ``end`` or at the budget's end, whichever is known to come first."""
    warnings = []
    if total := ledger.budget:
        limit = Span(record.start.count(total.unit) + record.run_start.until(total).value, total.unit)
        if _known_to_come_first(limit, end, record):
            warnings.append(
                f"total_duration={total} cuts {record.title(index)} from {record.start.until(end)} "
                f"to {record.start.until(limit)}."
            )
            end = limit
    return replace(record, target=end, stop_at=end), warnings


def _known_to_come_first(one: Span, other: Span, record: FitRecord) -> bool:
    if one.unit == other.unit:
        return one.value < other.value
    to_one, to_other = (record.now.batches_until(point, record.epoch_length) for point in (one, other))
    return to_one is not None and to_other is not None and to_one < to_other


def refuse_unless_allowed(saved: FitRecord, index: int, changes: list[Change], can_resume: bool, rules: Rules) -> None:
    """Raise a ``SetupChangedError`` that names the fix, unless the rules allow all of ``changes``."""
    keys = {change.key for change in changes}
    allow = rules.how_to_allow(keys)
    if "duration" in keys and not can_resume:
        why = "was stopped early" if saved.stopped_early else "later fits build on it"
        fix = f"Its length cannot change, as it is finished and {why}. Restore it; to train more, append a fit."
    elif keys <= set(rules.allowed):
        return
    elif saved.finished and "duration" not in keys:
        fix = f"Restore the saved values, or {allow} to pass this finished fit without training it again."
    else:
        where = "the data's first sample" if keys & {"data", "workers"} else f"sample {saved.elapsed.sample:,}"
        fix = f"Restore the saved values, or {allow} to resume from {where}."
    if "world_size" in keys:
        fix += (
            "\nThis loader's batches depend on the number of ranks, so samples would be repeated or missed. "
            "Those of composer_ft.data.ResumableLoader and of a StreamingDataset do not."
        )
    elif keys & {"name", "data", "duration"}:
        fix += f"\n{rules.in_order}"
    raise SetupChangedError(
        f"Cannot resume {saved.title(index)} of {rules.run} at batch {saved.now.batch:,}: its configuration changed.\n"
        f"{side_by_side(changes)}\n{fix}"
    )
