"""How the ranks of a job reach each other."""

import contextlib
import datetime
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from composer.core import State
from composer.utils import dist

from composer_ft import _composer
from composer_ft.team import Result, Team

_WAIT_FOR_FAILURES = datetime.timedelta(seconds=10)
_WAIT_FOR_A_SAVE = datetime.timedelta(minutes=30)


def join(device: Any, timeout: float) -> None:
    """Connect the ranks. Composer's constructor would, but they have to agree on a checkpoint before it runs."""
    if "GROUP_RANK" in os.environ:  # torchrun's name for what Composer requires.
        os.environ.setdefault("NODE_RANK", os.environ["GROUP_RANK"])
    if dist.get_world_size() > 1:
        dist.initialize_dist(device, timeout)


def highest(state: State, value: int) -> int:
    """The highest ``value`` of any rank, by one collective of one byte."""
    if dist.get_world_size() == 1:
        return value
    values = state.device.tensor_to_device(torch.tensor([value], dtype=torch.uint8))
    dist.all_reduce(values, reduce_operation="MAX")
    return int(values.item())


class Ranks(Team):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_global_rank(), dist.get_world_size()
        self.channel = ""
        """Names the fit that is running, in the same way on all ranks."""
        self._exchanges: int | None = None

    def announce_failure(self) -> None:
        """Tell the others without waiting for them."""
        _composer.shared_store().set(f"{self.channel}/failure", str(self.rank))

    def announced_failure(self) -> int | None:
        store, key = _composer.shared_store(), f"{self.channel}/failure"
        return int(store.get(key)) if store.check([key]) else None

    def hand_to_first(self, key: str, value: Result, waiting: Callable[[], None]) -> list[Result]:
        values = [value]
        if self.rank:
            _composer.shared_store().set(f"composer_ft/{key}/{self.rank}", pickle.dumps(value))
            return values
        for name in (f"composer_ft/{key}/{rank}" for rank in range(1, self.size)):
            store, pause = _composer.shared_store(), 0.001
            while not store.check([name]):  # Its wait() would keep the training thread from the store.
                waiting()
                time.sleep(pause := min(2 * pause, 0.05))
            values.append(pickle.loads(store.get(name)))
            store.delete_key(name)
        return values

    @contextlib.contextmanager
    def after_failure(self) -> Iterator[None]:
        """Work together through the job's key-value store, as collectives may be out of step after an error.

        Raises:
            TimeoutError: Other ranks have not failed, so they wait in a collective for this one.
        """
        self._exchanges = 0
        try:
            if self.size > 1 and not self._have_all_failed():
                raise TimeoutError("other ranks were still within the step")
            yield
        finally:
            self._exchanges = None

    def _have_all_failed(self) -> bool:
        verdict = "no"
        with contextlib.suppress(RuntimeError):
            self._through_store(None, _WAIT_FOR_FAILURES)
            verdict = "yes"
        # The first verdict binds all: a rank that has given up must not be counted on by one that comes later.
        return bool(_composer.shared_store().compare_set(f"{self.channel}/all failed", "", verdict) == b"yes")

    def _gather(self, value: Any) -> list[Any]:
        if self._exchanges is None:
            return dist.all_gather_object(value)
        return self._through_store(value, _WAIT_FOR_A_SAVE)

    def _through_store(self, value: Any, timeout: datetime.timedelta) -> list[Any]:
        assert self._exchanges is not None
        self._exchanges += 1
        store, keys = _composer.shared_store(), [f"{self.channel}/{self._exchanges}/{n}" for n in range(self.size)]
        store.set(keys[self.rank], pickle.dumps(value))
        store.wait(keys, timeout)
        return [pickle.loads(store.get(key)) for key in keys]
