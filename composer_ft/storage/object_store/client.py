"""Send requests to a bucket, with timeouts and bounded retries."""

import errno
import math
import os
import random
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from composer_ft.errors import CheckpointError
from composer_ft.storage.backend import Result
from composer_ft.storage.object_store.config import Address
from composer_ft.storage.object_store.errors import NoToken, Refused, Transient, translate
from composer_ft.storage.retry import retry_seconds

QUICK_SECONDS = 3.0
"""For a request that training waits for."""
SILENT_SECONDS = 30.0
"""How long the store may send nothing."""
_SLOWEST_LINK = 256 << 10  # Bytes a second.
_NO_RETRY = {"max_retries": 0}

_first_user: int | None = None
"""The process that has started obstore's threads. A fork of it has none, and would wait for them for ever."""


class Client:
    """Hands out obstore's clients for one bucket, each with the right timeout, and retries requests made with them."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.retry_seconds = retry_seconds()
        self._stores: dict[tuple[float, bool], Any] = {}
        self._has_answered = False

    def store(self, quick: bool = False) -> Any:
        """Return obstore's client for anything but an upload. A ``quick`` one times out soon."""
        return self._store(QUICK_SECONDS if quick else 0)

    def upload_store(self, in_flight: int, retries_itself: bool) -> Any:
        """Return a client of obstore's that has the time to send ``in_flight`` bytes over a slow link."""
        # Rounded up, so that files of similar sizes share a pool of connections.
        return self._store(2 * SILENT_SECONDS + (1 << in_flight.bit_length()) // _SLOWEST_LINK, retries_itself)

    def call(
        self, name: str, request: Callable[[], Result], quick: bool = False, stop: threading.Event | None = None
    ) -> Result:
        """Run ``request``, and retry transient failures with backoff: once if ``quick``, and not after ``stop``."""
        stop = stop or threading.Event()
        end = math.inf
        failures = 0
        pause = min(0.1, self.retry_seconds / 100)
        while True:
            try:
                result = request()
            except CheckpointError:
                raise
            except Exception as error:
                failure = translate(error, f"{self.address.url}/{name}".rstrip("/"))
            else:
                self._has_answered = True
                return result
            # From the first failure, as a slow upload may have taken longer than that to fail.
            end = min(end, time.monotonic() + self.retry_seconds)
            failures += 1
            left = end - time.monotonic()
            # Credentials that have worked may be refreshed by the next try. Those that never have need a person.
            if isinstance(failure, NoToken) and not self._has_answered and (failures > 1 or left <= 0):
                raise Refused(errno.EACCES, str(failure.strerror), failure.filename)
            if not isinstance(failure, Transient) or left <= 0 or (quick and failures > 1):
                raise failure
            # Not the global generator, whose state belongs to the training.
            if stop.wait(min(left, pause * random.SystemRandom().uniform(0.5, 1))):
                raise failure
            pause = min(2 * pause, self.retry_seconds / 12)

    def _store(self, timeout: float, retries_itself: bool = False) -> Any:
        global _first_user
        if _first_user not in (None, os.getpid()):
            why = "a process forked after a bucket was used cannot use one; start it with the 'spawn' method"
            raise OSError(errno.ENOTSUP, why, self.address.url)
        if (timeout, retries_itself) not in self._stores:
            # A read timeout would also run while a request is being sent, so uploads have none.
            timeouts = {"timeout": timeout} if timeout else {"timeout": 3600, "read_timeout": SILENT_SECONDS}
            retry = self._retry_of_parts(timeout) if retries_itself else _NO_RETRY
            self._stores[timeout, retries_itself] = self.address.store(timeouts, retry)
        _first_user = os.getpid()
        return self._stores[timeout, retries_itself]

    def _retry_of_parts(self, timeout: float) -> dict[str, Any]:
        """Have obstore retry parts, as only it can. Its clock includes the first try, so a count is what bounds it."""
        if not self.retry_seconds:
            return _NO_RETRY
        budget = timedelta(seconds=self.retry_seconds)
        backoff = {"init_backoff": budget / 200, "max_backoff": budget / 25, "base": 4}
        return {"max_retries": 30, "backoff": backoff, "retry_timeout": budget + timedelta(seconds=timeout)}
