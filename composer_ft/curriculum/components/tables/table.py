"""The rows that a dataset names: files, a folder, or a dataset on the Hugging Face hub."""

import functools
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from composer_ft.curriculum.components import BadArgument, Context, paths
from composer_ft.curriculum.components.chunks import Part, in_chunks
from composer_ft.curriculum.components.tables import readers
from composer_ft.curriculum.components.tables.arrow_files import library_rows
from composer_ft.curriculum.components.tables.csv_files import CSV_HINT
from composer_ft.curriculum.components.tables.json_files import JSON_HINT
from composer_ft.curriculum.components.tables.rows import UTF_8, Row, folded
from composer_ft.data.identity import fingerprint_of
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import unknown

_TEXT = {"encoding": UTF_8}
_CSV = {"keep_default_na": False, "skipinitialspace": True, **_TEXT}  # Or a text that reads "NA" would be missing.
_FORMATS: dict[str, dict[str, Any]] = {"json": {}, "csv": _CSV, "parquet": {}, "text": _TEXT, "arrow": {}}
"""The file formats, each with its default arguments for ``load_dataset``."""
_OTHER_NAMES = {"jsonl": "json", "ndjson": "json", "tsv": "csv", "txt": "text"}
_ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar"}
_COMPRESSED = {".gz", ".bz2", ".xz", ".zst"}
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
_CHUNKS_TO_LOOK_AT = 8
_LIBRARY_ROWS_TO_LOOK_AT = 256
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
    is_saved: bool = False
    """Whether ``path`` is a folder that ``save_to_disk`` has written."""

    @property
    def title(self) -> str:
        """Name what ``load`` gives, whose rows are numbered through all of its files, from the split's start."""
        name = Path(self.path).name if self.files is None else first_few((file.name for file in self.files), 3)
        return name if self.split == "train" else f"{name} ({self.split})"

    def load(self, streaming: bool = False) -> Any:
        """Load the rows through the ``datasets`` library."""
        import datasets

        if self.is_saved:
            rows = _saved_rows(self.path, self.split)
            return rows.to_iterable_dataset() if streaming else rows
        options = {**_FORMATS.get(self.path, {}), **self.options}
        files = self.data_files if self.files is None else [glob.escape(str(file)) for file in self.files]
        return datasets.load_dataset(
            self.path, self.config_name, data_files=files, split=self.split, streaming=streaming, **options
        )


def _saved_rows(folder: str, split: str) -> Any:
    import datasets

    saved = datasets.load_from_disk(folder)
    if not isinstance(saved, dict):  # It may be one split of a larger dataset, and then has that one's name too.
        saved = dict.fromkeys(("train", Path(folder).name, str(saved.split or "train")), saved)
    if split in saved:
        return saved[split]
    chosen = _slices(split, {name: len(rows) for name, rows in saved.items()})
    return datasets.concatenate_datasets([saved[name].select(numbers) for name, numbers in chosen])


def _slices(split: str, lengths: Mapping[str, int]) -> list[tuple[str, range]]:
    """The rows that a split such as ``train[:90%]`` stands for."""
    import datasets

    try:
        parts = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)
    except ValueError as error:
        raise BadArgument("split", str(error) if "[" in split else unknown("split", split, lengths)) from None
    return [(part.splitname, range(lengths[part.splitname])[part.from_ : part.to]) for part in parts]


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
    local = None if path in (None, "jsonl", *_FORMATS) else paths.existing(context.folder, str(path))
    path = path if local else _OTHER_NAMES.get(str(path), path)
    if path is not None and path not in _FORMATS:
        if local is not None and local.is_file():
            raise BadArgument("path", f"takes a format, such as json. Did you mean data_files: {path}?")
        # Edition 1 reads the splits of a saved dataset as any other folder of files.
        marks = ["state.json"] if context.is_legacy or data_files else ["state.json", "dataset_dict.json"]
        is_saved = local is not None and any((local / mark).is_file() for mark in marks)
        return Location(str(local or path), None, *rest, is_saved)
    if data_files is None:
        raise BadArgument("path", f"{path or 'a dataset without a path'} needs data_files")
    files = paths.matching(context.folder, data_files, "data_files")
    workbook = next((file for file in files if file.suffix.lower() in _WORKBOOKS), None)
    if workbook is not None and not context.is_legacy:
        raise BadArgument("data_files", f"{workbook.name} is a workbook. Save its sheet as CSV in UTF-8")
    return Location(path or _format_of(files), files, *rest)


def _format_of(files: list[Path]) -> str:
    names = (Path(file.stem) if file.suffix.lower() in _COMPRESSED | _ARCHIVES else file for file in files)
    suffixes = {name.suffix[1:].lower() for name in names}
    formats = {_OTHER_NAMES.get(suffix, suffix) for suffix in suffixes}
    if len(formats) != 1 or not formats <= _FORMATS.keys():
        raise BadArgument("data_files", f"their names do not show one format. Give it as path: {', '.join(_FORMATS)}")
    return formats.pop()


