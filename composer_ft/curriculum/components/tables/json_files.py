"""Read JSON Lines and JSON."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from composer_ft.curriculum.components.tables.rows import UTF_8, Row, open_text
from composer_ft.utils.parsing import unknown

JSON_HINT = (
    "If the rows are under one key, name it as in load_arguments: {field: data}. "
    "From pandas, save them with orient='records'"
)
_SPACE = re.compile(r"\s*")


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
