"""JSON Lines, CSV, Parquet and hub datasets, through the ``datasets`` library."""

import copy
import glob
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import datasets
import torch
from composer.utils import dist
from torch.utils.data import Dataset, IterableDataset

from composer_ft.curriculum.parts import BadArgument, Context, paths, text
from composer_ft.curriculum.parts.collate import class_of
from composer_ft.data.delegate import GoesOn
from composer_ft.data.fingerprint import Digested
from composer_ft.data.identity import fingerprint_of
from composer_ft.data.libraries import holds_a_lossy_stream
from composer_ft.spelling import unknown

_FORMATS = ("json", "csv", "parquet", "text", "arrow")
_ROWS_A_READ = 1000


def dataset(
    context: Context,
    path: str,
    data_files: str | Sequence[str] | None = None,
    split: str = "train",
    streaming: bool = False,
    config_name: str | None = None,
    text_column: str = "text",
    text_pair_column: str | None = None,
    input_column: str = "features",
    label_column: str = "label",
    load_arguments: dict[str, Any] | None = None,
) -> Any:
    """``path`` is a format, with ``data_files``; or a folder; or a name on the hub."""
    path, files, options = {"jsonl": "json"}.get(path, path), None, dict(load_arguments or {})
    if path in _FORMATS:
        if data_files is None:
            raise BadArgument("path", f"{path} needs data_files")
        files = paths.matching(context.folder, data_files, "data_files")
        data_files = [glob.escape(str(each)) for each in files]
        options = {"encoding": "utf-8-sig", **options} if path in ("csv", "text") else options
        if path == "csv":  # Or a text that reads "None" or "NA" would be missing.
            options = {"keep_default_na": False, "skipinitialspace": True, **options}
    elif (local := paths.existing(context.folder, path)) is not None and local.is_file():
        raise BadArgument("path", f"takes a format, such as json. Did you mean data_files: {path}?")
    else:
        path = str(local or path)
    rows = datasets.load_dataset(path, config_name, data_files=data_files, split=split, streaming=streaming, **options)
    first = next(iter(copy.deepcopy(rows)), None)
    if first is None:
        raise ValueError("it has no rows")

    def column(argument: str, name: str) -> str:
        if name not in first and path == "csv" and len(first) == 1:
            hint = "If commas do not separate them, add load_arguments: {sep: ';'}"
            raise BadArgument(argument, f"the only column is {next(iter(first))!r}. {hint}")
        if name not in first:
            raise BadArgument(argument, unknown("column", name, first))
        return name

    is_tokenised = "input_ids" in first and text_column not in first
    columns: dict[str, str] = {}
    if context.labels is not None:
        columns = {"label": column("label_column", label_column)}
        columns |= {"input_ids": "input_ids"} if is_tokenised else {"text": column("text_column", text_column)}
        columns |= {"text_pair": column("text_pair_column", text_pair_column)} if text_pair_column else {}
        if not streaming:
            _check_labels(rows, columns, context.labels)
    elif context.tokenizer is not None and not is_tokenised:
        if not isinstance(first[column("text_column", text_column)], str | None):
            raise BadArgument("text_column", f"{text_column!r} holds no text, but {first[text_column]!r:.60}")
        if not streaming:
            return text.packed(context, [_identity(rows), text_column], lambda: _pieces(rows, text_column))
        return _Stream(rows, files, _Packer(context.tokenizer, text_column, context.require_tokenizer()))
    elif context.takes_pairs:
        columns = {"input": column("input_column", input_column), "label": column("label_column", label_column)}
    sample = _Sample(columns, context.takes_pairs)
    return _Stream(rows, files, sample) if streaming else _Rows(rows, sample)


