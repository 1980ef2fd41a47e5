"""The process's signal handlers. There is one set of them, so the newest trainer has it. It needs no torch."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from composer_ft.errors import Preempted
from composer_ft.notices import say

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
NOTHING_LOST = "No step is lost."
_WAIT_FOR_THE_NEXT_FIT = 3.0
_DEAF_AFTER_A_STOP = 10.0
"""Seconds in which launchers and platforms repeat their signal. A script that lives on can then be ended again."""
_SAME_KEY_PRESS = 0.05
"""Seconds within which a wrapper such as ``timeout`` passes on the Ctrl-C that the terminal has sent already."""


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def parse(names: Iterable[str | int]) -> tuple[signal.Signals, ...]:
    known = {key: each for each in signal.Signals for key in (each.name, each.name[3:], each.value)}
    wanted = [names] if isinstance(names, str | int) else list(names)
    for name in wanted:
        if known.get(name) in (None, signal.SIGKILL, signal.SIGSTOP):
            raise ValueError(f"signals takes names of signals that can be caught, such as 'SIGTERM', not {name!r}.")
    return tuple(known[name] for name in wanted)


class Listener:
    """Notes signals while there is work to lose, and otherwise ends the process at once."""

    current: "Listener | None" = None

    def __init__(self, signals: tuple[signal.Signals, ...]) -> None:
        self.signals = signals
        self.received: signal.Signals | None = None
        self.defers = False
        self.waits_for_others = False
        """Outside a fit, give the ranks a moment to reach the next one, where they can stop together."""
        self.has_stopped = False
        """Once the process is on its way out, further signals must not change its exit code."""
        self.is_answered = False
        """Whether a fit has raised for the signal. What the handler raises, a finaliser can swallow."""
        self.outcome = NOTHING_LOST
        self._stopped_at = 0.0
        self._interrupted_at: float | None = None
        self._timer: threading.Timer | None = None
        self._is_overdue = False
        self._before: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        """Take the signals. Call it for each fit, since a notebook resets SIGINT for each cell."""
        if threading.current_thread() is not threading.main_thread():
            say("Signals cannot make this run save, as it is not on the main thread.")
            return
        if self.is_answered or self._has_ended_an_earlier_cell():
            self.received = self._interrupted_at = None
        self.has_stopped = self.is_answered = False
        self._cancel_timer()
        if Listener.current not in (None, self):
            assert Listener.current is not None
            Listener.current.give_back()
        Listener.current = self
        for each in self.signals:
            if (before := signal.signal(each, self._handle)) != self._handle:
                self._before[each] = signal.SIG_DFL if before is None else before

    def close(self) -> None:
        self._cancel_timer()
        if Listener.current is self and not self.has_stopped:
            self.give_back()

    def give_back(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for each, before in self._before.items():
                if signal.getsignal(each) == self._handle:
                    signal.signal(each, before)
            Listener.current = None

    def stop(self, reason: str, outcome: str) -> BaseException:
        """What to raise to end the run."""
        self.mark_stopped()
        say(f"Stopped by {reason}. {outcome} Run the {'cell' if in_notebook() else 'same command'} again to go on.")
        if self.received is signal.SIGINT and in_notebook():
            return KeyboardInterrupt()
        return Preempted(reason)

    def mark_stopped(self) -> None:
        self.has_stopped, self.defers, self._stopped_at = True, False, time.monotonic()

    def answer(self) -> None:
        """Act on the signal that has been received, at a moment with nothing to lose."""
        assert self.received is not None
        if not self.waits_for_others or self._is_overdue:
            raise self.stop(self.received.name, self.outcome)
        if self._timer is None:
            self._timer = threading.Timer(_WAIT_FOR_THE_NEXT_FIT, self._ring, [self.received])
            self._timer.daemon = True
            self._timer.start()

    def _has_ended_an_earlier_cell(self) -> bool:
        """An interrupt outside a fit, as in an evaluation, is meant for its own cell and not for the next fit."""
        return self.received is signal.SIGINT and in_notebook() and signal.getsignal(signal.SIGINT) != self._handle

    def _ring(self, number: int) -> None:
        self._is_overdue, self._interrupted_at = True, None
        os.kill(os.getpid(), number)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._is_overdue = None, False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number == signal.SIGINT:
            if self._interrupted_at is not None and now - self._interrupted_at > _SAME_KEY_PRESS:
                self.mark_stopped()
                raise KeyboardInterrupt
            self._interrupted_at = self._interrupted_at or now
        self.received = self.received or signal.Signals(number)
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting or (self.has_stopped and now - self._stopped_at < _DEAF_AFTER_A_STOP):
            return
        # Composer's own trainer tells no callback when a fit has raised.
        if not (self.defers and any(each.f_code.co_name == "fit" for each, _ in traceback.walk_stack(frame))):
            self.answer()


def _leave_the_child_its_signals() -> None:
    """A pool ends its processes with SIGTERM, and waits for them."""
    if Listener.current is not None:
        Listener.current.give_back()


os.register_at_fork(after_in_child=_leave_the_child_its_signals)


@atexit.register
def _keep_the_exit_code() -> None:
    """Python drops its handlers as it shuts down, and launchers signal the other ranks when the first has exited."""
    if Listener.current is not None and Listener.current.has_stopped:
        for each in Listener.current.signals:
            signal.signal(each, signal.SIG_IGN)
