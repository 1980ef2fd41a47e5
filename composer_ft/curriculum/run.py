"""Train a curriculum: one ``fit()`` for each stage."""

import json
from typing import Any

from composer_ft.callbacks import FitTracker, Preemption
from composer_ft.changes import Setup
from composer_ft.curriculum.plan import make_plan
from composer_ft.curriculum.progress import StageProgress
from composer_ft.curriculum.schema import Curriculum, Part
from composer_ft.curriculum.source import Source
from composer_ft.errors import SetupChangedError
from composer_ft.notices import some
from composer_ft.trainer import Trainer


class _CurriculumTrainer(Trainer):
    # The total is the sum of the stages, so editing a future stage must not bend the curve of a running one.
    _begun_fits_keep_their_horizon = True

    def __init__(self, model_part: Part, **options: Any) -> None:
        super().__init__(**options)
        self._model_part = model_part

    def _more_setup(self) -> Setup:
        return super()._more_setup() | {"model": {"model": json.dumps(self._model_part.model_dump(), sort_keys=True)}}


def run(source: Source, curriculum: Curriculum) -> None:
    plan, tracker = make_plan(source, curriculum), FitTracker()
    progress = StageProgress(plan.stages, tracker, curriculum.progress_bar)
    try:
        trainer = _CurriculumTrainer(
            curriculum.model,
            model=plan.model,
            optimizers=plan.optimizer,
            eval_dataloader=plan.evaluators or None,
            callbacks=[
                tracker,
                progress,
                Preemption(
                    time_limit=curriculum.time_limit,
                    spot_notices=curriculum.spot_notices,
                    metadata_url=curriculum.metadata_url,
                ),
            ],
            save_on_exception=curriculum.save_on_exception,
            run_name=curriculum.run_name,
            seed=curriculum.seed,
            save_folder=curriculum.save_folder,
            save_interval=curriculum.save_interval,
            save_num_checkpoints_to_keep=curriculum.save_num_checkpoints_to_keep,
            autoresume=True,
            keep_fit_ends=False,
            total_duration=f"{plan.batches}ba",
            allow_changes=curriculum.allow_changes,
            progress_bar=False,
        )
    except ValueError as error:
        raise source.error(("save_folder",) if "save_folder" in str(error) else (), str(error)) from None
    try:
        if removed := [str(record.name) for record in tracker.records[len(plan.stages) :]]:
            raise SetupChangedError(
                f"{source.path} lacks stages that {curriculum.save_folder} has begun: {some(removed)}."
            )
        for index, stage in enumerate(plan.stages):
            trainer.fit(
                name=stage.name,
                train_dataloader=stage.loader,
                duration=stage.duration,
                optimizers=stage.optimizer,
                schedulers=stage.scheduler,
                device_train_microbatch_size=curriculum.device_train_microbatch_size,
            )
            if not trainer.replaying:
                progress.report(index, trainer.state)
    finally:
        trainer.close()
