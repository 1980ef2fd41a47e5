"""Notice that a run stands still, on a thread of each rank's. ``hang_exit`` then ends it."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from composer_ft.attempts.record import HEARTBEAT_SECONDS
from composer_ft.attempts.recorder import AttemptRecorder
from composer_ft.attempts.text import duration
from composer_ft.preemption import launcher_link
from composer_ft.preemption.backstop import Backstop
from composer_ft.preemption.hang_exit import HangExit, Position
from composer_ft.preemption.signals import in_notebook
from composer_ft.storage.background import SaveActivity
from composer_ft.utils import liveness
from composer_ft.utils.coordinator import Coordinator

_START_UP_FACTOR = 10
_LEAST_START_UP = 30.0
_LEAST_WAIT_FOR_A_SAFE_POINT = 30.0
_LEAST_STALL = 10.0
_LONGEST_STANDSTILL_OF_A_SAVE = 1800.0
"""Without a timeout. Training would not wait for such a save, and all its further steps would go unsaved."""
_POLL_SECONDS = 1.0
_BACKSTOP_MARGIN = 5.0


def start_up_limit(seconds: float) -> float:
    """What takes the place of a limit until a fit's first step has ended, as loading and compiling come before that."""
    return max(_START_UP_FACTOR * seconds, _LEAST_START_UP)


@dataclass(frozen=True)
class Limits:
    """For how many seconds the training loop may stand still."""

    hang: float
    stop: float
    """Once a stop is wanted."""
    stall: float
    """Before ``status`` says so."""

    @classmethod
    def of(cls, timeout: float, longest_pause: float, is_starting: bool) -> "Limits":
        """``longest_pause`` is the longest that the loop has stood still before, and then moved again."""
        stop = max(_LEAST_WAIT_FOR_A_SAFE_POINT, 2 * longest_pause)
        stall = min(max(_LEAST_STALL, 3 * longest_pause), timeout / 2)
        limits = (timeout, stop, stall)
        return cls(*(map(start_up_limit, limits) if is_starting else limits))


class _Stillness:
    """Measures for how long a value has been the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = time.monotonic()

    def seconds(self, value: object) -> float:
        now = time.monotonic()
        if value != self._value or value is None:
            self._value = value
            self._since = now
        return now - self._since


class Watchdog:
    """Watches one rank's training loop and its running save.

    Args:
        timeout: The ``hang_timeout`` in seconds. Without one, the loop may stand still until a stop is wanted.
        attempt: Where stalls and hangs are recorded.
        coordinator: The ranks. No collective is used.
        save_activity: Tells what the writer is doing.
        unanswered_stop: Tells what has asked for a stop that the loop has not seen, if anything.
        save_after_a_hang: Saves what can be saved without the training thread.
    """

    def __init__(
        self,
        timeout: float | None,
        attempt: AttemptRecorder,
        coordinator: Coordinator,
        save_activity: Callable[[], SaveActivity],
        unanswered_stop: Callable[[], str | None],
        save_after_a_hang: Callable[[], None],
    ) -> None:
        self._timeout = timeout or math.inf
        self._save_limit = timeout or _LONGEST_STANDSTILL_OF_A_SAVE
        self._attempt = attempt
        self._exit = HangExit(attempt, coordinator, save_after_a_hang)
        self._exiting = threading.Lock()
        """Held for good by the one thread that ends the process."""
        self._backstop: Backstop | None = None
        self._save_activity = save_activity
        self._unanswered_stop = unanswered_stop
        self._thread: threading.Thread | None = None
        self._beats = 0
        self._place: object = None
        self._step = 0
        self._beats_at_step = 0
        self._is_starting = True
        self._pause = 0.0
        self._longest_pause = 0.0
        self._noted_stall_at: float | None = None

    def beat(self, place: object) -> None:
        """Note that the loop has come to ``place``. It runs at every event, so it only counts."""
        self._beats += 1
        self._place = place

    def started(self, step: int) -> None:
        """Note that ``step`` steps have ended, and so the start-up too."""
        self._step = step
        self._beats_at_step = self._beats
        self._is_starting = False

    def expect_a_load(self) -> None:
        """Allow the time of a start-up, until the next step has ended."""
        self._is_starting = True

    def claim_exit(self) -> bool:
        """Say whether the caller is the first to set about ending the process."""
        return self._exiting.acquire(blocking=False)

    def wait_if_exiting(self) -> None:
        """Never return if another thread is ending the process."""
        if self._exiting.locked():
            threading.Event().wait()

    def postpone(self) -> None:
        """Keep the last resort from ending a process that is saving on its way out."""
        if (backstop := self._backstop) is not None:
            backstop.arm(self._timeout + _BACKSTOP_MARGIN)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block, which begins with a start-up. The script's own code between such blocks is not watched."""
        if self._thread is not None:  # A hook has called eval() within a fit.
            yield
            return
        self.expect_a_load()
        self._place = None
        is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(is_over,), name="composer_ft watchdog", daemon=True)
        self._thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread = self._thread
            self._thread = None
            # After a hang it never returns, so the error of a collective that has broken cannot become the exit code.
            thread.join()

    def _watch(self, is_over: threading.Event) -> None:
        loop = _Stillness()
        save = _Stillness()
        with contextlib.ExitStack() as stack:
            backstop = None if math.isinf(self._timeout) else stack.enter_context(contextlib.closing(Backstop()))
            self._backstop = backstop
            stack.callback(self._note_stall, None)
            while True:
                limits = Limits.of(self._timeout, self._longest_pause, self._is_starting)
                if backstop is not None:
                    backstop.arm(limits.hang + _BACKSTOP_MARGIN)
                if is_over.wait(min(_POLL_SECONDS, self._timeout / 10)):
                    return
                launcher_link.show_life()
                if self._exiting.locked():
                    continue
                reason = self._exit.reason_of_another_rank() or self._look(loop, save)
                if reason is not None and self.claim_exit():
                    place = getattr(self._place, "value", None)
                    self._exit.end(reason, Position(self._step, self._beats - self._beats_at_step, place))

    def _look(self, loop: _Stillness, save: _Stillness) -> str | None:
        """Return the reason to end the process, if there is one."""
        limits = Limits.of(self._timeout, self._longest_pause, self._is_starting)
        activity = self._save_activity()
        still = loop.seconds(None if activity.blocks else (self._beats, activity.waits, liveness.ticks))
        if still < self._pause:
            self._longest_pause = max(self._longest_pause, self._pause)
        self._pause = 0.0 if self._is_starting else still
        self._note_stall(time.time() - still if still > limits.stall else None)
        if save.seconds(activity.progress) > self._save_limit:
            return f"no progress in a save for {duration(self._save_limit)}"
        if activity.progress is not None:
            return None  # Let the save commit first.
        if still > limits.hang:
            return f"no progress for {duration(limits.hang)}"
        if still > limits.stop and not in_notebook() and (request := self._unanswered_stop()) is not None:
            return f"no safe point for {duration(still)}, with a stop asked for by {request}"
        return None

    def _note_stall(self, since: float | None) -> None:
        """Keep the record fresh during a stall, or a reader on another machine would take the attempt for killed."""
        now = time.monotonic()
        if since is None and self._noted_stall_at is not None:
            self._noted_stall_at = None
            self._attempt.update(wait=False, stalled_since=None)
        elif since is not None and now - (self._noted_stall_at or -math.inf) > HEARTBEAT_SECONDS:
            self._noted_stall_at = now
            self._attempt.update(wait=False, stalled_since=since)
