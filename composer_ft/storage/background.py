"""Run one save on a thread of its own or on the caller's, in a way that can be cancelled."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from composer_ft.storage.retry import Retries

THREAD_NAME = "composer_ft save"
_LEAST_WAIT_FOR_OTHER_RANKS = 2.0


class Abandoned(Exception):
    """The save was cancelled, or another rank's part of it has failed."""


class SaveActivity(NamedTuple):
    """What a watchdog can see of the saves. Only changes of the numbers have a meaning."""

    progress: object
    """Of the running save, or None if there is none."""
    blocks: bool
    """Whether that runs on the training thread."""
    waits: int
    """How often the training thread has looked for a save's end."""


class SaveFuture:
    """A save on its way to its commit. Unlike the standard library's future, it can be cancelled while it runs."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self.began = time.monotonic()
        self._limited_at: float | None = None
        self._is_cancelled = False
        self._error: Exception | None = None
        self.retries = Retries(self.raise_if_cancelled)
        self.is_running = False
        self.progress = 0
        """It grows for as long as the work is alive."""

    @property
    def seconds(self) -> float:
        """How long ago the save began."""
        return time.monotonic() - self.began

    def start(self, work: Callable[[], None], on_a_thread: bool) -> None:
        """Run ``work``, and keep its error."""

        def run() -> None:
            try:
                work()
            except Abandoned:
                pass
            except Exception as error:
                self._error = error
            finally:
                self.is_running = False

        self.is_running = True
        if on_a_thread:
            self._thread = threading.Thread(target=run, name=THREAD_NAME)
            self._thread.start()
        else:
            run()

    @property
    def blocks(self) -> bool:
        """Whether the work is running on the thread that has started it."""
        return self.is_running and self._thread is None

    def done(self) -> bool:
        return self._thread is None or not self._thread.is_alive()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the work to end, and say whether it has."""
        if self._thread is not None:
            self._thread.join(seconds)
        return self.done()

    def take_error(self) -> Exception | None:
        """The work's error. It is given once, so that it is reported once."""
        error = self._error
        self._error = None
        return error

    def limit_wait_for_other_ranks(self) -> None:
        """After an error they may be dead, so give their parts only as long again as this rank's has taken."""
        self._limited_at = time.monotonic()

    def cancel(self) -> None:
        self._is_cancelled = True

    def raise_if_cancelled(self, waiting_since: float | None = None) -> None:
        """For the work to call often. ``waiting_since`` is when it began to wait for other ranks."""
        self.progress += 1
        if waiting_since is not None and self._limited_at is not None:
            patience = max(waiting_since - self.began, _LEAST_WAIT_FOR_OTHER_RANKS)
            self._is_cancelled |= time.monotonic() > max(waiting_since, self._limited_at) + patience
        if self._is_cancelled:
            raise Abandoned


def wait_for_all() -> None:
    """Wait for all of this process's writes. It is for tests, which need to know where a kill leaves the folder."""
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()
