"""Work that several ranks do together, so that all of them succeed or all fail."""

import pickle
import threading
import traceback
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

from composer_ft.errors import CheckpointError, ResumeError

Result = TypeVar("Result")
_POLL_SECONDS = 0.25


class _Failure(NamedTuple):
    kind: type[ResumeError]
    message: str
    traceback: str


class Coordinator:
    """The ranks of a job. This class is for one process alone, and ``TorchCoordinator`` for any number.

    All ranks call each method together, unless it says otherwise.
    """

    rank = 0
    local_rank = 0
    size = 1
    local_size = 1

    def all_gather(self, what: str, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result of ``work``. If it fails anywhere, all raise the same error, which begins with ``what``.

        ``work`` should not wait for other ranks, as one that has failed would never come.
        """
        if self.size == 1:
            return [work()]
        try:
            outcome: bytes | _Failure = pickle.dumps(work())
        except Exception as error:
            kind = type(error) if isinstance(error, ResumeError) else CheckpointError
            message = str(error) if isinstance(error, ResumeError) else f"{type(error).__name__}: {error}"
            outcome = _Failure(kind, message, traceback.format_exc())
        outcomes = self._gather(outcome)
        if failures := {rank: result for rank, result in enumerate(outcomes) if isinstance(result, _Failure)}:
            raise _one_error(what, failures)
        return [pickle.loads(result) for result in outcomes]

    def broadcast(self, what: str, work: Callable[[], Result]) -> Result:
        """Have rank 0 do ``work``, and give all ranks its result or its error."""
        result: Any = self.all_gather(what, work if self.rank == 0 else lambda: None)[0]
        return result

    def run_on_all(self, what: str, work: Callable[[], Result]) -> Result:
        """As ``all_gather``, for a result that stays on its rank."""
        results: list[Result] = []
        self.all_gather(what, lambda: results.append(work()))
        return results[0]

    def max(self, value: int) -> int:
        """The highest ``value`` of any rank. It is one byte, and cheap enough for every step."""
        return value

    def barrier(self) -> None:
        """Wait until all ranks have come here."""

    def gather_to_rank_zero(self, key: str, value: Result, waiting: Callable[[], None]) -> list[Result]:
        """Give rank 0 every rank's ``value``. It takes no collective, so any thread may call it, and only rank 0 waits.

        ``waiting`` is called now and then while rank 0 waits, and may raise.
        """
        return [value]

    def post(self, key: str, value: Any) -> None:
        """Leave a value for the other ranks. It takes no collective, so any thread of any one rank may call it."""

    def posted(self, key: str) -> Any:
        """The value that a rank has left under ``key``, or None. As ``post``, it takes no collective."""
        return None

    def for_a_thread(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Wrap ``work`` so that another thread runs it on this one's device. It takes no collective."""
        return work

    def _gather(self, value: Any) -> list[Any]:
        return [value]


class PatientCoordinator(Coordinator):
    """Gathers the results of reads and writes, which may outlast the timeout of a collective.

    The work runs on a thread, and must use no collective. The ranks meet in short turns, which notice a death.
    """

    def __init__(self, ranks: Coordinator) -> None:
        self.rank = ranks.rank
        self.size = ranks.size
        self._ranks = ranks

    def all_gather(self, what: str, work: Callable[[], Result]) -> list[Result]:
        if self.size == 1:
            return [work()]
        future = on_a_thread(self._ranks.for_a_thread(work))
        while self._ranks.max(not futures.wait([future], _POLL_SECONDS).done):
            pass
        return self._ranks.all_gather(what, future.result)


def on_a_thread(work: Callable[[], Result]) -> futures.Future[Result]:
    """An executor's thread would keep the process from exiting while a read hangs."""
    future: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="composer_ft storage", daemon=True).start()
    return future


def _one_error(what: str, failures: dict[int, _Failure]) -> ResumeError:
    ranks_of: dict[str, list[str]] = {}
    for rank, failure in failures.items():
        ranks_of.setdefault(failure.traceback, []).append(str(rank))
    first = failures[min(failures)]
    details = "".join(f"\n--- rank {', '.join(ranks)} ---\n{text}" for text, ranks in ranks_of.items())
    return first.kind(f"{what} failed on rank {', '.join(map(str, failures))}. {first.message}\n{details}")
