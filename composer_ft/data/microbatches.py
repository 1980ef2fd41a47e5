"""Cut a global batch into microbatches that do not depend on the number of ranks, and deal them out."""

from typing import Any, NamedTuple


class Cut(NamedTuple):
    """How a ``ResumableLoader`` is to cut its batches."""

    size: int
    """The samples of a microbatch. A batch's last one may have fewer."""
    reads_all: bool
    """Whether each rank reads the whole global batch, and not only its own microbatches."""


class Microbatches(NamedTuple):
    """What one rank has read of a global batch."""

    parts: list[Any]
    """Each is collated by itself, as a ``collate_fn`` may pad its samples to the longest."""
    together: Any
    """The same samples as one batch, for hooks to look at. None if there is only one part."""
    total: int
    """The number of microbatches in the global batch."""


def dealt_to(rank: int, ranks: int, total: int) -> range:
    """The indices of a rank's microbatches. Rank 0 always has the first, and no rank has more than it."""
    return range(-(-rank * total // ranks), -(-(rank + 1) * total // ranks))


def positions_to_read(batch: range, cut: Cut, rank: int, ranks: int) -> range:
    """A rank's part of a global batch. One without a microbatch of its own reads the last, to go through the step."""
    if cut.reads_all:
        return batch
    total = count_in(batch, cut)
    run = dealt_to(rank, ranks, total) or range(total - 1, total)
    return batch[run.start * cut.size : run.stop * cut.size]


def count_in(batch: range, cut: Cut) -> int:
    return -(-len(batch) // cut.size)
