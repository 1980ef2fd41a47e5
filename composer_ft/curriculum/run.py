"""Train a curriculum: one ``fit()`` for each stage."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from composer.core import Algorithm, Callback, Event, get_precision_context
from composer.optim import ConstantScheduler
from composer.utils import dist
from torch.optim import Optimizer

from composer_ft.callbacks import FitTracker, Preemption
from composer_ft.checkpoint.state.model_state import LOAD_WHAT_MATCHES
from composer_ft.composer_adapter import parallel, ranks
from composer_ft.composer_adapter.clock import to_stamp
from composer_ft.composer_adapter.state.trainer_objects import device_of
from composer_ft.curriculum import branch, editions, edits, sources
from composer_ft.curriculum.components.models.model import Model
from composer_ft.curriculum.config.schema import Curriculum, Stage
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.dry_run import dry_run
from composer_ft.curriculum.early_stop import StageStopper
from composer_ft.curriculum.evaluation import evaluators
from composer_ft.curriculum.export import export_finished_run
from composer_ft.curriculum.layout import PlannedStage
from composer_ft.curriculum.lengths import Amount
from composer_ft.curriculum.optimizers import BaseRates
from composer_ft.curriculum.plan import Plan
from composer_ft.curriculum.progress import StageProgress
from composer_ft.curriculum.trained_template import TrainedTemplate
from composer_ft.errors import Preempted, SetupChangedError
from composer_ft.ledger.branching import Resumes
from composer_ft.ledger.config_diff import BITWISE, Config
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.ledger.resume_plan import Rules
from composer_ft.ledger.time import ENDLESS
from composer_ft.preemption import launcher_link
from composer_ft.preemption.deadline import parse_limit
from composer_ft.preemption.hang_exit import exit_at_once
from composer_ft.schedulers import over_fit, over_run
from composer_ft.torch_utils import rng
from composer_ft.torch_utils.distributed import is_a_lost_connection, is_a_timeout
from composer_ft.trainer import Trainer
from composer_ft.utils.logging import log_info

# These keys of the file are arguments of the same name.
_PREEMPTION_KEYS = {"time_limit", "spot_notices", "metadata_url", "notice"}
_SAVE_KEYS = {"start_from", "save_folder", "save_interval", "save_in_background", "save_on_exception", "allow_changes"}
_RETENTION_KEYS = {"save_num_checkpoints_to_keep", "keep_every", "keep_best", "best_metric", "best_mode"}
_GUARD_KEYS = {"hang_timeout", "max_attempts_without_progress", "allow_nonfinite"}
_TRAINING_KEYS = {"run_name", "seed", "deterministic_mode", "rank_invariant", "compile_config"}
_TRAINER_KEYS = {*_TRAINING_KEYS, *_SAVE_KEYS, *_RETENTION_KEYS, *_GUARD_KEYS}


def run(source: Source, curriculum: Curriculum, callbacks: Sequence[Callback] = ()) -> None:
    """Train or resume the curriculum, with ``callbacks`` beside its own, and export it if the file says so."""
    with _restarting_without_a_lost_machine():
        ranks.join(None, _dist_timeout(curriculum), curriculum.rank_invariant)
        ledger = branch.starting_ledger(source, curriculum)
        plan = dry_run(Plan(source, curriculum, ledger, will_train=True))
        for note in plan.notes():
            log_info(note)
        trainer = _CurriculumTrainer(plan, callbacks)
        try:
            trainer.train_stages()
        finally:
            trainer.close()
    if curriculum.export is not None and dist.get_global_rank() == 0:
        export_finished_run(source, curriculum, curriculum.export)


@contextlib.contextmanager
def _restarting_without_a_lost_machine() -> Iterator[None]:
    """Outside the steps only a collective's error shows a loss, and exit code 1 would take this machine out too."""
    try:
        yield
    except Exception as error:
        if not (launcher_link.is_elastic() and (is_a_lost_connection(error) or is_a_timeout(error))):
            raise
        log_info("Another rank has gone, with no step to lose.", any_rank=True)
        exit_at_once(Preempted.EXIT_CODE)


def _dist_timeout(curriculum: Curriculum) -> float:
    return parse_limit(curriculum.dist_timeout) or ranks.default_timeout(parse_limit(curriculum.hang_timeout))


def _progress_of(ledger: Ledger) -> tuple[Any, ...]:
    return ledger.branch, [record.finished for record in ledger.records]


