"""Resume a loader through its own ``state_dict``."""

import abc
import contextlib
import copy
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from composer_ft.data import libraries
from composer_ft.data.cursors.base import Cursor, skip_batches
from composer_ft.data.identity import dataset_of, length_of
from composer_ft.data.order import derive
from composer_ft.data.workers import WorkerSeeds
from composer_ft.torch_utils import rng
from composer_ft.torch_utils.distributed import on_any_rank
from composer_ft.torch_utils.equality import first_difference
from composer_ft.torch_utils.internals.loaders import stop_workers
from composer_ft.utils.logging import log_info, warn
from composer_ft.utils.patching import replaced


class ContinuesAcrossEpochs:
    """Marks a stream that a later fit continues from where an earlier one left it, as its order is always the same."""

    ends_on_all_ranks = False
    """Whether a rank begins its next pass at the start when another's share has ended before its own."""


class SeededCursor(Cursor):
    """Seeds the global RNGs for each batch, here and in the workers, as no loader's state holds them."""

    def __init__(self, loader: Iterable[Any]) -> None:
        super().__init__(loader)
        self._workers: int = loader.num_workers if isinstance(loader, DataLoader) else 0
        self._key: int | None = None
        self._seeds: WorkerSeeds | None = None

    @property
    def knows_its_epoch(self) -> bool:
        return self._key is not None

    @abc.abstractmethod
    def _batches(self, position: int, length: int | None) -> Iterator[Any]:
        """A generator that positions the loader and reads from it."""

    def _seeded(self, position: int, length: int | None, turns: list[int]) -> Iterator[Any]:
        if position == 0 or self._key is None:
            self._key = rng.draw_key()
        key = self._key
        batches = self._batches(position, length)
        self._seeds = WorkerSeeds(key, turns) if self._workers else None
        for index in count(position):
            with rng.preserved(), contextlib.ExitStack() as patches:
                if index == position and isinstance(self.loader, DataLoader):
                    self._prepare_workers(key, patches)
                rng.seed_cpu_generators(derive(key, "here", index))
                fetched = list(islice(batches, 1))
            if not fetched:
                return
            yield fetched.pop()

    def _prepare_workers(self, key: int, patches: contextlib.ExitStack) -> None:
        """Set the loader up for new workers, which it starts at the latest for its first batch."""
        stop_workers(self.loader)
        options = self._seeds.loader_options(self.loader) if self._seeds else {}
        options["generator"] = torch.Generator().manual_seed(derive(key, "workers"))
        for name, value in options.items():
            patches.enter_context(replaced(self.loader, name, value))


