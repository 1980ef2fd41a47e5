"""Composer's ``Trainer``, made to survive a kill at any moment."""

import contextlib
import datetime
import inspect
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from composer.core import Callback, Time
from composer.loggers import LoggerDestination, ProgressBarLogger
from composer.utils import ensure_tuple
from torch.optim import Optimizer

from composer_ft.callbacks.fit_tracker import FitTracker
from composer_ft.callbacks.preemption import Preemption, monitor_among
from composer_ft.checkpoint.save_policy import SaveReason
from composer_ft.composer_adapter import arguments, import_checkpoint, parallel, ranks
from composer_ft.composer_adapter.clock import parse_total, to_span, to_timestamp
from composer_ft.composer_adapter.compat import savers, used_folder
from composer_ft.composer_adapter.compat.extra_saves import ExtraSaves
from composer_ft.composer_adapter.compat.load_path import LoadPath
from composer_ft.composer_adapter.fit_runner import FitRunner
from composer_ft.composer_adapter.guarding import Rewind
from composer_ft.composer_adapter.import_checkpoint import ImportingManager
from composer_ft.composer_adapter.internals.hooked_trainer import HookedTrainer
from composer_ft.composer_adapter.internals.loggers import patch_wandb, uploads_files
from composer_ft.composer_adapter.internals.steps import without_ddp
from composer_ft.composer_adapter.internals.trainer import hparams_corrected, mute_loggers
from composer_ft.composer_adapter.invariance import arguments as invariance
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker, tracker_among
from composer_ft.composer_adapter.loggers import progress_bar
from composer_ft.composer_adapter.loggers.backend import RunContext
from composer_ft.composer_adapter.loggers.logs import Logs, any_records
from composer_ft.composer_adapter.restore import restore_for_inference
from composer_ft.composer_adapter.run_name import run_name_for
from composer_ft.composer_adapter.save_interval import Interval, IsDue, parse_interval
from composer_ft.composer_adapter.trunk import Trunk
from composer_ft.data.shared_memory import remove_stale_segments
from composer_ft.errors import CheckpointError, ResumeError
from composer_ft.ledger.branching import Resumes
from composer_ft.ledger.config_diff import allowed_keys
from composer_ft.ledger.records import FitRecord
from composer_ft.ledger.resume_plan import Rules
from composer_ft.ledger.time import Span
from composer_ft.preemption.deadline import parse_limit
from composer_ft.session import NullSession, Session
from composer_ft.storage import branching
from composer_ft.storage.retry import asking_for_a_restart
from composer_ft.utils.logging import log_info, warn

# A script builds its StreamingDataset before its trainer, so the import is the only moment early enough.
remove_stale_segments()


