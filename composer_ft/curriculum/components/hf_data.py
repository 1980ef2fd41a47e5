"""The ``hf`` dataset: rows of JSON Lines, CSV, Parquet or the hub, as the samples that the model takes."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from composer_ft.curriculum.components import BadArgument, Context, hf_stream, paths
from composer_ft.curriculum.components.counts import Counts, count_if_cut, notes_on_the_first
from composer_ft.curriculum.components.origins import HasOrigins, Origin
from composer_ft.curriculum.components.tables import labels as classes
from composer_ft.curriculum.components.tables.rows import ClassValue, Row
from composer_ft.curriculum.components.tables.table import Location, Table, locate, table_of_files, table_of_library
from composer_ft.curriculum.components.tokens import text
from composer_ft.curriculum.components.tokens.documents import DocumentTokenizer
from composer_ft.curriculum.components.tokens.row_encoders import CLASSIFIED_COLUMNS, Classified, Tokenised
from composer_ft.curriculum.components.tokens.sequences import SEQUENCE_COLUMNS, EncodeRow, Examples, Sequences
from composer_ft.data.fingerprint import Digested
from composer_ft.data.identity import fingerprint_of
from composer_ft.utils.logging import first_few


class _Default(str):
    """A default that can be told from the same text in the user's file."""


_TEXT = _Default("text")


def dataset(
    context: Context,
    path: str | None = None,
    data_files: str | Sequence[str] | None = None,
    split: str = "train",
    streaming: bool = False,
    config_name: str | None = None,
    text_column: str = _TEXT,
    text_pair_column: str | None = None,
    input_column: str = "features",
    label_column: str = "label",
    load_arguments: dict[str, Any] | None = None,
) -> Any:
    """Rows of files, or of a dataset on the Hugging Face hub.

    Args:
        path: json, csv, parquet, text or arrow, with ``data_files``, whose suffix is the default; a folder; or a name
            on the hub.
        data_files: One or more paths or globs.
        split: The split to read.
        streaming: Read the rows as a stream, in order.
        config_name: The dataset's configuration on the hub.
        text_column: The column with a language model's document, or a classifier's text. Rows with ``input_ids`` are
            taken as they are, unless this is given.
        text_pair_column: The column with the second text, for a classifier of pairs.
        input_column: The column with the list of features for ``mlp``.
        label_column: The column with the label, as a name or a number.
        load_arguments: More for ``load_dataset``, such as ``encoding``, ``sep`` or ``skiprows``.
    """
    location = locate(context, path, data_files, split, config_name, load_arguments)
    # Edition 1, and a model that takes no text, get the rows with the types that the library gives them.
    of_files = None if context.is_legacy or context.tokenizer is None else table_of_files(context, location)
    source = _Input(context, location, of_files or location.load(streaming), streaming)
    table = source.table
    is_tokenised = table.has("input_ids") and _prefers_ids(context, table, text_column)
    if context.labels is not None:
        texts = {} if is_tokenised else {"text": _require_text(table, "text_column", text_column)}
        texts |= {"text_pair": table.require("text_pair_column", text_pair_column)} if text_pair_column else {}
        return _classified(source, table.require("label_column", label_column), texts, is_tokenised)
    if context.tokenizer is not None and not is_tokenised:
        return _documents(source, _require_text(table, "text_column", text_column))
    if is_tokenised and context.has_a_built_in_collate and not context.is_legacy:
        return _tokenised(source)
    if not context.takes_pairs:
        return _as_loaded(source, _Picked({}))
    columns = {
        "input": table.require("input_column", input_column),
        "label": table.require("label_column", label_column),
    }
    _check_order_of_classes(source, label_column)
    return _as_loaded(source, _Picked(columns, as_pair=True))


class _Input:
    """A dataset's rows. ``rows`` is a ``Table`` of files, or what the ``datasets`` library has loaded."""

    def __init__(self, context: Context, location: Location, rows: Any, is_stream: bool) -> None:
        self.context = context
        self.location = location
        self.rows = rows
        self.is_stream = is_stream
        self.table = rows if isinstance(rows, Table) else table_of_library(context, rows, location)

    @property
    def digest(self) -> str:
        """Of a stream."""
        files = self.location.files
        return paths.digest_of_sizes(None, files) if files else f"{self.rows.num_shards} shards"

    def stream(self, encode: EncodeRow) -> Any:
        """Stream what ``encode`` makes of the rows. The first are tried now, so that a mistake shows early."""
        counts = Counts()
        for row in self.table.first_rows:
            counts.rows += 1
            try:
                sample = encode(row, counts)
            except ValueError as error:
                raise ValueError(f"{row.place}: {error}") from None
            if sample is not None:
                count_if_cut(counts, self.context.collate.length_of(sample), self.context.require_length(), row.place)
        self.context.notes += notes_on_the_first(counts)
        return hf_stream.stream_of_samples(self.rows, self.digest, encode, self.context.is_legacy)


def _prefers_ids(context: Context, table: Table, text_column: str) -> bool:
    # A model of the user's has no batches of rows of any length.
    if context.is_legacy or not context.has_a_built_in_collate:
        if table.has(text_column) and context.tokenizer is not None:
            context.notes.append(f"Its input_ids are not used, as the tokens are made from {text_column!r}.")
        return text_column not in table.columns
    return text_column is _TEXT or not table.has(text_column)


