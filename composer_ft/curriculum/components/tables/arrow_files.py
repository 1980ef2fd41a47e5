"""Read Parquet, and what the ``datasets`` library has loaded."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from composer_ft.curriculum.components.tables.rows import ClassValue, Row, size_of

_BYTES_A_READ = 1 << 20
_MEDIA = re.compile(r"\b(Image|Audio|Video|Pdf)\(")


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
    return Row(values | named, place, size_of(values))
