"""The curves, scores and saves of one attempt, thinned to a bounded size, for the report's charts."""

import json
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from composer_ft.attempts.record import ATTEMPTS, read_json
from composer_ft.storage.backend import Backend

_MOST_POINTS = 400
_MOST_OF_A_SCORE = 100


class Trace:
    """The content of ``attempts/<name>.trace``. A full list is halved, and then takes points half as often."""

    def __init__(
        self, curve: Iterable[Any] = (), saves: Iterable[Any] = (), scores: Mapping[str, Any] | None = None
    ) -> None:
        self.curve: list[tuple[int, float | None, float | None]] = list(curve)
        """A step on the run's clock, the mean loss since the last point, and the learning rate."""
        self.saves: list[tuple[int, float]] = list(saves)
        """A step, and the Unix time at which it was saved."""
        self.scores: dict[str, list[tuple[int, float]]] = dict(scores or {})
        """Steps and values, by ``evaluator/metric``."""
        self._step = 0
        self._stride = 1
        self._loss_sum = 0.0
        self._count = 0
        self._save_stride = 1
        self._save_count = 0

    @property
    def wants_learning_rate(self) -> bool:
        """Whether the next step makes a point. For any other, the caller need not look up the learning rate."""
        return self._count + 1 >= self._stride

    def add_step(self, step: int, loss: float, learning_rate: float) -> None:
        self._step = step
        self._loss_sum += loss
        self._count += 1
        if self._count < self._stride:
            return
        self.curve.append((step, _rounded(self._loss_sum / self._count), _rounded(learning_rate)))
        self._loss_sum = 0.0
        self._count = 0
        if len(self.curve) == _MOST_POINTS:
            pairs = zip(self.curve[::2], self.curve[1::2], strict=True)
            self.curve = [(step, _mean(first[1], loss), lr) for first, (step, loss, lr) in pairs]
            self._stride *= 2

    def add_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Add an evaluation. A full list loses the point that leaves the smallest gap, and never its first or last."""
        for name, value in scores.items():
            points = [point for point in self.scores.get(name, []) if point[0] < step] + [(step, value)]
            if len(points) > _MOST_OF_A_SCORE:
                gaps = [after[0] - before[0] for before, after in zip(points, points[2:], strict=False)]
                del points[gaps.index(min(gaps)) + 1]
            self.scores = self.scores | {name: points}  # A new dict, as the watchdog's thread may be writing the old.

    def go_on_from(self, step: int) -> None:
        """Forget the scores of later steps, which a rewind has given up."""
        self.scores = {name: [point for point in points if point[0] <= step] for name, points in self.scores.items()}

    def add_save(self, step: int) -> None:
        self._save_count += 1
        if not self._save_count % self._save_stride:
            self.saves.append((step, round(time.time(), 2)))
        if len(self.saves) == _MOST_POINTS:
            self.saves = self.saves[1::2]
            self._save_stride *= 2

    def to_json(self) -> str:
        count = self._count
        # The steps since the last point, so that the curve reaches the end of the attempt.
        rest = [(self._step, _rounded(self._loss_sum / count), None)] if count else []
        content = {"curve": self.curve + rest, "saves": self.saves, "scores": self.scores}
        return json.dumps(content, separators=(",", ":"))


def trace_path(name: str) -> str:
    return f"{ATTEMPTS}/{name}.trace"


def read_trace(backend: Backend, name: str) -> Trace:
    """Read an attempt's trace, without any malformed points. It is empty if there is none."""
    saved = read_json(backend, trace_path(name)) or {}
    scores = saved["scores"] if isinstance(saved.get("scores"), dict) else {}
    return Trace(
        _valid_points(saved.get("curve"), 3),
        _valid_points(saved.get("saves"), 2),
        {name: [point for point in _valid_points(points, 2) if None not in point] for name, points in scores.items()},
    )


def _valid_points(points: Any, width: int) -> list[Any]:
    if not isinstance(points, list):
        return []
    return [
        point
        for point in points
        if isinstance(point, list) and len(point) == width and isinstance(point[0], int)
        if all(value is None or (isinstance(value, int | float) and math.isfinite(value)) for value in point)
    ]


def _mean(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else _rounded((one + other) / 2)


def _rounded(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None
