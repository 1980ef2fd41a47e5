"""The process's signal handlers. There is one set of them, so the newest trainer has it."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, ClassVar

from composer_ft.errors import Preempted
from composer_ft.utils.logging import log_info

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
NOTHING_LOST = "No step is lost."
_WAIT_FOR_THE_NEXT_FIT = 3.0
_IGNORE_AFTER_A_STOP = 10.0
"""Seconds in which launchers and platforms repeat their signal. A script that lives on can then be ended again."""
_SAME_KEY_PRESS = 0.05
"""Seconds within which a wrapper such as ``timeout`` passes on the Ctrl-C that the terminal has sent already."""


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def parse(names: Iterable[str | int]) -> tuple[signal.Signals, ...]:
    """Read signals given as ``"SIGTERM"``, ``"TERM"`` or 15."""
    known = {key: member for member in signal.Signals for key in (member.name, member.name[3:], member.value)}
    wanted = [names] if isinstance(names, str | int) else list(names)
    for name in wanted:
        if known.get(name) in (None, signal.SIGKILL, signal.SIGSTOP):
            raise ValueError(f"signals takes names of signals that can be caught, such as 'SIGTERM', not {name!r}.")
    return tuple(known[name] for name in wanted)


def handled_signals() -> tuple[signal.Signals, ...]:
    """The signals that mean stop to this process now."""
    return () if SignalHandler.current is None else SignalHandler.current.signals


class SignalHandler:
    """Defers signals while there is work to lose, and otherwise ends the process at once."""

    current: ClassVar["SignalHandler | None"] = None

    def __init__(self, signals: tuple[signal.Signals, ...]) -> None:
        self.signals = signals
        self.received: signal.Signals | None = None
        self.has_stopped = False
        """Once the process is on its way out, further signals must not change its exit code."""
        self._defers = False
        self._has_other_ranks = False
        self._is_answered = False
        """Whether a fit has raised for the signal. What the handler raises, a finaliser can swallow."""
        self._outcome = NOTHING_LOST
        self._stopped_at = 0.0
        self._interrupted_at: float | None = None
        self._timer: threading.Timer | None = None
        self._is_overdue = False
        self._before: dict[signal.Signals, Any] = {}

    def install(self, has_other_ranks: bool, defer: bool = False) -> None:
        """Take the signals. Call it for each fit, since a notebook resets SIGINT for each cell."""
        self._has_other_ranks = has_other_ranks
        self._defers = defer
        if threading.current_thread() is not threading.main_thread():
            log_info("Signals cannot make this run save, as it is not on the main thread.")
            return
        if self._is_answered or self._has_ended_an_earlier_cell():
            self.received = None
            self._interrupted_at = None
        self.has_stopped = False
        self._is_answered = False
        self._cancel_timer()
        if SignalHandler.current is not None and SignalHandler.current is not self:
            SignalHandler.current.uninstall()
        SignalHandler.current = self
        for number in self.signals:
            if (before := signal.signal(number, self._handle)) != self._handle:
                self._before[number] = signal.SIG_DFL if before is None else before

    def uninstall(self) -> None:
        """Give the signals back to the handlers that had them."""
        if threading.current_thread() is threading.main_thread():
            for number, before in self._before.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, before)
            SignalHandler.current = None

    def close(self) -> None:
        self._cancel_timer()
        if SignalHandler.current is self and not self.has_stopped:
            self.uninstall()

    def defer(self) -> None:
        """From now on, only note a signal."""
        self._defers = True

    def stop_deferring(self) -> None:
        """From now on, act on a signal at once, and so too on one that has been noted."""
        self._defers = False
        if self.received is not None:
            self._answer()

    def end_fit(self, outcome: str | None) -> None:
        """Note that a fit is over. ``outcome``, if given, says what a signal from now on loses."""
        self._defers = False
        self._is_answered = self.has_stopped
        self._outcome = outcome or self._outcome

    def stop(self, reason: str, outcome: str | None = None, is_agreed: bool = False) -> BaseException:
        """Say why the run stops, and give the exception that ends it. ``is_agreed`` tells that the ranks have voted."""
        self._is_answered |= is_agreed
        self.mark_stopped()
        again = "cell" if in_notebook() else "same command"
        log_info(f"Stopped by {reason}. {outcome or self._outcome} Run the {again} again to resume.")
        if self.received is signal.SIGINT and in_notebook():
            return KeyboardInterrupt()
        return Preempted(reason)

    def mark_stopped(self) -> None:
        self.has_stopped = True
        self._defers = False
        self._stopped_at = time.monotonic()

    def _answer(self) -> None:
        """Act on the signal that has been received, at a moment with nothing to lose."""
        assert self.received is not None
        if not self._has_other_ranks or self._is_overdue:
            raise self.stop(self.received.name)
        # Give the ranks a moment to reach the next fit, where they can stop together.
        if self._timer is None:
            self._timer = threading.Timer(_WAIT_FOR_THE_NEXT_FIT, self._signal_again, [self.received])
            self._timer.daemon = True
            self._timer.start()

    def _has_ended_an_earlier_cell(self) -> bool:
        """An interrupt outside a fit, as in an evaluation, is meant for its own cell and not for the next fit."""
        return self.received is signal.SIGINT and in_notebook() and signal.getsignal(signal.SIGINT) != self._handle

    def _signal_again(self, number: int) -> None:
        self._is_overdue = True
        self._interrupted_at = None
        os.kill(os.getpid(), number)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
        self._is_overdue = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number == signal.SIGINT:
            if self._interrupted_at is not None and now - self._interrupted_at > _SAME_KEY_PRESS:
                self.mark_stopped()
                raise KeyboardInterrupt
            self._interrupted_at = self._interrupted_at or now
        self.received = self.received or signal.Signals(number)
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting or (self.has_stopped and now - self._stopped_at < _IGNORE_AFTER_A_STOP):
            return
        # Composer's own trainer tells no callback when a fit has raised.
        if not (self._defers and any(caller.f_code.co_name == "fit" for caller, _ in traceback.walk_stack(frame))):
            self._answer()


def _leave_the_child_its_signals() -> None:
    """A pool ends its processes with SIGTERM, and waits for them."""
    if SignalHandler.current is not None:
        SignalHandler.current.uninstall()


os.register_at_fork(after_in_child=_leave_the_child_its_signals)


@atexit.register
def _keep_the_exit_code() -> None:
    """Python drops its handlers as it shuts down, and launchers signal the other ranks when the first has exited."""
    if SignalHandler.current is not None and SignalHandler.current.has_stopped:
        for number in SignalHandler.current.signals:
            signal.signal(number, signal.SIG_IGN)
