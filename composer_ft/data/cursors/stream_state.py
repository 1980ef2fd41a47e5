"""Give ``state_dict`` to a plain ``DataLoader`` over a stream that has one."""

import pickle
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from composer_ft.data.workers import inner_loader


class StatefulStream:
    """Each worker holds its own copy of the stream, and sends that copy's state along with each batch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._dataset: Any = loader.dataset
        self._states: list[bytes | None] = [None] * loader.num_workers
        self._spent = [False] * max(loader.num_workers, 1)
        """A stream that ran out within its last batch may have reset itself, so its state cannot say this."""
        self._next_worker = 0

    def state_dict(self) -> dict[str, Any]:
        # These bytes come from our own workers. Unpacked, they pass the restricted load like any other state.
        states = [None if state is None else pickle.loads(state) for state in self._states]
        return {"states": states or [self._dataset.state_dict()], "spent": self._spent, "next": self._next_worker}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._spent = state["spent"]
        self._next_worker = state["next"]
        if self._loader.num_workers:
            self._states = [None if saved is None else pickle.dumps(saved) for saved in state["states"]]
        else:
            self._dataset.load_state_dict(state["states"][0])

    def __iter__(self) -> Iterator[Any]:
        loader = self._loader
        workers = len(self._spent)
        stream = _Batches(loader, list(self._states), list(self._spent), self._next_worker)
        final = list(self._states)
        for worker, state, is_spent, batches in inner_loader(loader, stream, loader.generator):
            if state is not None:
                (self._states if batches else final)[worker] = state
            if batches:
                self._spent[worker] = is_spent
                self._next_worker = (worker + 1) % workers
                yield batches.pop()
        # As in a plain DataLoader, only persistent workers take their copies into the next epoch.
        self._states = final if loader.persistent_workers else [None] * loader.num_workers
        self._spent = [False] * workers
        self._next_worker = 0


class _Batches(IterableDataset[Any]):
    """Yields ``(worker, state, is_spent, [batch])``; without a batch, to pass a turn or to tell the final state."""

    def __init__(self, loader: DataLoader[Any], states: list[bytes | None], spent: list[bool], first: int) -> None:
        self.dataset: Any = loader.dataset
        self.size = loader.batch_size
        self.drop_last = loader.drop_last
        self.collate = loader.collate_fn
        self.states = states
        self.spent = spent
        self.first_worker = first

    def __iter__(self) -> Iterator[tuple[int, bytes | None, bool, list[Any]]]:
        info = get_worker_info()
        worker = 0 if info is None else info.id
        if info is not None and (state := self.states[worker]) is not None:
            self.dataset.load_state_dict(pickle.loads(state))
        if worker < self.first_worker:
            yield worker, None, False, []

        def state_to_send() -> bytes | None:
            return None if info is None else pickle.dumps(self.dataset.state_dict())

        is_spent = self.spent[worker]
        samples = iter(() if is_spent else self.dataset)
        while not is_spent:
            taken = list(islice(samples, self.size or 1))
            is_spent = len(taken) < (self.size or 1)
            if taken and not (is_spent and self.drop_last):
                yield worker, state_to_send(), is_spent, [self.collate(taken if self.size else taken[0])]
        yield worker, state_to_send(), True, []
