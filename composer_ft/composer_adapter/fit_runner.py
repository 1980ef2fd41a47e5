"""Take a trainer through its fits: skip the finished, resume the interrupted, and start the new."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import composer
from composer.core import Event, State
from torch.optim import Optimizer

from composer_ft.checkpoint.gather import gather_snapshot
from composer_ft.checkpoint.save_policy import SaveReason
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.composer_adapter import parallel
from composer_ft.composer_adapter.builtins import averages, events, inexact
from composer_ft.composer_adapter.compat import savers
from composer_ft.composer_adapter.compat.origin import Origin
from composer_ft.composer_adapter.fit_state import ComposerFitState
from composer_ft.composer_adapter.guarding import GuardAlgorithm, Rewind
from composer_ft.composer_adapter.import_checkpoint import ImportingManager
from composer_ft.composer_adapter.internals import trainer as internals
from composer_ft.composer_adapter.internals.steps import counting_nothing_in
from composer_ft.composer_adapter.internals.timing import interval_of
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker
from composer_ft.composer_adapter.loader_errors import LoaderErrors
from composer_ft.composer_adapter.own_callbacks import own_kinds
from composer_ft.composer_adapter.restore import Restore
from composer_ft.composer_adapter.save_interval import IsDue, iteration_is_ending
from composer_ft.composer_adapter.state import payload
from composer_ft.composer_adapter.state.first_pass import FirstPass
from composer_ft.composer_adapter.steps import Steps
from composer_ft.data.loader import ResumableLoader
from composer_ft.errors import ResumeError
from composer_ft.ledger.config_diff import Config
from composer_ft.ledger.records import FitRecord
from composer_ft.ledger.repeats import continued_stream, repeats
from composer_ft.ledger.resume_plan import Action, ResumePlan
from composer_ft.session import NullSession, Session
from composer_ft.torch_utils import determinism
from composer_ft.utils.logging import first_few, log_info, warn

_RESTORING = "Restoring the checkpoint"
_SAFE_POINTS = (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT, Event.ITERATION_CHECKPOINT)
_FOLLOWED = (
    *(Event.FIT_START, Event.BATCH_START, Event.BEFORE_TRAIN_BATCH, Event.AFTER_TRAIN_BATCH, Event.BATCH_END),
    *(Event.EVAL_BATCH_END, Event.EVAL_END, Event.EVAL_AFTER_ALL, *_SAFE_POINTS),
)


@dataclass(eq=False, repr=False)
class FitRunner:
    """Runs each ``fit()`` as the ledger demands, and turns Composer's events into calls of the session.

    It keeps no reference to the trainer, because Composer closes a trainer when the last one goes.
    """

    _state: State
    _tracker: LedgerTracker
    _session: Session | NullSession
    _manager: ImportingManager | None
    """The session's, or None without a ``save_folder``."""
    _is_save_due: IsDue
    """The ``save_interval``, where Composer counts it."""
    _strict: bool
    """Whether a checkpoint with other keys than the model is refused."""
    is_invariant: bool
    """Whether the trainer was asked to be rank-invariant, and has a model that can be."""

    def __post_init__(self) -> None:
        session = self._session
        self._coordinator = session.coordinator
        self._has_warned_of_the_gpu = False
        self._has_rnn_dropout = False
        self._beat = session.watchdog.beat if isinstance(session, Session) else lambda event: None
        attempt = session.attempt.name if isinstance(session, Session) else None
        best_metric = None if self._manager is None else self._manager.options.retention.metric
        self.fit_state = ComposerFitState(self._state, self._tracker, attempt, best_metric, self.is_invariant)
        self._data = self.fit_state.data
        self._objects = self.fit_state.objects
        self._guard = self.fit_state.guard
        self._first_pass = FirstPass(self._objects.model)
        is_guarded = session.saves_on_exception and self._coordinator.size > 1
        self._loader_errors = LoaderErrors(self._coordinator) if is_guarded else None
        parallel.average_on_gloo(self._state)
        averages.swap_shards(self._state)
        self._steps = Steps(self._state, session, self.fit_state, self.is_invariant)
        self._origin: Origin | None = None
        """From ``load_path``, until the first fit starts."""
        self._check_folder: Callable[[State], None] | None = None
        self._in_memory: Snapshot | None = None
        """The state of a fit that raised before it had a checkpoint."""
        self._restore: Restore | None = None
        """From the beginning of a resume until ``FIT_START``."""
        self._exactness_warnings: list[str] = []
        self._in_eval_mode: list[str] | None = None
        self._last_fit_of: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._is_within_a_step = False

    def begin_run(self, origin: Origin | None, check_folder: Callable[[State], None] | None) -> None:
        """Prepare a new run. ``check_folder`` refuses its first fit if another run's checkpoints are in the way."""
        self._origin = origin
        self._check_folder = check_folder

    def before_call(self, has_duration: bool) -> None:
        """Call it before Composer processes the arguments of ``fit()``."""
        if self._tracker.is_open:
            self._prepare_retry()
        if self._origin is not None:
            self._origin.note_call(has_duration)

    def fit(self, trainer: composer.Trainer, name: str | None, more_setup: Config, train: Callable[[], None]) -> None:
        """Stand in for Composer's loop, ``train``, and call it if the fit has anything left to train.

        Raises:
            Rewind: The trainer is to call ``fit()`` again, which then resumes from an earlier checkpoint.
        """
        self.fit_state.open_step = None
        with self._session.fit(self.fit_state):
            try:
                self._follow_the_ledger(trainer, self._plan(name, more_setup), train)
                return
            except Rewind as rewind:  # It is no failure, so the session must not see it.
                step = rewind.step
            self._session.rewind(step)
        raise Rewind(step)

    @contextlib.contextmanager
    def outside_a_fit(self, trainer: composer.Trainer) -> Iterator[None]:
        """Surround ``eval()`` or ``predict()``, so that ``hang_timeout`` and ``rank_invariant`` hold there."""
        session = self._session
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._steps.evaluating(trainer))
            if isinstance(session, Session) and session.hang_timeout is not None:
                watchdog = session.watchdog

                def after_batch(event: Event) -> None:
                    watchdog.started(int(self._state.timestamp.batch))

                batch_ends = (Event.EVAL_BATCH_END, Event.PREDICT_BATCH_END)
                stack.enter_context(watchdog.watching())
                stack.enter_context(internals.around_events(trainer, self._beat, after_batch, batch_ends))
            yield

    def open_loader(self, is_training: bool) -> Iterator[Any]:
        """Stand in for ``iter(state.dataloader)``. Training gets its batches from where the data stands."""
        parallel.check_loader(self._state)
        if not is_training:
            return self._steps.batches(partial(self._data.open_evaluation, self._state), is_training)
        open_epoch = partial(self._steps.batches, partial(self._data.open_epoch, self._state), is_training)
        return open_epoch() if self._loader_errors is None else self._loader_errors.guard(open_epoch)

    def how_invariant(self) -> bool | str:
        """What the configuration of the fit that is being called says of ``rank_invariant``."""
        return self.is_invariant and (isinstance(self._state.dataloader, ResumableLoader) or "in part")

    def end_step(self, due: list[bool]) -> None:
        """Call it after the hooks of ``BATCH_END``, before the evaluators that are ``due`` run."""
        self._session.keep_step(lambda: self._pending(Event.BATCH_END, due))

    def end_loader(self, is_training: bool) -> None:
        """Call it on all ranks once a loader has ended on any."""
        if is_training and self._loader_errors is not None:
            self._loader_errors.raise_if_any()
        self._data.end_pass(self._state, is_training)

    def before_evaluators(self, event: Event, due: list[bool]) -> None:
        """Call it after the hooks of ``event``, before the evaluators that are ``due`` run."""
        if event is not Event.FIT_END:
            self._before_evaluation(event, due)

    def _follow_the_ledger(self, trainer: composer.Trainer, plan: ResumePlan, train: Callable[[], None]) -> None:
        if plan.action is Action.NOTHING:
            self._tracker.stay(self._state)
            return
        optimizer_has_sat_out = self._see_fit(trainer)
        if plan.action is Action.START:
            self._compare_with_the_trunk(plan.record)
        if plan.record.accepted_changes != plan.saved.accepted_changes:
            self._session.policy.request(SaveReason.CONFIG_CHANGE)
        try:
            if plan.action is Action.SKIP:
                self._skip(trainer, plan)
                return
            self._guard.before_fit()
            with events.only_once(self._state) if plan.action is Action.RESUME else contextlib.nullcontext():
                self._begin(trainer, plan)
                self._warn_unless_exact(optimizer_has_sat_out)
                self._train(trainer, plan, train)
        finally:
            self._objects.end_fit(self._data.encode_objects)

    def _compare_with_the_trunk(self, record: FitRecord) -> None:
        ledger = self._tracker.ledger
        for message in repeats(ledger, record, self._data.cursor.goes_on_across_epochs):
            warn(message)
        if (notice := continued_stream(ledger, record)) is not None:
            log_info(notice)

    def _prepare_retry(self) -> None:
        """After a fit has raised, make this call resume it: from its checkpoint if it has one, else from memory."""
        tracker = self._tracker
        if self._is_within_a_step and self._state.fsdp_config is not None:
            raise ResumeError(
                "FSDP cannot continue after an error within a step. Start the script again: it will resume."
            )
        self._steps.forget()
        self._session.wait_until_finished()
        saved = None if self._manager is None else self._manager.ledger()
        if saved is not None and len(saved.records) > tracker.position:
            tracker.rewind(self._state, saved)
            return
        record = tracker.record_at(tracker.progress)
        if record.elapsed.batch:
            warn(
                f"There is no checkpoint of {record.title(tracker.position)}, so it resumes from the state in memory. "
                "Its length stays right, but the error may have left a step half done, which changes the weights."
            )
            self._in_memory = gather_snapshot(self.fit_state.capture(), tracker.ledger_with(record), self._coordinator)
        tracker.rewind(self._state)

    def _plan(self, name: str | None, more_setup: Config) -> ResumePlan:
        is_first_fit = not self._tracker.ledger.records
        if is_first_fit and self._check_folder is not None:
            self._check_folder(self._state)
        parallel.reshard(self._state)
        averages.swap_shards(self._state)  # A curriculum's stage brings algorithms of its own.
        if is_first_fit and self._origin is not None:
            return self._origin.plan(self._tracker, name, more_setup)
        return self._tracker.plan(self._state, name, more_setup, is_same_call=self._guard.is_rewinding)

    def _see_fit(self, trainer: composer.Trainer) -> bool:
        """Find the objects of this fit, and say whether its optimizer has sat out the one before."""
        state = self._state
        position = self._tracker.position
        self._steps.see_fit()
        stops = self._objects.see_fit(state, position)
        self._first_pass = FirstPass(self._objects.model)
        is_same_pass = not self._tracker.call.new_loader
        alike = self._tracker.trunks_fits_alike()
        self._data.begin_fit(state, internals.train_data_spec(trainer), position, is_same_pass, stops, alike)
        self._objects.see_hooks([*state.algorithms, *state.callbacks], stops)
        last_fit = self._last_fit_of.get(state.optimizers[0], position)
        self._last_fit_of[state.optimizers[0]] = position
        return last_fit < position - 1

    def _skip(self, trainer: composer.Trainer, plan: ResumePlan) -> None:
        tracker = self._tracker
        manager = self._manager
        record = plan.record
        assert manager is not None
        title = record.title(tracker.position)
        is_newest = tracker.position == len(tracker.ledger.records) - 1
        events.edit_dataset(self._state, trainer.logger)
        snapshot = None
        if is_newest:
            snapshot = manager.restore(self.fit_state)
        elif manager.options.keep_fit_ends and record.checkpoint is not None:
            snapshot = manager.restore_fit_end(self.fit_state, record.checkpoint, title)

        if snapshot is None:
            tracker.begin(self._state, plan)
        else:
            self._finish_restore(self._begin_restore(trainer, plan, snapshot, f"the end of {title} in {manager.name}"))
        tracker.finish(self._state, record, has_weights=snapshot is not None)
        if is_newest:
            manager.prune(self.fit_state, tracker.ledger)

    def _begin(self, trainer: composer.Trainer, plan: ResumePlan) -> None:
        """Put the state of a fit that trains in place, as far as that goes before ``FIT_START``."""
        manager = self._manager
        if plan.action is Action.START:
            self._tracker.begin(self._state, plan)
            if self._origin is not None:
                self._origin.after_begin()
        elif self._in_memory is not None:
            self._restore = self._begin_restore(trainer, plan, self._in_memory, "the state in memory")
            self._in_memory = None
        else:
            assert manager is not None
            snapshot = manager.restore(self.fit_state)
            manager.prune(self.fit_state, manager.ledger() or self._tracker.ledger)
            if manager.is_importing:
                self._session.policy.request(SaveReason.IMPORT)
            self._restore = self._begin_restore(trainer, plan, snapshot, f"the newest checkpoint in {manager.name}")
        internals.mute_loggers(trainer, False)

    def _train(self, trainer: composer.Trainer, plan: ResumePlan, train: Callable[[], None]) -> None:
        state = self._state
        events.measure_anew(state)
        if plan.action is Action.RESUME:
            optimizers = list(state.optimizers)
            trainer.engine.run_event(Event.AFTER_LOAD)
            state.optimizers = optimizers  # A hook that wraps the optimizer here has done so in the constructor.
            savers.forget_later_files(state)
        record = self._tracker.record
        is_loaded = plan.action is Action.RESUME or self._origin is not None
        try:
            with (
                internals.expecting_no_batch(state) if is_loaded else contextlib.nullcontext(),
                internals.around_events(trainer, self._before_event, partial(self._after_event, trainer), _FOLLOWED),
                internals.without_idle_work(trainer, own_kinds(state.callbacks), GuardAlgorithm),
                counting_nothing_in(internals.train_data_spec(trainer), lambda batch: self._data.cursor.is_padding),
                self._steps.training(trainer, record.run_start.batch - record.start.batch),
            ):
                train()
        finally:
            self._tracker.end_loop(state)
            self._restore = None
            self._in_eval_mode = None
            self._data.cursor.close()
        parallel.reshard(state)
        self._tracker.finish(state, self._session.save_fit_end(self._tracker.finished_record(state)))

    def _begin_restore(self, trainer: composer.Trainer, plan: ResumePlan, snapshot: Snapshot, source: str) -> Restore:
        is_the_trunks = self._manager is not None and self._manager.stands_on_the_trunk
        restore = Restore(
            self._state, trainer.logger, snapshot, plan, self._objects, source, self._strict, is_the_trunks
        )
        self._coordinator.all_gather(_RESTORING, lambda: restore.begin(self._tracker))
        return restore

    def _finish_restore(self, restore: Restore) -> None:
        self._coordinator.all_gather(_RESTORING, lambda: restore.finish(self._data))
        self.fit_state.note_unsaved_structure(restore.unsaved_structure)
        self._session.restored(restore.saved_by, restore.problems, restore.suspects())

    def _before_event(self, event: Event) -> None:
        self._beat(event)
        self._first_pass.before_event(event)
        if self._guard.policy is not None:
            self._guard.before_event(event, self._steps.losses)
        if self._steps.follows_events:
            self._steps.before_event(event)
        # Composer puts the whole model into training mode between FIT_START and the next event.
        if self._in_eval_mode is not None:
            payload.restore_modes(self._state, self._in_eval_mode)
            self._in_eval_mode = None
        if event is Event.BEFORE_DATALOADER:
            self.fit_state.open_step = self.fit_state.batch
        elif event is Event.EPOCH_END:  # The loader had no further batch.
            self.fit_state.open_step = None
        elif event is Event.AFTER_DATALOADER:
            self._session.see_batch(self._steps.batch_to_fingerprint())
        elif event is Event.FIT_END and self._state.evaluators:
            self._before_evaluation(event, [])

    def _after_event(self, trainer: composer.Trainer, event: Event) -> None:
        state = self._state
        session = self._session
        if event is Event.BATCH_START:
            session.begin_step()
            if self._has_rnn_dropout:
                determinism.reseed_rnn_dropout()
        elif event is Event.BEFORE_TRAIN_BATCH:
            self._is_within_a_step = True
            self._steps.before_passes()
        elif event is Event.AFTER_TRAIN_BATCH:
            self._is_within_a_step = False
            self._guard.after_train_batch()
        elif event is Event.BATCH_END:
            self.fit_state.open_step = None
            session.end_step()
            if self._guard.after_step():
                session.policy.request(SaveReason.REWIND_POINT)
        elif event is Event.FIT_START:
            self._after_fit_start(trainer)
        elif event is Event.EVAL_BATCH_END:
            session.end_evaluation_batch()
        elif event is Event.EVAL_END:
            if self._manager is not None and self.fit_state.scores.note():
                session.policy.request(SaveReason.SCORE)
        elif event is Event.EVAL_AFTER_ALL:
            session.end_evaluation(self.fit_state.scores.so_far())
            self._steps.leave_out_the_time()
        elif isinstance(session, Session):
            if state.algorithms:
                savers.undo_swap(state, trainer.logger)
            session.safe_point(self._is_save_due(state, event), is_after_step=event is Event.BATCH_CHECKPOINT)

    def _after_fit_start(self, trainer: composer.Trainer) -> None:
        restore = self._restore
        origin = self._origin
        self._restore = None
        self._origin = None
        if restore is not None:
            self._finish_resume(trainer, restore)
            return
        if origin is not None:
            origin.restore(self._data)
        if self._manager is not None:
            self._manager.check_loadable(self.fit_state.capture(is_at_fit_start=True), "Cannot begin to train, as")
        self._begin_training({})
        if origin is not None and origin.pending is not None:
            self._catch_up(trainer, origin.pending)

    def _finish_resume(self, trainer: composer.Trainer, restore: Restore) -> None:
        self._coordinator.all_gather(_RESTORING, restore.undo_fit_start)
        self._finish_restore(restore)
        if self._tracker.record.elapsed.batch:
            internals.note_a_batch_is_trained(trainer)
        self._begin_training((restore.pending or {}).get("scores", {}))
        if restore.pending is not None:
            self._catch_up(trainer, restore.pending)
        elif self._state.timestamp < self._state.max_duration:
            self._session.save_if_pending()  # An accepted change has to survive a kill.
        self._in_eval_mode = payload.modules_in_eval_mode(self._state)
        self._tracker.reenter_last_epoch(self._state)

    def _begin_training(self, saved_scores: dict[str, float]) -> None:
        is_saved_on_a_gpu = self._manager is not None and self._state.device.name == "gpu"
        self._has_rnn_dropout = is_saved_on_a_gpu and determinism.has_rnn_dropout(self._state.model)
        if self.fit_state.scores.begin_fit(saved_scores):
            self._session.policy.request(SaveReason.SCORE)
        if self._guard.begin_fit(self._tracker.record, self._tracker.position):
            self._session.policy.request(SaveReason.REWIND)
        if self._guard.policy is not None and (branch := self._tracker.ledger.branch) and not branch.weights_only:
            self._guard.policy.rewind_no_further_than(branch.step)
        self._session.begin_training(self._tracker.record, self._tracker.position, self._exactness_warnings)
        self._steps.leave_out_the_time()

    def _before_evaluation(self, after: Event, due: list[bool]) -> None:
        if (pending := self._pending(after, due)) is not None:
            self._session.before_evaluation(pending)

    def _pending(self, after: Event, due: list[bool]) -> dict[str, Any] | None:
        """What a restart from this moment has to catch up on, or None if it cannot resume from here."""
        if iteration_is_ending(self._state):
            return None
        labels = [evaluator.label for evaluator in compress(self._state.evaluators, due)]
        return {"after": after.value, "evaluators": labels, "scores": self.fit_state.scores.so_far()}

    def _catch_up(self, trainer: composer.Trainer, pending: dict[str, Any]) -> None:
        """Run the evaluation that a stop has cut short, and the hooks between it and the next safe point."""
        after = Event(pending["after"])
        if after is Event.FIT_END:
            return  # Composer's loop finds nothing left to train, and comes to that event by itself.
        if any(due := [evaluator.label in pending["evaluators"] for evaluator in self._state.evaluators]):
            self.before_evaluators(after, due)
            internals.run_evaluators(trainer, after, due)
        trainer.engine.run_event(Event.BATCH_CHECKPOINT if after is Event.BATCH_END else Event.EPOCH_CHECKPOINT)

    def _warn_unless_exact(self, optimizer_has_sat_out: bool) -> None:
        if self._manager is None:
            return
        title = self._tracker.record.title(self._tracker.position)
        causes = self._data.exactness_warnings(self.fit_state.is_rank_invariant)
        causes += parallel.exactness_warnings(self._state)
        causes += inexact.exactness_warnings(self._state)
        log_info(f"Data tier of {title} is {self._data.cursor.tier}.")
        if optimizer_has_sat_out and not self._manager.options.keep_fit_ends:
            causes.append("its optimizer has sat out a fit, whose checkpoints lack its state: set keep_fit_ends=True")
        if iterators := [*self._objects.iterators(), *self._data.iterators()]:
            names = first_few(iterators)
            causes.append(f"the position of the iterator in {names} cannot be saved: keep a count instead")
        intervals = (interval_of(evaluator.eval_interval) for evaluator in self._state.evaluators)
        if any(interval is not None and interval.unit.value == "sec" for interval in intervals):
            causes.append(
                "evaluations draw random numbers at times that the wall clock sets: give eval_interval in batches"
            )
        self._exactness_warnings = causes
        for cause in causes:
            warn(f"A resume of {title} may not be exact, because {cause}.")
        if self._state.device.name == "gpu" and (of_the_gpu := determinism.why_a_gpu_is_not_exact()):
            self._exactness_warnings = [*causes, of_the_gpu]
            if not self._has_warned_of_the_gpu and self._coordinator.rank == 0:
                warn(f"This run may not be bitwise repeatable, with or without kills, because {of_the_gpu}.")
            self._has_warned_of_the_gpu = True
