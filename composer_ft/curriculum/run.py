"""Train a curriculum: one ``fit()`` for each stage."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from composer.core import Callback, Evaluator, Event, State
from composer.optim import ConstantScheduler
from composer.utils import dist

from composer_ft import ranks
from composer_ft.callbacks import FitTracker, Preemption
from composer_ft.changes import Setup
from composer_ft.checkpoint.payload import LOAD_WHAT_MATCHES
from composer_ft.clock import to_stamp
from composer_ft.curriculum import data, edits
from composer_ft.curriculum.early_stop import StageStopper
from composer_ft.curriculum.export import export_as_asked
from composer_ft.curriculum.lengths import Amount
from composer_ft.curriculum.plan import Plan, PlannedStage
from composer_ft.curriculum.progress import StageProgress
from composer_ft.curriculum.rehearsal import rehearse
from composer_ft.curriculum.schema import Curriculum
from composer_ft.curriculum.source import Source
from composer_ft.data.identity import length_of
from composer_ft.errors import SetupChangedError
from composer_ft.ledger import FitRecord
from composer_ft.schedulers import over_fit, over_run
from composer_ft.trainer import DIST_TIMEOUT, Trainer


def run(source: Source, curriculum: Curriculum, callbacks: Sequence[Callback] = ()) -> None:
    ranks.join(None, DIST_TIMEOUT)
    ledger = edits.saved_ledger(curriculum)
    plan = rehearse(Plan(source, curriculum, ledger))
    trainer = _CurriculumTrainer(plan, callbacks)
    try:
        trainer.train_stages(ledger.records)
    finally:
        trainer.close()
    if curriculum.export is not None and dist.get_global_rank() == 0:
        export_as_asked(source, curriculum)


class _CurriculumTrainer(Trainer):
    # The run's length is the sum of the stages, so editing a future stage must not bend the curve of a running one.
    _begun_fits_keep_their_horizon = True

    def __init__(self, plan: Plan, callbacks: Sequence[Callback]) -> None:
        curriculum, tracker = plan.curriculum, FitTracker()
        self._plan, self._progress = plan, StageProgress(plan, tracker)
        self._stage_setup: Setup = {}
        self._own_rates: list[Any] = []
        try:
            preemption = Preemption(
                time_limit=curriculum.time_limit,
                spot_notices=curriculum.spot_notices,
                metadata_url=curriculum.metadata_url,
            )
            super().__init__(
                model=plan.model,
                optimizers=plan.optimizer,
                algorithms=plan.algorithms,
                callbacks=[
                    tracker,
                    StageStopper(plan.stop_rules, tracker),
                    self._progress,
                    preemption,
                    *plan.callbacks,
                    *callbacks,
                ],
                loggers=plan.loggers,
                run_name=curriculum.run_name,
                seed=curriculum.seed,
                save_folder=curriculum.save_folder,
                save_interval=curriculum.save_interval,
                save_num_checkpoints_to_keep=curriculum.save_num_checkpoints_to_keep,
                save_in_background=curriculum.save_in_background,
                keep_every=curriculum.keep_every,
                keep_best=curriculum.keep_best,
                best_metric=curriculum.best_metric,
                best_mode=curriculum.best_mode,
                save_on_exception=curriculum.save_on_exception,
                autoresume=True,
                keep_fit_ends=False,
                allow_changes=curriculum.allow_changes,
                precision=curriculum.precision,
                parallelism_config=plan.parallelism,
                deterministic_mode=curriculum.deterministic_mode,
                progress_bar=False,
            )
        except ValueError as error:
            blamed = [key for key in ("save_folder", "precision", "metadata_url") if key in str(error).lower()]
            raise plan.source.error(tuple(blamed[:1]), str(error)) from None

    def train_stages(self, planned_for: Sequence[FitRecord]) -> None:
        plan, keeper = self._plan, self._run.keeper
        keeper.rules, keeper.ledger.has_budget = replace(keeper.rules, in_order=edits.IN_ORDER), False
        if [each.finished for each in keeper.ledger.records] != [each.finished for each in planned_for]:
            plan.follow(keeper.ledger)  # The newest checkpoint is damaged, or another process has saved since.
        for name, dataset in plan.data.built.items() if plan.keeps_words else ():
            self._run.data.hold_dataset(name, dataset)
        for index, setup in enumerate(edits.setups(plan.curriculum)):
            self._stage_setup = setup if plan.keeps_words else edits.model_setup(plan.curriculum)
            if (digest := getattr(plan.model, "base_digest", None)) is not None:
                self._stage_setup["model"]["frozen weights"] = digest
            try:
                self._fit_stage(index, plan.stages[index])
            except SetupChangedError as error:
                cause = str(error).replace(LOAD_WHAT_MATCHES, "")  # A curriculum has no such key.
                raise SetupChangedError(f"{plan.source.place(('stages', index))}: {cause}") from None
            self._progress.note_end(self.state)
            if not self.replaying:
                self._progress.report()

    def _fit_stage(self, index: int, planned: PlannedStage) -> None:
        plan, state, stage, keeper = self._plan, self.state, planned.stage, self._run.keeper
        now = to_stamp(state.timestamp)
        if not planned.is_passed and planned.start != Amount.of(now):  # A stage has stopped early.
            plan.lay_out(index, Amount.of(now), now.batch_in_epoch)
        keeper.ledger.total_duration = planned.record.horizon if planned.is_passed and planned.record else plan.horizon
        self._begin_algorithms(planned)
        optimizer = state.optimizers[0] if stage.optimizer is None else plan.optimizer_of(index, state.model)
        if stage.optimizer is not None or index == 0:
            self._own_rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
        for group, own in zip(optimizer.param_groups, self._own_rates, strict=False):
            group["lr"] = group["initial_lr"] = own if stage.lr is None else stage.lr
        if plan.keeps_words:
            self._run.data.next_name = "+".join(stage.data)
        self.fit(
            name=stage.name,
            train_dataloader=planned.loader,
            duration=str(planned.duration),
            optimizers=optimizer,
            **self._options(planned),
        )

    def _begin_algorithms(self, planned: PlannedStage) -> None:
        """A finished stage's too, as they may have changed the model's layers."""
        own, planned.algorithms = planned.algorithms, []  # So that EMA's copy of the model goes with its stage.
        self.state.algorithms = [*self._plan.algorithms, *own]
        for event in (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD):
            for algorithm in own:
                if algorithm.match(event, self.state):
                    algorithm.apply(event, self.state, self.logger)

    def _options(self, planned: PlannedStage) -> dict[str, Any]:
        plan, stage, loader = self._plan, planned.stage, planned.loader
        scheduler = over_fit(ConstantScheduler())
        if planned.is_passed:
            return {"schedulers": scheduler}
        if planned.scheduler is not None:
            scheduler = over_fit(planned.scheduler)
        elif plan.scheduler is not None:
            scheduler = over_run(plan.scheduler)
        data.prepare(loader)
        microbatch = stage.device_train_microbatch_size or plan.curriculum.device_train_microbatch_size
        is_endless = planned.shape.epoch_samples is None and planned.duration.unit == "ep"
        return {
            "schedulers": scheduler,
            "device_train_microbatch_size": microbatch or loader.batch_size,
            "train_subset_num_batches": data.ENDLESS if is_endless else None,
            "eval_dataloader": self._evaluators(planned, microbatch) or None,
        }

    def _evaluators(self, planned: PlannedStage, microbatch: Any) -> list[Evaluator]:
        curriculum = self._plan.curriculum
        interval, often = (
            planned.stage.eval_interval or curriculum.eval_interval,
            curriculum.often_scored_in(planned.stage),
        )
        return [
            Evaluator(
                label=name,
                dataloader=loader,
                eval_interval=interval if interval and name in often else _at_the_end_only,
                subset_num_batches=curriculum.eval_subset_num_batches or (None if length_of(loader) else data.ENDLESS),
                device_eval_microbatch_size=None if curriculum.device_eval_batch_size else microbatch,
            )
            for name, loader in self._plan.eval_loaders.items()
        ]

    def _more_setup(self) -> Setup:
        stock = super()._more_setup()
        return {key: stock.get(key, {}) | self._stage_setup.get(key, {}) for key in stock | self._stage_setup}


def _at_the_end_only(state: State, event: Event) -> bool:
    return event is Event.FIT_END
