"""One save on its way to its commit, on a thread of its own or on the caller's. It needs no torch."""

import threading
import time
from collections.abc import Callable

THREAD_NAME = "composer_ft save"
_LEAST_WAIT_FOR_OTHER_RANKS = 2.0


class Abandoned(Exception):
    """The save was called off, or another rank's part of it has failed."""


class Flight:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._began = time.monotonic()
        self._doubted_at: float | None = None
        self._is_called_off = False
        self._error: Exception | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def start(self, work: Callable[[], None], on_a_thread: bool) -> None:
        def run() -> None:
            try:
                work()
            except Abandoned:
                pass
            except Exception as error:
                self._error = error

        if on_a_thread:
            self._thread = threading.Thread(target=run, name=THREAD_NAME)
            self._thread.start()
        else:
            run()

    @property
    def has_ended(self) -> bool:
        return self._thread is None or not self._thread.is_alive()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it has ended."""
        if self._thread is not None:
            self._thread.join(seconds)
        return self.has_ended

    def take_error(self) -> Exception | None:
        error, self._error = self._error, None
        return error

    def doubt_the_other_ranks(self) -> None:
        """After an error, they may be dead. Give their parts as long again as this rank's has taken."""
        self._doubted_at = time.monotonic()

    def call_off(self) -> None:
        self._is_called_off = True

    def check(self, waiting_since: float | None = None) -> None:
        """For the work to call often. ``waiting_since`` is when it began to wait for other ranks."""
        if waiting_since is not None and self._doubted_at is not None:
            patience = max(waiting_since - self._began, _LEAST_WAIT_FOR_OTHER_RANKS)
            self._is_called_off |= time.monotonic() > max(waiting_since, self._doubted_at) + patience
        if self._is_called_off:
            raise Abandoned


def wait_for_all() -> None:
    """For tests that need to know where a kill leaves the folder."""
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()
