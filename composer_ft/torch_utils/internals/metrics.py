"""Private attributes of torchmetrics: a metric's state, and how the states of several processes are combined."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities import data

_ASSOCIATIVE = (data.dim_zero_sum, data.dim_zero_max, data.dim_zero_min)
MetricStates = list[dict[str, Any]]


def metric_state(metric: Metric) -> dict[str, dict[str, Any]]:
    return {
        path: {name: getattr(part, name) for name in (*part._defaults, "_update_count", "_computed")}
        for path, part in metric.named_modules()
        if isinstance(part, Metric)
    }


def let_sync(metrics: Mapping[str, Metric]) -> None:
    """Undo what ``MetricSum.finish`` has set."""
    for part in _parts_of(metrics):
        part._to_sync = part.sync_on_compute


class MetricSum:
    """Gives ``metrics`` the states that they would have if each microbatch had been on a rank of its own."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = _parts_of(metrics)
        self._collected: list[dict[str, list[Any]]] = [{name: [] for name in part._defaults} for part in self._metrics]
        self._count = 0

    def take(self) -> MetricStates:
        """The states after one microbatch. The metrics begin anew."""
        states = [{name: getattr(part, name) for name in part._defaults} for part in self._metrics]
        for part in self._metrics:
            for name, default in part._defaults.items():
                setattr(part, name, default.to(part.device, copy=True) if isinstance(default, torch.Tensor) else [])
        return states

    def add(self, microbatches: Iterable[MetricStates]) -> None:
        """Add what ``take`` has returned on any rank, in the order of the microbatches."""
        for states in microbatches:
            self._count += 1
            for part, collected, state in zip(self._metrics, self._collected, states, strict=True):
                for name, value in state.items():
                    values = collected[name]
                    values += value if isinstance(value, list) else [value]
                    if (reduce := part._reductions[name]) in _ASSOCIATIVE and not isinstance(value, list):
                        values[:] = [reduce(torch.stack(values))]

    def finish(self) -> None:
        """Put the result into the metrics, whose ``compute`` then asks no other rank."""
        for part, collected in zip(self._metrics, self._collected, strict=True):
            for name, values in collected.items():
                if isinstance(part._defaults[name], list):
                    setattr(part, name, [v.to(part.device) if isinstance(v, torch.Tensor) else v for v in values])
                elif values:
                    reduce = part._reductions[name] or (lambda stacked: stacked)
                    setattr(part, name, reduce(torch.stack(values)).to(part.device))
            part._update_count = self._count
            part._computed = None
            part._to_sync = False


def _parts_of(metrics: Mapping[str, Metric]) -> list[Any]:
    return list({id(p): p for metric in metrics.values() for p in metric.modules() if isinstance(p, Metric)}.values())
