"""Read CSV through pandas, so that each cell comes as it is written, or else an error says why not."""

import contextlib
import csv
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from composer_ft.curriculum.components.tables.rows import UTF_8, Row, open_text, size_of

CSV_HINT = (
    "If there are lines above the header, add load_arguments: {skiprows: 1}, with their number. "
    "For another separator, add load_arguments: {sep: ';'}"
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
CSV_OPTIONS = {
    *("encoding", "sep", "header", "names", "skiprows", "nrows", "comment", "index_col", "usecols", "on_bad_lines"),
    *("quoting", "quotechar", "escapechar", "doublequote", "skipinitialspace", "na_values", "keep_default_na"),
    *_CSV_SYNONYMS,
}
_ROWS_A_READ = 256
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
"""No text has it, so each line is one cell."""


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
    return Row(values, place, size_of(values))
