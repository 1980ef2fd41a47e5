"""Say what a rank has left of its stream when another's has ended, as Composer then ends the pass on all."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from composer_ft.utils import liveness
from composer_ft.utils.logging import log_info

_MOST_BATCHES_TO_COUNT = 100


class SharedEnd:
    """One rank's batches of one pass over a stream. ``length`` is the most that Composer asks for."""

    def __init__(self, batches: Iterator[Any], length: int | None) -> None:
        self._batches = batches
        self._length = length
        self._asked = 0
        self._has_ended = False

    def __iter__(self) -> "SharedEnd":
        return self

    def __next__(self) -> Any:
        self._asked += 1
        self._has_ended = True  # Unless there is a batch.
        batch = next(self._batches)
        self._has_ended = False
        return batch

    @property
    def was_cut(self) -> bool:
        """Once the pass has ended on any rank, whether Composer has dropped a batch that this one has given."""
        return not self._has_ended and self._asked != self._length

    def report(self, label: str | None, may_read_on: bool) -> None:
        """Without ``may_read_on`` nothing is counted, as reading would move a stream's own state."""
        left = "the rest"
        if may_read_on:
            count = 1 + sum(liveness.tick() for _ in islice(self._batches, _MOST_BATCHES_TO_COUNT))
            left = f"{count}{' or more' * (count > _MOST_BATCHES_TO_COUNT)} batches"
        log_info(
            f"Another rank's share of {label} has ended, so this rank leaves out {left} of its own.", any_rank=True
        )
