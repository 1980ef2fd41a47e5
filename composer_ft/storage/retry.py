"""Tell the failures of storage that may pass from those that a person must fix, and wait the former out."""

import contextlib
import errno
import math
import os
import time
from collections.abc import Callable, Iterator

from composer_ft.errors import CheckpointError, Preempted
from composer_ft.storage.backend import Result
from composer_ft.storage.object_store.errors import Refused, Transient
from composer_ft.utils.logging import log, log_info

RETRY_VARIABLE = "COMPOSER_FT_RETRY_SECONDS"
_PASSING = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EINTR, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENOMEM, errno.ENOBUFS, errno.EMFILE, errno.ENFILE),
    getattr(errno, "EREMOTEIO", errno.EIO),
}
# As multiples of ``retry_seconds()``, so that one setting scales them all.
_LIMIT = 5
_LEAST_IDLE_WAIT = 1 / 10
_FIRST_PAUSE = 1 / 1000
_LONGEST_PAUSE = 1 / 6
_NAP_SECONDS = 0.05


class TransientError(CheckpointError):
    """The storage has failed in a way that may be over by the next attempt."""


class RestartNeeded(Preempted, CheckpointError):
    """What a script gets for a ``TransientError``: still a ``CheckpointError``, but uncaught it exits with 75."""


def retry_seconds() -> float:
    """For how long one request to a bucket is retried."""
    text = os.environ.get(RETRY_VARIABLE) or "180"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 1e6:
        raise CheckpointError(f"{RETRY_VARIABLE} must be a number of seconds from 0 to 1000000, not {text!r}.")
    return seconds


def may_pass(error: OSError) -> bool:
    """Whether the same operation may work later, with nobody's help."""
    if isinstance(error, Transient | TimeoutError | ConnectionError):
        return True
    return error.errno in _PASSING and not isinstance(error, Refused)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def checkpoint_error(message: str, cause: OSError) -> CheckpointError:
    """Make the error for ``cause``, of the kind that says whether a restart may help."""
    return (TransientError if may_pass(cause) else CheckpointError)(message)


@contextlib.contextmanager
def asking_for_a_restart() -> Iterator[None]:
    """Turn a ``TransientError`` into exit code 75. Python prints nothing for an exit, so this logs the cause."""
    try:
        yield
    except TransientError as error:
        log_info(f"{error}\nA restart may help: run the same command again.")
        raise RestartNeeded(str(error)) from error


class Retries:
    """Repeats the operations of one save while they fail in a way that may pass.

    ``check`` is called before each further try and during the pauses, and raises if the save is cancelled.
    """

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._unit = retry_seconds()
        self._idle: tuple[float, float] | None = None
        """Since when training has been waiting for the save, and for how long it may."""

    def training_waits(self, unsaved_seconds: float) -> None:
        """From now on, retry only for as long as it would take to train the unsaved steps again."""
        self._idle = self._idle or (time.monotonic(), max(unsaved_seconds, _LEAST_IDLE_WAIT * self._unit))

    def run(self, what: str, operation: Callable[[], Result]) -> Result:
        """Return the result of ``operation``, or raise its last error. The log calls the save ``what``."""
        failing_since = None
        pause = _FIRST_PAUSE * self._unit
        while True:
            try:
                return _with_os_errors(operation)
            except OSError as error:
                is_first = failing_since is None
                failing_since = failing_since or time.monotonic()
                if not may_pass(error) or self._is_over(failing_since):
                    raise
                if is_first:
                    log.warning("Cannot write %s: %s. Trying again.", what, error.strerror or error)
            wakes_at = time.monotonic() + pause
            while (left := wakes_at - time.monotonic()) > 0 and not self._is_over(failing_since):
                self._check()
                time.sleep(min(left, _NAP_SECONDS))
            pause = min(2 * pause, _LONGEST_PAUSE * self._unit)

    def _is_over(self, failing_since: float) -> bool:
        end = failing_since + _LIMIT * self._unit
        if self._idle is not None:
            since, seconds = self._idle
            end = min(end, max(since, failing_since) + seconds)
        return time.monotonic() >= end


def _with_os_errors(operation: Callable[[], Result]) -> Result:
    """Undo the store's wrapping of a read that has failed, so that it is retried as a write is."""
    try:
        return operation()
    except TransientError as error:
        raise error.__cause__ or error from None
