"""Take a trainer through its fits: skip the finished, resume the interrupted, start the new, and save."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import composer
from composer.core import Event, State
from composer.utils import dist
from torch.optim import Optimizer

from composer_ft import _composer
from composer_ft.bookkeeper import Bookkeeper, Progress
from composer_ft.changes import Setup
from composer_ft.checkpoint import payload
from composer_ft.checkpoint.folder import RunFolder
from composer_ft.checkpoint.payload import Snapshot
from composer_ft.checkpoint.policy import WhenToSave
from composer_ft.data.position import DataPosition
from composer_ft.decision import Action, Decision
from composer_ft.errors import ResumeError
from composer_ft.ledger import FitRecord
from composer_ft.notices import say, warn
from composer_ft.restore import Restore, untracked_callbacks


class Run:
    """It keeps no reference to the trainer, because Composer closes a trainer when the last one goes."""

    def __init__(self, keeper: Bookkeeper, folder: RunFolder | None, when: WhenToSave, strict: bool) -> None:
        self.keeper = keeper
        self.folder = folder
        self.when = when
        self.strict = strict
        self.data = DataPosition(keeper.rules.allowed)
        self.may_write = True
        self.loaded_rng: list[dict[str, Any]] | None = None
        """From ``load_path``, until the first fit starts."""
        self._in_memory: Snapshot | None = None
        """The state of a fit that raised before it had a checkpoint."""
        self._restore: Restore | None = None
        self._last_fit_of: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._optimizer_is_back = False

    def fit(self, trainer: composer.Trainer, name: str | None, more_setup: Setup, train: Callable[[], None]) -> None:
        state, keeper = trainer.state, self.keeper
        if self.folder is not None and not self.may_write:
            raise ResumeError(
                f"{self.folder.name} already holds checkpoints. Pass autoresume=True to go on with that run, "
                "save_overwrite=True to replace it, or another save_folder."
            )
        decision = keeper.meet(state, name, more_setup)
        if decision.action is Action.NOTHING:
            keeper.stay(state)
            return
        assert keeper.call is not None
        self.data.meet_fit(state, keeper.position, is_same_pass=not keeper.call.new_loader)
        optimizer = state.optimizers[0]
        self._optimizer_is_back = self._last_fit_of.get(optimizer, keeper.position) < keeper.position - 1
        self._last_fit_of[optimizer] = keeper.position
        if decision.record.accepted_changes != decision.saved.accepted_changes:
            self.when.requested = True
        if decision.action is Action.SKIP:
            self._skip(trainer, decision)
        else:
            self._train(trainer, decision, train)

    def prepare_retry(self, state: State) -> None:
        """After a fit has raised, make the next call resume it: from its checkpoint if it has one, else from memory."""
        keeper = self.keeper
        assert keeper.progress is not None
        ledger = None if self.folder is None else self.folder.ledger()
        if ledger is not None and len(ledger.records) > keeper.position:
            keeper.ledger.records[keeper.position :] = ledger.records[keeper.position :]
            keeper.rewind(state, keeper.record)
            return
        record = keeper.current(keeper.progress)
        if record.elapsed.batch:
            warn(
                f"There is no checkpoint of {record.title(keeper.position)}, so it goes on from the state in memory. "
                "Its length stays right, but the error may have left a step half done, which changes the bits."
            )
            self._in_memory = self._capture(state, record)
        keeper.rewind(state, record)

    def _skip(self, trainer: composer.Trainer, decision: Decision) -> None:
        state, keeper, folder, record = trainer.state, self.keeper, self.folder, decision.record
        assert folder is not None
        title, is_newest = record.title(keeper.position), keeper.position == len(keeper.ledger.records) - 1
        snapshot = None
        if is_newest:
            snapshot = folder.load_newest()
        elif folder.options.keep_fit_ends and record.checkpoint is not None:
            snapshot = folder.load_fit_end(record.checkpoint, title)

        if snapshot is None:
            keeper.enter(state, decision)
        else:
            restore = Restore(state, trainer.logger, snapshot, decision)
            restore.begin(keeper, f"the end of {title} in {folder.name}", self.strict)
            restore.finish(self.data)
            restore.restore_modes()
        keeper.weights_are_stale = snapshot is None
        keeper.leave(state, record)
        if is_newest:
            folder.tidy(state, keeper.ledger)

    def _train(self, trainer: composer.Trainer, decision: Decision, train: Callable[[], None]) -> None:
        state, keeper = trainer.state, self.keeper
        if decision.action is Action.START:
            keeper.enter(state, decision)
        else:
            self._begin_resume(trainer, decision)
        keeper.weights_are_stale = False
        _composer.mute_loggers(trainer, False)
        self._declare_exactness(state)
        if decision.action is Action.RESUME:
            optimizers = list(state.optimizers)
            trainer.engine.run_event(Event.AFTER_LOAD)
            state.optimizers = optimizers  # SAM wraps the optimizer at this event, and has done so in the constructor.
            _composer.expect_no_batch(state)
        try:
            with (
                _composer.around_events(trainer, self._before_event, lambda event: self._after_event(event, state)),
                _composer.weightless_batches(trainer, lambda: self.data.cursor.is_filler),
            ):
                train()
        finally:
            keeper.progress = Progress.of(state)
            self._restore = None
            self.data.cursor.close()
        record = keeper.finished(state)
        if self.folder is not None:
            record = replace(record, checkpoint=self.folder.next_number)
            self._save(state, record)
        keeper.leave(state, record)

    def _begin_resume(self, trainer: composer.Trainer, decision: Decision) -> None:
        snapshot, source = self._in_memory, "the state in memory"
        if snapshot is None:
            assert self.folder is not None
            snapshot, source = self.folder.load_newest(), f"the newest checkpoint in {self.folder.name}"
            self.folder.tidy(trainer.state, self.folder.ledger() or self.keeper.ledger)
            self.when.requested |= self.folder.is_taken_over
        self._restore = Restore(trainer.state, trainer.logger, snapshot, decision)
        self._restore.begin(self.keeper, source, self.strict)
        self._in_memory = None

    def _before_event(self, event: Event) -> None:
        # Composer puts the whole model into training mode between FIT_START and the next event.
        if self._restore is not None and event is not Event.FIT_START:
            self._restore.restore_modes()
            self._restore = None

    def _after_event(self, event: Event, state: State) -> None:
        if event is Event.FIT_START:
            self._after_fit_start(state)
        elif self.folder is not None and self.when.after(event, state):
            self._save(state, self.keeper.now(state))

    def _after_fit_start(self, state: State) -> None:
        loaded_rng, self.loaded_rng = self.loaded_rng, None
        if self._restore is None:
            payload.restore_rng(loaded_rng)
            if self.folder is not None:
                self.folder.check_loadable(self._capture(state, self.keeper.record), "Cannot begin to train, as")
            return
        self._restore.undo_fit_start()
        self._restore.finish(self.data)
        if self.folder is not None and self.when.requested and state.timestamp < state.max_duration:
            # An accepted change has to survive a kill before the next regular save.
            self._restore.restore_modes()
            self._save(state, self.keeper.now(state))
        self.keeper.owe_epoch_end(state)

    def _capture(self, state: State, record: FitRecord) -> Snapshot:
        ledger = self.keeper.ledger_with(record)
        return payload.capture(state, untracked_callbacks(state), ledger, self.data.state_dict())

    def _save(self, state: State, record: FitRecord) -> None:
        assert self.folder is not None
        self.when.requested = False
        self.folder.save(state, self._capture(state, record), self.keeper.ledger_with(record))

    def _declare_exactness(self, state: State) -> None:
        if self.folder is None:
            return
        title, doubts = self.keeper.record.title(self.keeper.position), self.data.doubts()
        say(f"Data tier of {title} is {self.data.cursor.tier}.")
        if self._optimizer_is_back and not self.folder.options.keep_fit_ends:
            doubts.append("its optimizer has sat out a fit, whose checkpoints lack its state: set keep_fit_ends=True")
        intervals = (_composer.interval_of(evaluator.eval_interval) for evaluator in state.evaluators)
        if any(interval is not None and interval.unit.value == "sec" for interval in intervals):
            doubts.append(
                "evaluations draw random numbers at times that the wall clock sets: give eval_interval in batches"
            )
        if dist.get_world_size() > 2:
            doubts.append("on three or more ranks, DDP may add gradients in another order after a restart")
        for doubt in doubts:
            warn(f"A resume of {title} may not be exact, because {doubt}.")
