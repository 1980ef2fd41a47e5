"""Resume a ``FileLogger``. What the job printed stays as it is."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from composer.loggers import FileLogger
from composer.utils import format_name_with_dist

from composer_ft.composer_adapter.internals import loggers
from composer_ft.composer_adapter.loggers.backend import CLOCK_KEY, OrderedLoggerBackend, RunContext
from composer_ft.utils.logging import log_info

_VALUE = re.compile(rb"\[metric\]\[batch=(\d+)\]: (.*?)(?:: |$)")
_UNDONE = b"[undone]"
"""As long as the tag that it replaces, so that nothing moves and a kill can do no harm."""
_CHUNK = 1 << 16


class File(OrderedLoggerBackend):
    """Appends to the same file at each attempt, and retags the metrics of lost steps as ``[undone]``."""

    def __init__(self, logger: FileLogger, entry: dict[str, Any], context: RunContext) -> None:
        super().__init__(logger, entry, context)
        self._path = Path()
        self._waiting: dict[str, Any] | None = None
        """Hyperparameters that are held back, so that an attempt which logs nothing else does not repeat them."""
        self._has_tried = False
        self.replace("log_hyperparameters", self._log_hyperparameters)

    def claim(self) -> None:
        logger = self.logger
        context = self.context
        given = loggers.as_given(logger, "filename_format")

        def path(number: int) -> Path:
            return Path(format_name_with_dist(_numbered(given, number), context.run_name))

        # Composer keeps this flag in a tuple, by a slip.
        overwrites = logger.overwrite in (True, (True,)) and not context.is_restart and not self.is_copy
        number = self.claim_number(path(1), lambda number: not overwrites and path(number).is_file())
        if number > 1 and not self.resumes:
            log_info(f"{path(1)} is another run's log, so this one goes to {path(number)}.")
        if self.resumes and not _prepare_to_append(path(number)):
            closed = path(number)
            self.resumes = False
            number = next(later for later in count(number + 1) if not path(later).exists())
            self.entry["number"] = number
            log_info(f"{closed} cannot be appended to, so the log continues in {path(number)}.")
        self._path = path(number)
        logger.filename_format = _numbered(given, number)
        logger.remote_file_name_format = _numbered(loggers.as_given(logger, "remote_file_name_format"), number)
        self._waiting = {} if self.resumes else None

    def open(self, init: Callable[[], None]) -> None:
        if self._has_tried and self.logger.file is not None:
            return  # The last try has opened the file, and then failed to write.
        self._has_tried = True
        with loggers.appending_to_files() if self.resumes else contextlib.nullcontext():
            init()

    def roll_back(self, step: int | None) -> None:
        self.flush()
        if self._path.is_file():
            with self._path.open("r+b") as file:
                self._mark_lost_values(file, step)
        waiting = self._waiting
        self._waiting = None
        self._log_hyperparameters(waiting or {})

    def send(self, metrics: dict[str, Any], step: int | None) -> None:
        loggers.end_line(self.logger)
        super().send(metrics, step)

    def flush(self) -> None:
        if self.logger.file is not None:
            self.logger.file.flush()
            os.fsync(self.logger.file.fileno())

    def _log_hyperparameters(self, values: dict[str, Any]) -> None:
        if self._waiting is None:
            loggers.original(self.logger, "log_hyperparameters")(values)
        else:
            self._waiting.update(values)

    def _mark_lost_values(self, file: BinaryIO, saved: int | None) -> None:
        """Retag the values after step ``saved``, and note those that the step has already."""
        lost = []
        kept = []
        for offset, line in _lines_from_the_end(file):
            if (found := _VALUE.match(line)) is None:
                continue
            step = int(found[1])
            key = found[2].decode(errors="replace")
            is_torn = step == saved and not line.endswith(b" ")
            if saved is None or step > saved or is_torn:
                lost.append(offset)
            elif step == saved:
                kept.append(key)
            elif key == CLOCK_KEY:
                break
        self.expect_again(saved, kept[::-1])
        for offset in lost:
            file.seek(offset)
            file.write(_UNDONE)


def _prepare_to_append(path: Path) -> bool:
    """End a line that a kill has torn. Return False if the file cannot be reopened, as in some mounted buckets."""
    if not path.is_file():
        return True
    try:
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")
    except OSError:
        return False
    return True


def _numbered(name: str, number: int) -> str:
    stem, suffix = os.path.splitext(name)  # noqa: PTH122  It is a format, which Path would normalize.
    return name if number == 1 else f"{stem}.{number}{suffix}"


def _lines_from_the_end(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its offset, last line first."""
    end = file.seek(0, os.SEEK_END)
    rest = b""
    while end:
        start = file.seek(max(end - _CHUNK, 0))
        text = file.read(end - start) + rest
        offset = start + len(text) + 1
        end = start
        rest, *lines = text.split(b"\n")
        for line in reversed(lines):
            offset -= len(line) + 1
            yield offset, line
    yield 0, rest
