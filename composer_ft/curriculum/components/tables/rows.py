"""A row of a table, and what the readers of all formats share."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from composer_ft.curriculum.components.paths import composed

UTF_8 = "utf-8-sig"
"""With or without the mark that Windows puts first."""


class Row(NamedTuple):
    """One row of a table."""

    values: dict[Any, Any]
    place: str
    """Where it is, for messages."""
    size: int
    """About its characters."""

    def get(self, column: str) -> Any:
        """The value of a column, or None. Case and the spaces around a name do not count."""
        if column in self.values:
            return self.values[column]
        return next((value for name, value in self.values.items() if folded(name) == folded(column)), None)


class ClassValue(NamedTuple):
    """A label that the file stores as a number, with the names of its classes."""

    number: int
    names: Sequence[str]


@functools.lru_cache(maxsize=4096)
def folded(name: Any) -> str:
    """A name without what differs between the ways in which people type it."""
    return composed(str(name)).strip().casefold()


def open_text(path: Path, encoding: str = UTF_8, newline: str | None = None) -> TextIO:
    """Open a file, which may be compressed as its suffix says."""
    if path.suffix == ".zst" and infer_compression(path.name) is None:  # fsspec needs another package for it.
        import pyarrow

        return io.TextIOWrapper(pyarrow.input_stream(str(path), "zstd"), encoding, newline=newline)
    compression = None if path.suffix == ".zip" else "infer"  # Of an archive, fsspec would read only the first file.
    file: TextIO = LocalFileSystem().open(str(path), "rt", compression=compression, encoding=encoding, newline=newline)
    return file


def size_of(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list) and value and isinstance(value[0], dict | str):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, str | list) else 1