class DelegateCursor(SeededCursor):
    """For anything with ``state_dict()`` and ``load_state_dict(state)``.

    Each epoch begins by loading a state, also in a run that is never interrupted. Loaders differ in what a state
    from between epochs means to them, and this way a restart cannot differ from the first pass.
    """

    tier = "delegate: a restart gives the loader its own state_dict back"
    kind = "delegate"

    def __init__(self, loader: Iterable[Any], stateful: Any) -> None:
        super().__init__(loader)
        self._stateful = stateful
        self._unread: Any = None
        """The state before the first batch ever."""
        self._epoch_start: Any = None
        """The state from which to begin an epoch."""
        self._latest: Any = None
        self._is_live = False
        """Whether the loader has been read since ``_latest``."""
        self._is_at_edge = False
        """Whether ``_latest`` is from an epoch's end."""
        self._as_left: Any = None
        """What the idle loader last gave as its state, to notice edits such as a call of ``set_epoch``."""
        self._turns = list(range(self._workers))
        self._handed_out = 0
        self.found_its_pass_over = False
        """Whether no batch was left on this rank where the last epoch began."""

    @property
    def goes_on_across_epochs(self) -> bool:
        return self._latest is not None and isinstance(dataset_of(self.loader), ContinuesAcrossEpochs)

    @property
    def ends_on_all_ranks(self) -> bool:
        dataset = dataset_of(self.loader)
        return isinstance(dataset, ContinuesAcrossEpochs) and dataset.ends_on_all_ranks

    def begin_anew(self) -> None:
        """Leave out the rest of this pass. The next would otherwise begin with it, and end with it on all ranks."""
        states = {"epoch_start": self._unread, "latest": self._unread, "is_at_edge": True}
        self.load_state_dict(self.state_dict() | states, verify=False)

    def exactness_warnings(self) -> list[str]:
        warnings = []
        if libraries.holds_a_lossy_stream(self.loader):
            warnings.append(
                "the state_dict of this Hugging Face stream can lose rows, such as those in a shuffle buffer: give "
                "the stream straight to a DataLoader, which is then read again"
            )
        if self._workers and getattr(self._stateful, "snapshot_every_n_steps", 1) != 1:
            warnings.append("random augmentation in the workers will differ: set snapshot_every_n_steps=1")
        return warnings

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        turns = self._turns if self._seeds is None else self._seeds.turns_after(self._handed_out)
        states = {"unread": self._unread, "epoch_start": self._epoch_start, "latest": self._latest}
        return {**states, "is_at_edge": self._is_at_edge, "key": self._key, "turns": turns}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        if len(state["turns"]) != self._workers and isinstance(dataset_of(self.loader), IterableDataset):
            if isinstance(dataset_of(self.loader), ContinuesAcrossEpochs):
                warn("A stream of an earlier fit begins again and may repeat samples, as num_workers has changed.")
            return  # Each worker has a state of its own.
        self._unread = state["unread"]
        self._epoch_start = state["epoch_start"]
        self._latest = state["latest"]
        self._key = state["key"]
        self._turns = state["turns"]
        self._is_live = False
        self._seeds = None
        self._is_at_edge = state["is_at_edge"]
        if self._latest is not None and self._can_be_asked_when_idle:
            self._give_state(self._latest)
            self._as_left = self._take_state()

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        self._catch_up()
        if not position and self.goes_on_across_epochs:
            self._epoch_start = self._latest
        self._turns = self._turns if position else list(range(self._workers))
        self._handed_out = 0
        return self._seeded(position, length, self._turns)

    def close(self) -> None:
        self._catch_up()
        super().close()

    def _batches(self, position: int, length: int | None) -> Iterator[Any]:
        if self._unread is None:
            self._unread = self._epoch_start = self._take_state()
            super().close()
        batches = self._resume(position) if position else self._begin()
        for index, batch in enumerate(batches, start=position + 1):
            self._handed_out += 1
            self._is_live = True
            self._is_at_edge = False
            if index == length:
                self._end_epoch(batches, is_whole=length == length_of(self.loader))
            yield batch
        self._end_epoch(batches, is_whole=False)

    def _begin(self) -> Iterator[Any]:
        """After a state from an epoch's end, some loaders yield nothing once, and some until they get another."""
        batches = self._from_the_epochs_start()
        yield from batches or self._from(None) or self._from(self._unread) or ()

    def _from_the_epochs_start(self) -> Iterator[Any] | None:
        """If an earlier fit has left one rank no batch, all begin anew, or the others' rest would be the epoch."""
        batches = None
        try:
            batches = self._from(self._epoch_start)
        finally:  # The others wait for this rank, also if it fails.
            self.found_its_pass_over = batches is None
            is_over_on_any = self.ends_on_all_ranks and on_any_rank(self.found_its_pass_over)
        if batches is None or not is_over_on_any or first_difference(self._epoch_start, self._unread) is None:
            return batches
        log_info("Another rank has got no batch from its stream, so this one begins a new pass too.", any_rank=True)
        return self._from(self._unread)

    def _from(self, state: Any) -> Iterator[Any] | None:
        """The batches that follow a state, if there are any."""
        if state is not None:
            self._give_state(state)
        batches = iter(self._stateful)
        first = list(islice(batches, 1))
        return chain(first, batches) if first else None

    def _resume(self, position: int) -> Iterator[Any]:
        if self._latest is None:
            batches = self._begin()
            skip_batches(batches, position)
            return batches
        self._give_state(self._latest)
        return iter(self._stateful)

    def _end_epoch(self, batches: Iterator[Any], is_whole: bool) -> None:
        """Composer never asks for the batch after the last, but only that lets a loader finish its epoch."""
        state = self._take_state()
        # Each worker's short last batch can make a loader longer than it says.
        if is_whole and sum(1 for _ in islice(batches, self._workers + 1)) <= self._workers:
            state = self._take_state()
        self._epoch_start = self._latest = state
        self._is_live = False
        self._is_at_edge = True
        self._as_left = self._take_state() if self._can_be_asked_when_idle else None

    @property
    def _can_be_asked_when_idle(self) -> bool:
        """Asked for its state, a library's loader may start workers and a new epoch."""
        return not isinstance(self._stateful, DataLoader)

    def _catch_up(self) -> None:
        """Bring ``_latest`` up to date, if the loader has been read or edited since."""
        if not self._is_live and (self._as_left is None or not self._can_be_asked_when_idle):
            return
        state = self._take_state()
        if self._is_live or first_difference(state, self._as_left) is not None:
            self._latest = state
            self._epoch_start = state if self._is_at_edge else self._epoch_start
        self._is_live = False
        self._as_left = state

    def _give_state(self, state: Any) -> None:
        libraries.prepare_for_state(self._stateful, state)
        self._stateful.load_state_dict(copy.deepcopy(state))

    def _take_state(self) -> Any:
        with rng.preserved():
            return copy.deepcopy(self._stateful.state_dict())
