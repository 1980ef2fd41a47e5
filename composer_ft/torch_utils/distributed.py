"""How the ranks of a job reach each other."""

import contextlib
import datetime
import os
import pickle
import re
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed as dist

from composer_ft.torch_utils.internals.distributed import shared_store
from composer_ft.utils.coordinator import Coordinator, Result

_WAIT_FOR_FAILURES = datetime.timedelta(seconds=10)
_BYTES_IN_A_BROADCAST = 16 << 20
_WAIT_FOR_A_SAVE = datetime.timedelta(minutes=30)
_CLOSED_IN_GLOO = re.compile("gloo.*(closed by peer|reset by peer|Broken pipe|Connection refused|Socket closed)", re.I)
_TIMED_OUT_IN_GLOO = re.compile("gloo.*Timed out waiting")
_CLOSED_IN_NCCL = re.compile("ncclRemoteError|remote process exited|was aborted")


def world_size() -> int:
    """The number of ranks. Until they have connected, it is what the launcher has put into the environment."""
    return dist.get_world_size() if _is_connected() else int(os.environ.get("WORLD_SIZE", 1))


def global_rank() -> int:
    """This process's number among all ranks."""
    return dist.get_rank() if _is_connected() else int(os.environ.get("RANK", 0))


def on_any_rank(answer: bool) -> bool:
    """All ranks call it. It is too slow for each step."""
    answers = [answer] * world_size()
    if len(answers) > 1:
        dist.all_gather_object(answers, answer)
    return any(answers)


def barrier() -> None:
    """Wait until all ranks have come here."""
    if _is_connected():
        dist.barrier()


@contextlib.contextmanager
def waiting_for_rank_zero() -> Iterator[None]:
    """Keep the other ranks after the block until rank 0 has left it, for longer than any collective would wait."""
    if not _is_connected() or dist.get_world_size() == 1:
        yield
        return
    keys = [f"composer_ft/{secrets.token_hex(8)}"]
    dist.broadcast_object_list(keys)
    try:
        yield
    finally:
        if not dist.get_rank():
            shared_store().set(keys[0], "")
    while not shared_store().check(keys):
        time.sleep(0.05)


def is_a_lost_connection(error: BaseException | None) -> bool:
    """Whether ``error``, or one that has led to it, says that another rank has gone."""
    if error is None:
        return False
    is_gloos = isinstance(error, RuntimeError) and _CLOSED_IN_GLOO.search(str(error)) is not None
    is_nccls = isinstance(error, dist.DistBackendError) and _CLOSED_IN_NCCL.search(str(error)) is not None
    is_the_stores = isinstance(error, dist.DistNetworkError)
    return is_gloos or is_nccls or is_the_stores or is_a_lost_connection(error.__cause__ or error.__context__)


def is_a_timeout(error: BaseException) -> bool:
    """Whether ``error`` says that another rank has not come to a collective, or to the start of the job."""
    return isinstance(error, dist.DistStoreError) or _TIMED_OUT_IN_GLOO.search(str(error)) is not None


class SideStream:
    """Lets a thread read the GPU's memory while the training stream waits in a collective. Without a GPU it is idle."""

    def __init__(self) -> None:
        self._event: torch.cuda.Event | None = None

    def note_work_so_far(self) -> None:
        """Have the thread's work follow what the training stream has been given until now."""
        if torch.cuda.is_initialized():
            self._event = torch.cuda.current_stream().record_event()

    def running(self, work: Callable[[], Result]) -> Callable[[], Result]:
        def on_the_stream() -> Result:
            if self._event is None:
                return work()
            stream = torch.cuda.Stream()
            stream.wait_event(self._event)
            with torch.cuda.stream(stream):
                return work()

        return on_the_stream


def _is_connected() -> bool:
    return dist.is_available() and dist.is_initialized()


class TorchCoordinator(Coordinator):
    """The ranks of torch's default process group. ``to_device`` moves a tensor to where its collectives work."""

    def __init__(self, to_device: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.cpu) -> None:
        self.rank = global_rank()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.size = world_size()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._to_device = to_device
        self._channel = ""
        self._exchanges: int | None = None
        """Within ``after_failure``, the number of gathers through the store. Otherwise None."""

    def max(self, value: int) -> int:
        if self.size == 1:
            return value
        values = self._to_device(torch.tensor([value], dtype=torch.uint8))
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values.item())

    def barrier(self) -> None:
        barrier()

    @property
    def device(self) -> torch.device:
        """Where this rank's collectives work, which is where it trains."""
        return self._to_device(torch.empty(0)).device

    def broadcast_bytes(self, content: torch.Tensor) -> None:
        """Fill ``content`` with rank 0's. It may be on the host or on the device, on any rank."""
        for chunk in content.split(_BYTES_IN_A_BROADCAST):
            on_the_device = self._to_device(chunk)
            dist.broadcast(on_the_device, 0)
            if self.rank and on_the_device is not chunk:
                chunk.copy_(on_the_device)

    def for_a_thread(self, work: Callable[[], Result]) -> Callable[[], Result]:
        if not torch.cuda.is_initialized():
            return work
        index = torch.cuda.current_device()

        def on_the_device() -> Result:
            torch.cuda.set_device(index)  # Each thread begins on the first GPU.
            return work()

        return on_the_device

    def use_channel(self, name: str) -> None:
        """Keep the failures of the fit that begins apart from earlier ones. ``name`` is the same on all ranks."""
        self._channel = name

    def announce_failure(self) -> None:
        """Tell the others without waiting for them."""
        shared_store().set(f"{self._channel}/failure", str(self.rank))

    def announced_failure(self) -> int | None:
        """The rank that has announced a failure, if any."""
        store = shared_store()
        key = f"{self._channel}/failure"
        return int(store.get(key)) if store.check([key]) else None

    def post(self, key: str, value: Any) -> None:
        if self.size > 1:
            with contextlib.suppress(RuntimeError):  # Rank 0, which holds the store, has gone.
                shared_store().set(f"composer_ft/{key}", pickle.dumps(value))

    def posted(self, key: str) -> Any:
        with contextlib.suppress(RuntimeError, ValueError):
            if self.size > 1 and shared_store().check([f"composer_ft/{key}"]):
                return pickle.loads(shared_store().get(f"composer_ft/{key}"))
        return None

    def gather_to_rank_zero(self, key: str, value: Result, waiting: Callable[[], None]) -> list[Result]:
        values = [value]
        if self.rank:
            shared_store().set(f"composer_ft/{key}/{self.rank}", pickle.dumps(value))
            return values
        for name in (f"composer_ft/{key}/{rank}" for rank in range(1, self.size)):
            store = shared_store()
            pause = 0.001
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
        return bool(shared_store().compare_set(f"{self._channel}/all failed", "", verdict) == b"yes")

    def _gather(self, value: Any) -> list[Any]:
        if self._exchanges is None:
            values: list[Any] = [None] * self.size
            dist.all_gather_object(values, value)
            return values
        return self._through_store(value, _WAIT_FOR_A_SAVE)

    def _through_store(self, value: Any, timeout: datetime.timedelta) -> list[Any]:
        assert self._exchanges is not None
        self._exchanges += 1
        store = shared_store()
        keys = [f"{self._channel}/{self._exchanges}/{n}" for n in range(self.size)]
        store.set(keys[self.rank], pickle.dumps(value))
        store.wait(keys, timeout)
        return [pickle.loads(store.get(key)) for key in keys]
