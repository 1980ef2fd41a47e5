"""What the package tells the person who reads the job's output."""

import contextlib
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Iterable

from composer_ft.errors import ResumeWarning

# All but the tab and the newline; what reverses the direction of text; and the bytes of a file name that are no UTF-8.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Spell out a message's control characters, so that a name in it cannot steer the terminal. Its lines stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _escape_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if _CONTROLS.search(message):
        record.msg = escape_controls(message)
        record.args = ()
    return True


class _UntilLoggingIsConfigured(logging.Handler):
    """Where a run resumed belongs in every job's output, also when the script never sets up logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            with contextlib.suppress(OSError):  # A full disk or a closed pipe must not end the run.
                print(timestamped(record.getMessage()), file=sys.stderr, flush=True)


log = logging.getLogger("composer_ft")
log.addFilter(_escape_record)
log.addHandler(_UntilLoggingIsConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def goes_to_a_person() -> bool:
    """Whether the output is read as it comes, in a terminal or a notebook, and not from a file later."""
    return "ipykernel" in type(sys.stderr).__module__ or bool(getattr(sys.stderr, "isatty", bool)())


def timestamped(line: str) -> str:
    """Put the time in UTC before a line that will be read later."""
    return line if goes_to_a_person() else f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {line}"


def log_info(message: str, any_rank: bool = False) -> None:
    """Log a line once for the job. ``any_rank`` is for what rank 0 may not know."""
    if any_rank or os.environ.get("RANK", "0") == "0":
        log.info(message)


def warn(message: str) -> None:
    """Give a ``ResumeWarning``."""
    warnings.warn(escape_controls(message), ResumeWarning, stacklevel=2)


def first_few(names: Iterable[str], most: int = 5) -> str:
    """List the first few names and count the rest."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
