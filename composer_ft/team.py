"""Work that several ranks do together, so that all of them go on or none does. It needs no torch."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from composer_ft.errors import CheckpointError, ResumeError

Result = TypeVar("Result")


class _Failure(NamedTuple):
    kind: type[ResumeError]
    message: str
    traceback: str


class Team:
    """One process alone. ``Ranks`` is the same for all processes of a job."""

    rank = 0
    size = 1

    def each(self, what: str, work: Callable[[], Result]) -> list[Result]:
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
        if failures := {rank: each for rank, each in enumerate(outcomes) if isinstance(each, _Failure)}:
            raise _one_error(what, failures)
        return [pickle.loads(each) for each in outcomes]

    def first(self, what: str, work: Callable[[], Result]) -> Result:
        """Have rank 0 do ``work``, and give all ranks its result or its error."""
        result: Any = self.each(what, work if self.rank == 0 else lambda: None)[0]
        return result

    def keep(self, what: str, work: Callable[[], Result]) -> Result:
        """As ``each``, for a result that stays on its rank."""
        results: list[Result] = []
        self.each(what, lambda: results.append(work()))
        return results[0]

    def hand_to_first(self, key: str, value: Result, waiting: Callable[[], None]) -> list[Result]:
        """Give rank 0 every rank's ``value``. It takes no collective, so any thread may call it, and others go on.

        ``waiting`` is called now and then while rank 0 waits, and may raise.
        """
        return [value]

    def _gather(self, value: Any) -> list[Any]:
        return [value]


def _one_error(what: str, failures: dict[int, _Failure]) -> ResumeError:
    ranks_of: dict[str, list[str]] = {}
    for rank, failure in failures.items():
        ranks_of.setdefault(failure.traceback, []).append(str(rank))
    first = failures[min(failures)]
    details = "".join(f"\n--- rank {', '.join(ranks)} ---\n{text}" for text, ranks in ranks_of.items())
    return first.kind(f"{what} failed on rank {', '.join(map(str, failures))}. {first.message}\n{details}")