class _CurriculumTrainer(Trainer):
    # The run's length is the sum of the stages, so editing a future stage must not bend the curve of a running one.
    _rules = Rules(can_allow=True, keep_horizons=True, in_order=edits.IN_ORDER)

    def __init__(self, plan: Plan, callbacks: Sequence[Callback]) -> None:
        tracker = FitTracker()
        self._plan = plan
        self._progress = StageProgress(plan, tracker)
        self._stage_config: Config = {}
        stopper = StageStopper(plan.stop_rule_of, tracker)
        self._template: Any = None
        template = TrainedTemplate(lambda: self._template)
        try:
            preemption = Preemption(**plan.curriculum.model_dump(include=_PREEMPTION_KEYS))
            super().__init__(
                model=plan.model,
                optimizers=plan.optimizer,
                algorithms=plan.algorithms,
                callbacks=[tracker, stopper, template, self._progress, preemption, *plan.callbacks, *callbacks],
                loggers=plan.loggers,
                precision=plan.precision,
                parallelism_config=plan.parallelism,
                dist_timeout=_dist_timeout(plan.curriculum),
                autoresume=True,
                keep_fit_ends=False,
                progress_bar=False,
                **plan.curriculum.model_dump(include=_TRAINER_KEYS),
            )
        except ValueError as error:
            blamed = [key for key in ("save_folder", "precision", "metadata_url") if key in str(error).lower()]
            raise plan.source.error(tuple(blamed[:1]), str(error)) from None
        getattr(plan.model, "finish_building", lambda: None)()
        self._rates = BaseRates(plan.source, plan.curriculum.optimizer, self.state.optimizers[0])

    def train_stages(self) -> None:
        plan = self._plan
        tracker = self._tracker
        if _progress_of(tracker.ledger) != _progress_of(plan.ledger):
            plan.follow(tracker.ledger)  # The newest checkpoint is damaged, or another process has saved since.
        tracked = plan.data.built if plan.ledger_describes_file else {}
        for name, dataset in tracked.items():
            self._runner.fit_state.data.hold_dataset(name, dataset)
        # Only rank 0 need have had the frozen weights.
        digest = self._session.coordinator.broadcast("Starting", lambda: getattr(plan.model, "base_digest", None))
        branch.check_model(plan.source, plan.curriculum, tracker.ledger, digest)
        self._begin_at_the_trunk()
        if plan.curriculum.eval_first and not tracker.ledger.own_records:
            self._evaluate_first()
        for index, config in enumerate(edits.describe_stages(plan.curriculum)):
            described = config if plan.ledger_describes_file else edits.describe_model(plan.curriculum)
            self._stage_config = editions.with_edition(described, plan.edition)
            if digest is not None:
                self._stage_config["model"]["frozen weights"] = digest
            try:
                self._fit_stage(index, plan.stages[index])
            except SetupChangedError as error:
                cause = str(error).replace(LOAD_WHAT_MATCHES, "")  # A curriculum has no such key.
                raise SetupChangedError(f"{plan.source.place(('stages', index))}: {cause}") from None
            self._progress.note_end(self.state)
            if not self.replaying:
                self._progress.report()

    def _resumes_trunk(self, max_duration: Any) -> Resumes:
        return functools.partial(branch.resumes, self._plan.curriculum)

    def _take_over_from_trunk(self, may_continue_data: bool = True) -> None:
        """Not in the constructor, where the model and the datasets are not ready yet."""

    def _begin_at_the_trunk(self) -> None:
        plan = self._plan
        position = self._runner.fit_state.data
        if (last := plan.ledger.trunks_last) is not None and plan.ledger_describes_file:
            position.name_next_fit(self._name_of_data(edits.datasets_of(last), edits.own_length_of(last)))
        try:
            super()._take_over_from_trunk(plan.layout.continues_epoch(0))
        except SetupChangedError as error:
            raise plan.source.error(("model",), str(error).replace(LOAD_WHAT_MATCHES, "")) from None
        if last is not None:
            self._note_use(last)
            for name in branch.other_datasets(plan.curriculum, plan.ledger):
                position.forget(name)

    def _name_of_data(self, names: Iterable[str], length: int | None) -> str:
        plan = self._plan
        return "+".join(plan.data.title(name, length) if name in plan.curriculum.datasets else name for name in names)

    def _note_use(self, record: FitRecord) -> None:
        if editions.continues_sources(self._plan.edition) and (use := sources.plain_use(record)) is not None:
            self._runner.fit_state.data.note_plain_use(use)

    def _evaluate_first(self) -> None:
        """Score the model before the first stage, and leave no trace on the training."""
        plan = self._plan
        self._prepare_model(plan.stages[0].stage)
        if plan.curriculum.rank_invariant:  # It evaluates in the microbatches of training.
            self.state.device_train_microbatch_size = plan.curriculum.microbatch_size_of(plan.stages[0].stage)
        with rng.preserved():
            self.eval(evaluators(plan.curriculum, plan.model, plan.eval_loaders, None))
        self._progress.report()

    def _prepare_model(self, stage: Stage) -> None:
        plan = self._plan
        self.accumulate_train_batch_on_tokens = plan.data.weighs_targets(stage)
        if isinstance(plan.model, Model):
            with get_precision_context(self.state.precision, self.state.precision_config):
                plan.model.begin_stage(plan.data.is_packed(stage), device_of(self.state))
            parallel.reshard(self.state)

    def _fit_stage(self, index: int, planned: PlannedStage) -> None:
        plan = self._plan
        stage = planned.stage
        tracker = self._tracker
        now = to_stamp(self.state.timestamp)
        if not planned.is_passed and planned.start != Amount.of(now):  # A stage has stopped early.
            plan.lay_out(index, Amount.of(now), now.batch_in_epoch)
        tracker.set_horizon(planned.record.horizon if planned.is_passed and planned.record else plan.horizon)
        self._begin_algorithms(plan.take_algorithms(index))
        optimizer = self._begin_optimizer(index, stage)
        if plan.ledger_describes_file:
            self._runner.fit_state.data.name_next_fit(self._name_of_data(stage.data, stage.max_seq_len))
        if not planned.is_passed:
            self._prepare_model(stage)
            self._template = plan.data.chat_template_of(stage)
        options = {"schedulers": self._scheduler(index, planned), **self._data_options(planned)}
        self.fit(name=stage.name, duration=str(planned.duration), optimizers=optimizer, **options)
        self._note_use(tracker.ledger.records[tracker.position - 1])
        plan.data.end_stage(planned.loader)

    def _begin_algorithms(self, own: Sequence[Algorithm]) -> None:
        """Give a stage's algorithms the events that they missed. A finished stage's too, as they may change layers."""
        self.state.algorithms = [*self._plan.algorithms, *own]
        for event in (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD):
            for algorithm in own:
                if algorithm.match(event, self.state):
                    algorithm.apply(event, self.state, self.logger)

    def _begin_optimizer(self, index: int, stage: Stage) -> Optimizer:
        """Return the stage's optimizer, set to the stage's learning rate or else back to its own."""
        plan = self._plan
        new = plan.stage_optimizer(index, self.state.model)
        if new is not None and stage.optimizer is not None:
            self._rates = BaseRates(plan.source, stage.optimizer, new)
        optimizer = new or self.state.optimizers[0]
        self._rates.apply(optimizer, stage.lr)
        return optimizer

    def _scheduler(self, index: int, planned: PlannedStage) -> Any:
        if not planned.is_passed and planned.scheduler is not None:
            return over_fit(planned.scheduler)
        if not planned.is_passed and self._plan.scheduler is not None:
            return over_run(self._plan.scheduler)
        return [] if self._plan.base_lrs[index] is None else over_fit(ConstantScheduler())

    def _data_options(self, planned: PlannedStage) -> dict[str, Any]:
        plan = self._plan
        curriculum = plan.curriculum
        microbatch = curriculum.microbatch_size_of(planned.stage)
        if planned.is_passed:
            needed = microbatch if curriculum.rank_invariant else None
            return {"train_dataloader": planned.loader, "device_train_microbatch_size": needed}
        is_endless = planned.shape.epoch_samples is None and planned.duration.unit == "ep"
        return {
            "train_dataloader": plan.data.begin_stage(planned.stage, planned.loader),
            "device_train_microbatch_size": microbatch or planned.loader.batch_size,
            "train_subset_num_batches": ENDLESS if is_endless else None,
            "eval_dataloader": evaluators(curriculum, plan.model, plan.eval_loaders, planned.stage) or None,
        }

    def _more_setup(self) -> Config:
        usual = super()._more_setup()
        usual[BITWISE]["compile_config"] = json.dumps(self._plan.curriculum.compile_config, sort_keys=True)
        return {key: usual.get(key, {}) | self._stage_config.get(key, {}) for key in usual | self._stage_config}
