"""Find out whether a restart has changed the learning rate or the curve ahead, and write the warning."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from composer.core import State

from composer_ft.composer_adapter.internals.timing import scheduler_function
from composer_ft.composer_adapter.learning_rates import learning_rate_of
from composer_ft.ledger.config_diff import Change, compare
from composer_ft.ledger.records import FitRecord, Groups
from composer_ft.ledger.resume_plan import ResumePlan
from composer_ft.ledger.time import Stamp
from composer_ft.utils.logging import first_few

Curve = Callable[[FitRecord, Stamp], list[float]]
"""The factors that Composer's schedulers give at a moment of a fit."""

_AHEAD = ", and follows another curve from there."
_POINTS = 256
_STEPS_IF_UNKNOWN = 100_000


@dataclass(frozen=True)
class Carried:
    """What allowed changes to a finished fit hand on to the next."""

    changes: list[Change]
    groups: Groups
    """The optimizer's settings with which that fit ends now."""


def at_a_resume(plan: ResumePlan, now: Groups, state: State, curve: Curve) -> str | None:
    """A sentence with the learning rate before and after, or None if the fit resumes on its old curve."""
    saved = plan.saved
    record = plan.record
    if not saved.groups:
        return None
    move = f"At batch {record.now.batch:,} the learning rate goes {_before_and_after(saved.groups, now)}"
    if _lrs_differ(saved.groups, now):
        return f"{move}."
    if not plan.changed:
        return None
    has_torch_scheduler = None in map(scheduler_function, state.schedulers)
    # The old scheduler is gone, so there is no curve to compare with.
    is_new = _gives_a_new_curve(plan, state)
    is_shifted = has_torch_scheduler and _steps_every_epoch(record) and _epochs_move(saved, record)
    rest_of_the_run = _steps_of_the_run(saved) if saved.horizon not in (None, record.horizon) else 0
    return move + _AHEAD if is_new or is_shifted or _curves_differ(curve, saved, record, rest_of_the_run) else None


def at_a_start(
    previous: FitRecord, record: FitRecord, title: str, now: Groups, state: State, curve: Curve, carried: Carried | None
) -> str | None:
    """A warning for a new fit whose learning rates come from another configuration than those of the fit before."""
    functions = list(map(scheduler_function, state.schedulers))
    has_jumped = _lrs_differ(previous.groups, now)
    verb = "jumps" if has_jumped else "goes"
    move = f"the learning rate {verb} {_before_and_after(previous.groups, now)} at the start of {title}"
    move += "." if has_jumped else _AHEAD
    if previous.horizon != record.horizon and any(getattr(function, "span", None) == "run" for function in functions):
        # Whole fits can lie on a plateau, before a decay that has moved.
        old_plan = replace(record, horizon=previous.horizon)
        if previous.horizon is None or _curves_differ(curve, old_plan, record, _steps_of_the_run(old_plan)):
            return f"The run's length went from {previous.horizon} to {record.horizon}, so {move}"
    if carried is None or not (has_jumped or functions):
        return None
    is_in_force = any(record.setup[change.key].get(change.label) == change.now for change in carried.changes)
    is_inherited = _lrs_differ(previous.groups, carried.groups) and not _lrs_differ(carried.groups, now)
    return f"With the allowed changes, {move}" if is_in_force or (is_inherited and not any(functions)) else None


def factors_differ(curve: Curve, before: FitRecord, after: FitRecord, moment: Stamp) -> bool:
    """Whether two plans of a fit give different learning rates at ``moment``."""
    return _any_differ(curve, before, after, [(moment, moment)])


def _gives_a_new_curve(plan: ResumePlan, state: State) -> bool:
    if "scheduler" in plan.changed:
        return True
    # A base learning rate shows only later if a warm-up is at 0. So does a peak that a scheduler keeps in the groups.
    changes = compare(plan.saved.setup, plan.record.setup)
    is_lr = any(change.key == "lr" or change.label.split()[0] in ("max_lr", "min_lr", "swa_lr") for change in changes)
    return is_lr and bool(state.schedulers)


def _steps_of_the_run(record: FitRecord) -> int:
    assert record.horizon is not None
    return _steps_left(replace(record, now=record.on_run_clock(record.now), target=record.horizon))


