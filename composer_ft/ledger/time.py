"""Immutable stand-ins for Composer's ``Time`` and ``Timestamp``, which need torch and are mutated by loading."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

COUNTER_OF_UNIT = {"iter": "iteration", "ep": "epoch", "ba": "batch", "sp": "sample", "tok": "token"}
ENDLESS = 2**31 - 1
"""Composer wants the length of an epoch. One that is said to be this long ends when its stream does."""
_TOTALS = (*COUNTER_OF_UNIT.values(), "total_wct")
_IN_EPOCH = ("batch_in_epoch", "sample_in_epoch", "token_in_epoch", "epoch_wct")


@dataclass(frozen=True)
class Span:
    """A length of training, or a point counted from zero, such as ``10ep``."""

    value: int
    unit: str

    def __str__(self) -> str:
        return f"{self.value}{self.unit}"


@dataclass(frozen=True)
class Stamp:
    """The counters of a ``Timestamp`` under the same names, with wall times in seconds."""

    iteration: int = 0
    epoch: int = 0
    batch: int = 0
    sample: int = 0
    token: int = 0
    epoch_in_iteration: int = 0
    token_in_iteration: int = 0
    batch_in_epoch: int = 0
    sample_in_epoch: int = 0
    token_in_epoch: int = 0
    total_wct: float = 0.0
    iteration_wct: float = 0.0
    epoch_wct: float = 0.0
    batch_wct: float = 0.0

    @classmethod
    def from_counters(cls, values: Mapping[str, Any]) -> "Stamp":
        """Build a stamp from the ``state_dict()`` of a ``Timestamp``."""
        return cls(**{name: time.total_seconds() if name.endswith("_wct") else time for name, time in values.items()})

    def count(self, unit: str) -> int:
        return int(getattr(self, COUNTER_OF_UNIT[unit]))

    def until(self, end: Span) -> Span:
        return Span(end.value - self.count(end.unit), end.unit)

    def reached(self, end: Span) -> bool:
        return self.count(end.unit) >= end.value

    def since(self, start: "Stamp") -> "Stamp":
        """The time that has elapsed since ``start``."""
        names = _TOTALS + (_IN_EPOCH if self.epoch == start.epoch else ())
        return replace(self, **{name: getattr(self, name) - getattr(start, name) for name in names})

    def moved(self, origin: "Stamp", to: "Stamp") -> "Stamp":
        """This moment on a clock that read ``to`` when this one read ``origin``."""
        totals = {name: getattr(self, name) - getattr(origin, name) + getattr(to, name) for name in _TOTALS}
        return replace(self, **totals)

    def at_epoch_start(self) -> "Stamp":
        return replace(self, batch_in_epoch=0, sample_in_epoch=0, token_in_epoch=0, epoch_wct=0.0)

    def at_next_epoch(self) -> "Stamp":
        return replace(self.at_epoch_start(), epoch=self.epoch + 1, epoch_in_iteration=self.epoch_in_iteration + 1)

    def batches_until(self, end: Span, epoch_length: int | None) -> int | None:
        """The number of batches left before ``end``, or None if only training can tell."""
        left = self.until(end).value
        if end.unit == "ba":
            return left
        if end.unit == "ep" and epoch_length is not None and epoch_length != ENDLESS:
            return left * epoch_length - self.batch_in_epoch
        return None
