"""Resume any loader by reading its epoch again, from the random state that the epoch began with."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from composer_ft import _composer
from composer_ft.changes import same_fingerprint
from composer_ft.data import randomness
from composer_ft.data.identity import dataset_of, fingerprint, sampler_of

_SAMPLERS_THAT_DRAW_ONCE = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
    list,
    range,
)


class EpochDiffers(Exception):
    """Read again, the epoch did not give what it gave before."""


class ReplayCursor:
    """Where a loader stands in its epoch."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.generators = randomness.generators_in(loader)
        self.check_first_batch = False
        self._epoch_began_with: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._first_batch: float | None = None
        self._workers = getattr(loader, "num_workers", None)

    def doubts(self) -> list[str]:
        """Why a resume of this loader may not be exact, each with its cure."""
        loader, doubts = self.loader, []
        if isinstance(loader, Iterator):
            doubts.append("the training data is an iterator, which cannot be read again: pass a loader or dataset")
        if _keeps_workers(loader):
            doubts.append(
                "persistent workers carry their random state from epoch to epoch, so random augmentation will "
                "differ: set persistent_workers=False"
            )
        if isinstance(loader, DataLoader) and loader.num_workers and not loader.in_order:
            doubts.append("with in_order=False the order of batches depends on timing: set in_order=True")
        if hasattr(loader, "state_dict") or hasattr(dataset_of(loader), "state_dict"):
            doubts.append("the data's own state_dict is not saved: use data that depends only on the random state")
        return doubts

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_began_with": self._epoch_began_with, "first_batch": self._first_batch, "workers": self._workers}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        """``verify`` says that the loader is meant to yield the same as when ``state`` was taken."""
        self.check_first_batch = verify
        self._epoch_began_with = state["epoch_began_with"]
        # Other workers augment with other seeds.
        self._first_batch = state["first_batch"] if verify and state["workers"] == self._workers else None

    def open(self, position: int) -> Iterator[Any]:
        """Iterate the epoch from batch ``position``, leaving all random streams as if it had been read until now."""
        start_persistent_workers(self.loader)
        if position == 0:
            self._note_epoch_start()
            return self._noting_first_batch(self._iterate())

        with randomness.preserved(self.generators):
            if self._epoch_began_with is None:
                self._note_epoch_start()
            else:
                randomness.set_global_state(self._epoch_began_with[0])
                randomness.set_generator_states(self.generators, self._epoch_began_with[1])
            batches = self._iterate()
            read = 0
            for read, batch in enumerate(islice(batches, position), start=1):
                if read == 1:
                    self._compare_first_batch(batch)
            if read < position and self.check_first_batch:
                raise EpochDiffers(f"it ends after {read:,} batches")
        return batches

    def _note_epoch_start(self) -> None:
        self._epoch_began_with = randomness.global_state(), randomness.generator_states(self.generators)
        self._first_batch = None

    def _noting_first_batch(self, batches: Iterator[Any]) -> Iterator[Any]:
        def first() -> Iterator[Any]:
            for batch in islice(batches, 1):
                self._first_batch = fingerprint(batch)
                yield batch

        return chain(first(), batches)

    def _compare_first_batch(self, batch: Any) -> None:
        before, now = self._first_batch, fingerprint(batch)
        comparable = self.check_first_batch and before is not None and not self.doubts()
        if comparable and (before is None or now is None or not same_fingerprint(before, now)):
            raise EpochDiffers("its first batch is not the one that was trained on")
        self._first_batch = now

    def _iterate(self) -> Iterator[Any]:
        if _draws_nothing_that_lasts(self.loader):
            return iter(self.loader)
        # A shuffle buffer draws between the model's steps and remembers what it drew.
        # That can only be done again if the model's draws stay out of its stream.
        seed = int(torch.randint(2**62, ()))
        with randomness.preserved({}):
            randomness.seed_cpu_streams(seed)
            batches = iter(self.loader)
            streams = randomness.global_state()
        return _with_own_streams(batches, streams)


def _with_own_streams(batches: Iterator[Any], streams: dict[str, Any]) -> Iterator[Any]:
    while True:
        with randomness.preserved({}):
            randomness.set_global_state(streams)
            fetched = list(islice(batches, 1))
            streams = randomness.global_state()
        if not fetched:
            return
        yield fetched.pop()


def _draws_nothing_that_lasts(loader: Iterable[Any]) -> bool:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return isinstance(loader, list | tuple)
    if isinstance(loader.dataset, IterableDataset):
        return loader.num_workers > 0
    plain_batches = loader.batch_sampler is None or type(loader.batch_sampler) is torch_data.BatchSampler
    return plain_batches and type(sampler_of(loader)) in _SAMPLERS_THAT_DRAW_ONCE


def _keeps_workers(loader: Iterable[Any]) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers


def start_persistent_workers(loader: Iterable[Any]) -> None:
    """Starting them draws a seed, but only once in a process. That draw must not shift a resumed run's stream."""
    if isinstance(loader, DataLoader) and loader.persistent_workers and not _composer.has_live_workers(loader):
        with randomness.preserved(randomness.generators_in(loader)):
            iter(loader)
