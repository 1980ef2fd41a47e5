"""Read the rows of one file, as they are written: no value gets another type, and no row needs another's columns."""

import contextlib
import csv
import functools
import io
import json
import lzma
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from composer_ft.curriculum.components.paths import composed
from composer_ft.utils.parsing import unknown

UTF_8 = "utf-8-sig"
"""With or without the mark that Windows puts first."""
CSV_HINT = (
    "If there are lines above the header, add load_arguments: {skiprows: 1}, with their number. "
    "For another separator, add load_arguments: {sep: ';'}"
)
JSON_HINT = (
    "If the rows are under one key, name it as in load_arguments: {field: data}. "
    "From pandas, save them with orient='records'"
)
_ABOUT_QUOTES = "EOF inside|end of data|expected after"
_STRAY_QUOTE = (
    "a cell begins with a quote, but does not end with one. If the file's quotes are part of its texts, add "
    "load_arguments: {quoting: 3}. If only spaces follow the closing quotes, add load_arguments: {quoting: 0}"
)
_TOO_LONG = (
    "a row has more cells than the header. Put quotes around a cell that holds the separator. "
    "If each row begins with its name, add load_arguments: {index_col: 0}"
)
_CSV_SYNONYMS = {"column_names": "names", "delimiter": "sep"}
_CSV_OPTIONS = {
    *("encoding", "sep", "header", "names", "skiprows", "nrows", "comment", "index_col", "usecols", "on_bad_lines"),
    *("quoting", "quotechar", "escapechar", "doublequote", "skipinitialspace", "na_values", "keep_default_na"),
    *_CSV_SYNONYMS,
}
_ROWS_A_READ = 256
_BYTES_A_READ = 1 << 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
"""No text has it, so each line is one cell."""
_SPACE = re.compile(r"\s*")
_MEDIA = re.compile(r"\b(Image|Audio|Video|Pdf)\(")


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


def json_rows(path: Path, name: str, encoding: str = UTF_8, field: str | None = None) -> Iterator[Row]:
    """Read JSON Lines, or JSON with a list of rows, which may be under ``field``."""
    with open_text(path, encoding) as file:
        for line, value, size in _json_values(file, name):
            value = _under(field, value) if field is not None and isinstance(value, dict) else value
            rows = value if isinstance(value, list) else [value]
            for number, row in enumerate(rows, start=1):
                place = f"{name}, row {number}" if rows is value else f"{name}:{line}"
                if not isinstance(row, dict | str):
                    raise ValueError(f"{place}: a row has names with values, as in {{...}}, but this is {row!r:.60}")
                yield Row(row if isinstance(row, dict) else {"text": row}, place, size // len(rows))


def _under(field: str, whole: dict[str, Any]) -> Any:
    """The rows under a key, where they may be given column by column."""
    import pandas

    if field not in whole:
        raise ValueError(unknown("field", field, whole))
    rows = whole[field]
    return pandas.DataFrame(rows, dtype=object).to_dict("records") if isinstance(rows, dict) else rows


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
    """Read a table with a header.

    The ``options`` are those of ``pandas.read_csv``. With ``skipinitialspace=None``, the spaces after separators are
    skipped only if the header has them too.
    """
    import pandas

    given = {_CSV_SYNONYMS.get(key, key): value for key, value in options.items()}
    try:
        yield from _rows_of_tables(_tables(path, encoding, _csv_options(path, encoding, given)), name)
    except pandas.errors.EmptyDataError:
        return
    except (pandas.errors.ParserError, csv.Error, _BadRow) as error:
        header = _header(path, encoding, given)
        raise ValueError(f"under the header {header!r:.60}, {_cause_of(error)}. {CSV_HINT}") from None


class _BadRow(ValueError):
    """A row that pandas would read, but not as it is written."""


def _cause_of(error: Exception) -> str:
    if re.search(_ABOUT_QUOTES, str(error)):
        return _STRAY_QUOTE
    if (found := re.search(r"fields in line (\d+)", str(error))) is None:
        return str(error).strip().rstrip(".")
    fix = "Put quotes around a cell that holds the separator, or add load_arguments: {on_bad_lines: skip}"
    return f"line {found[1]} has too many cells. {fix}"


def _csv_options(path: Path, encoding: str, given: dict[str, Any]) -> dict[str, Any]:
    """Complete the user's options, so that pandas gives each cell as it is written or else complains."""
    separator, has_spaces = _dialect(path, encoding, given)
    options = {"dtype": object, "keep_default_na": False, "sep": separator, "skipinitialspace": True, **given}
    if options["skipinitialspace"] is None:
        options["skipinitialspace"] = has_spaces
    if options.get("on_bad_lines") == "skip":
        options["on_bad_lines"] = "warn"  # So that they can be counted.
    # The default engine lets a stray quote swallow rows. The strict one would end a quoted cell at a comment.
    if not given.keys() & {"quoting", "comment"}:
        options["engine"] = "python"
        csv.field_size_limit(2**31 - 1)
    if not given.keys() & {"index_col", "usecols"}:
        options["index_col"] = _index_column(path, encoding, options)
    return options


def _dialect(path: Path, encoding: str, given: dict[str, Any]) -> tuple[str, bool]:
    """The separator in the header, and whether a space follows it."""
    if "names" in given or given.get("header", 0) is None:
        return "\t" if ".tsv" in path.suffixes else ",", False
    header = _header(path, encoding, given)
    with contextlib.suppress(csv.Error):
        dialect = csv.Sniffer().sniff(header, _SEPARATORS)
        return dialect.delimiter, dialect.skipinitialspace
    goes_on = header.count('"') % 2  # The first name has a line break in it.
    return "," if goes_on else _NO_SEPARATOR, False


def _header(path: Path, encoding: str, given: dict[str, Any]) -> str:
    above = {key: given[key] for key in given.keys() & {"skiprows", "header", "comment"} if given[key] is not None}
    lines = _first_rows(path, encoding, {"sep": _NO_SEPARATOR, "quoting": csv.QUOTE_NONE, "nrows": 0, **above})
    return str(lines.columns[0])


def _first_rows(path: Path, encoding: str, options: dict[str, Any]) -> Any:
    import pandas

    with open_text(path, encoding) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pandas.errors.ParserWarning)
        return pandas.read_csv(file, **options)


