"""Find what a rank has left of its stream when another's has ended, as Composer then ends the pass on all."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from composer_ft.utils import liveness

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

    def count_the_rest(self) -> str:
        """This reads on, and so moves a stream's own state."""
        count = 1 + sum(liveness.tick() for _ in islice(self._batches, _MOST_BATCHES_TO_COUNT))
        return "1 batch" if count == 1 else f"{count}{' or more' * (count > _MOST_BATCHES_TO_COUNT)} batches"
