"""Say when each evaluation set is scored, and with which of the model's metrics."""

from collections.abc import Mapping
from typing import Any

from composer.core import Evaluator, Event, State
from composer.models import ComposerModel
from torchmetrics import Metric

from composer_ft.curriculum.components.models.model import Model
from composer_ft.curriculum.components.models.preference_loss import PairMetric
from composer_ft.curriculum.config.schema import Curriculum, Stage
from composer_ft.data.identity import length_of
from composer_ft.ledger.time import ENDLESS

_LOWER_IS_BETTER = ("loss", "entropy", "perplexity", "error")


def evaluators(
    curriculum: Curriculum, model: ComposerModel, loaders: Mapping[str, Any], stage: Stage | None
) -> list[Evaluator]:
    """Those of a stage, or without one those of ``eval_first``."""
    interval = stage and curriculum.eval_interval_of(stage)
    within_stage = curriculum.interval_eval_datasets(stage) if stage else []
    microbatch = curriculum.microbatch_size_of(stage or curriculum.stages[0])
    return [
        Evaluator(
            label=name,
            dataloader=loader,
            # Composer takes the names as patterns, so only those of our own model are given.
            metric_names=list(metrics_of(curriculum, model, name, stage)) if isinstance(model, Model) else None,
            eval_interval=interval if interval and name in within_stage else _at_the_end_only,
            subset_num_batches=curriculum.eval_subset_num_batches or (None if length_of(loader) else ENDLESS),
            device_eval_microbatch_size=None if curriculum.device_eval_batch_size else microbatch,
        )
        for name, loader in loaders.items()
    ]


def metrics_of(curriculum: Curriculum, model: ComposerModel, dataset: str, stage: Stage | None) -> dict[str, Metric]:
    """Preferences have their own, some of which need the reference of a ``stage`` of DPO."""
    metrics = model.get_metrics(is_train=False)
    if curriculum.kind_of(dataset) != "preferences":
        return {name: metric for name, metric in metrics.items() if not isinstance(metric, PairMetric)}
    has_a_reference = stage is not None and stage.is_dpo
    return {
        name: metric
        for name, metric in metrics.items()
        if isinstance(metric, PairMetric)
        # Every stage must have the metric that ranks the checkpoints, if only as NaN.
        if has_a_reference or not metric.needs_a_reference or curriculum.best_metric == f"{dataset}/{name}"
    }


def is_higher_better(name: str, metric: Metric) -> bool | None:
    """None if neither the metric nor its name says."""
    if metric.higher_is_better is None and any(word in name.lower() for word in _LOWER_IS_BETTER):
        return False
    return metric.higher_is_better


def _at_the_end_only(state: State, event: Event) -> bool:
    return event is Event.FIT_END
