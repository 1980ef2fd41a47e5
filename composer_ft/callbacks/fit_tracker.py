"""The ledger as a callback."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer.callbacks import CheckpointSaver
from composer.core import Callback, State, Time, Timestamp
from composer.loggers import Logger
from composer.utils import format_name_with_dist

from composer_ft import _composer
from composer_ft.bookkeeper import Bookkeeper
from composer_ft.callbacks.preemption import Preemption, requests_among
from composer_ft.checkpoint.takeover import ledger_of_one_fit
from composer_ft.clock import parse_total, to_stamp, to_time, to_timestamp
from composer_ft.decision import Action, Decision
from composer_ft.ledger import FitRecord, Ledger


@dataclass(frozen=True)
class Fit:
    """What the ledger says of one call of ``fit()``."""

    name: str | None
    finished: bool
    stopped_early: bool
    elapsed: Timestamp


class FitTracker(Callback):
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
        self._keeper = Bookkeeper(parse_total(total_duration))
        self._state: State | None = None
        self._decision: Decision | None = None
        self._groups_before_load: list[dict[str, Any]] = []
        self._has_loaded_ledger = False
        self._end_at_last_batch: Time | None = None

    @property
    def records(self) -> tuple[Fit, ...]:
        """Every fit that the run has begun, also those that a restarted script has not reached yet."""
        records = self._ledger().records
        return tuple(Fit(each.name, each.finished, each.stopped_early, to_timestamp(each.elapsed)) for each in records)

    @property
    def fit_count(self) -> int:
        """The completed fits up to where the script stands. After a restart it counts from 0 again."""
        return self._keeper.position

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
        self._keeper.ledger = Ledger.from_json(state["ledger"])
        self._has_loaded_ledger = True

    def init(self, state: State, logger: Logger) -> None:
        if any(isinstance(other, FitTracker) and other is not self for other in state.callbacks):
            raise ValueError("A trainer takes one FitTracker, but this one has several.")
        if self._state is not None:
            raise ValueError("This FitTracker holds the ledger of another trainer. Make a new one for each trainer.")
        self._state = state
        # Go first, so that other callbacks see the corrected clock.
        state.callbacks = [self, *(other for other in state.callbacks if other is not self)]
        if not self._keeper.driven_by_trainer and _savers(state) and requests_among(state.callbacks) is None:
            Preemption().init(state, logger)
        if (requests := requests_among(state.callbacks)) is not None:
            requests.after_a_fit = self._reopen

    def before_load(self, state: State, logger: Logger) -> None:
        self._groups_before_load = [dict(group) for each in state.optimizers for group in each.param_groups]

    def after_load(self, state: State, logger: Logger) -> None:
        keeper = self._keeper
        if keeper.is_open:
            return
        if keeper.driven_by_trainer or not (state.timestamp.batch > 0 and _loaded_its_own_checkpoint(state)):
            keeper.ledger = Ledger(total_duration=keeper.given_total)
            return
        if not self._has_loaded_ledger:
            groups = [group for each in state.optimizers for group in each.param_groups]
            steps = [scheduler.last_epoch for scheduler in state.schedulers]
            keeper.ledger = ledger_of_one_fit(
                to_stamp(state.timestamp), state.max_duration, keeper.given_total, groups, steps, str(state.load_path)
            )
        if not keeper.ledger.records:
            return
        keeper.adopt(keeper.ledger, state)
        for optimizer in state.optimizers:
            for group, before in zip(optimizer.param_groups, self._groups_before_load, strict=False):
                group.clear()
                group.update(before)

    def fit_start(self, state: State, logger: Logger) -> None:
        keeper = self._keeper
        if keeper.driven_by_trainer:
            return
        if keeper.is_open:
            self._rewind_failed_fit(state)
        self._decision = decision = keeper.meet(state)
        if decision.action is Action.NOTHING:
            keeper.stay(state)
        else:
            keeper.enter(state, decision)

        if decision.action is Action.RESUME:
            for saver in _savers(state):
                saver.last_checkpoint_batch = state.timestamp.batch
            self._end_at_last_batch = state.max_duration
            _composer.expect_no_batch(state)
            keeper.owe_epoch_end(state)
        elif decision.action is Action.SKIP:
            # Composer's saver refuses a clock that is behind the files in its folder.
            state.timestamp = to_timestamp(keeper.ledger.records[-1].now)
            state.max_duration = state.timestamp.batch

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._keeper.before_batch(state)

    def batch_end(self, state: State, logger: Logger) -> None:
        self._keeper.after_step(state, was_batch=True)

    def epoch_end(self, state: State, logger: Logger) -> None:
        self._keeper.after_step(state, was_batch=False)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        # Composer's saver skips a batch that it has saved, even if the fit has been stopped since.
        if state.max_duration is not self._end_at_last_batch and state.timestamp >= state.max_duration:
            for saver in _savers(state):
                saver.last_checkpoint_batch = None
                if (cell := _composer.last_batch_due(saver.save_interval)) is not None:
                    cell.cell_contents = -1

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self._end_at_last_batch = state.max_duration

    def fit_end(self, state: State, logger: Logger) -> None:
        keeper, decision = self._keeper, self._decision
        if decision is None or decision.action is Action.NOTHING:
            return
        keeper.leave(state, decision.record if decision.action is Action.SKIP else keeper.finished(state))
        if decision.action is Action.SKIP:
            keeper.stay(state)

    def close(self, state: State, logger: Logger) -> None:
        self._keeper.on_close()
        self._keeper.warn_of_unreached_fits()

    def _reopen(self) -> None:
        if self._decision is not None and self._decision.action is not Action.NOTHING:
            self._keeper.reopen()

    def _rewind_failed_fit(self, state: State) -> None:
        """Composer has already counted this call's duration from where the failed one stopped."""
        keeper, failed = self._keeper, self._keeper.progress
        assert failed is not None
        end = state.max_duration
        duration = None if end is failed.max_duration else end - state.timestamp.get(end.unit)
        keeper.rewind(state, keeper.current(failed))
        if duration is not None:
            state.max_duration = duration + state.timestamp.get(duration.unit)

    def _current(self) -> FitRecord | None:
        keeper = self._keeper
        if not keeper.is_open:
            return keeper.ledger.records[keeper.position - 1] if keeper.position else None
        assert self._state is not None
        return keeper.record if keeper.record.finished else keeper.now(self._state)

    def _ledger(self) -> Ledger:
        record = self._current() if self._keeper.is_open else None
        return self._keeper.ledger if record is None else self._keeper.ledger_with(record)


def keeper_among(callbacks: Iterable[Callback]) -> Bookkeeper | None:
    """The bookkeeper of the tracker among ``callbacks``. For use inside this package."""
    return next((each._keeper for each in callbacks if isinstance(each, FitTracker)), None)  # noqa: SLF001


def _savers(state: State) -> list[CheckpointSaver]:
    return [callback for callback in state.callbacks if isinstance(callback, CheckpointSaver)]


def _loaded_its_own_checkpoint(state: State) -> bool:
    """Tell a restart from a new run that begins with another run's ``load_path``."""
    if state.load_path is None:
        return False
    for saver in _savers(state):
        folder = Path(format_name_with_dist(saver.folder, state.run_name)).resolve()
        if folder in Path(state.load_path).resolve().parents:
            return True
        if saver.remote_uploader is not None:
            remote = format_name_with_dist(saver.remote_uploader.remote_folder, state.run_name)
            return state.load_path.startswith(remote.rstrip("/") + "/")
    return False