def _require_text(table: Table, argument: str, column: str) -> str:
    if not table.has(column) and (table.has("messages") or table.has("conversations")):
        raise BadArgument(argument, "the rows are conversations, which need name: chat in place of hf")
    table.require(argument, column)
    try:
        text.text_in(table.first_rows[0], column)
    except ValueError as error:
        raise table.error(argument, f"{error}. Conversations go into a dataset of the kind chat.") from None
    return column


def _documents(source: _Input, column: str) -> Any:
    context = source.context
    if not source.is_stream:
        return text.packed_column(context, source.table, column)
    make = functools.partial(text.tokens_of_rows, DocumentTokenizer.of(context), column)
    make(source.table.first_rows, counts := Counts())
    context.notes += notes_on_the_first(counts)
    return hf_stream.stream_of_text(source.rows, source.digest, make, context.require_length(), context.is_legacy)


def _tokenised(source: _Input) -> Any:
    context = source.context
    encode = Tokenised(context.vocabulary)
    if source.is_stream:
        return source.stream(encode)
    examples = Examples(context, source.table, ["tokenised", context.vocabulary], encode, SEQUENCE_COLUMNS)
    return Sequences(context, examples, with_positions=False)


def _classified(source: _Input, label_column: str, texts: dict[str, str], is_tokenised: bool) -> Any:
    context = source.context
    assert context.labels is not None
    if context.is_legacy:
        context.notes += _misread_labels(source.table, label_column, context.labels)
        ids = {"input_ids": "input_ids"} if is_tokenised else {}
        return _as_loaded(source, _Picked({"label": label_column, **ids, **texts}))
    _check_order_of_classes(source, label_column)
    text_columns = [] if is_tokenised else list(texts.values())
    length = None if source.is_stream else context.require_length()
    settings = context.vocabulary, length, context.labels, label_column, text_columns
    encode = Classified(context.tokenizer, *settings)
    if source.is_stream:
        return source.stream(encode)
    return _Classified(context, Examples(context, source.table, ["classified", *settings], encode, CLASSIFIED_COLUMNS))


def _misread_labels(table: Table, column: str, labels: list[str]) -> list[str]:
    """Say which labels edition 1 takes for another class than they name."""
    found: dict[str, None] = {}
    for label in (row.get(column) for row in table.first_rows):
        with contextlib.suppress(ValueError):
            taken = classes.legacy_class_of(label.number if isinstance(label, ClassValue) else label, labels)
            if taken != (meant := classes.class_of(label, labels)):
                found[f"As the run began so, rows labelled {labels[meant]!r} are trained as {labels[taken]!r}."] = None
    return list(found)


def _check_order_of_classes(source: _Input, column: str) -> None:
    """Labels that go by their numbers must be numbered alike in all datasets."""
    context = source.context
    label = source.table.first_rows[0].get(column)
    if (
        context.is_legacy
        or not isinstance(label, ClassValue)
        or not classes.goes_by_number(label, context.labels or [])
    ):
        return
    if list(label.names) != (first := context.first_classes(list(label.names))):
        cause = f"its classes ({first_few(label.names)}) are numbered unlike another dataset's ({first_few(first)})"
        raise BadArgument("label_column", f"{cause}. A text classifier matches them by name if it has them as labels")


class _Classified(Dataset[dict[str, torch.Tensor]], Digested, HasOrigins):
    def __init__(self, context: Context, examples: Examples) -> None:
        if not examples.count:
            raise ValueError(" ".join(["no row is left.", *context.notes]))
        self._examples = examples
        self.digest = examples.digest

    def __len__(self) -> int:
        return self._examples.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        columns = {column: self._examples.get(column, index) for column in CLASSIFIED_COLUMNS}
        return {column: values for column, values in columns.items() if len(values)}

    def origins_of(self, index: int) -> list[Origin]:
        return [Origin(self._examples.place_of(index))]


@dataclass(frozen=True)
class _Picked:
    """Takes some columns of a row, under the model's names for them, or else all."""

    columns: dict[str, str]
    as_pair: bool = False

    def __call__(self, row: Row, counts: Counts) -> Any:
        picked = {key: row.get(column) for key, column in self.columns.items()} or row.values
        picked = {key: value.number if isinstance(value, ClassValue) else value for key, value in picked.items()}
        return (torch.tensor(picked["input"], dtype=torch.float32), picked["label"]) if self.as_pair else picked


def _as_loaded(source: _Input, picked: _Picked) -> Any:
    rows = source.location.load(source.is_stream) if isinstance(source.rows, Table) else source.rows
    if source.is_stream:
        return hf_stream.stream_of_samples(rows, source.digest, picked, source.context.is_legacy)
    return _Rows(rows, picked, source.location.title)


class _Rows(Dataset[Any], Digested, HasOrigins):
    def __init__(self, rows: Any, picked: _Picked, title: str) -> None:
        self._title = title
        self._rows = rows
        self._picked = picked
        self.digest = fingerprint_of(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._picked(Row(self._rows[index], "", 0), Counts())

    def origins_of(self, index: int) -> list[Origin]:
        return [Origin(f"{self._title}, row {index + 1}")]
