"""Composer's ``Trainer``, made to survive a kill at any moment."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import composer
from composer.core import Callback, Event, Time
from composer.loggers import ProgressBarLogger
from composer.utils import ensure_tuple
from torch.optim import Optimizer

from composer_ft import _composer, arguments, parallel, ranks
from composer_ft._composer.loggers import mend_wandb, uploads_files
from composer_ft.callbacks.fit_tracker import keeper_among
from composer_ft.changes import Setup, allowed_keys
from composer_ft.checkpoint import payload, safe_load, takeover
from composer_ft.checkpoint.options import SaveOptions
from composer_ft.checkpoint.policy import Interval, WhenToSave
from composer_ft.checkpoint.retention import Retention
from composer_ft.clock import to_timestamp
from composer_ft.data.replay import start_persistent_workers
from composer_ft.data.shared_memory import remove_stale_segments
from composer_ft.decision import Rules
from composer_ft.errors import CheckpointError, ResumeError, StaleWeightsError
from composer_ft.loggers import bar
from composer_ft.loggers.logs import Logs, any_records
from composer_ft.notices import warn
from composer_ft.restore import restore_for_inference
from composer_ft.run import Run
from composer_ft.tenure import Tenure

# A script builds its StreamingDataset before its trainer, so the import is the only moment early enough.
remove_stale_segments()

DIST_TIMEOUT = inspect.signature(composer.Trainer).parameters["dist_timeout"].default


class Trainer(_composer.SeamedTrainer):
    """A drop-in ``composer.Trainer``: run the same script again, and get the same model.

    After a restart the script runs from its top. Each finished ``fit()`` loads its own end and returns,
    and the interrupted one goes on from the newest good checkpoint. The constructor loads no checkpoint.

    Example:
        >>> trainer = Trainer(model=model, optimizers=optimizer, run_name="demo",
        ...                   save_folder="runs/demo", save_interval="200ba", autoresume=True)
        >>> trainer.fit(train_dataloader=web, duration="2ep")
        >>> trainer.fit(train_dataloader=code, duration="5000ba")

    Args:
        total_duration: The budget of the whole run, and the horizon of ``over_run``. A restart may omit it.
        allow_changes: What may differ from the saved run, such as ``["duration", "lr"]``.
        keep_fit_ends: Keep and replay each fit's last checkpoint, so that the code between fits sees the right weights.
        trust_checkpoints: Load checkpoints without restriction, which can run code from them.
        save_on_exception: After an error in the loader, the forward or the backward pass, save the last completed step.
        save_in_background: Train on while a checkpoint is written. It takes the host memory of one checkpoint.
        save_interval: As in Composer; or a wall time such as ``"10min"``; or ``"auto"``, which wastes the least time.
        keep_every: Keep every Nth checkpoint for good, beside the ``save_num_checkpoints_to_keep`` newest.
        keep_best: Keep this many of the checkpoints with the best ``best_metric`` too.
        best_metric: An evaluator's label and a metric's name, such as ``"eval/CrossEntropy"``.
        best_mode: Which way is better: ``"min"`` or ``"max"``.
        **stock: The other arguments of ``composer.Trainer``.
    """

    _begun_fits_keep_their_horizon: ClassVar[bool] = False

    def __init__(
        self,
        *,
        total_duration: int | str | Time | None = None,
        allow_changes: Iterable[str] | None = None,
        keep_fit_ends: bool = True,
        trust_checkpoints: bool = False,
        save_on_exception: bool = False,
        save_in_background: bool = True,
        keep_every: int | None = None,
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
        **stock: Any,
    ) -> None:
        callbacks = arguments.with_tracker(ensure_tuple(callbacks), total_duration)
        arguments.refuse_unsupported(save_folder, autoresume, save_on_exception, callbacks, stock)
        _note_spinning(spin_dataloaders)
        allowed, when = allowed_keys(allow_changes), WhenToSave(save_interval)
        keeper = keeper_among(callbacks)
        assert keeper is not None
        keeper.driven_by_trainer = True
        self._fit_name: str | None = None
        self._calls_before_fit = 0
        self._has_loaded_latest = False
        ranks.join(stock.get("device"), stock.get("dist_timeout", DIST_TIMEOUT))

        tenure = None
        if save_folder is not None:
            names = str(save_folder), save_filename, save_latest_filename
            retention = Retention(save_num_checkpoints_to_keep, keep_every, keep_best, best_metric, best_mode)
            options = SaveOptions(*names, retention, keep_fit_ends, trust_checkpoints, save_in_background)
            stock["run_name"] = arguments.run_name(stock.get("run_name"), must_be_stable=autoresume)
            callbacks, requests = arguments.with_preemption(callbacks)
            tenure = Tenure(options, stock["run_name"], requests, when)
            keeper.on_close = tenure.close
        folder = None if tenure is None else tenure.folder
        keeper.rules = Rules(allowed, True, self._begun_fits_keep_their_horizon, folder.name if folder else "this run")
        loggers = ensure_tuple(stock.get("loggers"))
        mend_wandb(loggers)
        self._logs = Logs(keeper, tenure)
        if any_records(loggers):  # Each callback costs a step some time.
            callbacks = [self._logs, *callbacks]

        with contextlib.nullcontext() if tenure is None else tenure.starting():
            is_restart = folder is not None and autoresume and folder.open(True, stock.get("load_path") is not None)
            if folder is not None and stock.get("seed") is None:
                stock["seed"] = folder.seed()
            may_write = folder is None or autoresume or save_overwrite or not folder.holds_checkpoints()
            if folder is not None:
                self._logs.claim(loggers, stock["run_name"], is_restart, begins_anew=may_write and not autoresume)
            self._construct(trust_checkpoints, is_restart, callbacks=callbacks, **stock)
            strict = stock.get("load_strict_model_weights", True)
            self._run = Run(self.state, keeper, tenure, when, strict, save_on_exception)
            self._run.may_write = may_write
            self._find_place(is_restart, None if stock.get("load_path") is None else str(stock["load_path"]))
        for each in self.logger.destinations:
            if isinstance(each, ProgressBarLogger):
                bar.follow_the_clock(each)
        if folder is not None and any(map(uploads_files, self.logger.destinations)):
            warn(f"Checkpoints are not uploaded through loggers. A restart needs {folder.name} itself.")

    def _find_place(self, is_restart: bool, origin: str | None) -> None:
        """Take up the folder's ledger, or begin a new one at the ``load_path`` given as ``origin``."""
        run, keeper, folder, loaded_rng = self._run, self._run.keeper, self._run.folder, self._take_loaded_rng()
        if folder is None or not is_restart:
            run.loaded_rng, keeper.ledger.load_path = loaded_rng, origin
            return
        folder.take_over(self.state.max_duration, keeper.given_total)
        ledger = folder.ledger()
        assert ledger is not None
        run.when.owed = keeper.given_total not in (None, ledger.total_duration)
        keeper.adopt(ledger, self.state)
        if not folder.is_taken_over and origin not in (None, ledger.load_path):
            warn(f"load_path {origin} only begins a new run. This one goes on from {folder.name}.")
        _composer.mute_loggers(self, True)
        self._logs.restarted()

    def _construct(self, trusted: bool, is_restart: bool, **stock: Any) -> None:
        """Run Composer's constructor, with no checkpoints of its own and a restricted ``load_path``."""
        source = stock.get("load_path")
        is_local = source is not None and "://" not in str(source) and stock.get("load_object_store") is None
        if is_restart and is_local and "{" not in str(source) and not Path(str(source)).exists():
            warn(f"load_path {source} is gone. The run goes on, but code before the first fit sees other weights.")
            stock["load_path"] = None
        loaded = []

        def read(path: str) -> Any:
            loaded.append(safe_load.load_foreign(path, trusted))
            return loaded[0]

        with _composer.load_path_read_by(read), safe_load.restricted_shards(source is not None and not trusted):
            super().__init__(spin_dataloaders=False, **stock)
        if loaded and stock.get("load_strict_model_weights", True) and not stock.get("load_ignore_keys"):
            payload.check_model(self.state, loaded[0]["state"]["model"], str(source), strict=True)

    @property
    def replaying(self) -> bool:
        """True while the script is passing work already done; false once nothing later is recorded."""
        return self._run.keeper.replaying and not self._has_loaded_latest

    @property
    def saved_checkpoints(self) -> list[str]:
        """The checkpoints that are still kept, up to where the script stands, oldest first."""
        folder, keeper = self._run.folder, self._run.keeper
        if folder is None:
            return super().saved_checkpoints
        passed = [record.checkpoint or 0 for record in keeper.ledger.records[: keeper.position]]
        return folder.payload_paths(up_to=max(passed, default=0) if self.replaying else None)

    def fit(
        self,
        *,
        name: str | None = None,
        optimizers: Optimizer | Sequence[Optimizer] | None = None,
        spin_dataloaders: bool | None = None,
        **stock: Any,
    ) -> None:
        """Train, unless an earlier start of the script has done so.

        Args:
            name: A label for messages. It also tells apart fits that are otherwise alike.
            optimizers: A new optimizer, for this fit and later ones.
            spin_dataloaders: Has no effect: the data always goes on where it stopped.
            **stock: The other arguments of ``composer.Trainer.fit``.
        """
        state, keeper = self.state, self._run.keeper
        if self._has_loaded_latest:
            raise ResumeError("fit() cannot follow load_latest(). Leave that out: fit() loads what it needs by itself.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}.")
        _note_spinning(spin_dataloaders)
        if keeper.is_open:
            self._run.prepare_retry(state)
        if optimizers is not None:
            self._replace_optimizer(optimizers, stock)
        self._fit_name = name
        before, position = (state.timestamp, state.max_duration), keeper.position
        try:
            super().fit(**stock)
        except BaseException as error:
            self._logs.fit_ended(error)
            if keeper.position > position and self._run.folder is not None:
                keeper.reopen()
            elif keeper.position == position and not keeper.is_open:
                state.timestamp, state.max_duration = before
            raise
        finally:
            _composer.mute_loggers(self, self.replaying)
        self._logs.fit_ended(None)

    def load_latest(self) -> None:
        """Load the newest good checkpoint now, for scripts that only evaluate or export."""
        run, folder = self._run, self._run.folder
        if folder is None or (snapshot := folder.load_newest_of_a_live_run(self.state)) is None:
            raise CheckpointError(
                f"There is no checkpoint in {folder.name if folder else 'a run without save_folder'}."
            )
        assert run.tenure is not None
        run.tenure.only_reads()
        self._logs.only_reads()
        restore_for_inference(self.state, self.logger, snapshot, f"the newest checkpoint in {folder.name}", run.strict)
        self.state.timestamp = to_timestamp(takeover.stamp_of(snapshot))
        self._has_loaded_latest = True
        run.keeper.expects_fits = run.keeper.weights_are_stale = False
        _composer.mute_loggers(self, False)

    def eval(self, *args: Any, **kwargs: Any) -> None:
        """As in Composer, but never on weights that a restart has not loaded yet."""
        self._require_weights("eval")
        super().eval(*args, **kwargs)
        parallel.reshard(self.state)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As in Composer, but never on weights that a restart has not loaded yet."""
        self._require_weights("predict")
        outputs = super().predict(*args, **kwargs)
        parallel.reshard(self.state)
        return outputs

    def export_for_inference(self, *args: Any, **kwargs: Any) -> None:
        """As in Composer, but never on weights that a restart has not loaded yet."""
        self._require_weights("export_for_inference")
        super().export_for_inference(*args, **kwargs)

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """As in Composer, but never on weights that a restart has not loaded yet."""
        self._require_weights("save_checkpoint")
        without_state = [optimizer for optimizer in self.state.optimizers if not optimizer.state]
        try:
            return super().save_checkpoint(*args, **kwargs)
        finally:
            for optimizer in without_state:
                optimizer.state.clear()  # Composer fills it with a dummy step, which would change the run.

    def save_checkpoint_to_save_folder(self) -> None:
        """Within a fit, save at the next safe point. After a fit there is nothing to do, as its end is saved."""
        if self._run.folder is None:
            super().save_checkpoint_to_save_folder()
        elif self._run.keeper.is_open:
            self._run.when.requested = True

    def _run_fit(self, train: Callable[[], None]) -> None:
        self._run.fit(self, self._fit_name, self._more_setup(), train)

    def _more_setup(self) -> Setup:
        pace = "batch" if self._steps_schedulers_every_batch() else "epoch"
        return {"scheduler": {"schedulers step every": pace} if self.state.schedulers else {}}

    def _open_loader(self, training: bool) -> Iterator[Any]:
        if training:
            return self._run.open_epoch(self.state)
        assert self.state.dataloader is not None
        start_persistent_workers(self.state.dataloader)
        return iter(self.state.dataloader)

    def _loader_ended(self, training: bool) -> None:
        if training:
            self._run.epoch_has_ended()

    def _before_evaluators(self, event: Event, due: list[bool]) -> None:
        self._run.before_evaluators(self.state, event, due)

    def _replace_optimizer(self, optimizers: Optimizer | Sequence[Optimizer], stock: dict[str, Any]) -> None:
        state, given = self.state, ensure_tuple(optimizers)
        if len(given) != 1 or not isinstance(given[0], Optimizer):
            raise TypeError(f"optimizers takes one torch optimizer, not {optimizers!r}.")
        optimizer = given[0]
        if state.optimizers == [optimizer]:
            return
        if stock.get("schedulers") is None and state.schedulers:
            stock["schedulers"] = [_composer.scheduler_function(scheduler) for scheduler in state.schedulers]
            stock.setdefault("step_schedulers_every_batch", self._steps_schedulers_every_batch())
        if any(
            each is None or getattr(each, "optimizer", optimizer) is not optimizer
            for each in ensure_tuple(stock.get("schedulers"))
        ):
            raise ValueError(
                "A torch scheduler is bound to another optimizer than this fit's. "
                "Pass schedulers= with one built on the new optimizer, or schedulers=[] for none."
            )
        state.optimizers = state.device.optimizer_to_device(optimizer)
        self._match_scaler_to_optimizer()

    def _require_weights(self, method: str) -> None:
        keeper = self._run.keeper
        if keeper.weights_are_stale:
            raise StaleWeightsError(
                f"{method}() would use stale weights: the fit before it was skipped without loading its end. "
                "Guard it with `if not trainer.replaying:`, or keep fit ends (keep_fit_ends=True) from the run's start."
            )
        if keeper.position or keeper.is_open or self._has_loaded_latest:
            return
        recorded, place = keeper.ledger.calls_before_fit, self._calls_before_fit
        if not keeper.replaying:
            recorded.append(method)
        elif recorded[place : place + 1] != [method]:
            keeper.expects_fits = False
            raise StaleWeightsError(
                f"{method}() would use untrained weights: {keeper.rules.run} has checkpoints, but only fit() loads "
                "them. To use the newest, call trainer.load_latest() first."
            )
        self._calls_before_fit += 1


def _note_spinning(spin_dataloaders: bool | None) -> None:
    if spin_dataloaders is False:
        warn("spin_dataloaders=False has no effect: the data always goes on where it stopped.")
