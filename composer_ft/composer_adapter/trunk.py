"""Bring a branch's trainer to where its trunk stood.

To the ledger, the trunk's last fit is a finished fit that the script does not call. It is passed like any other, with
or without its checkpoint, except that whatever the script sets up differently is accepted.
"""

import composer
from composer.core import State

from composer_ft.checkpoint.manager import CheckpointManager
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.checkpoint.state import model_state
from composer_ft.composer_adapter import clock, learning_rates
from composer_ft.composer_adapter.fit_config.optimizer_edits import restarts_schedule
from composer_ft.composer_adapter.fit_state import ComposerFitState
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker
from composer_ft.composer_adapter.restore import Restore
from composer_ft.composer_adapter.state import model_weights
from composer_ft.data.cursors.finished import FinishedData
from composer_ft.ledger.config_diff import Config
from composer_ft.ledger.records import TRUNKS_CHECKPOINT, FitRecord
from composer_ft.ledger.resume_plan import ResumePlan
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import first_few, warn

_RESTORING = "Restoring the trunk's checkpoint"


class Trunk:
    """What a branch takes over, before its first fit. All ranks call ``take_over`` together."""

    def __init__(
        self, tracker: LedgerTracker, fit: ComposerFitState, manager: CheckpointManager, coordinator: Coordinator
    ) -> None:
        assert tracker.ledger.branch is not None
        self._tracker = tracker
        self._fit = fit
        self._manager = manager
        self._coordinator = coordinator
        self._branch = tracker.ledger.branch
        self._source = f"checkpoint {self._branch.checkpoint} of {self._branch.run}"

    def take_over(self, trainer: composer.Trainer, more_setup: Config, strict: bool, may_continue_data: bool) -> None:
        """``may_continue_data`` says that a first fit on the data of the trunk's last one continues its pass."""
        state = trainer.state
        tracker = self._tracker
        if not (tracker.ledger.inherited or self._branch.weights_only):
            return  # The script's first fit resumes the trunk's first.
        self._fit.objects.see_trunk(state, tracker.ledger.inherited)
        snapshot = self._snapshot()
        if self._branch.weights_only:
            if snapshot is not None:
                self._coordinator.all_gather(_RESTORING, lambda: self._load_weights(trainer, snapshot, strict))
            tracker.note_trunks_weights(are_loaded=snapshot is not None)
            return

        end = state.max_duration
        given = learning_rates.settings_of(state.optimizers[0].param_groups)
        plan = tracker.plan_trunk(state, more_setup)
        record = tracker.ledger.records[tracker.position]
        data = FinishedData(record.epoch_length, may_continue_data)
        self._fit.data.begin_trunk(data, tracker.ledger.inherited)
        if snapshot is None:
            tracker.begin(state, plan)
        else:
            self._restore(trainer, snapshot, plan, strict)
        if restarts_schedule(plan):
            for group, settings in zip(state.optimizers[0].param_groups, given, strict=False):
                if "initial_lr" not in settings:  # Or a scheduler would take the trunk's for its base.
                    group.pop("initial_lr", None)
        _end_a_full_epoch(state, record, steps_schedulers="scheduler" not in plan.changed)
        tracker.leave_trunk(state, record, data, has_weights=snapshot is not None)
        state.max_duration = end
        self._fit.objects.end_fit(self._fit.data.encode_objects)

    def _snapshot(self) -> Snapshot | None:
        """The copy of the trunk's checkpoint, unless the script goes straight on to a later one."""
        manager = self._manager
        ledger = self._tracker.ledger
        if not ledger.own_records:
            return manager.restore(self._fit)
        if manager.options.keep_fit_ends and TRUNKS_CHECKPOINT in ledger.fit_ends():
            return manager.restore_fit_end(self._fit, TRUNKS_CHECKPOINT, "the trunk")
        return None

    def _restore(self, trainer: composer.Trainer, snapshot: Snapshot, plan: ResumePlan, strict: bool) -> None:
        fit = self._fit
        restore = Restore(
            trainer.state, trainer.logger, snapshot, plan, fit.objects, self._source, strict, is_the_trunks=True
        )
        self._coordinator.all_gather(_RESTORING, lambda: restore.begin(self._tracker))
        self._coordinator.all_gather(_RESTORING, lambda: restore.finish(fit.data))
        fit.note_unsaved_structure(restore.unsaved_structure)
        # A scheduler wraps the optimizer's step, and the branch may have none yet.
        wrapped_step = f"{type(trainer.state.optimizers[0]).__name__}.step "
        if problems := [problem for problem in restore.problems if not problem.startswith(wrapped_step)]:
            warn(f"Some of {self._source} could not be restored: {first_few(problems)}.")

    def _load_weights(self, trainer: composer.Trainer, snapshot: Snapshot, strict: bool) -> None:
        state = trainer.state
        objects = self._fit.objects
        if model_state.mismatches(model_weights.state_dict(state), snapshot.weights):
            model_weights.restore_structure(state, snapshot, objects, only_if_it_differs=False, undoes_changes=False)
        model_state.check_model(model_weights.state_dict(state), snapshot.weights, self._source, strict)
        model_weights.restore(state, trainer.logger, snapshot, objects)


def _end_a_full_epoch(state: State, record: FitRecord, steps_schedulers: bool) -> None:
    """A checkpoint of an epoch's last batch comes before the end of that epoch, which no fit of the branch reaches."""
    if record.now.batch_in_epoch != record.epoch_length:
        return
    state.timestamp = clock.to_timestamp(record.now.at_next_epoch())
    if steps_schedulers and record.setup.get("scheduler", {}).get("schedulers step every") == "epoch":
        learning_rates.step_schedulers(state)
