"""Put a snapshot back into a trainer, at the place in the script where it was taken."""

from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger, LoggerDestination, ProgressBarLogger
from composer.utils import reproducibility

from composer_ft import rates
from composer_ft.algorithms import Freeze
from composer_ft.bookkeeper import Bookkeeper, Progress, replaces_optimizer, restarts_schedule
from composer_ft.callbacks import FitTracker, Preemption
from composer_ft.checkpoint import hooks, optimizer, payload
from composer_ft.checkpoint.payload import Snapshot
from composer_ft.data.position import DataPosition, shared_by_all_ranks
from composer_ft.decision import Action, Decision
from composer_ft.notices import warn
from composer_ft.shipped import averages, gyro_dropout


def untracked_callbacks(state: State) -> list[Callback]:
    return [callback for callback in state.callbacks if not isinstance(callback, FitTracker | Preemption)]


class Restore:
    """A restore in two steps, with ``FIT_START`` between them if the fit trains on.

    Hooks need that event in every process, and expect to see the loaded state in it. But the checkpoint already
    holds what they did the first time, so the second step undoes whatever they do again.
    """

    def __init__(self, state: State, logger: Logger, snapshot: Snapshot, decision: Decision) -> None:
        self._state, self._logger, self._snapshot, self._decision = state, logger, snapshot, decision
        self._trains_on = decision.action is Action.RESUME
        self._optimizer = snapshot.state["optimizers"].get(type(state.optimizers[0]).__qualname__)
        self._thaws = "algorithms" in decision.changed
        """A ``Freeze`` may be gone, so what all have frozen is thawed, and those that are left decide anew."""
        self._hooks: list[tuple[object, object]] = []
        self._copied = payload.copier(state, snapshot)
        self._progress: Progress | None = None

    @property
    def pending(self) -> dict[str, Any] | None:
        """The evaluation that the checkpoint was taken before."""
        return self._snapshot.resume.get("pending")

    def begin(self, keeper: Bookkeeper, source: str, strict: bool) -> None:
        state, snapshot, decision = self._state, self._snapshot, self._decision
        payload.check_model(state, snapshot.state["model"], source, strict)
        payload.restore_model(state, self._logger, snapshot)
        self._restore_frozen()
        if self._optimizer is None:
            warn(
                f"{source} is of another optimizer, so {type(state.optimizers[0]).__name__} starts with a fresh state."
            )
        elif not replaces_optimizer(decision):
            optimizer.restore_groups(state, self._optimizer)
        if not restarts_schedule(decision):
            hooks.restore(hooks.pair(state.schedulers, snapshot.saved("schedulers")))
        keeper.enter(state, decision)
        self._progress = Progress.of(state)

        # A finished fit has no progress bar to draw, and loggers hear nothing of fits that are replayed.
        left_out = () if self._trains_on else LoggerDestination if keeper.replaying else ProgressBarLogger
        callbacks = [callback for callback in untracked_callbacks(state) if not isinstance(callback, left_out)]
        algorithms = [each for each in state.algorithms if not (self._thaws and isinstance(each, Freeze))]
        self._hooks = _prepared(state, hooks.pair(algorithms, snapshot.saved("algorithms"), self._trains_on))
        self._hooks += hooks.pair(callbacks, snapshot.saved("callbacks"), self._trains_on)
        hooks.restore(self._hooks, self._copied)

    def undo_fit_start(self) -> None:
        state, progress = self._state, self._progress
        assert progress is not None
        payload.restore_model(state, self._logger, self._snapshot)
        self._restore_frozen()
        rates.apply_settings(state.optimizers[0], rates.settings_of(progress.groups))
        state.timestamp, state.max_duration = progress.timestamp, progress.max_duration
        others = (pair for pair in self._hooks if not isinstance(pair[0], LoggerDestination))
        hooks.restore(others, self._copied, only_if_changed=True)

    def finish(self, data: DataPosition) -> None:
        state, snapshot, changed = self._state, self._snapshot, self._decision.changed
        if self._optimizer is not None:
            optimizer.restore_state(state, self._optimizer)
            if snapshot.resume:
                optimizer.restore_wrapped(state, snapshot.resume["wrapped"])
        payload.restore_loop_state(state, snapshot)
        position = snapshot.of_this_rank.get("data")
        if position is None and snapshot.resume:
            position = shared_by_all_ranks(snapshot.resume["ranks"][0]["data"])
        if position is not None:
            data.load_state_dict(position, changed)
        else:
            data.take_over(snapshot.state.get("dataset_state", {}).get("train"))
        gyro_dropout.restore(state, snapshot.of_this_rank.get("gyro_dropout", {}), "algorithms" not in changed)
        if not payload.restore_rng(snapshot.payload.get("rng")) or "seed" in changed:
            reproducibility.seed_all((state.seed + int(state.timestamp.batch) * 2**16) % reproducibility.MAX_SEED)

    def restore_modes(self) -> None:
        payload.restore_modes(self._state, self._snapshot.resume.get("in_eval_mode", ()))

    def _restore_frozen(self) -> None:
        if "trainable" in self._decision.changed:
            return
        saved = self._snapshot.saved("algorithms") if self._thaws else []
        thawed = {name for kind, state in saved if kind == Freeze.__name__ for name in state.get("frozen", ())}
        payload.restore_frozen(self._state, self._snapshot, thawed)


def _prepared(state: State, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(algorithm, averages.prepare(state, algorithm, saved)) for algorithm, saved in pairs]


def restore_for_inference(state: State, logger: Logger, snapshot: Snapshot, source: str, strict: bool) -> None:
    """Load all that fits into a script which may have built neither the optimizer nor the callbacks."""
    payload.check_model(state, snapshot.state["model"], source, strict)
    payload.restore_model(state, logger, snapshot)
    for each in state.optimizers:
        saved = snapshot.state["optimizers"].get(type(each).__qualname__)
        if saved is not None and not optimizer.missing_parameters(state, saved):
            optimizer.restore_groups(state, saved)
            optimizer.restore_state(state, saved)
    callbacks = [callback for callback in untracked_callbacks(state) if not isinstance(callback, LoggerDestination)]
    copied = payload.copier(state, snapshot)
    hooks.restore(_prepared(state, hooks.pair(state.algorithms, snapshot.saved("algorithms"))), copied)
    hooks.restore(hooks.pair(callbacks, snapshot.saved("callbacks")), copied)
