"""A ``DataLoader`` that can start at any batch."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from composer_ft.data.microbatches import Cut, Microbatches, count_in, positions_to_read
from composer_ft.data.mixture import Mixture, map_style_length
from composer_ft.data.order import derive, epoch_order, mix, permuted
from composer_ft.data.own_generators import OwnGenerators
from composer_ft.data.workers import inner_loader
from composer_ft.torch_utils import rng
from composer_ft.torch_utils.distributed import global_rank, world_size
from composer_ft.torch_utils.internals.loaders import stop_workers

_REFUSED_OPTIONS = ("batch_size", "sampler", "batch_sampler", "generator", "in_order")


class _Share(NamedTuple):
    """One rank's part of a global batch. This is all that a worker is sent."""

    epoch: int
    positions: range
    earlier: Sequence[int]
    microbatches: tuple[int, int] | None
    """Their size, and their number in the global batch. None for a share that is one batch."""


class ResumableLoader(DataLoader[Any]):
    """Loads a map-style dataset so that each global batch is a pure function of seed, epoch and position.

    That holds for any number of ranks and workers, and for what ``__getitem__`` draws from the global RNGs of Python,
    NumPy and torch. So a resume reads nothing again. It needs no ``DistributedSampler``.

    Args:
        dataset: A map-style dataset, or a ``Mixture``.
        global_batch_size: The samples of one step, over all ranks.
        shuffle: Whether to shuffle each epoch. A ``Mixture`` has its own order.
        seed: Decides the order, and the randomness in ``__getitem__`` and ``collate_fn``.
        drop_last: Whether to leave out an epoch's last global batch if it is short.
        **options: The other options of ``DataLoader``, such as ``num_workers``, ``collate_fn`` and ``pin_memory``.

    Example:
        >>> loader = ResumableLoader(dataset, global_batch_size=256, shuffle=True, seed=17, num_workers=8)
        >>> trainer.fit(train_dataloader=loader, duration="2ep")
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        **options: Any,
    ) -> None:
        if taken := [name for name in _REFUSED_OPTIONS if name in options]:
            raise TypeError(
                f"ResumableLoader takes no {taken[0]}: global_batch_size, shuffle and seed decide the batches."
            )
        map_style_length(dataset, "ResumableLoader's dataset")
        self.global_batch_size = operator.index(global_batch_size)
        if self.global_batch_size < (ranks := world_size()):
            raise ValueError(
                f"global_batch_size must be at least the number of ranks ({ranks}), not {global_batch_size}."
            )
        self._layout = _Layout(dataset, self.global_batch_size, shuffle, operator.index(seed), drop_last)
        largest_share = -(-self.global_batch_size // ranks)
        super().__init__(dataset, largest_share, sampler=self._layout, drop_last=drop_last, **options)
        self._inner: DataLoader[Any] | None = None
        self._batch = 0
        """The batches of this epoch that have been handed out."""
        self._starts_at: int | None = 0
        """Where the next iteration begins. None stands for the next epoch."""

    def __len__(self) -> int:
        return self._layout.batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Without this, each iteration takes the one after the last.

        Args:
            epoch: Its number, from 0. It decides the order and the seeds of the samples.
        """
        self._layout.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch handed out, for loops of your own. It is the same on every rank."""
        return {"epoch": self._layout.epoch, "sample": self._batch * self.global_batch_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Begin the next iteration at a saved position, or with the next epoch if that one was over.

        Example:
            >>> position = loader.state_dict()
            >>> loader.load_state_dict(position)

        Args:
            state: What ``state_dict`` has returned, on any number of ranks.
        """
        batch = state["sample"] // self.global_batch_size
        self._layout.begin(state["epoch"])
        self._batch = batch
        self._starts_at = batch if batch < len(self) else None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._iterate(None)

    def _iterate(self, cut: Cut | None) -> Iterator[Any]:
        layout = self._layout
        epoch = layout.epoch + (self._starts_at is None) if layout.chosen is None else layout.chosen
        first = self._starts_at if self._starts_at is not None and epoch == layout.epoch else 0
        if isinstance(self.dataset, Mixture):
            return self._read(epoch, first, cut, epoch * layout.start_of(len(self)), [0] * len(self.dataset.report()))
        return self._read(epoch, first, cut)

    def _read(
        self, epoch: int, first: int, cut: Cut | None, origin: int = 0, earlier: Sequence[int] = ()
    ) -> Iterator[Any]:
        """Iterate from batch ``first``. With a ``cut``, each batch comes as ``Microbatches``.

        For a mixture, the epoch begins at ``origin`` of its endless stream.
        """

        def share_of(batch: int) -> _Share:
            if cut is None:
                return _Share(epoch, layout.share(batch, origin), earlier, None)
            whole = range(origin + layout.start_of(batch), origin + layout.start_of(batch + 1))
            positions = positions_to_read(whole, cut, layout.rank, layout.num_replicas)
            return _Share(epoch, positions, earlier, (cut.size, count_in(whole, cut)))

        layout = self._layout
        layout.begin(epoch)
        self._batch = first
        self._starts_at = None
        if self._inner is None or not self.persistent_workers:
            reader = _Reader(self.dataset, self.collate_fn, layout.shuffle, layout.seed)
            options = {"sampler": _Shares(), "persistent_workers": self.persistent_workers}
            self._inner = inner_loader(self, reader, torch.Generator(), **options)
        inner: Any = self._inner
        inner.generator.manual_seed(derive("workers", layout.seed, epoch))
        inner.sampler.refill(map(share_of, range(first, len(self))))
        return self._counted(iter(inner), origin, earlier)

    def _counted(self, batches: Iterator[Any], origin: int, earlier: Sequence[int]) -> Iterator[Any]:
        for batch in batches:
            self._batch += 1
            if isinstance(self.dataset, Mixture):
                self.dataset._set_progress(earlier, origin + self._layout.start_of(self._batch))
            yield batch

    def _stop_workers(self) -> None:
        if self._inner is not None:
            stop_workers(self._inner)