def _any_differ(curve: Curve, before: FitRecord, after: FitRecord, moments: Iterable[tuple[Stamp, Stamp]]) -> bool:
    clocks = [(plan.target, plan.horizon, plan.epoch_length, plan.now, _batch_size(plan)) for plan in (before, after)]
    if clocks[0] == clocks[1]:  # No scheduler can tell them apart, and one that counts its calls must get no more.
        return False
    try:
        return any(curve(before, one) != curve(after, other) for one, other in moments)
    except Exception:  # The function needs more than a clock, or has no value under the old plan.
        return True


def _curves_differ(curve: Curve, before: FitRecord, after: FitRecord, at_least: int = 0) -> bool:
    """Whether two plans of a fit differ in learning rate in the steps that both have left, or ``at_least`` so many."""
    left = max(min(_steps_left(before), _steps_left(after)), at_least)
    last = max(left - 2, 0)  # The learning rate lags the clock by a batch.
    # Densely at first, where a short warm-up would lie between two points.
    steps = {*range(min(last, _POINTS)), *(last * point // _POINTS for point in range(_POINTS + 1))}
    return _any_differ(curve, before, after, ((_ahead(before, step), _ahead(after, step)) for step in sorted(steps)))


def _epochs_move(before: FitRecord, after: FitRecord) -> bool:
    """Whether epochs end at other steps, and so a scheduler that steps with them."""
    return (before.epoch_length, before.now.batch_in_epoch) != (after.epoch_length, after.now.batch_in_epoch)


def _steps_every_epoch(record: FitRecord) -> bool:
    return bool(record.setup.get("scheduler", {}).get("schedulers step every") == "epoch")


def last_scheduler_step(record: FitRecord) -> Stamp:
    """The clock when the schedulers set the learning rate that the record has."""
    if not _steps_every_epoch(record):
        return record.last_step
    now = record.now
    if now.epoch == record.start.epoch:
        return record.start
    counts = {name: getattr(now, name) - getattr(now, f"{name}_in_epoch") for name in ("batch", "sample", "token")}
    return replace(now.at_epoch_start(), **counts)


def _lr_pairs(before: Groups, after: Groups) -> list[tuple[float | None, float | None]]:
    return list(zip(map(learning_rate_of, before), map(learning_rate_of, after), strict=False))


def _lrs_differ(before: Groups, after: Groups) -> bool:
    return any(old != new for old, new in _lr_pairs(before, after))


def _before_and_after(before: Groups, after: Groups) -> str:
    """A text such as ``from 0.1 to 0.05``, for each group whose learning rate differs, or else for the first."""
    pairs = _lr_pairs(before, after)
    if len(pairs) == 1:
        return _from_to(*pairs[0])
    moved = {number: pair for number, pair in enumerate(pairs, start=1) if pair[0] != pair[1]} or {1: pairs[0]}
    return first_few(f"{_from_to(*pair)} in group {number}" for number, pair in moved.items())


def _from_to(before: float | None, after: float | None) -> str:
    """Format two learning rates with enough digits to tell them apart."""
    for digits in range(3, 18):
        texts = ["the optimizer's own" if lr is None else f"{lr:.{digits}g}" for lr in (before, after)]
        if before == after or texts[0] != texts[1]:
            break
    return f"from {texts[0]} to {texts[1]}"


def _batch_size(record: FitRecord) -> int:
    known = record.setup.get("batch_size", {}).get("global batch size")
    return int(known or record.elapsed.sample // max(record.elapsed.batch, 1))


def _steps_left(record: FitRecord) -> int:
    if (known := record.now.batches_until(record.target, record.epoch_length)) is not None:
        return known
    unit = record.target.unit
    per_step = _ahead(record, 1).count(unit) - record.now.count(unit) if unit in ("sp", "tok") else 0
    return record.now.until(record.target).value // per_step if per_step else _STEPS_IF_UNKNOWN


def _ahead(record: FitRecord, steps: int) -> Stamp:
    """Estimate where the clock will stand after some more steps."""
    now = record.now
    samples = steps * _batch_size(record)
    epochs, in_epoch = divmod(now.batch_in_epoch + steps, record.epoch_length or now.batch_in_epoch + steps + 1)
    return replace(
        now,
        epoch=now.epoch + epochs,
        batch=now.batch + steps,
        batch_in_epoch=in_epoch,
        sample=now.sample + samples,
        token=now.token + samples * now.token // max(now.sample, 1),
    )
