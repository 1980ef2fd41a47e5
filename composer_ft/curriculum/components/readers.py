"""Read the rows of one file, as they are written: no value gets another type, and no row needs another's columns."""

import contextlib
import csv
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from fsspec.implementations.local import LocalFileSystem

from composer_ft.curriculum.components.paths import composed

UTF_8 = "utf-8-sig"
"""With or without the mark that Windows puts first."""
_ROWS_A_READ = 256
_SEPARATORS = ",;\t|"
_SPACE = re.compile(r"\s*")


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
    compression = None if path.suffix == ".zip" else "infer"  # Of an archive, fsspec would read only the first file.
    file: TextIO = LocalFileSystem().open(str(path), "rt", compression=compression, encoding=encoding, newline=newline)
    return file


def json_rows(path: Path, name: str, encoding: str = UTF_8, field: str | None = None) -> Iterator[Row]:
    """Read JSON Lines, or JSON with a list of rows, which may be under ``field``."""
    with open_text(path, encoding) as file:
        for line, value, size in _json_values(file, name):
            value = value.get(field) if field is not None and isinstance(value, dict) else value
            rows = value if isinstance(value, list) else [value]
            for number, row in enumerate(rows, start=1):
                place = f"{name}, row {number}" if rows is value else f"{name}:{line}"
                if not isinstance(row, dict | str):
                    raise ValueError(f"{place}: a row has names with values, as in {{...}}, but this is {row!r:.60}")
                yield Row(row if isinstance(row, dict) else {"text": row}, place, size // len(rows))


def _json_values(file: TextIO, name: str) -> Iterator[tuple[int, Any, int]]:
    """Give each JSON value with its line and size. The file is read whole only if its first value spans lines."""
    decoder = json.JSONDecoder(strict=False)
    is_first = True
    for line, text in enumerate(file, start=1):
        text = text.lstrip("\ufeff")  # Files that were joined each have such a mark.
        start = 0
        while (start := _SPACE.match(text, start).end()) < len(text):  # type: ignore[union-attr]
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if is_first and error.pos >= len(text.rstrip()) and (rest := file.read()):
                    text += rest
                    continue
                within = min(error.pos, len(text.rstrip()))
                raise ValueError(f"{name}:{line + text.count(chr(10), 0, within)}: is not JSON: {error.msg}") from None
            yield line, value, end - start
            is_first = False
            start = end


def csv_rows(path: Path, name: str, encoding: str = UTF_8, **options: Any) -> Iterator[Row]:
    """Read a table with a header. The ``options`` are those of ``pandas.read_csv``."""
    import pandas

    if not options.keys() & {"sep", "delimiter"}:
        options["sep"] = _separator(path, encoding, options.get("skiprows"))
    as_written = {"dtype": str, "keep_default_na": False, "skipinitialspace": True, "index_col": False}
    with open_text(path, encoding) as file:
        try:
            tables = pandas.read_csv(file, **{**as_written, "chunksize": _ROWS_A_READ, **options})
            records = (record for table in tables for record in table.to_dict("records"))
            for number, record in enumerate(records, start=1):
                values = {column: cell if isinstance(cell, str) and cell else None for column, cell in record.items()}
                yield Row(values, f"{name}, row {number} below the header", _size_of(values))
        except pandas.errors.EmptyDataError:
            return
        except pandas.errors.ParserError as error:
            raise ValueError(f"{name}: {str(error).strip()}. {CSV_HINT}") from None


CSV_HINT = (
    "If there are lines above the header, add load_arguments: {skiprows: 2}, with their number. "
    "For another separator, add load_arguments: {sep: ';'}"
)


def _separator(path: Path, encoding: str, skipped: Any) -> str:
    with open_text(path, encoding) as file, contextlib.suppress(csv.Error):  # One column has no separator.
        lines = islice(file, skipped if isinstance(skipped, int) else 0, None)
        return csv.Sniffer().sniff(next(filter(str.strip, lines), ""), _SEPARATORS).delimiter
    return ","


def line_rows(path: Path, name: str, encoding: str = UTF_8) -> Iterator[Row]:
    """Read each line as a row with the column ``text``."""
    with open_text(path, encoding) as file:
        for line, text in enumerate(file, start=1):
            yield Row({"text": text.removesuffix("\n")}, f"{name}:{line}", len(text))


def parquet_rows(path: Path, name: str) -> Iterator[Row]:
    """Read Parquet, with the types that the ``datasets`` library has noted in it."""
    import datasets
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        done = 0
        for batch in file.iter_batches(_ROWS_A_READ):
            yield from library_rows(datasets.Dataset(pyarrow.table(batch), fingerprint="unused"), name, done)
            done += len(batch)


def library_rows(rows: Any, name: str, before: int = 0) -> Iterator[Row]:
    """Read a dataset of the ``datasets`` library, of which ``before`` rows come earlier."""
    import datasets

    features = rows.features or {}
    media = [column for column, kind in features.items() if isinstance(kind, datasets.Image | datasets.Audio)]
    for number, values in enumerate(rows.remove_columns(media) if media else rows, start=before + 1):
        yield library_row(values, features, f"{name}, row {number}")


def library_row(values: dict[str, Any], features: Any, place: str) -> Row:
    """Give the labels in one of the library's rows their names back."""
    named = {
        column: ClassValue(values[column], kind.names)
        for column, kind in (features or {}).items()
        if hasattr(kind, "names") and isinstance(values.get(column), int)
    }
    return Row(values | named, place, _size_of(values))


def _size_of(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list) and value and isinstance(value[0], dict | str):
        return sum(map(_size_of, value))
    return len(value) if isinstance(value, str | list) else 1


_READERS: dict[str, Callable[..., Iterator[Row]]] = {
    "json": json_rows,
    "csv": csv_rows,
    "text": line_rows,
    "parquet": parquet_rows,
}


def reader_for(kind: str, options: dict[str, Any]) -> Callable[[Path, str], Iterator[Row]] | None:
    """The reader of a format with these ``load_arguments``, or None if only the ``datasets`` library knows them."""
    if (read := _READERS.get(kind)) is None:
        return None
    known = set(inspect.signature(read).parameters) - {"path", "name", "options"}
    if kind == "csv":
        import pandas

        known |= set(inspect.signature(pandas.read_csv).parameters)
        options = {"names" if key == "column_names" else key: value for key, value in options.items()}
    return functools.partial(_naming_errors, functools.partial(read, **options)) if options.keys() <= known else None


def _naming_errors(read: Callable[[Path, str], Iterator[Row]], path: Path, name: str) -> Iterator[Row]:
    try:
        yield from read(path, name)
    except UnicodeError as error:
        fix = "Save it as UTF-8, or name its own, as in load_arguments: {encoding: cp1252} or {encoding: utf-16}"
        raise ValueError(f"{name} has another encoding than {getattr(error, 'encoding', 'that')}. {fix}") from None
    except (OSError, EOFError, ValueError) as error:
        raise ValueError(str(error) if str(error).startswith(name) else f"{name}: {error}") from None
