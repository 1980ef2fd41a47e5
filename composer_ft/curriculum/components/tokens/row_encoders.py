"""Turn a row of an ``hf`` dataset into a model's sample: one that is tokenised already, or a text with its class."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from composer_ft.curriculum.components.counts import Counts, count_if_cut
from composer_ft.curriculum.components.tables import labels as classes
from composer_ft.curriculum.components.tables.rows import ClassValue, Row
from composer_ft.curriculum.components.tokens.sequences import IGNORED, Example, sequence
from composer_ft.curriculum.components.tokens.text import text_in

_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
CLASSIFIED_COLUMNS = ("input_ids", "token_type_ids", "class")


@dataclass(frozen=True)
class Tokenised:
    """Takes ``input_ids`` as they are, with the row's labels, masks and positions. Padding is taken out."""

    vocabulary: int | None

    def __call__(self, row: Row, counts: Counts) -> Example | None:
        ids = _ids_in(row, self.vocabulary)
        if not ids:
            counts.add("left out, as they have no 'input_ids'", row.place)
            return None
        labels = _integers_in(row, "labels", len(ids)) or ids
        _check_tokens("labels", [label for label in labels if label != IGNORED], self.vocabulary)
        for mask in filter(None, (_integers_in(row, name, len(ids)) for name in _LOSS_MASKS)):
            labels = [label if is_target else IGNORED for label, is_target in zip(labels, mask, strict=True)]
        columns = ids, labels, _positions_in(row, len(ids))
        ids, labels, positions = (_without_padding(row, values, len(ids)) for values in columns)
        example: Example | None = sequence(row, counts, ids, labels, positions)
        return example


@dataclass(frozen=True)
class Classified:
    """Tokenises a text or a pair of texts, and finds the number of its class."""

    tokenizer: Any
    vocabulary: int | None
    max_seq_len: int | None
    """None leaves the texts and the cutting to the batch, for a stream that stages of all lengths share."""
    labels: Sequence[str]
    label_column: str
    text_columns: Sequence[str]
    """None of them for rows that are tokenised already."""

    def __call__(self, row: Row, counts: Counts) -> Example | None:
        texts = [text_in(row, column) for column in self.text_columns]
        ids = [] if self.text_columns else _ids_in(row, self.vocabulary)
        label = row.get(self.label_column)
        if _is_missing(label):
            counts.add(f"left out, as they have no {self.label_column!r}", row.place)
            return None
        if not ids and not any(texts):
            counts.add(f"left out, as they have no {(*self.text_columns, 'input_ids')[0]!r}", row.place)
            return None
        if (matched := classes.how_it_is_matched(label, self.labels)) is not None:
            counts.add(matched, "")
        example = self._of_ids(row, ids, counts) if ids else self._of_texts(row, [text or "" for text in texts], counts)
        return {**example, "class": [classes.class_of(label, self.labels)]}

    def _of_ids(self, row: Row, ids: list[int], counts: Counts) -> Example:
        columns = {"input_ids": ids, "token_type_ids": _integers_in(row, "token_type_ids", len(ids))}
        columns = {name: _without_padding(row, values, len(ids)) for name, values in columns.items()}
        if self.max_seq_len is not None:
            count_if_cut(counts, len(columns["input_ids"]), self.max_seq_len, row.place)
        return {name: values[: self.max_seq_len] for name, values in columns.items() if values}

    def _of_texts(self, row: Row, texts: list[str], counts: Counts) -> dict[str, Any]:
        "".join(texts).encode()  # JSON can hold half of a character.
        if self.max_seq_len is None:
            return dict(zip(("text", "text_pair"), texts, strict=False))
        encoded = self.tokenizer(*texts, verbose=False)
        count_if_cut(counts, len(encoded["input_ids"]), self.max_seq_len, row.place)
        if len(encoded["input_ids"]) > self.max_seq_len:
            encoded = self.tokenizer(*texts, truncation=True, max_length=self.max_seq_len)
        return {name: encoded[name] for name in CLASSIFIED_COLUMNS if name in encoded}


def _is_missing(label: Any) -> bool:
    if isinstance(label, ClassValue):
        return label.number < 0  # As the ``datasets`` library marks a row without a label.
    return label is None or not str(label).strip() or label != label


def _positions_in(row: Row, length: int) -> list[int]:
    """A packed row tells its sequences apart by its positions, by their lengths, or by numbers in its mask."""
    if positions := _integers_in(row, "position_ids", length):
        return positions
    lengths = _integers_in(row, "seq_lengths")
    if not lengths and max(mask := _integers_in(row, "attention_mask", length), default=0) > 1:
        lengths = [len(list(tokens)) for _, tokens in groupby(mask)]
    if lengths and sum(lengths) != length:
        raise ValueError(f"it has {length} input_ids, but its seq_lengths add up to {sum(lengths)}")
    return [position for count in lengths for position in range(count)]


def _ids_in(row: Row, vocabulary: int | None) -> list[int]:
    ids = _integers_in(row, "input_ids")
    _check_tokens("input_ids", ids, vocabulary)
    return ids


def _check_tokens(column: str, ids: list[int], vocabulary: int | None) -> None:
    if ids and (min(ids) < 0 or max(ids) >= (vocabulary or 1 << 31)):
        wrong = min(ids) if min(ids) < 0 else max(ids)
        fix = "If another tokenizer made it, name the column with the text, as in text_column: text"
        raise ValueError(f"{column!r} has {wrong}, which is no token of this model. {fix}")


def _integers_in(row: Row, column: str, length: int | None = None) -> list[int]:
    """A row's list of whole numbers, or an empty one. A table's cell holds it as text."""
    value = row.get(column)
    if value is None:
        return []
    with contextlib.suppress(json.JSONDecodeError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(item, int | float) and item % 1 == 0 for item in value):
        raise ValueError(f"{column!r} must be a list of whole numbers, such as [1, 2], not {value!r:.60}")
    values = list(map(int, value))
    if length not in (None, len(values)):
        raise ValueError(f"it has {length} input_ids, but {len(values)} {column}")
    return values


def _without_padding(row: Row, values: list[int], length: int) -> list[int]:
    mask = _integers_in(row, "attention_mask", length)
    return [value for value, is_real in zip(values, mask, strict=False) if is_real] if mask else values
