"""End a job that hangs: record where each rank stands, end its workers, and exit with code 75.

The thread that hangs may hold any lock, and the storage may be what hangs. So nothing here waits without a limit.
"""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import NamedTuple, NoReturn

import psutil

from composer_ft.attempts.recorder import AttemptRecorder
from composer_ft.errors import Preempted
from composer_ft.utils.coordinator import Coordinator, on_a_thread
from composer_ft.utils.logging import first_few, timestamped

_WAIT_FOR_THE_RANKS = 3.0
_WAIT_FOR_THE_RECORD = 5.0
_WAIT_FOR_THE_OUTPUT = 1.0
_WAIT_FOR_THE_STORE = 2.0


class Position(NamedTuple):
    """How far a rank has got. Positions sort, and the rank with the lowest is the one that the others wait for."""

    step: int
    beats: int
    """Within that step."""
    place: str | None = None
    """The name of its last event."""
    is_in_a_collective: bool = False


class HangExit:
    """One rank's way out of a hang. The first rank to take it tells the others. All then call ``save``."""

    def __init__(self, attempt: AttemptRecorder, coordinator: Coordinator, save: Callable[[], None]) -> None:
        self._save = save
        self._attempt = attempt
        self._coordinator = coordinator
        self._key = f"{attempt.name}/hang"
        self._question: futures.Future[str | None] | None = None
        """One that the store has not answered yet."""

    def reason_of_another_rank(self) -> str | None:
        """Rank 0 holds the store. If that is frozen, no answer ever comes, and the watchdog has to go on."""
        if self._coordinator.size == 1:
            return None
        question = self._question or on_a_thread(lambda: self._coordinator.posted(self._key))
        is_answered = futures.wait([question], 0 if self._question else _WAIT_FOR_THE_STORE).done
        self._question = None if is_answered else question
        return question.result() if is_answered else None

    def end(self, reason: str, position: Position) -> NoReturn:
        try:
            frames = sys._current_frames()  # noqa: SLF001
            innermost = frames[threading.main_thread().ident or 0].f_globals.get("__name__", "")
            position = position._replace(is_in_a_collective=innermost.startswith("torch.distributed"))
            positions = {self._coordinator.rank: position}
            _within(_WAIT_FOR_THE_RANKS, lambda: self._exchange(reason, positions))
            finding = f"{reason}{who_stood_still(dict(positions), self._coordinator.size)}"
            _within(_WAIT_FOR_THE_RECORD, lambda: self._record(finding, frames))
            self._save()
        finally:
            exit_at_once(Preempted.EXIT_CODE)

    def _exchange(self, reason: str, positions: dict[int, Position]) -> None:
        coordinator = self._coordinator
        coordinator.post(f"{self._key}/{coordinator.rank}", positions[coordinator.rank])
        coordinator.post(self._key, reason)
        while missing := set(range(coordinator.size)) - positions.keys():
            time.sleep(0.05)
            answers = {rank: coordinator.posted(f"{self._key}/{rank}") for rank in missing}
            positions.update({rank: answer for rank, answer in answers.items() if answer is not None})

    def _record(self, finding: str, frames: Mapping[int, object]) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [
            f'Thread "{names.get(ident, ident)}" of rank {self._coordinator.rank}:\n'
            + "".join(traceback.format_stack(frame))  # type: ignore[arg-type]
            for ident, frame in frames.items()
        ]
        headline = timestamped(f"Stalled: {finding}. Run the same command again to resume from the last checkpoint.")
        text = "\n".join([*stacks, headline, ""])
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="backslashreplace"))
        self._attempt.end_stalled(finding, text)


def exit_at_once(code: int) -> NoReturn:
    """Exit without Python's clean-up, which would wait for what hangs. That frees the folder's lock."""
    try:
        _kill_workers()
        _within(_WAIT_FOR_THE_OUTPUT, sys.stdout.flush)
    finally:
        os._exit(code)


def who_stood_still(positions: Mapping[int, Position], size: int) -> str:
    """Say which ranks hold the others up, as the end of a sentence."""
    if silent := [str(rank) for rank in range(size) if rank not in positions]:
        return f"; rank {first_few(silent)} stood still and did not answer"

    def order(position: Position) -> tuple[int, int, bool]:
        return position.step, position.beats, position.is_in_a_collective

    last = min(positions.values(), key=order)
    ranks = first_few(str(rank) for rank, position in sorted(positions.items()) if order(position) == order(last))
    where = "in the start-up" if last.place is None else f"after {last.place}"
    return f"; rank {ranks} stood still {where}" + (f", past step {last.step:,}" if last.step else "")


def _within(seconds: float, work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)


def _kill_workers() -> None:
    """End the loaders' workers, which cannot notice their parent's end if they are what hangs."""
    for worker in multiprocessing.active_children():
        with contextlib.suppress(psutil.Error):
            for process in (*psutil.Process(worker.pid).children(recursive=True), worker):
                process.kill()
