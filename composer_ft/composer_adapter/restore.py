"""Put a snapshot back into a trainer, at the place in the script where it was taken."""

import contextlib
from dataclasses import dataclass
from typing import Any

from composer.callbacks import CheckpointSaver
from composer.core import State
from composer.loggers import Logger, LoggerDestination, ProgressBarLogger
from composer.utils import reproducibility

from composer_ft.checkpoint import regroup
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.checkpoint.state import hook_repair, hooks, model_state, optimizer_state, parameters
from composer_ft.checkpoint.state.optimizer_state import OptimizerRestore
from composer_ft.composer_adapter import learning_rates
from composer_ft.composer_adapter.builtins import averages, gyro_dropout
from composer_ft.composer_adapter.data_position import DataPosition
from composer_ft.composer_adapter.fit_config import optimizer_edits
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker, Progress
from composer_ft.composer_adapter.state import hook_state, model_weights, payload
from composer_ft.composer_adapter.state.trainer_objects import TrainerObjects
from composer_ft.data import implicit_state, legacy_state
from composer_ft.data.position import shared_by_all_ranks
from composer_ft.ledger.resume_plan import Action, ResumePlan
from composer_ft.objects import changes, fields
from composer_ft.objects.encoding import Decoder, Unresolved
from composer_ft.utils.logging import first_few, log_info, warn

_CANNOT_HOLD = "Training has changed the model in a way that a checkpoint cannot hold: {}. "
_FREEZE = "Freeze"
"""The name under which checkpoints hold the state of ``algorithms.Freeze``."""


