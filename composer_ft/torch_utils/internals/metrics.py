"""Private attributes of torchmetrics: a metric's state, and how the states of several processes are combined."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric
from torchmetrics.utilities import data
from torchmetrics.wrappers import MinMaxMetric, Running

from composer_ft.utils import patching, tree

_ASSOCIATIVE = (data.dim_zero_sum, data.dim_zero_max, data.dim_zero_min)
_Update = tuple[int, tuple[Any, ...], dict[str, Any]]
"""A metric's place, and the arguments of a call of its ``update``."""


class MetricStates(NamedTuple):
    """What one microbatch has given the metrics."""

    states: list[dict[str, Any]]
    updates: list[_Update]


def metric_state(metric: Metric) -> dict[str, dict[str, Any]]:
    return {
        path: {name: getattr(part, name) for name in (*part._defaults, "_update_count", "_computed")}
        for path, part in metric.named_modules()
        if isinstance(part, Metric)
    }


def let_sync(metrics: Mapping[str, Metric]) -> None:
    """Undo what ``MetricSum.finish`` has set."""
    for part in _parts_of(metrics.values()):
        part._to_sync = part.sync_on_compute


class MetricSum:
    """Gives ``metrics`` the states that they would have if one process had seen all microbatches in order.

    Sums, extremes and lists are combined. A metric with any other state has its updates deferred to ``add``.
    """

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._all = _parts_of(metrics.values())
        self._deferred = [metric for metric in metrics.values() if not all(map(_can_be_combined, _parts_of([metric])))]
        self._combined = _parts_of(metric for metric in metrics.values() if id(metric) not in map(id, self._deferred))
        self._collected: list[dict[str, list[Any]]] = [{name: [] for name in p._defaults} for p in self._combined]
        self._updates: list[_Update] = []
        self._update_methods = [metric.update for metric in self._deferred]
        self._count = 0
        for metric in self._deferred:
            metric.reset()
        self._spares = copy.deepcopy(self._deferred)
        """They give the value that a call of a metric itself returns."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Surround the microbatches."""
        with contextlib.ExitStack() as patches:
            for place, metric in enumerate(self._deferred):
                patches.enter_context(patching.replaced(metric, "update", functools.partial(self._update, place)))
                patches.enter_context(patching.replaced(metric, "forward", functools.partial(self._forward, place)))
            yield

    def take(self) -> MetricStates:
        """The states after one microbatch. The metrics begin anew."""
        states = [{name: getattr(part, name) for name in part._defaults} for part in self._combined]
        for part in self._combined:
            for name, default in part._defaults.items():
                setattr(part, name, default.to(part.device, copy=True) if isinstance(default, torch.Tensor) else [])
        updates = self._updates
        self._updates = []
        return MetricStates(states, updates)

    def add(self, microbatches: Iterable[MetricStates]) -> None:
        """Add what ``take`` has returned on any rank, in the order of the microbatches."""
        for states, updates in microbatches:
            self._count += 1
            for place, args, kwargs in updates:
                metric = self._deferred[place]
                self._update_methods[place](*_on_the_device_of(metric, args), **_on_the_device_of(metric, kwargs))
            for part, collected, state in zip(self._combined, self._collected, states, strict=True):
                for name, value in state.items():
                    if isinstance(value, list):
                        collected[name] += value
                    else:
                        collected[name] = [part._reductions[name](torch.stack([*collected[name], value]))]

    def finish(self) -> None:
        """Put the result into the metrics, whose ``compute`` then asks no other rank."""
        for part, collected in zip(self._combined, self._collected, strict=True):
            for name, values in collected.items():
                if isinstance(part._defaults[name], list):
                    setattr(part, name, _on_the_device_of(part, values))
                elif values:
                    setattr(part, name, values[0].to(part.device))
            part._update_count = self._count
        for part in self._all:
            part._computed = None
            part._to_sync = False

    def _update(self, place: int, *args: Any, **kwargs: Any) -> None:
        self._updates.append((place, args, kwargs))

    def _forward(self, place: int, *args: Any, **kwargs: Any) -> Any:
        self._update(place, *args, **kwargs)
        spare = self._spares[place].to(self._deferred[place].device)
        spare.reset()
        for part in _parts_of([spare]):
            part.sync_on_compute = part._to_sync = False
        return spare(*args, **kwargs)


def _can_be_combined(part: Any) -> bool:
    reductions = (part._reductions[name] for name, default in part._defaults.items() if not isinstance(default, list))
    hides_its_state = isinstance(part, Running | MinMaxMetric) or not (part._defaults or len(_parts_of([part])) > 1)
    return not hides_its_state and all(reduce in _ASSOCIATIVE for reduce in reductions)


def _on_the_device_of(metric: Metric, values: Any) -> Any:
    return tree.mapped(values, lambda path, value: value.to(metric.device) if torch.is_tensor(value) else value)


def _parts_of(metrics: Iterable[Metric]) -> list[Any]:
    return list({id(p): p for metric in metrics for p in metric.modules() if isinstance(p, Metric)}.values())
