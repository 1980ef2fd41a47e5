"""The rows that a dataset names: files, a folder, or a dataset on the Hugging Face hub."""

import functools
import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from composer_ft.curriculum.components import BadArgument, Context, paths, readers
from composer_ft.curriculum.components.readers import Row
from composer_ft.curriculum.components.token_cache import Part, in_chunks
from composer_ft.data.identity import fingerprint_of
from composer_ft.utils.parsing import unknown

_TEXT = {"encoding": readers.UTF_8}
_CSV = {"keep_default_na": False, "skipinitialspace": True, **_TEXT}  # Or a text that reads "NA" would be missing.
_FORMATS: dict[str, dict[str, Any]] = {"json": {}, "csv": _CSV, "parquet": {}, "text": _TEXT, "arrow": {}}
"""The file formats, each with its default arguments for ``load_dataset``."""
_OTHER_NAMES = {"jsonl": "json", "ndjson": "json", "tsv": "csv", "txt": "text"}
_ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar"}
_SAVED_BY_THE_LIBRARY = ("state.json", "dataset_dict.json")
_CHUNKS_TO_LOOK_AT = 8
_ROWS_A_PART = 100_000


@dataclass(frozen=True)
class Location:
    """Where rows are, in the words of ``datasets.load_dataset``."""

    path: str
    """A format, a folder, or a name on the hub."""
    files: list[Path] | None
    """The files, if ``path`` is a format."""
    data_files: Any
    split: str
    config_name: str | None
    options: dict[str, Any]

    def load(self, streaming: bool = False) -> Any:
        """Load the rows through the ``datasets`` library."""
        import datasets

        if self.files is None and any(Path(self.path, name).is_file() for name in _SAVED_BY_THE_LIBRARY):
            rows = datasets.load_from_disk(self.path)
            if isinstance(rows, dict) and self.split not in rows:
                raise BadArgument("split", unknown("split", self.split, rows))
            rows = rows[self.split] if isinstance(rows, dict) else rows
            return rows.to_iterable_dataset() if streaming else rows
        options = {**_FORMATS.get(self.path, {}), **self.options}
        files = self.data_files if self.files is None else [glob.escape(str(file)) for file in self.files]
        return datasets.load_dataset(
            self.path, self.config_name, data_files=files, split=self.split, streaming=streaming, **options
        )


def locate(
    context: Context,
    path: str | None,
    data_files: str | Sequence[str] | None,
    split: str,
    config_name: str | None,
    load_arguments: dict[str, Any] | None,
) -> Location:
    """Check the arguments that say where a dataset's rows are. Without ``path``, the files' suffix is their format."""
    rest = data_files, split, config_name, load_arguments or {}
    path = _OTHER_NAMES.get(str(path), path)
    if path is not None and path not in _FORMATS:
        if (local := paths.existing(context.folder, path)) is not None and local.is_file():
            raise BadArgument("path", f"takes a format, such as json. Did you mean data_files: {path}?")
        return Location(str(local or path), None, *rest)
    if data_files is None:
        raise BadArgument("path", f"{path or 'a dataset without a path'} needs data_files")
    files = paths.matching(context.folder, data_files, "data_files")
    return Location(path or _format_of(files), files, *rest)


def _format_of(files: list[Path]) -> str:
    suffixes = {suffix[1:].lower() for file in files for suffix in file.suffixes[-2:]}
    formats = {_OTHER_NAMES.get(suffix, suffix) for suffix in suffixes} & _FORMATS.keys()
    if len(formats) != 1:
        raise BadArgument("data_files", f"their names do not show one format. Give it as path: {', '.join(_FORMATS)}")
    return formats.pop()


class Table:
    """Rows that can be read again, part by part. ``identity`` changes whenever they do."""

    def __init__(self, parts: list[Part], identity: Any, hint: str = "") -> None:
        self.parts = parts
        self.identity = identity
        self._hint = hint
        self.first_rows = [row for chunk in islice(in_chunks(self.rows()), _CHUNKS_TO_LOOK_AT) for row in chunk]
        if not self.first_rows:
            raise ValueError("it has no rows")
        self.columns = list(dict.fromkeys(str(column) for row in self.first_rows for column in row.values))

    def rows(self) -> Iterator[Row]:
        return (row for part in self.parts for row in part.read())

    def has(self, column: str) -> bool:
        return readers.folded(column) in map(readers.folded, self.columns)

    def require(self, argument: str, column: str) -> str:
        """Return the column that ``argument`` names, if the first rows have it."""
        if not self.has(column):
            raise self.error(argument, unknown("column", column, self.columns))
        return column

    def error(self, argument: str, cause: str) -> BadArgument:
        """The error for columns that are not the expected ones, with what may have hidden them."""
        return BadArgument(argument, f"{cause} {self._hint}".strip())


def open_table(context: Context, location: Location) -> Table:
    return table_of_files(context, location) or table_of_library(location.load(), location)


def table_of_files(context: Context, location: Location) -> Table | None:
    """Read files one row at a time, with no copy on disk. None for what only the ``datasets`` library can read."""
    files = location.files
    if files is None or location.split != "train" or any(_ARCHIVES & set(file.suffixes) for file in files):
        return None
    if (read := readers.reader_for(location.path, location.options)) is None:
        return None
    names = [os.path.relpath(file, context.folder) for file in files]
    parts = [
        Part(file.stat().st_size, functools.partial(read, file, name)) for file, name in zip(files, names, strict=True)
    ]
    identity = [location.path, location.options, names, paths.stamps(files)]
    return Table(parts, identity, _hint_for(location))


def table_of_library(rows: Any, location: Location) -> Table:
    """``rows`` is what ``location.load`` has given."""
    name = Path(location.path).name if location.files is None else location.files[0].name
    if not hasattr(rows, "__len__"):
        return Table([Part(0, functools.partial(readers.library_rows, rows, name))], None, _hint_for(location))

    def part(start: int) -> Part:
        chosen = range(start, min(start + _ROWS_A_PART, len(rows)))
        size = rows.data.nbytes * len(chosen) // len(rows)
        return Part(size, lambda: readers.library_rows(rows.select(chosen), name, start))

    files = [Path(file["filename"]) for file in rows.cache_files]
    identity = [len(rows), str(rows.split), paths.stamps(files), fingerprint_of(rows)]
    return Table(list(map(part, range(0, len(rows), _ROWS_A_PART))), identity, _hint_for(location))


def _hint_for(location: Location) -> str:
    return readers.CSV_HINT if location.path == "csv" else ""
