"""JSON Lines, CSV, Parquet and hub datasets, through the ``datasets`` library."""

import copy
import glob
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import datasets
import torch
from composer.utils import dist
from torch.utils.data import Dataset, IterableDataset

from composer_ft.curriculum.components import BadArgument, Context, paths, text
from composer_ft.curriculum.components.collate import class_of
from composer_ft.data.cursors.delegate import ContinuesAcrossEpochs
from composer_ft.data.fingerprint import Digested
from composer_ft.data.identity import fingerprint_of
from composer_ft.data.libraries import ChecksItsStream, holds_a_lossy_stream
from composer_ft.utils import liveness
from composer_ft.utils.parsing import unknown

_TEXT = {"encoding": "utf-8-sig"}
_CSV = {"keep_default_na": False, "skipinitialspace": True, **_TEXT}  # Or a text that reads "NA" would be missing.
_FORMATS: dict[str, dict[str, Any]] = {"json": {}, "csv": _CSV, "parquet": {}, "text": _TEXT, "arrow": {}}
"""The file formats, each with its default arguments for ``load_dataset``."""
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
    """Rows from the ``datasets`` library.

    Args:
        path: json, csv, parquet, text or arrow, with ``data_files``; a folder; or a name on the hub.
        data_files: One or more paths or globs.
        split: The split to read.
        streaming: Read the rows as a stream, in order.
        config_name: The dataset's configuration on the hub.
        text_column: The column with a language model's document, or a classifier's text.
        text_pair_column: The column with the second text, for a classifier of pairs.
        input_column: The column with the list of features for ``mlp``.
        label_column: The column with the label, as a name or a number.
        load_arguments: More for ``load_dataset``.
    """
    path = {"jsonl": "json"}.get(path, path)
    files = None
    options = {**_FORMATS.get(path, {}), **(load_arguments or {})}
    if path in _FORMATS:
        if data_files is None:
            raise BadArgument("path", f"{path} needs data_files")
        files = paths.matching(context.folder, data_files, "data_files")
        data_files = [glob.escape(str(file)) for file in files]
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
        self._columns = columns
        self._as_pair = as_pair

    def add(self, row: dict[str, Any], waiting: list[Any]) -> None:
        waiting.append(row)

    def take(self, waiting: list[Any]) -> Any:
        return self.of(waiting.pop()) if waiting else None

    def of(self, row: dict[str, Any]) -> Any:
        picked = {key: row[column] for key, column in self._columns.items()} or row
        return (torch.tensor(picked["input"], dtype=torch.float32), picked["label"]) if self._as_pair else picked


class _Packer:
    """Tokenises a stream's rows, and cuts the tokens into samples of one length."""

    def __init__(self, tokenizer: Any, column: str, length: int) -> None:
        self._tokenizer = tokenizer
        self._column = column
        self._length = length

    def add(self, row: dict[str, Any], waiting: list[int]) -> None:
        if row[self._column]:
            waiting.extend(text.tokenised(self._tokenizer, [(row[self._column], True)]))

    def take(self, waiting: list[int]) -> dict[str, torch.Tensor] | None:
        if len(waiting) < self._length:
            return None
        ids = torch.tensor(waiting[: self._length])
        waiting[: self._length] = []
        return {"input_ids": ids, "labels": ids.clone()}


class _Rows(Dataset[Any], Digested):
    def __init__(self, rows: datasets.Dataset, sample: _Sample) -> None:
        self._rows = rows
        self._sample = sample
        self.digest = fingerprint_of(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._sample.of(self._rows[index])


class _Source(ChecksItsStream):
    def __init__(self, rows: Any) -> None:
        self.rows = rows
        self.reading = rows
        self.is_whole = not holds_a_lossy_stream(rows)

    def read_from(self, state: dict[str, Any] | None, seen: int) -> Iterator[Any]:
        """Read the rows after the first ``seen``. Where the library's ``state`` is exact, those are not read again."""
        # A copy, as the library's stream would start every later pass from the state that it was once given.
        self.reading = copy.deepcopy(self.rows)
        if self.is_whole and state is not None:
            self.reading.load_state_dict(state)
            seen = 0
        rows = iter(self.reading)
        for _ in islice(rows, seen):
            liveness.tick()
        return rows


class _Stream(IterableDataset[Any], Digested, ContinuesAcrossEpochs):
    """The rows in their order, dealt out to the ranks in turn."""

    def __init__(self, rows: Any, files: list[Any] | None, maker: _Sample | _Packer) -> None:
        self._source = _Source(rows)
        self._maker = maker
        self.digest = paths.digest_of_sizes(None, files) if files else f"{rows.num_shards} shards"
        self._rank = dist.get_global_rank()
        self._ranks = dist.get_world_size()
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
        loaded = self._loaded or {"rows": None, "seen": 0, "waiting": []}
        self._loaded = None
        self._seen = loaded["seen"]
        self._waiting = list(loaded["waiting"])
        rows = self._source.read_from(loaded["rows"], self._seen)
        while True:
            while (sample := self._maker.take(self._waiting)) is not None:
                yield sample
            if (row := next(rows, None)) is None:
                return
            self._seen += 1
            if (self._seen - 1) % self._ranks == self._rank:
                self._maker.add(row, self._waiting)


def _identity(rows: datasets.Dataset) -> Any:
    return [len(rows), str(rows.split), [file["filename"] for file in rows.cache_files], fingerprint_of(rows)]


def _pieces(rows: datasets.Dataset, column: str) -> Iterator[text.Piece]:
    for batch in rows.select_columns(column).iter(_ROWS_A_READ):
        yield from ((document, True) for document in batch[column] if document)


def _check_labels(rows: datasets.Dataset, columns: dict[str, str], labels: list[str]) -> None:
    for key, column in columns.items():
        if empty := rows.data.column(column).null_count:
            raise BadArgument(f"{key}_column", f"{empty:,} rows have no {column!r}")
    for label in rows.unique(columns["label"]):
        try:
            class_of(label, labels)
        except ValueError as error:
            raise BadArgument("label_column", str(error)) from None
