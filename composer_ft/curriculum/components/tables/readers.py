"""Choose the reader of a file. No value gets another type, and no row needs another's columns."""

import functools
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from composer_ft.curriculum.components.tables.arrow_files import parquet_rows
from composer_ft.curriculum.components.tables.csv_files import CSV_OPTIONS, csv_rows
from composer_ft.curriculum.components.tables.json_files import json_rows
from composer_ft.curriculum.components.tables.rows import UTF_8, Row, open_text


def line_rows(path: Path, name: str, encoding: str = UTF_8) -> Iterator[Row]:
    """Read each line as a row with the column ``text``."""
    with open_text(path, encoding) as file:
        for line, text in enumerate(file, start=1):
            yield Row({"text": text.removesuffix("\n")}, f"{name}:{line}", len(text))


_READERS: dict[str, tuple[Callable[..., Iterator[Row]], set[str]]] = {
    "json": (json_rows, {"encoding", "field"}),
    "csv": (csv_rows, CSV_OPTIONS),
    "text": (line_rows, {"encoding"}),
    "parquet": (parquet_rows, set()),
}
"""Each format's reader, with the ``load_arguments`` that it knows."""


def reader_for(kind: str, options: dict[str, Any]) -> Callable[[Path, str], Iterator[Row]] | None:
    """The reader of a format with these ``load_arguments``, or None if only the ``datasets`` library knows them."""
    read, known = _READERS.get(kind, (None, set()))
    if read is None or not options.keys() <= known:
        return None
    return functools.partial(_naming_errors, functools.partial(read, **options))


def _naming_errors(read: Callable[[Path, str], Iterator[Row]], path: Path, name: str) -> Iterator[Row]:
    try:
        yield from read(path, name)
    except UnicodeError as error:
        fix = "Save it as UTF-8, or name its own, as in load_arguments: {encoding: cp1252} or {encoding: utf-16}"
        raise ValueError(f"{name} has another encoding than {getattr(error, 'encoding', 'that')}. {fix}") from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(str(error) if str(error).startswith(name) else f"{name}: {error}") from None