class _Layout(DistributedSampler[int]):
    """Which positions of an epoch fall to this rank. Composer insists on this base class, and tells it the epoch.

    A checkpoint holds its ``epoch`` under ``loader._layout:_Layout``, so these names are part of the storage format.
    """

    def __init__(self, dataset: Any, global_batch_size: int, shuffle: bool, seed: int, drop_last: bool) -> None:
        super().__init__(dataset, world_size(), global_rank(), shuffle, seed, drop_last)
        self.size = global_batch_size
        self.samples = len(dataset)
        self.chosen: int | None = None
        """The next iteration's epoch, if ``set_epoch`` has chosen one."""
        whole, rest = divmod(self.samples, self.size)
        self.batches = whole + bool(rest and not drop_last)
        self.num_samples = whole * len(self.share(0)) + (len(self.share(whole)) if self.batches > whole else 0)
        # From this, Composer's evaluation knows how many of the last ranks hold only padding.
        self.total_size = self.samples + (max(self.num_replicas - rest, 0) if self.batches > whole else 0)

    def set_epoch(self, epoch: int) -> None:
        self.chosen = operator.index(epoch)

    def begin(self, epoch: int) -> None:
        self.epoch = epoch
        self.chosen = None

    def start_of(self, batch: int) -> int:
        return min(batch * self.size, self.samples)

    def is_padding(self, batch: int) -> bool:
        """Whether the batch has no sample left for this rank, which still has to take part in the step."""
        return self.start_of(batch + 1) - self.start_of(batch) <= self.rank

    def share(self, batch: int, origin: int = 0) -> range:
        start = self.start_of(batch)
        size, extra = divmod(self.start_of(batch + 1) - start, self.num_replicas)
        if self.is_padding(batch):
            return range(origin + start, origin + start + 1)
        start += origin + self.rank * size + min(self.rank, extra)
        return range(start, start + size + (self.rank < extra))

    def __iter__(self) -> Iterator[int]:
        """This rank's indices in the dataset, for code that reads a loader's sampler."""
        epoch = self.epoch if self.chosen is None else self.chosen
        shuffle = self.shuffle and not isinstance(self.dataset, Mixture)
        positions = (position for batch in range(self.batches) for position in self.share(batch))
        return _indices(positions, self.samples, shuffle, self.seed, epoch)


def _indices(positions: Iterable[int], length: int, shuffle: bool, seed: int, epoch: int) -> Iterator[int]:
    key = epoch_order(seed, epoch)
    return (permuted(position, length, key) if shuffle else position for position in positions)


class _Shares:
    """The inner loader's sampler. It is refilled for each epoch, as persistent workers keep that loader alive."""

    def refill(self, shares: Iterator[_Share]) -> None:
        self._shares = shares

    def __iter__(self) -> Iterator[_Share]:
        return self._shares


class _Reader(torch.utils.data.Dataset[Any]):
    """Reads and collates a share, with the global RNGs seeded for each sample."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], shuffle: bool, seed: int) -> None:
        self.dataset = dataset
        self.collate = collate
        self.shuffle = shuffle
        self.seed = seed
        self.length = len(dataset)
        self._generators: dict[int, OwnGenerators] = {}
        """By the id of a dataset or of ``collate``."""

    def __getitem__(self, share: _Share) -> Any:
        # Find all samples first: between reads, this arithmetic would run on cold caches.
        picks = self._picks(share)
        with rng.preserved() if get_worker_info() is None else contextlib.nullcontext():
            if share.microbatches is not None:
                return self._microbatches(picks, *share.microbatches)
            samples = []
            for dataset, index, key in picks:
                rng.seed_cpu_generators(key)
                samples.append(dataset[index])
            rng.seed_cpu_generators(derive("collate", picks[0][2]))
            return self.collate(samples)

    def _microbatches(self, picks: list[tuple[Any, int, int]], size: int, total: int) -> Microbatches:
        samples = [self._seeded(dataset, partial(dataset.__getitem__, index), key) for dataset, index, key in picks]

        def collated(start: int, stop: int) -> Any:
            def collate() -> Any:
                # Copies, as a collate_fn may take its samples apart.
                return self.collate(list(map(copy.copy, samples[start:stop])))

            return self._seeded(self.collate, collate, derive("collate", picks[start][2]))

        together = collated(0, len(samples)) if len(samples) > size else None
        return Microbatches([collated(start, start + size) for start in range(0, len(samples), size)], together, total)

    def _seeded(self, holder: Any, work: Callable[[], Any], key: int) -> Any:
        if id(holder) not in self._generators:
            self._generators[id(holder)] = OwnGenerators(holder)
        return self._generators[id(holder)].call(work, key)

    def _picks(self, share: _Share) -> list[tuple[Any, int, int]]:
        """Each sample's dataset and index, and the key of its randomness."""
        if isinstance(self.dataset, Mixture):
            return [self.dataset._pick(position, self.seed, share.earlier) for position in share.positions]
        indices = _indices(share.positions, self.length, self.shuffle, self.seed, share.epoch)
        key = derive("sample", self.seed, share.epoch)
        return [(self.dataset, index, mix(place, key)) for place, index in zip(share.positions, indices, strict=True)]
