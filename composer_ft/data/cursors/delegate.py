"""Resume a loader through its own ``state_dict``."""

import abc
import contextlib
import copy
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from composer_ft import _composer
from composer_ft.data import libraries, randomness
from composer_ft.data.cursor import Cursor, read_and_drop
from composer_ft.data.identity import dataset_of, length_of
from composer_ft.data.order import derive
from composer_ft.data.workers import WorkerSeeds
from composer_ft.equality import first_difference


class GoesOn:
    """Marks a stream that a later fit reads on from where an earlier one left it, as its order is always the same."""


class SeededCursor(Cursor):
    """Seeds the global streams for each batch, here and in the workers, as no loader's state holds them."""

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
            self._key = randomness.draw_key()
        key, batches = self._key, self._batches(position, length)
        self._seeds = WorkerSeeds(key, turns) if self._workers else None
        for index in count(position):
            with randomness.preserved(), self._prepared(key) if index == position else contextlib.nullcontext():
                randomness.seed_cpu_streams(derive(key, "here", index))
                fetched = list(islice(batches, 1))
            if not fetched:
                return
            yield fetched.pop()

    @contextlib.contextmanager
    def _prepared(self, key: int) -> Iterator[None]:
        """Set the loader up for new workers, which it starts at the latest for its first batch."""
        loader, options = self.loader, {}
        if isinstance(loader, DataLoader):
            _composer.stop_workers(loader)
            options = self._seeds.loader_options(loader) if self._seeds else {}
            options["generator"] = torch.Generator().manual_seed(derive(key, "workers"))
        before = {name: getattr(loader, name) for name in options}
        for name, value in options.items():
            setattr(loader, name, value)
        try:
            yield
        finally:
            for name, value in before.items():
                setattr(loader, name, value)


class DelegateCursor(SeededCursor):
    """For anything with ``state_dict()`` and ``load_state_dict(state)``.

    Each epoch begins by loading a state, also in a run that is never interrupted. Loaders differ in what a state
    from an epoch's edge means to them, and this way a restart cannot differ from the first pass.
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

    def doubts(self) -> list[str]:
        doubts = []
        if libraries.holds_a_lossy_stream(self.loader):
            doubts.append(
                "the state_dict of this Hugging Face stream can lose rows, such as those in a shuffle buffer: give "
                "the stream straight to a DataLoader, which is then read again"
            )
        if self._workers and getattr(self._stateful, "snapshot_every_n_steps", 1) != 1:
            doubts.append("random augmentation in the workers will differ: set snapshot_every_n_steps=1")
        return doubts

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        turns = self._turns if self._seeds is None else self._seeds.turns_after(self._handed_out)
        states = {"unread": self._unread, "epoch_start": self._epoch_start, "latest": self._latest}
        return {**states, "is_at_edge": self._is_at_edge, "key": self._key, "turns": turns}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._unread, self._epoch_start, self._latest = state["unread"], state["epoch_start"], state["latest"]
        self._key, self._turns, self._is_live, self._seeds = state["key"], state["turns"], False, None
        self._is_at_edge = state["is_at_edge"]
        if self._latest is not None and self._can_be_asked_when_idle:
            self._give_state(self._latest)
            self._as_left = self._take_state()

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        self._catch_up()
        if not position and self._latest is not None and isinstance(dataset_of(self.loader), GoesOn):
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
            self._handed_out, self._is_live, self._is_at_edge = self._handed_out + 1, True, False
            if index == length:
                self._end_epoch(batches, is_whole=length == length_of(self.loader))
            yield batch
        self._end_epoch(batches, is_whole=False)

    def _begin(self) -> Iterator[Any]:
        """After a state from an epoch's end, some loaders yield nothing once, and some until they get another."""
        for state in (self._epoch_start, None, self._unread):
            if state is not None:
                self._give_state(state)
            batches = iter(self._stateful)
            for first in islice(batches, 1):
                yield first
                yield from batches
                return

    def _resume(self, position: int) -> Iterator[Any]:
        if self._latest is None:
            batches = self._begin()
            sum(1 for _ in read_and_drop(batches, position))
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
        self._is_live, self._is_at_edge = False, True
        self._as_left = self._take_state() if self._can_be_asked_when_idle else None

    @property
    def _can_be_asked_when_idle(self) -> bool:
        """Asked for its state, a library's loader may start workers and a new epoch."""
        return not isinstance(self._stateful, DataLoader)

    def _catch_up(self) -> None:
        if not self._is_live and (self._as_left is None or not self._can_be_asked_when_idle):
            return
        state = self._take_state()
        if self._is_live or first_difference(state, self._as_left) is not None:
            self._latest = state
            self._epoch_start = state if self._is_at_edge else self._epoch_start
        self._is_live, self._as_left = False, state

    def _give_state(self, state: Any) -> None:
        libraries.prepare_for_state(self._stateful, state)
        self._stateful.load_state_dict(copy.deepcopy(state))

    def _take_state(self) -> Any:
        with randomness.preserved():
            return copy.deepcopy(self._stateful.state_dict())