class _Sample:
    """Turns a row into a sample. It has the same shape as ``_Packer``, so that a stream can take either."""

    def __init__(self, columns: dict[str, str], as_pair: bool) -> None:
        self._columns, self._as_pair = columns, as_pair

    def add(self, row: dict[str, Any], waiting: list[Any]) -> None:
        waiting.append(row)

    def take(self, waiting: list[Any]) -> Any:
        return self.of(waiting.pop()) if waiting else None

    def of(self, row: dict[str, Any]) -> Any:
        picked = {key: row[column] for key, column in self._columns.items()} or row
        return (torch.tensor(picked["input"], dtype=torch.float32), picked["label"]) if self._as_pair else picked


class _Packer:
    def __init__(self, tokenizer: Any, column: str, length: int) -> None:
        self._tokenizer, self._column, self._length = tokenizer, column, length

    def add(self, row: dict[str, Any], waiting: list[int]) -> None:
        if row[self._column]:
            waiting.extend(text.tokenised(self._tokenizer, [(row[self._column], True)]))

    def take(self, waiting: list[int]) -> dict[str, torch.Tensor] | None:
        if len(waiting) < self._length:
            return None
        ids, waiting[: self._length] = torch.tensor(waiting[: self._length]), []
        return {"input_ids": ids, "labels": ids.clone()}


class _Rows(Dataset[Any], Digested):
    def __init__(self, rows: datasets.Dataset, sample: _Sample) -> None:
        self._rows, self._sample, self.digest = rows, sample, fingerprint_of(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._sample.of(self._rows[index])


class _Source:
    """Hides the stream from the trainer, which would doubt its state. That is used only if it is whole."""

    __slots__ = ("is_whole", "reading", "rows")

    def __init__(self, rows: Any) -> None:
        self.rows, self.reading, self.is_whole = rows, rows, not holds_a_lossy_stream(rows)


class _Stream(IterableDataset[Any], Digested, GoesOn):
    """The rows in their order, dealt out to the ranks in turn."""

    def __init__(self, rows: Any, files: list[Any] | None, maker: _Sample | _Packer) -> None:
        self._source, self._maker = _Source(rows), maker
        self.digest = paths.digest_of_sizes(None, files) if files else f"{rows.num_shards} shards"
        self._rank, self._ranks = dist.get_global_rank(), dist.get_world_size()
        self._seen = 0
        self._waiting: list[Any] = []
        self._loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        rows = self._source.reading.state_dict() if self._seen and self._source.is_whole else None
        return {"rows": rows, "seen": self._seen, "waiting": list(self._waiting)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def __iter__(self) -> Iterator[Any]:
        source, loaded, self._loaded = self._source, self._loaded or {"rows": None, "seen": 0, "waiting": []}, None
        self._seen, self._waiting = loaded["seen"], list(loaded["waiting"])
        # A copy, as the library's stream would start every later pass from the state that it was once given.
        source.reading = copy.deepcopy(source.rows)
        if seeks := source.is_whole and loaded["rows"] is not None:
            source.reading.load_state_dict(loaded["rows"])
        rows = iter(source.reading)
        deque(islice(rows, 0 if seeks else self._seen), maxlen=0)
        while True:
            while (sample := self._maker.take(self._waiting)) is not None:
                yield sample
            if (row := next(rows, None)) is None:
                return
            self._seen += 1
            if (self._seen - 1) % self._ranks == self._rank:
                self._maker.add(row, self._waiting)


def _identity(rows: datasets.Dataset) -> Any:
    return [len(rows), str(rows.split), [each["filename"] for each in rows.cache_files], fingerprint_of(rows)]


def _pieces(rows: datasets.Dataset, column: str) -> Iterator[text.Piece]:
    for batch in rows.select_columns(column).iter(_ROWS_A_READ):
        yield from ((each, True) for each in batch[column] if each)


def _check_labels(rows: datasets.Dataset, columns: dict[str, str], labels: list[str]) -> None:
    for key, column in columns.items():
        if empty := rows.data.column(column).null_count:
            raise BadArgument(f"{key}_column", f"{empty:,} rows have no {column!r}")
    for label in rows.unique(columns["label"]):
        try:
            class_of(label, labels)
        except ValueError as error:
            raise BadArgument("label_column", str(error)) from None
