"""The curves and saves of one start, thinned to a bounded size. It needs no torch."""

import json
import math
import time

_MOST = 400


class Trace:
    """Steps are on the run's clock, and times are in seconds since the epoch."""

    def __init__(self) -> None:
        self._curve: list[tuple[int, float | None, float | None]] = []
        """A step, the mean loss since the last point, and the rate."""
        self._saves: list[tuple[int, float]] = []
        self._stride = self._save_stride = 1
        self._losses, self._count, self._save_count = 0.0, 0, 0

    @property
    def wants_rate(self) -> bool:
        return self._count + 1 >= self._stride

    def add_step(self, step: int, loss: float, rate: float) -> None:
        self._losses, self._count = self._losses + loss, self._count + 1
        if self._count < self._stride:
            return
        self._curve.append((step, _plain(self._losses / self._count), _plain(rate)))
        self._losses, self._count = 0.0, 0
        if len(self._curve) == _MOST:
            pairs = zip(self._curve[::2], self._curve[1::2], strict=True)
            self._curve = [(step, _mean(first[1], loss), rate) for first, (step, loss, rate) in pairs]
            self._stride *= 2

    def add_save(self, step: int) -> None:
        self._save_count += 1
        if not self._save_count % self._save_stride:
            self._saves.append((step, round(time.time(), 2)))
        if len(self._saves) == _MOST:
            self._saves, self._save_stride = self._saves[1::2], 2 * self._save_stride

    def to_json(self) -> str:
        return json.dumps({"curve": self._curve, "saves": self._saves}, separators=(",", ":"))


def _mean(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else _plain((one + other) / 2)


def _plain(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None