def _index_column(path: Path, encoding: str, options: dict[str, Any]) -> bool | None:
    """Where the first row is longer than the header, pandas takes its first cell as its name. Check that guess."""
    first = _first_rows(path, encoding, {**options, "nrows": _ROWS_A_READ})
    unnamed = _first_rows(path, encoding, {**options, "nrows": 1, "index_col": False})
    if first.head(1).reset_index(drop=True).equals(unnamed):
        return None
    last_cells = [isinstance(cell, str) and bool(cell) for cell in first.iloc[:, -1]]
    if not any(last_cells):  # Each line ends with a separator.
        return False
    if all(last_cells) and all(str(name).isdigit() for name in first.index):  # As R numbers its rows.
        return None
    raise _BadRow(_TOO_LONG)


def _tables(path: Path, encoding: str, options: dict[str, Any]) -> Iterator[Any]:
    import pandas

    with open_text(path, encoding) as file:
        yield from pandas.read_csv(file, chunksize=_ROWS_A_READ, **options)


def _rows_of_tables(tables: Iterator[Any], name: str) -> Iterator[Row]:
    """Give the rows, and an empty one for each that is skipped. pandas only warns of what it skips or cuts."""
    number = 0
    while True:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            table = next(tables, None)
        complaints = " ".join(str(warning.message) for warning in caught)
        if "loss of data" in complaints:
            raise _BadRow(_TOO_LONG)
        if re.search(_ABOUT_QUOTES, complaints):  # More than one row may be lost.
            raise _BadRow(_STRAY_QUOTE)
        for line in re.findall(r"Skipping line (\d+)", complaints):
            yield Row({}, f"{name}:{line}, which has too many cells", 1)
        if table is None:
            return
        header = list(table.columns)
        for cells in table.to_numpy().tolist():
            number += 1
            yield _csv_row(header, cells, f"{name}, row {number} below the header")


def _csv_row(header: list[Any], cells: list[Any], place: str) -> Row:
    values = {name: cell if isinstance(cell, str) and cell else None for name, cell in zip(header, cells, strict=True)}
    if all(cell and cell.lstrip("\ufeff") == name for name, cell in values.items()):  # As in files that were joined.
        return Row({}, f"{place}, which repeats it", 1)
    return Row(values, place, _size_of(values))


def line_rows(path: Path, name: str, encoding: str = UTF_8) -> Iterator[Row]:
    """Read each line as a row with the column ``text``."""
    with open_text(path, encoding) as file:
        for line, text in enumerate(file, start=1):
            yield Row({"text": text.removesuffix("\n")}, f"{name}:{line}", len(text))


def parquet_rows(path: Path, name: str) -> Iterator[Row]:
    """Read Parquet, with the types that the ``datasets`` library has noted in it."""
    import datasets
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=_BYTES_A_READ, pre_buffer=False) as file:
        columns = _without_media(datasets.Features.from_arrow_schema(file.schema_arrow))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_size = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        done = 0
        for batch in file.iter_batches(min(_BYTES_A_READ // (row_size + 1) + 1, 1024), columns=columns):
            yield from library_rows(datasets.Dataset(pyarrow.table(batch), fingerprint="unused"), name, done)
            done += len(batch)


def library_rows(rows: Any, name: str, before: int = 0) -> Iterator[Row]:
    """Read a dataset of the ``datasets`` library, of which ``before`` rows come earlier."""
    features = rows.features or {}
    columns = _without_media(features)
    for number, values in enumerate(rows.select_columns(columns) if len(columns) < len(features) else rows, before + 1):
        yield library_row(values, features, f"{name}, row {number}")


def _without_media(features: Any) -> list[str]:
    """The columns that need no decoder for images or sound. A table of nothing else keeps them, to keep its rows."""
    return [column for column, kind in features.items() if not _MEDIA.search(repr(kind))] or list(features)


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


_READERS: dict[str, tuple[Callable[..., Iterator[Row]], set[str]]] = {
    "json": (json_rows, {"encoding", "field"}),
    "csv": (csv_rows, _CSV_OPTIONS),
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
