"""Which checkpoints to keep. It goes by the folder alone, so it holds across restarts, and it needs no torch."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    last: int = -1
    """How many of the newest to keep, beside those that the other rules protect. Negative keeps all."""
    every: int | None = None
    """Keep for good each checkpoint whose number is a multiple of this."""
    best: int | None = None
    """How many to keep by their ``metric``."""
    metric: str | None = None
    """An evaluator's label and a metric's name, with a slash between them."""
    mode: str | None = None

    def __post_init__(self) -> None:
        if self.last == 0:
            raise ValueError("save_num_checkpoints_to_keep=0 would leave nothing to resume from. Keep 1 or more.")
        for name, count in (("keep_every", self.every), ("keep_best", self.best)):
            if count is not None and (type(count) is not int or count < 1):
                raise ValueError(f"{name} takes a whole number above 0, not {count!r}.")
            if count is not None and self.last < 0:
                raise ValueError(f"{name} needs save_num_checkpoints_to_keep, without which all checkpoints are kept.")
        if self.best is None and (self.metric or self.mode):
            raise ValueError("keep_best is missing: best_metric and best_mode do nothing without it.")
        if self.best is not None and (not isinstance(self.metric, str) or self.mode not in ("min", "max")):
            raise ValueError(
                'keep_best needs a best_metric such as "eval/CrossEntropy", and a best_mode of "min" or "max".'
            )

    def expired(
        self, history: Sequence[int], protected: Collection[int], scores_of: Callable[[int], Mapping[str, float]]
    ) -> list[int]:
        """The checkpoints to delete."""
        if self.last < 0:
            return []
        kept = {*protected, *(number for number in history if self.every and not number % self.every)}
        if self.best and self.metric:
            sign = 1 if self.mode == "min" else -1
            scores = ((sign * scores_of(number).get(self.metric, math.nan), number) for number in history)
            kept.update(number for _, number in sorted(each for each in scores if not math.isnan(each[0]))[: self.best])
        return [number for number in history if number not in kept][: -self.last]