@dataclass(eq=False)
class Restore:
    """Restores one snapshot: ``begin``, then ``FIT_START`` and ``undo_fit_start`` if the fit resumes, then ``finish``.

    Hooks need that event in every process, and expect to see the loaded state in it. But the checkpoint already
    holds what they did the first time, so whatever they do again is undone.
    """

    state: State
    logger: Logger
    snapshot: Snapshot
    plan: ResumePlan
    """What the call of ``fit()`` does."""
    objects: TrainerObjects
    """The trainer's objects, as the script has built them."""
    source: str
    """How messages name the snapshot."""
    strict: bool
    """Whether a model with other keys is refused."""
    is_the_trunks: bool = False
    """Whether another run has saved the snapshot. Its logs and its files stay its own."""

    def __post_init__(self) -> None:
        self._resumes = self.plan.action is Action.RESUME
        self._optimizer, self._exact_optimizer = _saved_optimizer(self.state, self.snapshot)
        if optimizer_edits.wraps_another_class(self.plan):
            self._optimizer = None
            self._exact_optimizer = None
        self._takes_the_saved_groups = self._optimizer is not None and not optimizer_edits.replaces_optimizer(self.plan)
        self._model_objects = self.snapshot.part("model_objects")
        self._thaws = "algorithms" in self.plan.changed
        """A ``Freeze`` may be gone, so what all have frozen is thawed, and those that are left decide anew."""
        self._hooks: hooks.Pairs = []
        self._copied = payload.copier(self.state, self.snapshot)
        self._is_model_checked = False
        self._loaded_hooks: dict[int, Any] = {}
        self._unrepaired: list[str] = []
        self.problems: list[str] = []
        """What the checkpoint holds but could not be restored."""
        self.pending: dict[str, Any] | None = self.snapshot.resume.get("pending")
        """The evaluation that the checkpoint was taken before."""
        self.saved_by: str | None = self.snapshot.resume.get("saved_by")
        """The name of the attempt that saved the checkpoint, if it says."""
        self.unsaved_structure = {} if self._model_objects is None else changes.unsaved_structure(self._model_objects)
        """What training had added to the model that the checkpoint cannot hold."""

    def suspects(self) -> list[str]:
        """What training had changed, but the checkpoint does not hold. It need not matter."""
        of_hooks = hook_repair.unsaved_attributes(self.snapshot.part("hook_notes") or [])
        return [*self._unrepaired, *of_hooks, *self._unsaved_fields()]

    def _unsaved_fields(self) -> list[str]:
        found = implicit_state.unsaved_fields(self.snapshot.of_this_rank.get("data", {}).get("held", {}))
        for saved in (self._model_objects, (self._exact_optimizer or {}).get("attributes")):
            found += [] if saved is None else changes.unsaved_fields(saved)
        return found

    def begin(self, tracker: LedgerTracker) -> None:
        """Restore what hooks see at ``FIT_START``: the model, parameter groups, schedulers, clock and hooks."""
        state = self.state
        snapshot = self.snapshot
        plan = self.plan
        self._restore_model(may_wait_for_hooks=self._resumes)
        if self._optimizer is None:
            name = type(state.optimizers[0]).__name__
            warn(f"{self.source} is of another optimizer, so {name} starts with a fresh state.")
        if self._takes_the_saved_groups:
            optimizer_state.restore_members(payload.named_optimizer(state), self._optimizer, self._is_model_checked)
            is_edited = "optimizer" in plan.changed
            optimizer_state.restore_settings(state.optimizers[0], self._optimizer, self.objects.decoder(), is_edited)
        if not optimizer_edits.restarts_schedule(plan):
            self._restore_schedulers()
        tracker.begin(state, plan)
        self._progress = Progress.of(state)

        # A finished fit has no progress bar to draw, and loggers hear nothing of fits that are replayed.
        left_out = LoggerDestination if tracker.replaying else ProgressBarLogger
        callbacks = [hook for hook in payload.saved_callbacks(state) if self._resumes or not isinstance(hook, left_out)]
        if self.is_the_trunks:
            callbacks = [hook for hook in callbacks if not isinstance(hook, LoggerDestination | CheckpointSaver)]
        algorithms = [algorithm for algorithm in state.algorithms if not (self._thaws and _is_a_freeze(algorithm))]
        warn_if_new = self._resumes and not self.is_the_trunks
        self._hooks = averages.prepare(state, hooks.pair(algorithms, snapshot.saved("algorithms"), warn_if_new))
        self._hooks += hooks.pair(callbacks, snapshot.saved("callbacks"), warn_if_new)
        self._restore_hooks(self._hooks)

    def undo_fit_start(self) -> None:
        """Restore again whatever the hooks have changed at ``FIT_START``."""
        state = self.state
        self._restore_model(may_wait_for_hooks=False)
        if self._takes_the_saved_groups:
            optimizer_state.restore_members(payload.named_optimizer(state), self._optimizer)
        learning_rates.apply_settings(state.optimizers[0], learning_rates.settings_of(self._progress.groups))
        state.timestamp = self._progress.timestamp
        state.max_duration = self._progress.max_duration
        without_loggers = [(hook, saved) for hook, saved in self._hooks if not isinstance(hook, LoggerDestination)]
        self._restore_hooks(hook_state.changed(without_loggers))

    def finish(self, data: DataPosition) -> None:
        """Restore the optimizer's state, the loop's, the position in the data and, last, the RNG state."""
        state = self.state
        snapshot = self.snapshot
        changed = self.plan.changed
        if self._optimizer is not None:
            named = payload.named_optimizer(state)
            wrapped = snapshot.resume.get("wrapped", {})
            optimizer = OptimizerRestore(named, self._optimizer, self._exact_optimizer, wrapped, self.objects.graph)
            self.problems += optimizer.run(self.objects.optimizer, keeps_the_scripts_settings="optimizer" in changed)
        if snapshot.ranks and not snapshot.has_this_world_size:
            regroup.warn_of_own_parameters(snapshot, parameters.parameter_names(state.model))
        payload.restore_loop_state(state, snapshot)
        self._restore_data(data)
        gyro_dropout.restore(state, snapshot.of_this_rank.get("gyro_dropout", {}), "algorithms" not in changed)
        payload.restore_modes(state, snapshot.part("in_eval_mode") or ())
        payload.restore_dtensor_rng(state, snapshot)
        if not payload.restore_rng(snapshot.rng) or "seed" in changed:
            reproducibility.seed_all((state.seed + int(state.timestamp.batch) * 2**16) % reproducibility.MAX_SEED)
        if self._unrepaired and self._resumes:
            names = first_few(self._unrepaired)
            log_info(f"After load_state_dict, state_dict does not give back what was saved of {names}.")
        if self._resumes and (unsaved := self._unsaved_fields()):
            log_info(f"These begin anew, as a checkpoint cannot hold them: {first_few(unsaved)}.")

    def _restore_model(self, may_wait_for_hooks: bool) -> None:
        """Restore structure and weights. With ``may_wait_for_hooks``, a hook may build the rest at ``FIT_START``."""
        state = self.state
        # An algorithm that has changed the layers may have been dropped.
        is_edited = bool(self.plan.changed & {"algorithms", "model"})
        problems = model_weights.restore_structure(state, self.snapshot, self.objects, only_if_it_differs=is_edited)
        self.problems += [] if may_wait_for_hooks else problems
        not_rebuilt = [*problems, *self.unsaved_structure.values()]
        if not self._is_model_checked and not (may_wait_for_hooks and not_rebuilt):
            remark = _CANNOT_HOLD.format(first_few(not_rebuilt)) if not_rebuilt else ""
            live = model_weights.state_dict(state)
            model_state.check_model(live, self.snapshot.weights, self.source, self.strict, remark)
            self._is_model_checked = True
        model_weights.restore(state, self.logger, self.snapshot, self.objects)
        self._restore_frozen()

    def _restore_schedulers(self) -> None:
        objects = self.objects
        decoder = objects.decoder()
        pairs = hooks.pair(self.state.schedulers, self.snapshot.saved("schedulers"))
        hook_state.restore(pairs, lambda states: [_decoded_entries(state, decoder) for state in states])
        if (saved := self.snapshot.part("scheduler_objects")) is not None:
            decoder = objects.decoder()
            self.problems += changes.restore(objects.graph, objects.schedulers, saved, decoder, changes.links_only)
        for scheduler, _ in pairs:
            # It was built before a group came back that a skipped fit had added.
            functions = getattr(scheduler, "lr_lambdas", [])
            functions += functions[-1:] * (len(getattr(scheduler, "base_lrs", ())) - len(functions))

    def _restore_hooks(self, pairs: hooks.Pairs) -> None:
        everyone = [*self.state.algorithms, *payload.saved_callbacks(self.state)]
        notes = {id(hook): of_hook for hook, of_hook in hooks.pair(everyone, self.snapshot.part("hook_notes") or [])}
        repair = self.objects.hooks
        self._unrepaired += repair.restore(pairs, hook_state.restore, notes, self._copied, self._loaded_hooks)

    def _restore_data(self, data: DataPosition) -> None:
        snapshot = self.snapshot
        position = snapshot.of_this_rank.get("data")
        if snapshot.resume and (position is None or not snapshot.has_this_world_size):
            position = shared_by_all_ranks(snapshot.ranks[0]["data"], self.plan.action is Action.SKIP)
        if position is None:
            data.take_over(snapshot.state.get("dataset_state", {}).get("train"))
            return
        self.problems += data.load_state_dict(position, self.plan.changed)
        if self._model_objects is None:
            model = parameters.bare_model(self.state.model)
            legacy_state.restore_model(model, position["held"], len(snapshot.ranks) > 1)

    def _restore_frozen(self) -> None:
        if "trainable" in self.plan.changed:
            return
        saved = self.snapshot.saved("algorithms") if self._thaws else []
        thawed = {name for kind, state in saved if kind == _FREEZE for name in state.get("frozen", ())}
        payload.restore_frozen(self.state, self.snapshot, thawed)


