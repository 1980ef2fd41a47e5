"""Choose the model's metrics that an evaluation set is scored with."""

from composer.models import ComposerModel
from torchmetrics import Metric

from composer_ft.curriculum.components.preference_loss import PairMetric
from composer_ft.curriculum.config.schema import Curriculum, Stage


def metrics_of(curriculum: Curriculum, model: ComposerModel, dataset: str, stage: Stage | None) -> dict[str, Metric]:
    """Preferences have their own, some of which need the reference of a ``stage`` of DPO."""
    metrics = model.get_metrics(is_train=False)
    if curriculum.kind_of(dataset) != "preferences":
        return {name: metric for name, metric in metrics.items() if not isinstance(metric, PairMetric)}
    has_a_reference = stage is not None and stage.loss is not None
    return {
        name: metric
        for name, metric in metrics.items()
        if isinstance(metric, PairMetric)
        # Every stage must have the metric that ranks the checkpoints, if only as NaN.
        if has_a_reference or not metric.needs_a_reference or curriculum.best_metric == f"{dataset}/{name}"
    }
