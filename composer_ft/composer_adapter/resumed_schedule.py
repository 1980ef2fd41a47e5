"""Put back the learning rates of a fit that is resumed or skipped, and say if an accepted change has moved them."""

from collections.abc import Sequence

from composer.core import State

from composer_ft.composer_adapter import clock, learning_rates
from composer_ft.composer_adapter.fit_config import schedule_changes
from composer_ft.composer_adapter.fit_config.optimizer_edits import other_edits, restarts_schedule, settings_after
from composer_ft.composer_adapter.fit_config.schedule_changes import Carried, Curve
from composer_ft.ledger.config_diff import side_by_side
from composer_ft.ledger.records import FitRecord, Groups
from composer_ft.ledger.resume_plan import Action, FitRequest, ResumePlan
from composer_ft.torch_utils.internals.optim import refresh_last_lr
from composer_ft.utils.logging import warn

_OF_THE_MODEL = frozenset({"model", "trainable"})


class ResumedSchedule:
    """Carries the learning rates through the fits of one script."""

    def __init__(self) -> None:
        self._edits: Groups = []
        """The values of the optimizer's groups that this call has changed, and that the ledger cannot put back."""
        self._carried: Carried | None = None
        self._has_shown_changes = False

    def note_plan(self, state: State, plan: ResumePlan, call: FitRequest, index: int) -> None:
        """Call it before anything is loaded."""
        # Another model may be refused when it is loaded, before any learning rate is known.
        self._has_shown_changes = any(change.key in _OF_THE_MODEL for change in plan.allowed)
        if self._has_shown_changes:
            warn(_allowed_changes(plan, index))
        self._edits = other_edits(plan, call, state.optimizers[0])

    def restore(self, state: State, plan: ResumePlan, call: FitRequest, curve: Curve) -> None:
        """Put back the saved learning rates, unless they must change. They lag the clock, so cannot be computed."""
        saved = plan.saved
        record = plan.record
        optimizer = state.optimizers[0]
        if restarts_schedule(plan):
            learning_rates.apply_settings(optimizer, settings_after(plan, call.groups))
            learning_rates.advance_schedulers(state, saved.scheduler_steps)
        else:
            learning_rates.advance_schedulers(state, saved.scheduler_steps)
            learning_rates.apply_settings(optimizer, settings_after(plan, call.groups))
        for group, edits in zip(optimizer.param_groups, self._edits, strict=False):
            group.update(edits)
        moment = schedule_changes.last_scheduler_step(saved)
        if restarts_schedule(plan) or (plan.changed and schedule_changes.factors_differ(curve, saved, record, moment)):
            with clock.shown(state, clock.Reading(moment, record.target, record.epoch_length)):
                learning_rates.recompute_learning_rates(state)
        for scheduler in state.schedulers:
            refresh_last_lr(scheduler)

    def warn_if_moved(self, state: State, plan: ResumePlan, earlier: Sequence[FitRecord], curve: Curve) -> None:
        """Give the learning rate before and after, if this attempt has moved it or the curve ahead."""
        index = len(earlier)
        now = learning_rates.settings_of(state.optimizers[0].param_groups)
        carried = self._carried
        self._carried = Carried(plan.changes_in("lr", "scheduler"), now) if plan.action is Action.SKIP else None
        if plan.action is Action.RESUME:
            move = schedule_changes.at_a_resume(plan, now, state, curve)
            if plan.allowed and not self._has_shown_changes:
                warn("\n".join(filter(None, [_allowed_changes(plan, index), move])))
            elif move:
                warn(f"Resuming {plan.saved.title(index)} with allowed changes. {move}")
        elif plan.action is Action.START and earlier:
            title = plan.record.title(index)
            if message := schedule_changes.at_a_start(earlier[-1], plan.record, title, now, state, curve, carried):
                warn(message)


def _allowed_changes(plan: ResumePlan, index: int) -> str:
    return f"Resuming {plan.saved.title(index)} with allowed changes:\n{side_by_side(plan.allowed)}"