def _is_a_freeze(algorithm: Any) -> bool:
    """Recognise ``Freeze`` and its subclasses by name, as ``algorithms`` is built on this package."""
    return any(kind.__name__ == _FREEZE and fields.package_of(kind) == "composer_ft" for kind in type(algorithm).mro())


def _saved_optimizer(state: State, snapshot: Snapshot) -> tuple[Any, Any]:
    """The optimizer in Composer's layout (None for another class), and its exact state (None in older formats)."""
    kind = type(state.optimizers[0]).__qualname__
    if kind not in snapshot.state["optimizers"]:
        return None, None
    if "optimizer" in snapshot.resume and not snapshot.has_this_world_size:
        return regroup.merged_optimizer(snapshot, kind)
    return snapshot.part("optimizers")[kind], snapshot.part("optimizer")


def _decoded_entries(saved: dict[str, Any], decoder: Decoder) -> dict[str, Any]:
    """Decode a scheduler's state, without the entries that point to something which the script no longer builds."""
    decoded = {}
    for key, value in saved.items():
        with contextlib.suppress(Unresolved):
            decoded[key] = decoder.decode(value)
    return decoded


def restore_for_inference(state: State, logger: Logger, snapshot: Snapshot, source: str, strict: bool) -> None:
    """Restore what a trainer can take of ``snapshot``. It may have neither the optimizer nor the callbacks."""
    objects = TrainerObjects(state)
    objects.see_fit(state, 0)
    # The script may have built the model as it is at the checkpoint, or as it was at the start.
    model_weights.restore_structure(state, snapshot, objects, only_if_it_differs=True, undoes_changes=False)
    model_state.check_model(model_weights.state_dict(state), snapshot.weights, source, strict)
    model_weights.restore(state, logger, snapshot, objects)
    saved, exact = _saved_optimizer(state, snapshot) if state.optimizers else (None, None)
    if saved is not None and not optimizer_state.missing_parameters(named := payload.named_optimizer(state), saved):
        optimizer_state.restore_members(named, saved)
        optimizer_state.restore_settings(named.optimizer, saved, objects.decoder(), is_edited=False)
        optimizer = OptimizerRestore(named, saved, exact, snapshot.resume.get("wrapped", {}), objects.graph)
        optimizer.run(objects.optimizer, keeps_the_scripts_settings=False)
    callbacks = [callback for callback in payload.saved_callbacks(state) if not isinstance(callback, LoggerDestination)]
    copied = payload.copier(state, snapshot)
    hook_state.restore(averages.prepare(state, hooks.pair(state.algorithms, snapshot.saved("algorithms"))), copied)
    hook_state.restore(hooks.pair(callbacks, snapshot.saved("callbacks")), copied)