class Table:
    """Rows that can be read again, part by part. ``identity`` changes whenever they do."""

    def __init__(
        self, parts: list[Part], identity: Any, notes: list[str], kind: str, most_to_look_at: int | None = None
    ) -> None:
        self.parts = parts
        self.identity = identity
        self.notes = notes
        self._kind = kind
        chunks = islice(in_chunks(islice(self.rows(), most_to_look_at)), _CHUNKS_TO_LOOK_AT)
        self.first_rows = [row for chunk in chunks for row in chunk]
        if not self.first_rows:
            raise ValueError("it has no rows")
        self.columns = list(dict.fromkeys(str(column) for row in self.first_rows for column in row.values))

    def rows(self) -> Iterator[Row]:
        return (row for part in self.parts for row in part.read())

    def has(self, column: str) -> bool:
        return folded(column) in map(folded, self.columns)

    def require(self, argument: str, column: str) -> str:
        """Return the column that ``argument`` names, if the first rows have it."""
        if not self.has(column):
            raise self.error(argument, unknown("column", column, self.columns))
        if self.has(f"{column}.1"):  # As pandas names the second.
            self.notes.append(f"Of the columns that are named {column!r}, only the first is used.")
        return column

    def error(self, argument: str, cause: str) -> BadArgument:
        """The error for columns that are not the expected ones, with what may have hidden them."""
        hints = {"csv": CSV_HINT, "json": JSON_HINT if len(self.first_rows) == 1 else ""}
        return BadArgument(argument, f"{cause} {hints.get(self._kind, '')}".strip())


def open_table(context: Context, location: Location) -> Table:
    """Open a table of conversations."""
    as_written = location
    if location.path == "csv":  # A completion may begin with a space.
        as_written = replace(location, options={"skipinitialspace": None, **location.options})
    return table_of_files(context, as_written) or table_of_library(context, location.load(), location)


def table_of_files(context: Context, location: Location) -> Table | None:
    """Read files one row at a time, with no copy on disk. None for what only the ``datasets`` library can read."""
    files = location.files
    is_whole = location.split in ("train", "all")
    read = readers.reader_for(location.path, location.options)
    if files is None or read is None or (location.path == "parquet" and not is_whole) or any(map(_is_packed, files)):
        return None
    names = [os.path.relpath(file, context.folder) for file in files]
    parts = [
        Part(file.stat().st_size, functools.partial(read, file, name)) for file, name in zip(files, names, strict=True)
    ]
    identity = [location.path, location.options, location.split, names, paths.stamps(files)]
    return Table(parts if is_whole else list(_sliced(parts, location.split)), identity, context.notes, location.path)


def _is_packed(file: Path) -> bool:
    """Whether a file is an archive, or is compressed in a way that its suffix does not tell."""
    if _ARCHIVES & set(file.suffixes):
        return True
    with file.open("rb") as opened:
        if file.suffix.lower() in _COMPRESSED or b"\0" not in opened.read(512):  # For text, spare the slow import.
            return False
    from datasets.utils.extract import Extractor

    return Extractor.infer_extractor_format(file) is not None


def _sliced(parts: list[Part], split: str) -> Iterator[Part]:
    lengths = [sum(1 for _ in part.read()) for part in parts]
    for _, chosen in _slices(split, {"train": sum(lengths)}):
        before = 0
        for part, length in zip(parts, lengths, strict=True):
            own = range(max(chosen.start - before, 0), min(chosen.stop - before, length))
            if own:
                yield Part(part.size * len(own) // length, functools.partial(_some_rows, part, own))
            before += length


def _some_rows(part: Part, numbers: range) -> Iterator[Row]:
    return islice(part.read(), numbers.start, numbers.stop)


def table_of_library(context: Context, rows: Any, location: Location) -> Table:
    """``rows`` is what ``location.load`` has given."""
    name = location.title
    rest = context.notes, location.path, _LIBRARY_ROWS_TO_LOOK_AT
    if not hasattr(rows, "__len__"):
        return Table([Part(0, functools.partial(library_rows, rows, name))], None, *rest)

    def part(start: int) -> Part:
        chosen = range(start, min(start + _ROWS_A_PART, len(rows)))
        size = rows.data.nbytes * len(chosen) // len(rows)
        return Part(size, lambda: library_rows(rows.select(chosen), name, start))

    files = [Path(file["filename"]) for file in rows.cache_files]
    identity = [len(rows), location.split, paths.stamps(files), fingerprint_of(rows)]
    return Table(list(map(part, range(0, len(rows), _ROWS_A_PART))), identity, *rest)
