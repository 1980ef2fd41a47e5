"""Give Composer this rank's microbatches, and know the place of each in the global batch."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from composer.core import DataSpec

from composer_ft.composer_adapter.internals.steps import counting_nothing_in, has_batch_transforms
from composer_ft.data.microbatches import Cut, Microbatches, dealt_to
from composer_ft.torch_utils.equality import cheap_digest
from composer_ft.torch_utils.internals.state import version_of
from composer_ft.utils import patching
from composer_ft.utils.coordinator import Coordinator

_DEPTH = 6


class Dealer:
    """Follows one loader's batches. Without a ``cut``, that is no ``ResumableLoader``, and each rank's batch is a leaf.

    Args:
        spec: The loader's.
        cut: How the loader cuts its batches.
        coordinator: The ranks.
        on_changed_batch: Called if a hook has changed a batch of which this rank has only a part.
    """

    def __init__(
        self, spec: DataSpec, cut: Cut | None, coordinator: Coordinator, on_changed_batch: Callable[[], None]
    ) -> None:
        self.cut = cut
        self.total = coordinator.size
        """The number of leaves that the step's sums have, over all ranks."""
        self.leaves: list[int | None] = []
        """For each microbatch of this rank, its leaf. None marks one that counts for nothing."""
        self._counted: list[Any] = []
        self._idle: list[Any] = []
        self._spec = spec
        self._split = spec.split_batch
        self._rank = coordinator.rank
        self._ranks = coordinator.size
        self._on_changed_batch = on_changed_batch
        self._read: Microbatches | None = None
        self._as_read: Any = None
        self._unsplit: Any = None
        """The batch, if its microbatches were collated by themselves, and so do not follow an edit of it."""

    @property
    def runs(self) -> list[range]:
        """Each rank's leaves."""
        return [dealt_to(rank, self._ranks, self.total) for rank in range(self._ranks)]

    @property
    def first_part(self) -> Any:
        """The first microbatch that this rank has read, or None. Rank 0's is the same on any number of ranks."""
        return None if self._read is None else self._read.parts[0]

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Give one batch for each step, as Composer's loop and the hooks expect."""
        if self.cut is None:
            return batches
        return map(self._take, batches)

    def counts(self, batch: Any) -> tuple[float, int]:
        """The samples and tokens that this rank answers for. Call it before any hook has seen the ``batch``."""
        if self._read is None:
            counted = [batch]
        elif has_batch_transforms(self._spec):
            counted = [] if self._rank else [batch]
        else:
            counted = self._own(self._read.parts, self._read.total)
        return counts_of(self._spec, counted)

    def counts_of_the_dealt(self) -> tuple[float, int]:
        """The samples and tokens in this rank's microbatches."""
        return counts_of(self._spec, self._counted)

    def check_the_batch(self) -> None:
        """Call it before the first microbatch, as hooks still run after the batch has been split."""
        if self._unsplit is not None and _marks(self._unsplit) != self._as_read:
            self._on_changed_batch()
        self._unsplit = None

    @contextlib.contextmanager
    def dealing(self, size: int | None, before_microbatch: Callable[[], None]) -> Iterator[None]:
        """Within the block, split a batch into this rank's microbatches. ``size`` takes the place of Composer's."""
        transform = self._spec.microbatch_transforms

        def transformed(microbatch: Any) -> Any:
            before_microbatch()
            return transform(microbatch)

        with (
            counting_nothing_in(self._spec, lambda batch: any(batch is idle for idle in self._idle)),
            patching.replaced(self._spec, "split_batch", lambda batch, usual: self._deal(batch, size or usual)),
            patching.replaced(self._spec, "microbatch_transforms", transformed),
        ):
            yield

    def _take(self, read: Microbatches) -> Any:
        batch = read.parts[0] if read.together is None else read.together
        self._read = read
        self._as_read = _marks(batch)
        return batch

    def _own(self, parts: list[Any], total: int) -> list[Any]:
        assert self.cut is not None
        run = dealt_to(self._rank, self._ranks, total)
        return parts[run.start : run.stop] if self.cut.reads_all else parts if run else []

    def _deal(self, batch: Any, size: int) -> list[Any]:
        read = self._read
        if read is None or self.cut is None:
            self._counted = list(self._split(batch, size))
            self.leaves = [self._rank] * len(self._counted)
            return self._counted
        is_as_read = size == self.cut.size and not has_batch_transforms(self._spec) and _marks(batch) == self._as_read
        parts = read.parts if is_as_read else list(self._split(batch, size))
        self._unsplit = batch if is_as_read else None
        if not is_as_read and not self.cut.reads_all:
            self._on_changed_batch()
        self.total = len(parts) if self.cut.reads_all else read.total
        run = dealt_to(self._rank, self._ranks, self.total)
        own = self._own(parts, self.total)
        # All ranks make equally many passes, or a hook or a layer that uses a collective would wait for ever.
        idle = max(len(dealt_to(0, self._ranks, self.total)) - len(own), 0)
        self._counted = own
        self._idle = [copy.deepcopy(parts[-1]) for _ in range(idle)]
        self.leaves = [*(run[min(place, len(run) - 1)] for place in range(len(own))), *[None] * idle]
        return [*own, *self._idle]


def counts_of(spec: DataSpec, batches: list[Any]) -> tuple[float, int]:
    """The samples and the tokens in ``batches``."""
    return sum(map(spec.get_num_samples_in_batch, batches)), sum(map(spec.get_num_tokens_in_batch, batches))


def _marks(value: Any, depth: int = _DEPTH) -> Any:
    """A value that changes when something replaces or edits a part of a batch."""
    if isinstance(value, torch.Tensor):
        return id(value), version_of(value), cheap_digest(value) if value.is_cpu and not value.is_nested else None
    if isinstance(value, np.ndarray):
        return id(value), None if value.dtype.hasobject else cheap_digest(value)
    if isinstance(value, str | bytes | int | None):
        return value
    if depth and isinstance(value, list | tuple):
        return [_marks(part, depth - 1) for part in value]
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    return [(key, _marks(part, depth - 1)) for key, part in parts.items()] if depth and parts else id(value)
