"""The loss of direct preference optimisation, and the metrics of a set of preferences."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional
from torchmetrics import Metric

LOG_PROBABILITIES = "log_probabilities"
"""The key of the model's outputs: for each pair, that of the chosen and that of the rejected answer."""
REFERENCE = "reference_log_probabilities"
"""The key under which a batch has the same of the reference model, during a stage of DPO. It then has ``beta`` too."""


def is_pairs(batch: Mapping[str, Any]) -> bool:
    """Whether a batch is of preferences, and so has two rows in each sample."""
    return bool(batch["input_ids"].ndim == 3)


def reward_margins(outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> torch.Tensor:
    """By how much more training has raised each chosen answer than the rejected one, times beta."""
    own = outputs[LOG_PROBABILITIES]
    chosen, rejected = (own - batch.get(REFERENCE, own.detach())).unbind(dim=1)
    margins: torch.Tensor = batch.get("beta", 1) * (chosen - rejected)
    return margins


def dpo_loss(outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Composer trains on ``total``, and logs all."""
    margins = reward_margins(outputs, batch)
    return {
        "total": -functional.logsigmoid(margins).mean() + outputs["router_loss"],
        "reward_margin": margins.detach().mean(),
        "reward_accuracy": (margins > 0).float().mean(),
    }


class PairMetric(Metric):
    """The mean of some value over the pairs."""

    full_state_update = False
    higher_is_better = True
    needs_a_reference = True
    total: torch.Tensor
    pairs: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("pairs", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> None:
        if REFERENCE in batch or not self.needs_a_reference:
            values = self.values(outputs, batch)
            self.total += values.sum()
            self.pairs += len(values)

    def compute(self) -> torch.Tensor:
        return self.total / self.pairs

    def values(self, outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> torch.Tensor:
        raise NotImplementedError


class PreferenceAccuracy(PairMetric):
    """How often the model finds the chosen answer more likely than the rejected one."""

    needs_a_reference = False

    def values(self, outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> torch.Tensor:
        chosen, rejected = outputs[LOG_PROBABILITIES].unbind(dim=1)
        return torch.gt(chosen, rejected)


class RewardAccuracy(PairMetric):
    """How often the stage has raised the chosen answer more than the rejected one."""

    def values(self, outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> torch.Tensor:
        return reward_margins(outputs, batch) > 0


class DPOLoss(PairMetric):
    """The loss that the stage trains on."""

    higher_is_better = False

    def values(self, outputs: Mapping[str, Any], batch: Mapping[str, Any]) -> torch.Tensor:
        return -functional.logsigmoid(reward_margins(outputs, batch))
