"""Start and seed a loader's worker processes."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from composer_ft.data.order import derive
from composer_ft.torch_utils import rng

_SHARED_OPTIONS = ("num_workers", "pin_memory", "pin_memory_device", "timeout", "prefetch_factor")


def inner_loader(outer: DataLoader[Any], batches: Any, generator: Any, **options: Any) -> DataLoader[Any]:
    """A loader with the workers of ``outer``, over a stand-in for its dataset that gives whole batches."""
    return DataLoader(
        batches,
        batch_size=None,
        collate_fn=_unchanged,
        worker_init_fn=functools.partial(_start_inner_worker, outer.worker_init_fn),
        multiprocessing_context=outer.multiprocessing_context,
        generator=generator,  # Without one, making an iterator would draw from the model's RNG.
        **{name: getattr(outer, name) for name in _SHARED_OPTIONS},
        **options,
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _start_inner_worker(user_init: Callable[[int], None] | None, worker: int) -> None:
    # The user's code looks for its own dataset here, not for the stand-in.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if user_init is not None:
        user_init(worker)


class WorkerSeeds:
    """Seeds a worker before each batch, by that batch's place in the epoch.

    A loader's own ``state_dict`` does not hold its workers' RNG state, so they must not carry anything over.
    Workers take turns: the nth batch of worker w has turn ``n * workers + w``, even if another has run out.
    """

    def __init__(self, key: int, next_turns: Sequence[int]) -> None:
        self._key = key
        self._first_turns = list(next_turns)
        self._made = torch.zeros(len(next_turns), dtype=torch.int64).share_memory_()

    def turns_after(self, handed_out: int) -> list[int]:
        """Each worker's next turn, once that many batches have been used. Prefetched ones do not count."""
        workers = len(self._first_turns)
        made = self._made.tolist()

        def used_before(turn: int) -> list[int]:
            rounds = (-((first - turn) // workers) for first in self._first_turns)
            return [min(max(count, 0), most) for count, most in zip(rounds, made, strict=True)]

        turns = range(max(self._first_turns) + handed_out * workers)
        turn = bisect.bisect_left(turns, handed_out, key=lambda turn: sum(used_before(turn)))
        return [first + used * workers for first, used in zip(self._first_turns, used_before(turn), strict=True)]

    def loader_options(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """The attributes that ``loader`` needs when it starts its workers."""
        return {
            "worker_init_fn": functools.partial(self._start, loader.worker_init_fn),
            "collate_fn": functools.partial(self._collate, loader.collate_fn),
        }

    def _start(self, user_init: Callable[[int], None] | None, worker: int) -> None:
        if user_init is not None:
            user_init(worker)
        self._made[worker] = 0  # A loader may start workers only to ask for their state, and drop what they made.
        self._seed(worker)

    def _collate(self, user_collate: Callable[[Any], Any], samples: Any) -> Any:
        batch = user_collate(samples)
        info = get_worker_info()
        assert info is not None
        self._made[info.id] += 1
        self._seed(info.id)
        return batch

    def _seed(self, worker: int) -> None:
        turn = self._first_turns[worker] + int(self._made[worker]) * len(self._first_turns)
        rng.seed_cpu_generators(derive(self._key, turn))
