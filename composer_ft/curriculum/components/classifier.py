"""The metrics of the built-in classifiers."""

import composer.metrics
import torch
from composer.loss import soft_cross_entropy
from composer.models import ComposerClassifier
from torchmetrics import Metric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from composer_ft.curriculum.components import Context


class CrossEntropy(composer.metrics.CrossEntropy):
    """The mean over the samples. Composer's is that of the microbatches' means, however many samples each has."""

    sum_loss: torch.Tensor
    total_batches: torch.Tensor
    """It counts the samples."""

    def update(self, preds: torch.Tensor, targets: torch.Tensor) -> None:
        self.sum_loss += soft_cross_entropy(preds.float(), targets, ignore_index=self.ignore_index, reduction="sum")
        self.total_batches += len(targets) if targets.is_floating_point() else (targets != self.ignore_index).sum()


def metrics_for(context: Context, classes: int) -> list[Metric]:
    loss = composer.metrics.CrossEntropy() if context.is_legacy else CrossEntropy()
    return [loss, MulticlassAccuracy(classes, average="micro")]


def classifier(context: Context, net: torch.nn.Module, classes: int) -> ComposerClassifier:
    return ComposerClassifier(net, num_classes=classes, val_metrics=MetricCollection(metrics_for(context, classes)))
