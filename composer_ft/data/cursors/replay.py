"""Resume a loader by opening its epoch again, from the random state that the epoch began with."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeGuard

from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from composer_ft import _composer
from composer_ft.changes import same_fingerprint
from composer_ft.data import held, randomness
from composer_ft.data.cursor import Cursor, EpochDiffers, read_and_drop
from composer_ft.data.fingerprint import fingerprint
from composer_ft.data.identity import dataset_of, sampler_of
from composer_ft.data.libraries import starts_each_epoch_afresh

_SAMPLERS_THAT_DRAW_ONCE = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
    list,
    range,
)


class ReplayCursor(Cursor):
    """Reads the epoch again up to the position. That works for any loader without a memory."""

    tier = "replay: a restart reads the epoch again up to the checkpoint, which composer_ft.data.ResumableLoader avoids"
    kind = "replay"

    def __init__(self, loader: Iterable[Any]) -> None:
        super().__init__(loader)
        self._held = held.held_by_loader(loader)
        self._workers = getattr(loader, "num_workers", None)
        self._verifies = False
        self._epoch_began_with: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._first: float | None = None
        """The fingerprint of the epoch's first item."""

    @property
    def knows_its_epoch(self) -> bool:
        return self._epoch_began_with is not None

    def doubts(self) -> list[str]:
        loader, doubts = self.loader, []
        if isinstance(loader, DataLoader) and loader.persistent_workers:
            doubts.append(
                "persistent workers carry their random state from epoch to epoch, so random augmentation will "
                "differ: use composer_ft.data.ResumableLoader, or set persistent_workers=False"
            )
        parts = [dataset_of(loader), sampler_of(loader) if isinstance(loader, DataLoader) else None]
        doubts += [
            f"the state_dict of {type(part).__name__} is not saved in this loader: use the loader that its library "
            "provides, or torchdata's StatefulDataLoader"
            for part in parts
            if hasattr(part, "state_dict") and not starts_each_epoch_afresh(loader)
        ]
        return doubts

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_began_with": self._epoch_began_with, "first": self._first, "workers": self._workers}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._epoch_began_with, self._verifies = state["epoch_began_with"], verify
        # Other workers augment with other seeds.
        self._first = state["first"] if verify and state["workers"] == self._workers else None

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        start_persistent_workers(self.loader)
        if position == 0:
            self._note_epoch_start()
            return self._begin(0)
        with randomness.preserved(self._held):
            if self._epoch_began_with is None:
                self._note_epoch_start()
            else:
                randomness.set_global_state(self._epoch_began_with[0])
                held.set_states(self._held, self._epoch_began_with[1])
            return self._begin(position)

    def _begin(self, position: int) -> Iterator[Any]:
        loader = self.loader
        batches = iter(loader) if _draws_only_at_first(loader) else randomness.with_own_streams(loader.__iter__)
        batches = self._watched(batches)
        if position:
            self._drop(read_and_drop(batches, position), position)
        return batches

    def _note_epoch_start(self) -> None:
        self._epoch_began_with = randomness.global_state(), held.states_of(self._held)
        self._first = None

    def _watched(self, items: Iterator[Any]) -> Iterator[Any]:
        """Note the first item's fingerprint, or compare it with the one noted before."""

        def first() -> Iterator[Any]:
            for item in islice(items, 1):
                before, now = self._first, fingerprint(item)
                if before is not None and not self.doubts() and (now is None or not same_fingerprint(before, now)):
                    raise EpochDiffers("its first batch is not the one that was trained on")
                self._first = now
                yield item

        return chain(first(), items)

    def _drop(self, items: Iterator[Any], position: int) -> None:
        if (found := sum(1 for _ in items)) < position and self._verifies:
            raise EpochDiffers(f"it ends after {found:,} batches")


class IndexCursor(ReplayCursor):
    """For a map-style ``DataLoader`` without workers: draws the indices again, but reads no sample."""

    tier = "seek: a restart skips by index, and reads nothing again"

    def _begin(self, position: int) -> Iterator[Any]:
        def skipped(indices: Iterator[Any]) -> Iterator[Any]:
            shares_streams = _draws_only_at_first(self.loader)
            watched = self._watched(indices if shares_streams else randomness.with_own_streams(lambda: indices))
            self._drop(islice(watched, position), position)
            return watched

        batches: Iterator[Any] = iter(self.loader)
        _composer.replace_indices(batches, skipped)
        return batches


class IteratorCursor(Cursor):
    """For a generator or another iterator, which goes on by itself and which only a new process has to wind on."""

    tier = "replay: a restart reads the iterator again up to the checkpoint"
    kind = "iterator"

    def __init__(self, loader: Iterable[Any], taken: Counter[Any]) -> None:
        """``taken`` counts the batches that this process has taken from each iterator, over all fits."""
        super().__init__(loader)
        self._used = 0
        self._taken = taken

    def doubts(self) -> list[str]:
        return ["an iterator's randomness cannot be repeated: pass a loader that can be iterated again"]

    def state_dict(self) -> dict[str, Any]:
        return {"used": self._used}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._used = state["used"]

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        self._used = max(self._used, position)
        if (behind := self._used - self._taken[self.loader]) > 0:
            with randomness.preserved():
                self._taken[self.loader] += sum(1 for _ in read_and_drop(self.loader, behind))
        for batch in self.loader:
            self._used = self._taken[self.loader] = self._taken[self.loader] + 1
            yield batch


def _draws_only_at_first(loader: Iterable[Any]) -> bool:
    """Whether the order is settled at the epoch's start, so that the loader can share the model's streams."""
    if not is_plain(loader):
        return isinstance(loader, list | tuple)
    if isinstance(loader.dataset, IterableDataset):
        return loader.num_workers > 0
    plain_batches = loader.batch_sampler is None or type(loader.batch_sampler) is torch_data.BatchSampler
    return plain_batches and type(sampler_of(loader)) in _SAMPLERS_THAT_DRAW_ONCE


def is_plain(loader: Any) -> TypeGuard[DataLoader[Any]]:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def start_persistent_workers(loader: Iterable[Any]) -> None:
    """Starting them draws a seed, but only once in a process. That draw must not shift a resumed run's stream."""
    if is_plain(loader) and loader.persistent_workers and not _composer.has_live_workers(loader):
        with randomness.preserved(held.held_by_loader(loader)):
            iter(loader)
