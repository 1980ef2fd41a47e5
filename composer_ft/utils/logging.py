"""What the package tells the person who reads the job's output."""

import logging
import os
import sys
import warnings
from collections.abc import Iterable

from composer_ft.errors import ResumeWarning


class _UntilLoggingIsConfigured(logging.Handler):
    """Where a run resumed belongs in every job's output, also when the script never sets up logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(record.getMessage(), file=sys.stderr, flush=True)


_log = logging.getLogger("composer_ft")
_log.addHandler(_UntilLoggingIsConfigured())
if _log.level == logging.NOTSET:
    _log.setLevel(logging.INFO)


def say(message: str, any_rank: bool = False) -> None:
    """Log a line once for the job. ``any_rank`` is for what rank 0 may not know."""
    if any_rank or os.environ.get("RANK", "0") == "0":
        _log.info(message)


def warn(message: str) -> None:
    warnings.warn(message, ResumeWarning, stacklevel=2)


def some(names: Iterable[str], most: int = 5) -> str:
    """List the first few names and count the rest."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
