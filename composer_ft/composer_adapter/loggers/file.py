"""``FileLogger``: a restart appends, and marks the values of lost steps. What the job printed stays as it is."""

import contextlib
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from composer.core import State
from composer.loggers import FileLogger, Logger
from composer.utils import format_name_with_dist

from composer_ft._composer import loggers as insides
from composer_ft.loggers.backend import CLOCK_KEY, OrderedBackend, Setting
from composer_ft.notices import say

_VALUE = re.compile(rb"\[metric\]\[batch=(\d+)\]: (.*?)(?:: |$)")
_UNDONE = b"[undone]"
"""As long as the tag that it replaces, so that nothing moves and a kill can do no harm."""
_CHUNK = 1 << 16


class File(OrderedBackend):
    def __init__(self, logger: FileLogger, note: dict[str, Any], setting: Setting) -> None:
        super().__init__(logger, note, setting)
        given, remote = (insides.as_given(logger, name) for name in ("filename_format", "remote_file_name_format"))

        def path(number: int) -> Path:
            return Path(format_name_with_dist(_numbered(given, number), setting.run_name))

        # Composer keeps this flag in a tuple, by a slip.
        overwrites = logger.overwrite in (True, (True,)) and not setting.has_checkpoints
        number = self.claim_number(str(path(1)), lambda each: not overwrites and path(each).is_file())
        if number > 1 and not self.goes_on:
            say(f"{path(1)} is another run's log, so this one goes to {path(number)}.")
        if self.goes_on and not _prepare_to_append(path(number)):
            closed, self.goes_on = path(number), False
            number = self.note["number"] = next(each for each in count(number + 1) if not path(each).exists())
            say(f"{closed} cannot be appended to, so the log goes on in {path(number)}.")
        self._path = path(number)
        logger.filename_format, logger.remote_file_name_format = _numbered(given, number), _numbered(remote, number)
        self._waiting: dict[str, Any] | None = {} if self.goes_on else None
        """Hyperparameters, which a start that has nothing else to say must not repeat."""
        self.replace("init", self._init)
        self.replace("log_hyperparameters", self._log_hyperparameters)

    def go_back(self, step: int | None) -> None:
        self.flush()
        if self._path.is_file():
            with self._path.open("r+b") as file:
                self._mark_lost_values(file, step)
        waiting, self._waiting = self._waiting, None
        self._log_hyperparameters(waiting or {})

    def send(self, metrics: dict[str, Any], step: int | None) -> None:
        insides.end_line(self.logger)
        super().send(metrics, step)

    def flush(self) -> None:
        if self.logger.file is not None:
            self.logger.file.flush()
            os.fsync(self.logger.file.fileno())

    def _init(self, state: State, logger: Logger) -> None:
        with insides.appending_to_files() if self.goes_on else contextlib.nullcontext():
            self.stock("init")(state, logger)

    def _log_hyperparameters(self, values: dict[str, Any]) -> None:
        if self._waiting is None:
            self.stock("log_hyperparameters")(values)
        else:
            self._waiting.update(values)

    def _mark_lost_values(self, file: BinaryIO, saved: int | None) -> None:
        lost, kept = [], []
        for offset, line in _lines_from_the_end(file):
            if (found := _VALUE.match(line)) is None:
                continue
            step, key = int(found[1]), found[2].decode(errors="replace")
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
    """End the line that a kill has torn. Some mounts of buckets open no existing file for writing."""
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
    """Each line with its offset."""
    end, rest = file.seek(0, os.SEEK_END), b""
    while end:
        start = file.seek(max(end - _CHUNK, 0))
        text = file.read(end - start) + rest
        offset, end = start + len(text) + 1, start
        rest, *lines = text.split(b"\n")
        for line in reversed(lines):
            offset -= len(line) + 1
            yield offset, line
    yield 0, rest
