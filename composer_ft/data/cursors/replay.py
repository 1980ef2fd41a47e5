"""Resume a loader by opening its epoch again, from the RNG state that the epoch began with."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeGuard

from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from composer_ft.data.cursors.base import Cursor, EpochDiffers, skip_batches
from composer_ft.data.fingerprint import fingerprint
from composer_ft.data.identity import dataset_of, sampler_of
from composer_ft.data.implicit_state import ImplicitState, generators_in
from composer_ft.data.libraries import starts_each_epoch_afresh
from composer_ft.ledger.config_diff import same_fingerprint
from composer_ft.torch_utils import rng
from composer_ft.torch_utils.internals.loaders import has_live_workers, replace_indices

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
    """Reads the epoch again up to the position. That works for any stateless loader."""

    tier = "replay: a restart reads the epoch again up to the checkpoint, which composer_ft.data.ResumableLoader avoids"
    kind = "replay"

    def __init__(self, loader: Iterable[Any], implicit: ImplicitState) -> None:
        super().__init__(loader)
        self._implicit = implicit
        self._workers = getattr(loader, "num_workers", None)
        self._verifies = False
        self._epoch_began_with: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._first: float | None = None
        """The fingerprint of the epoch's first item."""

    @property
    def knows_its_epoch(self) -> bool:
        return self._epoch_began_with is not None

    def exactness_warnings(self) -> list[str]:
        loader = self.loader
        warnings = []
        if isinstance(loader, DataLoader) and loader.persistent_workers:
            warnings.append(
                "persistent workers carry their RNG state from epoch to epoch, so random augmentation will "
                "differ: use composer_ft.data.ResumableLoader, or set persistent_workers=False"
            )
        parts = [dataset_of(loader), sampler_of(loader) if isinstance(loader, DataLoader) else None]
        warnings += [
            f"the state_dict of {type(part).__name__} is not saved in this loader: use the loader that its library "
            "provides, or torchdata's StatefulDataLoader"
            for part in parts
            if hasattr(part, "state_dict") and not starts_each_epoch_afresh(loader)
        ]
        return warnings

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_began_with": self._epoch_began_with, "first": self._first, "workers": self._workers}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._epoch_began_with = state["epoch_began_with"]
        self._verifies = verify
        # With another number of workers the augmentation has other seeds, so the first batch may differ.
        self._first = state["first"] if verify and state["workers"] == self._workers else None

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        start_persistent_workers(self.loader)
        if position == 0:
            self._note_epoch_start()
            return self._begin(0)
        with rng.preserved(), self._implicit.preserved():
            if self._epoch_began_with is None:
                self._note_epoch_start()
            else:
                rng.set_global_state(self._epoch_began_with[0])
                self._implicit.set_state(self._epoch_began_with[1])
            return self._begin(position)

    def _begin(self, position: int) -> Iterator[Any]:
        loader = self.loader
        batches = iter(loader) if _draws_only_at_first(loader) else rng.with_own_rng_state(loader.__iter__)
        batches = self._watched(batches)
        if position:
            self._check_length(skip_batches(batches, position), position)
        return batches

    def _note_epoch_start(self) -> None:
        self._epoch_began_with = rng.global_state(), self._implicit.copy_of_state()
        self._first = None

    def _watched(self, items: Iterator[Any]) -> Iterator[Any]:
        return chain(map(self._check_first, islice(items, 1)), items)

    def _check_first(self, item: Any) -> Any:
        """Note the fingerprint of the epoch's first item, or compare it with the one noted before."""
        now = fingerprint(item)
        differs = self._first is not None and (now is None or not same_fingerprint(self._first, now))
        if differs and not self.exactness_warnings():
            raise EpochDiffers("its first batch is not the one that was trained on")
        self._first = now
        return item

    def _check_length(self, found: int, position: int) -> None:
        if found < position and self._verifies:
            raise EpochDiffers(f"it ends after {found:,} batches")


class IndexCursor(ReplayCursor):
    """For a map-style ``DataLoader`` without workers: draws the indices again, but reads no sample."""

    tier = "seek: a restart skips by index, and reads nothing again"

    def _begin(self, position: int) -> Iterator[Any]:
        def skipped(indices: Iterator[Any]) -> Iterator[Any]:
            shares_rng = _draws_only_at_first(self.loader)
            watched = self._watched(indices if shares_rng else rng.with_own_rng_state(lambda: indices))
            self._check_length(sum(1 for _ in islice(watched, position)), position)
            return watched

        batches: Iterator[Any] = iter(self.loader)
        replace_indices(batches, skipped)
        return batches


class IteratorCursor(Cursor):
    """For a generator or another iterator, which keeps its own position. Only a new process has to skip ahead."""

    tier = "replay: a restart reads the iterator again up to the checkpoint"
    kind = "iterator"

    def __init__(self, loader: Iterable[Any], taken: Counter[Any]) -> None:
        """``taken`` counts the batches that this process has taken from each iterator, over all fits."""
        super().__init__(loader)
        self._used = 0
        self._taken = taken

    @property
    def goes_on_across_epochs(self) -> bool:
        return self._used > 0

    def exactness_warnings(self) -> list[str]:
        return ["an iterator's randomness cannot be repeated: pass a loader whose __iter__ returns a new iterator"]

    def state_dict(self) -> dict[str, Any]:
        return {"used": self._used}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._used = state["used"]

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        self._used = max(self._used, position)
        if (behind := self._used - self._taken[self.loader]) > 0:
            with rng.preserved():
                self._taken[self.loader] += skip_batches(self.loader, behind)
        for batch in self.loader:
            self._used = self._taken[self.loader] = self._taken[self.loader] + 1
            yield batch


def _draws_only_at_first(loader: Iterable[Any]) -> bool:
    """Whether the order is settled at the epoch's start, so that the loader can share the model's RNG."""
    if not is_plain(loader):
        return isinstance(loader, list | tuple)
    if isinstance(loader.dataset, IterableDataset):
        return loader.num_workers > 0
    plain_batches = loader.batch_sampler is None or type(loader.batch_sampler) is torch_data.BatchSampler
    return plain_batches and type(sampler_of(loader)) in _SAMPLERS_THAT_DRAW_ONCE


def is_plain(loader: Any) -> TypeGuard[DataLoader[Any]]:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def start_persistent_workers(loader: Iterable[Any]) -> None:
    """Start them without a trace in the RNG state: they draw a seed once per process, which would shift a resume."""
    if is_plain(loader) and loader.persistent_workers and not has_live_workers(loader):
        with rng.preserved(generators_in(loader).values()):
            iter(loader)
