"""Gather what a report shows of one run: its summary, its curves over all attempts, and its scores."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from composer_ft.attempts.scores import read_scores
from composer_ft.attempts.summary import Summary, describe, read_run
from composer_ft.attempts.trace import Trace, read_trace
from composer_ft.ledger.records import Ledger
from composer_ft.storage.backend import Backend
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.store import Store

Point = tuple[int, float]
"""A step on the run's clock, and a value, which may be NaN."""

_MANIFESTS_READ = 200


@dataclass(frozen=True)
class Curve:
    """A value by step."""

    kept: list[Point]
    lost: list[list[Point]]
    """Each stretch that a restart or a rewind has given up, from the last kept point before it."""


@dataclass(frozen=True)
class History:
    """All that a report knows of one run."""

    summary: Summary
    ledger: Ledger
    traces: list[Trace]
    """One for each attempt."""
    loss: Curve
    learning_rate: Curve
    scores: dict[str, list[Point]]
    """By ``evaluator/metric``, in the order of the steps."""
    checkpoints: dict[int, int]
    """The number of a kept checkpoint, by its step."""
    best_modes: dict[str, str]
    """The run's ``best_mode``, under its ``best_metric``."""

    @property
    def last_step(self) -> int:
        """The furthest that it has come, with any steps that were lost."""
        return max([self.summary.step, *(attempt.last_step or 0 for attempt in self.summary.attempts)])


def read_history(backend: Backend) -> History:
    """Read a run's folder. It changes nothing, so the run may be training."""
    summary, ledger = read_run(backend)
    traces = backend.map(lambda attempt: read_trace(backend, attempt.name), summary.attempts)
    manifests = _manifests(Store(backend))
    steps = [describe(manifest).step for manifest in manifests]
    evaluations = [
        *_evaluations(summary, traces),
        *((step, manifest.scores) for step, manifest in zip(steps, manifests, strict=True)),
        *((score.step, score.values) for score in read_scores(backend)),  # Last, as they follow today's file.
    ]
    scores: dict[str, dict[int, float]] = {}
    for step, values in evaluations:
        for name, value in values.items():
            scores.setdefault(name, {})[step] = value
    retention = (manifests[-1].retention if manifests else None) or {}
    return History(
        summary=summary,
        ledger=ledger,
        traces=traces,
        loss=_curve(summary, [[(step, _or_nan(loss)) for step, loss, _ in trace.curve] for trace in traces]),
        learning_rate=_curve(
            summary, [[(step, rate) for step, _, rate in trace.curve if rate is not None] for trace in traces]
        ),
        scores={name: sorted(values.items()) for name, values in sorted(scores.items())},
        checkpoints={step: manifest.number for step, manifest in zip(steps, manifests, strict=True)},
        best_modes={retention["metric"]: retention["mode"]} if retention.get("metric") else {},
    )


def _manifests(store: Store) -> list[Manifest]:
    """Read the newest manifests of the run's history. The summary warns of damage."""

    def read(number: int) -> Manifest | None:
        with contextlib.suppress(Damaged):
            return store.manifest(number)
        return None

    with store.reading():
        found = list(filter(None, store.backend.map(read, store.numbers()[-_MANIFESTS_READ:])))
    return [manifest for manifest in found if manifest.number not in found[-1].abandoned]


def _evaluations(summary: Summary, traces: Sequence[Trace]) -> list[tuple[int, dict[str, Any]]]:
    """List the scores that the attempts have computed, without those of steps that were lost."""
    found: list[tuple[int, dict[str, Any]]] = []
    end = summary.step
    for attempt, trace in zip(reversed(summary.attempts), reversed(traces), strict=True):
        found += [(step, {name: value}) for name, rows in trace.scores.items() for step, value in rows if step <= end]
        if attempt.first_step is not None:
            end = min(end, attempt.first_step)
    return found[::-1]


def _curve(summary: Summary, points_of_attempts: Sequence[Sequence[Point]]) -> Curve:
    """Join the attempts' points. Wherever the step goes back, the points after it are lost."""
    curve = Curve([], [])

    def go_back_to(step: int) -> None:
        lost = []
        while curve.kept and curve.kept[-1][0] > step:
            lost.append(curve.kept.pop())
        if lost:
            curve.lost.append(curve.kept[-1:] + lost[::-1])

    for attempt, points in zip(summary.attempts, points_of_attempts, strict=True):
        if attempt.first_step is not None:
            go_back_to(attempt.first_step)
        for point in points:
            go_back_to(point[0] - 1)
            curve.kept.append(point)
    go_back_to(summary.step)
    return curve


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
