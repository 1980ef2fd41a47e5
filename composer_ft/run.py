"""Take a trainer through its fits: skip the finished, resume the interrupted, and start the new."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import composer
from composer.core import Event, State
from torch.optim import Optimizer

from composer_ft import _composer, parallel
from composer_ft.bookkeeper import Bookkeeper, Progress
from composer_ft.callbacks import FitTracker, Preemption
from composer_ft.changes import Setup
from composer_ft.checkpoint import payload
from composer_ft.checkpoint.folder import RunFolder
from composer_ft.checkpoint.payload import Snapshot
from composer_ft.checkpoint.policy import WhenToSave
from composer_ft.data.position import DataPosition
from composer_ft.decision import Action, Decision
from composer_ft.errors import ResumeError
from composer_ft.notices import say, warn
from composer_ft.ranks import Ranks
from composer_ft.restore import Restore, untracked_callbacks
from composer_ft.saver import Saver
from composer_ft.shipped import averages, events
from composer_ft.shipped.doubts import doubts as doubts_about_callbacks
from composer_ft.tenure import Tenure

_RESTORING = "Restoring the checkpoint"
_FOLLOWED = (Event.FIT_START, Event.BEFORE_TRAIN_BATCH, Event.AFTER_TRAIN_BATCH, *Saver.FOLLOWED)


class Run:
    """It keeps no reference to the trainer, because Composer closes a trainer when the last one goes."""

    def __init__(
        self,
        state: State,
        keeper: Bookkeeper,
        tenure: Tenure | None,
        when: WhenToSave,
        strict: bool,
        on_exception: bool,
    ) -> None:
        self.keeper, self.tenure, self.when, self.strict = keeper, tenure, when, strict
        self.team = Ranks() if tenure is None else tenure.team
        self.folder: RunFolder | None = None if tenure is None else tenure.folder
        self.data = DataPosition(keeper.rules.allowed)
        self.saver = None if tenure is None else Saver(tenure, keeper, when, self._capture, on_exception)
        self.may_write = True
        self.loaded_rng: list[dict[str, Any]] | None = None
        """From ``load_path``, until the first fit starts."""
        parallel.average_on_gloo(state)
        averages.swap_shards(state)
        self._gradients = parallel.GradientSync(state)
        self._in_memory: Snapshot | None = None
        """The state of a fit that raised before it had a checkpoint."""
        self._restore: Restore | None = None
        self._in_eval_mode: list[str] | None = None
        self._loader_error: Exception | None = None
        self._last_fit_of: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._optimizer_is_back = self._is_within_a_step = False

    def fit(self, trainer: composer.Trainer, name: str | None, more_setup: Setup, train: Callable[[], None]) -> None:
        with self._holding_the_folder(trainer.state):
            self._fit(trainer, name, more_setup, train)

    def prepare_retry(self, state: State) -> None:
        """After a fit has raised, make the next call resume it: from its checkpoint if it has one, else from memory."""
        keeper = self.keeper
        assert keeper.progress is not None
        if self._is_within_a_step and state.fsdp_config is not None:
            raise ResumeError("FSDP cannot go on after an error within a step. Start the script again: it will resume.")
        self._gradients.forget()
        if self.saver is not None:
            self.saver.settle()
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
            self._in_memory = payload.complete(self._capture(state), keeper.ledger_with(record), self.team)
        keeper.rewind(state, record)

    def open_epoch(self, state: State) -> Iterator[Any]:
        if self.team.size == 1 or self.saver is None or not self.saver.on_exception:
            return self.data.open_epoch(state)
        # One rank's loader fails as if its epoch had ended. Composer then ends it on all, and none is left waiting.
        batches: Iterator[Any] = iter(())
        with self._noting_loader_error():
            batches = self.data.open_epoch(state)

        def guarded() -> Iterator[Any]:
            with self._noting_loader_error():
                yield from batches

        return guarded()

    def epoch_has_ended(self) -> None:
        error, self._loader_error = self._loader_error, None
        if error is not None:
            raise error
        is_guarded = self.team.size > 1 and self.saver is not None and self.saver.on_exception
        if is_guarded and (rank := self.team.announced_failure()) is not None:
            raise RuntimeError(f"The training loader has failed on rank {rank}.")

    def before_evaluators(self, state: State, event: Event, due: list[bool]) -> None:
        if self.saver is not None and event is not Event.FIT_END:
            labels = [evaluator.label for evaluator, is_due in zip(state.evaluators, due, strict=True) if is_due]
            self.saver.before_evaluation(state, {"after": event.value, "evaluators": labels})

    @contextlib.contextmanager
    def _noting_loader_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._loader_error = error
            self.team.announce_failure()

    @contextlib.contextmanager
    def _holding_the_folder(self, state: State) -> Iterator[None]:
        if self.tenure is None or self.saver is None:
            yield
            return
        with self.tenure.writing(), self.saver.guarding(state):
            yield

    def _fit(self, trainer: composer.Trainer, name: str | None, more_setup: Setup, train: Callable[[], None]) -> None:
        state, keeper = trainer.state, self.keeper
        if self.folder is not None and not self.may_write:
            raise ResumeError(
                f"{self.folder.name} already holds checkpoints. Pass autoresume=True to go on with that run, "
                "save_overwrite=True to replace it, or another save_folder."
            )
        parallel.reshard(state)
        averages.swap_shards(state)  # A curriculum's stage brings algorithms of its own.
        decision = keeper.meet(state, name, more_setup)
        if decision.action is Action.NOTHING:
            keeper.stay(state)
            return
        assert keeper.call is not None
        self._gradients.follow(state)
        self.data.meet_fit(state, keeper.position, is_same_pass=not keeper.call.new_loader)
        optimizer = state.optimizers[0]
        self._optimizer_is_back = self._last_fit_of.get(optimizer, keeper.position) < keeper.position - 1
        self._last_fit_of[optimizer] = keeper.position
        if decision.record.accepted_changes != decision.saved.accepted_changes:
            self.when.owed = True
        if decision.action is Action.SKIP:
            self._skip(trainer, decision)
            return
        with events.only_once(state) if decision.action is Action.RESUME else contextlib.nullcontext():
            self._train(trainer, decision, train)

    def _skip(self, trainer: composer.Trainer, decision: Decision) -> None:
        state, keeper, folder, record = trainer.state, self.keeper, self.folder, decision.record
        assert folder is not None
        title, is_newest = record.title(keeper.position), keeper.position == len(keeper.ledger.records) - 1
        events.edit_dataset(state, trainer.logger)
        snapshot = None
        if is_newest:
            snapshot = folder.load_newest(state)
        elif folder.options.keep_fit_ends and record.checkpoint is not None:
            snapshot = folder.load_fit_end(state, record.checkpoint, title)

        if snapshot is None:
            keeper.enter(state, decision)
        else:
            restore, source = Restore(state, trainer.logger, snapshot, decision), f"the end of {title} in {folder.name}"
            self.team.each(_RESTORING, lambda: restore.begin(keeper, source, self.strict))
            self.team.each(_RESTORING, lambda: restore.finish(self.data))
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
        events.measure_anew(state)
        if decision.action is Action.RESUME:
            optimizers = list(state.optimizers)
            trainer.engine.run_event(Event.AFTER_LOAD)
            state.optimizers = optimizers  # A hook that wraps the optimizer here has done so in the constructor.
            _composer.expect_no_batch(state)
        try:
            with (
                _composer.around_events(trainer, self._before_event, self._after_event, _FOLLOWED),
                _composer.without_idle_work(trainer, (FitTracker, Preemption)),
                _composer.weightless_batches(trainer, lambda: self.data.cursor.is_filler),
            ):
                train()
        finally:
            keeper.progress = Progress.of(state)
            self._restore = self._in_eval_mode = None
            self.data.cursor.close()
        parallel.reshard(state)
        record = keeper.finished(state)
        keeper.leave(state, record if self.saver is None else self.saver.save_fit_end(state, record))

    def _begin_resume(self, trainer: composer.Trainer, decision: Decision) -> None:
        snapshot, source = self._in_memory, "the state in memory"
        if snapshot is None:
            assert self.folder is not None
            snapshot, source = self.folder.load_newest(trainer.state), f"the newest checkpoint in {self.folder.name}"
            self.folder.tidy(trainer.state, self.folder.ledger() or self.keeper.ledger)
            self.when.owed |= self.folder.is_taken_over
        restore = self._restore = Restore(trainer.state, trainer.logger, snapshot, decision)
        self.team.each(_RESTORING, lambda: restore.begin(self.keeper, source, self.strict))
        self._in_memory = None

    def _before_event(self, trainer: composer.Trainer, event: Event) -> None:
        state = trainer.state
        # Composer puts the whole model into training mode between FIT_START and the next event.
        if self._in_eval_mode is not None:
            payload.restore_modes(state, self._in_eval_mode)
            self._in_eval_mode = None
        if event is Event.FIT_END and self.saver is not None and state.evaluators:
            self.saver.before_evaluation(state, {"after": event.value, "evaluators": []})

    def _after_event(self, trainer: composer.Trainer, event: Event) -> None:
        if event is Event.FIT_START:
            self._after_fit_start(trainer)
        elif event is Event.BEFORE_TRAIN_BATCH:
            self._is_within_a_step = True
            self._gradients.follow(trainer.state)
        elif event is Event.AFTER_TRAIN_BATCH:
            self._is_within_a_step = False
        elif self.saver is not None:
            self.saver.after_event(event, trainer.state)

    def _after_fit_start(self, trainer: composer.Trainer) -> None:
        state, saver = trainer.state, self.saver
        restore, loaded_rng, self._restore, self.loaded_rng = self._restore, self.loaded_rng, None, None
        if restore is None:
            payload.restore_rng(loaded_rng)
            if self.folder is not None and saver is not None:
                self.folder.check_loadable(self._capture(state), "Cannot begin to train, as")
                saver.begin_fit(state)
            return
        self.team.each(_RESTORING, restore.undo_fit_start)
        self.team.each(_RESTORING, lambda: restore.finish(self.data))
        restore.restore_modes()
        if saver is not None:
            saver.begin_fit(state, restore.pending)
        if restore.pending is not None:
            self._catch_up(trainer, Event(restore.pending["after"]), restore.pending["evaluators"])
        elif saver is not None and self.when.owed and state.timestamp < state.max_duration:
            saver.save(state, self.keeper.now(state))  # An accepted change has to survive a kill.
        self._in_eval_mode = payload.modules_in_eval_mode(state)
        self.keeper.owe_epoch_end(state)

    def _catch_up(self, trainer: composer.Trainer, after: Event, labels: list[str]) -> None:
        """Run the evaluation that a stop has cut short, and the hooks between it and the next safe point."""
        if after is Event.FIT_END:
            return  # Composer's loop finds nothing left to train, and comes to that event by itself.
        if any(due := [evaluator.label in labels for evaluator in trainer.state.evaluators]):
            self.before_evaluators(trainer.state, after, due)
            _composer.run_evaluators(trainer, after, due)
        trainer.engine.run_event(Event.BATCH_CHECKPOINT if after is Event.BATCH_END else Event.EPOCH_CHECKPOINT)

    def _capture(self, state: State) -> Snapshot:
        return payload.capture(state, untracked_callbacks(state), self.data.state_dict())

    def _declare_exactness(self, state: State) -> None:
        if self.folder is None:
            return
        title, doubts = self.keeper.record.title(self.keeper.position), self.data.doubts() + parallel.doubts(state)
        doubts += doubts_about_callbacks(state)
        say(f"Data tier of {title} is {self.data.cursor.tier}.")
        if self._optimizer_is_back and not self.folder.options.keep_fit_ends:
            doubts.append("its optimizer has sat out a fit, whose checkpoints lack its state: set keep_fit_ends=True")
        intervals = (_composer.interval_of(evaluator.eval_interval) for evaluator in state.evaluators)
        if any(interval is not None and interval.unit.value == "sec" for interval in intervals):
            doubts.append(
                "evaluations draw random numbers at times that the wall clock sets: give eval_interval in batches"
            )
        for doubt in doubts:
            warn(f"A resume of {title} may not be exact, because {doubt}.")
