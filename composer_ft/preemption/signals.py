"""The process's signal handlers. There is one set of them, so the newest trainer has it. It needs no torch."""

import atexit
import signal
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from composer_ft.errors import Preempted
from composer_ft.notices import say

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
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
        self.has_stopped = False
        """Once the process is on its way out, further signals must not change its exit code."""
        self._interrupted_at: float | None = None
        self._before: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        """Take the signals. Call it for each fit, since a notebook resets SIGINT for each cell."""
        if threading.current_thread() is not threading.main_thread():
            say("Signals cannot make this run save, as it is not on the main thread.")
            return
        if self.has_stopped:
            self.received, self._interrupted_at, self.has_stopped = None, None, False
        if Listener.current not in (None, self):
            assert Listener.current is not None
            Listener.current.give_back()
        Listener.current = self
        for each in self.signals:
            if (before := signal.signal(each, self._handle)) != self._handle:
                self._before[each] = signal.SIG_DFL if before is None else before

    def close(self) -> None:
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
        self.has_stopped, self.defers = True, False
        say(f"Stopped by {reason}. {outcome} Run the same command again to go on.")
        if self.received is signal.SIGINT and in_notebook():
            return KeyboardInterrupt()
        return Preempted(reason)

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            now, first = time.monotonic(), self._interrupted_at
            if first is not None and now - first > _SAME_KEY_PRESS:
                self.has_stopped = True
                raise KeyboardInterrupt
            self._interrupted_at = first or now
        self.received = self.received or signal.Signals(number)
        if not self.defers and not self.has_stopped:
            raise self.stop(self.received.name, "No step is lost.")


@atexit.register
def _keep_the_exit_code() -> None:
    """Python drops its handlers as it shuts down, and launchers signal the other ranks when the first has exited."""
    if Listener.current is not None and Listener.current.has_stopped:
        for each in Listener.current.signals:
            signal.signal(each, signal.SIG_IGN)
