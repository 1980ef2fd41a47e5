"""Look for the file that asks a run to stop, without letting slow storage hold up a step."""

import contextlib
import threading
import time

from composer_ft.storage.backend import Backend
from composer_ft.utils.logging import warn

STOP_FILE = "STOP"
_SHARE_OF_THE_TIME = 0.005
_LONGEST_GAP = 10.0
_QUICK_SECONDS = 0.02


class StopFile:
    """Looks on the caller's thread while that is quick, as on a disk, and otherwise on a thread of its own."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._is_quick = backend.root is not None
        self._thread: threading.Thread | None = None
        self._next_look = 0.0
        self._is_seen = False

    def is_there(self, may_wait: bool) -> bool:
        """Say what the last look has found, and begin another if one is due."""
        if time.monotonic() >= self._next_look and not (self._thread is not None and self._thread.is_alive()):
            if self._is_quick and may_wait:
                self._look()
            elif not self._is_seen:
                self._thread = threading.Thread(target=self._look, name="composer_ft stop file", daemon=True)
                self._thread.start()
        return self._is_seen

    def delete_if_seen(self) -> None:
        if not self._is_seen:
            return
        self._is_seen = False
        try:
            self._backend.delete(STOP_FILE)
        except OSError as error:
            warn(f"Delete {self._backend.location}/{STOP_FILE}, or the next attempt stops too: {error.strerror}.")

    def wait(self) -> None:
        """Let a look end. One that outlived Python would abort the process from within the store's library."""
        if self._thread is not None:
            self._thread.join(_LONGEST_GAP)

    def _look(self) -> None:
        began = time.monotonic()
        with contextlib.suppress(OSError):
            self._is_seen = self._backend.exists(STOP_FILE)
        seconds = time.monotonic() - began
        self._is_quick = self._backend.root is not None and seconds < _QUICK_SECONDS
        self._next_look = began + seconds + min(seconds / _SHARE_OF_THE_TIME, _LONGEST_GAP)
