"""Decide which checkpoints to keep. It goes by the folder's content alone, so it holds across restarts."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from composer_ft.ledger.records import FitRecord
from composer_ft.ledger.time import Span, Stamp
from composer_ft.utils.parsing import training_time


class Facts(NamedTuple):
    """What retention has to know of one checkpoint. The defaults stand for one that cannot be read."""

    scores: Mapping[str, float] = {}
    before: Stamp = Stamp()
    """The run's clock before the checkpoint's last step."""
    now: Stamp = Stamp()

    @classmethod
    def of(cls, record: FitRecord, scores: Mapping[str, float]) -> "Facts":
        return cls(scores, record.on_run_clock(record.last_step), record.on_run_clock(record.now))


@dataclass(frozen=True)
class Retention:
    """The rules for keeping checkpoints. Each manifest records them, under the names of these fields."""

    last: int = -1
    """How many of the newest to keep, beside those that the other rules protect. Negative keeps all."""
    every: int | str | None = None
    """Keep for good each checkpoint whose number is a multiple of this, or one at each multiple of this time."""
    best: int | None = None
    """How many to keep by their ``metric``."""
    metric: str | None = None
    """An evaluator's label and a metric's name, with a slash between them."""
    mode: str | None = None
    """``min`` or ``max``: which end of the metric is the best."""

    def __post_init__(self) -> None:
        if self.last == 0:
            raise ValueError("save_num_checkpoints_to_keep=0 would leave nothing to resume from. Keep 1 or more.")
        if self.every is not None and not _is_count(self.every) and self.period is None:
            raise ValueError(f'keep_every takes a whole number above 0 or a time such as "1000ba", not {self.every!r}.')
        if self.best is not None and not _is_count(self.best):
            raise ValueError(f"keep_best takes a whole number above 0, not {self.best!r}.")
        for name, value in (("keep_every", self.every), ("keep_best", self.best)):
            if value is not None and self.last < 0:
                raise ValueError(f"{name} needs save_num_checkpoints_to_keep, without which all checkpoints are kept.")
        if self.best is None and (self.metric or self.mode):
            raise ValueError("keep_best is missing: best_metric and best_mode do nothing without it.")
        if self.best is not None and (not isinstance(self.metric, str) or self.mode not in ("min", "max")):
            raise ValueError(
                'keep_best needs a best_metric such as "eval/CrossEntropy", and a best_mode of "min" or "max".'
            )

    @property
    def period(self) -> Span | None:
        """``every``, if it is a time."""
        text = training_time(self.every) if isinstance(self.every, str) else None
        match = re.fullmatch(r"([1-9]\d*)(ep|ba|sp|tok)", text or "")
        return None if match is None else Span(int(match[1]), match[2])

    def for_good(self, history: Sequence[int], facts: Callable[[int], Facts]) -> list[int]:
        """Return the numbers in ``history`` that ``every`` keeps, oldest first."""
        if (period := self.period) is None:
            return [number for number in history if isinstance(self.every, int) and not number % self.every]
        # A step can have several checkpoints, such as one before its evaluation and one after.
        newest = {milestone(facts(number), period): number for number in history}
        return sorted(number for reached, number in newest.items() if reached is not None)

    def best_of(self, history: Sequence[int], facts: Callable[[int], Facts]) -> list[int]:
        """Return the numbers in ``history`` that ``best`` keeps."""
        if not (self.best and self.metric):
            return []
        sign = 1 if self.mode == "min" else -1
        scores = ((sign * facts(number).scores.get(self.metric, math.nan), number) for number in history)
        ranked = sorted((score, number) for score, number in scores if not math.isnan(score))
        return [number for _, number in ranked[: self.best]]


def milestone(facts: Facts, period: Span) -> int | None:
    """Which multiple of ``period`` the last step has reached, or None if it has reached no new one."""
    reached = facts.now.count(period.unit) // period.value
    return reached if reached > facts.before.count(period.unit) // period.value else None


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