class Trainer(HookedTrainer):
    """A drop-in ``composer.Trainer``: run the same script again, and get the same model.

    After a restart the script runs from its top. Each finished ``fit()`` loads its own end and returns,
    and the interrupted one resumes from the newest good checkpoint. The constructor loads none of them.

    Example:
        >>> trainer = Trainer(model=model, optimizers=optimizer, run_name="demo",
        ...                   save_folder="runs/demo", save_interval="200ba", autoresume=True)
        >>> trainer.fit(train_dataloader=web, duration="2ep")
        >>> trainer.fit(train_dataloader=code, duration="5000ba")

    Args:
        total_duration: The budget of the whole run, and the horizon of ``over_run``. A restart may omit it.
        allow_changes: What may differ from the saved run, such as ``["duration", "lr"]``.
        start_from: Begin at a checkpoint of another run: its folder, or ``{"run": folder, "step": 4000}``. In place
            of ``step`` it takes ``stage``, the name of a fit, or ``checkpoint``.
            With ``"weights_only": True`` the optimizer, the clock and the data begin anew.
        keep_fit_ends: Keep and replay each fit's last checkpoint, so that the code between fits sees the right weights.
        trust_checkpoints: Load checkpoints without restriction, which can run code from them.
        save_on_exception: After an error in the loader, the forward or the backward pass, save the last completed step.
        save_in_background: Train on while a checkpoint is written. It takes the host memory of one checkpoint.
        rank_invariant: Give the same bits on any number of ranks. It needs a ``ResumableLoader``, and a number as
            ``device_train_microbatch_size``.
        hang_timeout: Exit with code 75 after this long without progress: seconds, or a time such as ``"10min"``.
        max_attempts_without_progress: Refuse to start, with exit code 1, once so many in a row have saved nothing.
        allow_nonfinite: Patterns for the names of weights that become NaN or infinite on purpose, such as ``["*"]``.
        keep_every: Beside the ``save_num_checkpoints_to_keep`` newest, save and keep for good each multiple of a
            time such as ``"1000ba"``. A number N keeps every Nth checkpoint.
        keep_best: Keep this many of the checkpoints with the best ``best_metric`` too.
        best_metric: An evaluator's label and a metric's name, such as ``"eval/CrossEntropy"``.
        best_mode: Which way is better: ``"min"`` or ``"max"``.
        callbacks: As in Composer. A ``FitTracker`` and a ``Preemption`` are added unless you pass your own.
        autoresume: Resume the run in ``save_folder``, if there is one. It needs a ``run_name``.
        save_folder: A path or a bucket's URL, which all ranks and all restarts share.
        save_filename: As in Composer, but always a plain ``.pt`` file.
        save_latest_filename: The name of the link to the newest checkpoint, on a disk.
        save_interval: As in Composer; or a wall time such as ``"10min"``; or ``"auto"``, which wastes the least time.
        save_overwrite: Without ``autoresume``, begin a new run in a folder that holds checkpoints.
        save_num_checkpoints_to_keep: How many of the newest checkpoints stay, or -1 for all.
        spin_dataloaders: Has no effect: the data always resumes where it stopped.
        **kwargs: The other arguments of ``composer.Trainer``.
    """

    _rules: ClassVar[Rules] = Rules(can_allow=True)

    @asking_for_a_restart()
    def __init__(
        self,
        *,
        total_duration: int | str | Time | None = None,
        allow_changes: Iterable[str] | None = None,
        start_from: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        keep_fit_ends: bool = True,
        trust_checkpoints: bool = False,
        save_on_exception: bool = False,
        save_in_background: bool = True,
        rank_invariant: bool = False,
        hang_timeout: float | str | datetime.timedelta | None = None,
        max_attempts_without_progress: int | None = None,
        allow_nonfinite: str | Sequence[str] | None = None,
        keep_every: int | str | Time | None = None,
        keep_best: int | None = None,
        best_metric: str | None = None,
        best_mode: str | None = None,
        callbacks: Callback | Sequence[Callback] | None = None,
        autoresume: bool = False,
        save_folder: str | os.PathLike[str] | None = None,
        save_filename: str = "ep{epoch}-ba{batch}-rank{rank}.pt",
        save_latest_filename: str | None = "latest-rank{rank}.pt",
        save_interval: Interval = "1ep",
        save_overwrite: bool = False,
        save_num_checkpoints_to_keep: int = -1,
        spin_dataloaders: bool = True,
        **kwargs: Any,
    ) -> None:
        allowed = allowed_keys(allow_changes)
        named = {name: value for name, value in locals().items() if name in _OWN_ARGUMENTS}
        named["allow_changes"] = None if allow_changes is None else sorted(allowed)
        given = savers.with_main_saver(named | kwargs)
        callbacks = list(ensure_tuple(given["callbacks"]))
        self._main_saver = savers.main_saver(named)
        self._autoresume = autoresume
        self._strict = kwargs.get("load_strict_model_weights", True)
        self._tracker = _find_or_add_tracker(callbacks)
        self._tracker.set_total(parse_total(total_duration))
        _note_spinning(spin_dataloaders)

        start = arguments.start_from(given)
        resumes_trunk = self._resumes_trunk(kwargs.get("max_duration"))
        session, manager, is_save_due = _open_session(given, kwargs, callbacks, allowed, resumes_trunk)
        self._session = session
        self._manager = manager
        rules = replace(self._rules, allowed=allowed, run=self._rules.run if manager is None else manager.name)
        self._tracker.attach_trainer(rules, on_close=session.close)
        loggers = ensure_tuple(kwargs.get("loggers"))
        patch_wandb(loggers)
        self._logs = Logs(self._tracker, session if isinstance(session, Session) else None)
        if any_records(loggers):  # Each callback costs a step some time.
            callbacks.insert(0, self._logs)
        hparams = arguments.as_hparams(named, given)
        is_invariant = rank_invariant and invariance.is_possible(kwargs)
        self._needs_a_microbatch_size = is_invariant and kwargs.get("device_train_microbatch_size") is None

        with session.starting():
            load_path = LoadPath(kwargs, manager, self._tracker, trust_checkpoints)
            is_restart = manager is not None and autoresume and manager.open(True, load_path.is_given)
            if isinstance(session, Session) and autoresume and not is_restart:
                session.refuse_if_checkpoints_are_gone(is_a_branch=start is not None)
            if isinstance(session, Session) and start is not None:
                _begin_branch(session, start, is_restart, self._tracker.given_total)
            is_used = manager is not None and not autoresume and manager.holds_checkpoints()
            if manager is not None:
                if kwargs.get("seed") is None:
                    kwargs["seed"] = manager.seed()
                begins_anew = not autoresume and (given["save_overwrite"] or not is_used)
                context = RunContext(kwargs["run_name"], manager.backend, is_restart, manager.is_importing)
                self._logs.claim(loggers, context, begins_anew)
            unwrapped = without_ddp() if is_invariant else contextlib.nullcontext()
            with hparams_corrected(hparams), unwrapped, load_path.reading(is_restart) as source:
                kwargs["load_path"] = source
                super().__init__(callbacks=callbacks, spin_dataloaders=False, **kwargs)
            load_path.check_model(self.state, session.coordinator)
            options = (is_save_due, self._strict, is_invariant)
            self._runner = FitRunner(self.state, self._tracker, session, manager, *options)
            loaded_rng = self._take_loaded_rng()
            if manager is not None and (is_restart or start is not None):
                self._resume_run(manager, load_path)
            else:
                origin = load_path.origin(self.state, loaded_rng)
                check = used_folder.begin_run(manager, self._tracker, load_path, is_used, given["save_overwrite"])
                self._runner.begin_run(origin, check)
        self._extra_saves = None
        if isinstance(session, Session):
            self._extra_saves = ExtraSaves(session, self._tracker, self._runner.fit_state)
        for destination in self.logger.destinations:
            if isinstance(destination, ProgressBarLogger):
                progress_bar.follow_the_clock(destination)
        if manager is not None:
            self._logs.guard(self.logger.destinations)
            _note_storage(manager, self.logger.destinations)
        self._take_over_from_trunk()

    @property
    def replaying(self) -> bool:
        """True while the script is passing work already done; false once nothing later is recorded.

        Example:
            >>> trainer.fit(duration="2ep")
            >>> if not trainer.replaying:
            ...     send_report()
        """
        return self._tracker.replaying

    @property
    def saved_checkpoints(self) -> list[str]:
        """The checkpoints that are still kept, up to where the script stands, oldest first."""
        return super().saved_checkpoints if self._extra_saves is None else self._extra_saves.saved_checkpoints()

    def fit(
        self,
        *,
        name: str | None = None,
        optimizers: Optimizer | Sequence[Optimizer] | None = None,
        spin_dataloaders: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Train, unless an earlier attempt of the script has done so.

        Example:
            >>> trainer.fit(name="anneal", train_dataloader=loader, duration="500ba")

        Args:
            name: A label for messages. It also tells apart fits that are otherwise alike.
            optimizers: A new optimizer, for this fit and later ones.
            spin_dataloaders: Has no effect: the data always resumes where it stopped.
            **kwargs: The other arguments of ``composer.Trainer.fit``.

        Raises:
            SetupChangedError: The call differs from the saved one in a way that ``allow_changes`` does not name.
            DivergedError: The weights are no longer finite.
            Preempted: The run was asked to stop, and has saved. Or its storage has kept failing.
        """
        if self._tracker.is_read_only:
            raise ResumeError("fit() cannot follow load_latest(). Leave that out: fit() loads what it needs by itself.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}.")
        _note_spinning(spin_dataloaders)
        if self._runner.is_invariant:
            invariance.check_microbatch_size(kwargs.get("device_train_microbatch_size"), self._needs_a_microbatch_size)
            self._needs_a_microbatch_size = False
        self._fit_name = name
        while True:
            with contextlib.suppress(Rewind):
                self._call_fit(optimizers, dict(kwargs))
                break
        if self._main_saver is not None:
            self._main_saver.saved_checkpoints = self.saved_checkpoints

    @asking_for_a_restart()
    def load_latest(self) -> None:
        """Load the newest good checkpoint now, for scripts that only evaluate or export. The run may be training.

        Example:
            >>> trainer = Trainer(model=model, run_name="demo", save_folder="runs/demo", autoresume=True)
            >>> trainer.load_latest()
            >>> trainer.eval(eval_dataloader=loader)

        Raises:
            CheckpointError: The ``save_folder`` holds no checkpoint.
        """
        session = self._session
        if not isinstance(session, Session):
            raise CheckpointError("There is no checkpoint in a run without save_folder.")
        folder = session.manager.name
        if (snapshot := session.manager.restore_from_live_run(self._runner.fit_state)) is None:
            raise CheckpointError(f"There is no checkpoint in {folder}.")
        session.only_read()
        self._logs.only_reads()
        restore_for_inference(self.state, self.logger, snapshot, f"the newest checkpoint in {folder}", self._strict)
        self.state.timestamp = to_timestamp(import_checkpoint.stamp_of(snapshot))
        self._tracker.only_read()
        mute_loggers(self, False)

    def eval(self, *args: Any, **kwargs: Any) -> None:
        """Evaluate, with the arguments of ``composer.Trainer.eval``.

        Example:
            >>> trainer.fit(duration="2ep")
            >>> trainer.eval(eval_dataloader=loader)  # On that fit's weights, after a restart too.

        Raises:
            StaleWeightsError: A restart has not loaded the weights that this call saw the first time.
        """
        self._tracker.require_weights("eval")
        with self._runner.outside_a_fit(self):
            super().eval(*args, **kwargs)
        parallel.reshard(self.state)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Predict, with the arguments of ``composer.Trainer.predict``. Like ``eval``, it refuses stale weights."""
        self._tracker.require_weights("predict")
        with self._runner.outside_a_fit(self):
            outputs = super().predict(*args, **kwargs)
        parallel.reshard(self.state)
        return outputs

    def export_for_inference(self, *args: Any, **kwargs: Any) -> None:
        """Export, with the arguments of Composer's method. Like ``eval``, it refuses stale weights."""
        self._tracker.require_weights("export_for_inference")
        super().export_for_inference(*args, **kwargs)

    def save_checkpoint(self, name: str = "ep{epoch}-ba{batch}-rank{rank}", **kwargs: Any) -> Any:
        """Write one of Composer's own checkpoints. Like ``eval``, it refuses stale weights.

        Example:
            >>> trainer.save_checkpoint("exports/final.pt", weights_only=True)

        Args:
            name: The pattern of the file's path.
            **kwargs: The other arguments of ``composer.Trainer.save_checkpoint``.
        """
        self._tracker.require_weights("save_checkpoint")
        savers.unlink_before_saving(self.state, name)
        without_state = [optimizer for optimizer in self.state.optimizers if not optimizer.state]
        try:
            return super().save_checkpoint(name, **kwargs)
        finally:
            for optimizer in without_state:
                optimizer.state.clear()  # Composer fills it with a dummy step, which would change the run.

    @asking_for_a_restart()
    def save_checkpoint_to_save_folder(self) -> None:
        """Within a fit, save at the next safe point. Outside one, write the present state now.

        A restart does not load the latter: it loads the fit's own end, and the script makes its edits again.

        Example:
            >>> trainer.fit(duration="2ep")
            >>> prune(trainer.state.model)
            >>> trainer.save_checkpoint_to_save_folder()
        """
        if self._extra_saves is None:
            super().save_checkpoint_to_save_folder()
        elif self._tracker.is_within_a_call:
            self._session.policy.propose(SaveReason.USER)
        else:
            self._extra_saves.save(self.state)

    def close(self) -> None:
        """As Composer's, but while an error is being handled it does not wait for the other ranks.

        They may still be within a step, and would wait for this one until ``dist_timeout``.
        """
        if isinstance(sys.exception(), Exception):
            self.engine.close()
        else:
            super().close()

    def _resumes_trunk(self, max_duration: Any) -> Resumes:
        """A script with the ``max_duration`` of the trunk's first fit is the trunk's script, and resumes that."""
        end = None if max_duration is None else to_span(Time.from_input(max_duration, "ep"))

        def resumes(record: FitRecord) -> bool:
            return record.target == end and not record.run_start.batch

        return resumes

    def _take_over_from_trunk(self, may_continue_data: bool = True) -> None:
        session = self._session
        if isinstance(session, Session) and self._tracker.ledger.branch is not None:
            trunk = Trunk(self._tracker, self._runner.fit_state, session.manager, session.coordinator)
            with session.watching():
                trunk.take_over(self, self._scheduler_setup(), self._strict, may_continue_data)
            mute_loggers(self, self.replaying)

    def _call_fit(self, optimizers: Optimizer | Sequence[Optimizer] | None, kwargs: dict[str, Any]) -> None:
        state = self.state
        tracker = self._tracker
        backend = None if self._manager is None else self._manager.backend
        savers.before_fit(
            state, backend, tracker.is_open, self._autoresume and tracker.position == tracker.ledger.inherited
        )
        self._runner.before_call(has_duration=kwargs.get("duration") is not None)
        if optimizers is not None:
            self._replace_optimizer(optimizers, kwargs)
        try:
            with tracker.calling(state, can_replay=self._manager is not None):
                super().fit(**kwargs)
        except BaseException as error:
            self._logs.fit_ended(error)
            raise
        finally:
            mute_loggers(self, self.replaying)
        self._logs.fit_ended(None)

    def _resume_run(self, manager: ImportingManager, load_path: LoadPath) -> None:
        total = self._tracker.given_total
        manager.import_ledger(self.state.max_duration, total)
        ledger = manager.ledger()
        assert ledger is not None
        if total not in (None, ledger.total_duration):
            self._session.policy.request(SaveReason.CONFIG_CHANGE)
        self._tracker.adopt(ledger, self.state)
        if not manager.is_importing:
            load_path.after_restart(self.state, ledger)
        mute_loggers(self, True)
        self._logs.restarted()


_OWN_ARGUMENTS = set(inspect.signature(Trainer).parameters) - {"kwargs"}


def _find_or_add_tracker(callbacks: list[Callback]) -> LedgerTracker:
    if tracker_among(callbacks) is None:
        callbacks.insert(0, FitTracker())
    tracker = tracker_among(callbacks)
    assert tracker is not None
    return tracker


def _open_session(
    given: dict[str, Any],
    kwargs: dict[str, Any],
    callbacks: list[Callback],
    allowed: frozenset[str],
    resumes_trunk: Resumes,
) -> tuple[Session | NullSession, ImportingManager | None, IsDue]:
    """Connect the ranks, and make what saves. It completes Composer's ``kwargs`` and the ``callbacks``."""
    saves_by_itself = arguments.saves_by_itself(given, has_preemption=monitor_among(callbacks) is not None)
    is_left_to_composer = not saves_by_itself and given["save_folder"] is not None
    policy, is_save_due = parse_interval("1ep" if is_left_to_composer else given["save_interval"])
    hang_timeout = parse_limit(given["hang_timeout"], "hang_timeout")
    most_attempts = arguments.attempt_limit(given["max_attempts_without_progress"])
    dist_timeout = kwargs.get("dist_timeout", ranks.default_timeout(hang_timeout))
    coordinator = ranks.join(kwargs.get("device"), dist_timeout, given["rank_invariant"])
    if is_left_to_composer:
        kwargs |= arguments.for_composers_saver(given)
    if not saves_by_itself:
        return NullSession(coordinator), None, is_save_due

    arguments.check_save_names(given)
    kwargs["run_name"] = run_name_for(kwargs.get("run_name"), must_be_stable=given["autoresume"])
    manager = arguments.checkpoint_manager(given, kwargs["run_name"], coordinator, resumes_trunk)
    if monitor_among(callbacks) is None:
        callbacks.append(Preemption())
    monitor = monitor_among(callbacks)
    assert monitor is not None
    options = (allowed, given["save_on_exception"], hang_timeout, most_attempts, dist_timeout)
    return Session(manager, policy, monitor, coordinator, *options), manager, is_save_due


def _begin_branch(session: Session, start: branching.StartFrom, is_restart: bool, total: Span | None) -> None:
    manager = session.manager
    saved = None if (latest := manager.latest()) is None else manager.store.ledger(latest)
    if is_restart and not (saved is not None and branching.is_replaced(start, saved)):
        branching.check_unchanged(start, None if saved is None else saved.branch, manager.name)
    else:
        session.require_lock()
        manager.branch(start, total)


def _note_storage(manager: ImportingManager, loggers: Iterable[LoggerDestination]) -> None:
    if any(map(uploads_files, loggers)):
        warn(f"Checkpoints are not uploaded through loggers. A restart needs {manager.name} itself.")
    if manager.backend.root is None and (keep := manager.options.retention.last) > 0:
        log_info(
            f"save_num_checkpoints_to_keep={keep} deletes older checkpoints from {manager.name} itself, "
            "where Composer deletes only its local copies."
        )


def _note_spinning(spin_dataloaders: bool | None) -> None:
    if spin_dataloaders is False:
        warn("spin_dataloaders=False has no effect: the data always resumes where it stopped.")
