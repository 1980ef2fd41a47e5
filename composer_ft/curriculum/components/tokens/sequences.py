"""Rows of tokens of their own lengths, each a sample or packed with others. Their labels say what is trained on."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.counts import Counts
from composer_ft.curriculum.components.origins import HasOrigins, Origin
from composer_ft.curriculum.components.tables.rows import Row
from composer_ft.curriculum.components.tables.table import Table
from composer_ft.curriculum.components.tokens import token_cache
from composer_ft.data.fingerprint import Digested

IGNORED = -100
"""The label of a token that is not trained on."""

Example = Mapping[str, Sequence[int]]
EncodeRow = Callable[[Row, Counts], Example | None]
"""Gives a row's columns, or counts why it is left out and gives None."""


class Examples:
    """A tokenised table, in which each row has a list of integers in each column."""

    def __init__(
        self, context: Context, table: Table, identity: Any, encode: EncodeRow, columns: Sequence[str]
    ) -> None:
        def encode_rows(rows: list[Row], counts: Counts) -> dict[str, Sequence[int]]:
            flat: dict[str, list[int]] = {name: [] for name in dtypes}
            places = []
            for row in rows:
                counts.rows += 1
                if (example := encode(row, counts)) is not None:
                    places.append(row.place)
                    for column in columns:
                        flat[column] += example.get(column, ())
                        flat[f"{column}_lengths"].append(len(example.get(column, ())))
            return {**flat, **token_cache.origin_columns(list(enumerate(places)))}

        dtypes = {name: "<i4" for column in columns for name in (column, f"{column}_lengths")}
        traced = f"{columns[0]}_lengths"
        self._entry = token_cache.cached(context, [identity, table.identity], table.parts, encode_rows, dtypes, traced)
        self._ends = {column: np.cumsum(self.lengths(column), dtype=np.int64) for column in columns}
        self.digest = self._entry.digest
        self.count = len(self.lengths(columns[0]))

    def lengths(self, column: str) -> np.ndarray:
        return self._entry[f"{column}_lengths"]

    def numbers(self, column: str) -> np.ndarray:
        """The values of a column in which each row has one."""
        return self._entry[column]

    def place_of(self, row: int) -> str:
        return self._entry.place_of(row)

    def get(self, column: str, row: int, most: int | None = None) -> torch.Tensor:
        end = self._ends[column][row]
        values = self._entry[column][end - self.lengths(column)[row] : end]
        return torch.from_numpy(np.array(values[:most], dtype=np.int64))


SEQUENCE_COLUMNS = ("input_ids", "labels", "position_ids", "first_target")


def sequence(row: Row, counts: Counts, ids: list[int], labels: list[int], positions: Sequence[int] = ()) -> Any:
    """Make the columns of a ``Sequences``, or leave the row out if it has nothing to train on."""
    first = next((place for place in range(1, len(labels)) if labels[place] != IGNORED), None)
    if first is None:
        counts.add("left out, as they have no token to train on", row.place)
        return None
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "first_target": [first]}


def rows_that_fit(context: Context, lengths: np.ndarray, first_targets: np.ndarray) -> np.ndarray:
    """The numbers of the rows that still have a target when they are cut to ``max_seq_len``. It notes what is lost."""
    most = context.require_length()
    kept = np.flatnonzero(first_targets < most)
    excess = np.maximum(lengths[kept] - most, 0)
    rows = f"of {len(lengths):,} rows are"
    if len(kept) < len(lengths):
        cause = f"as nothing to train on is within max_seq_len ({most:,})"
        context.notes.append(f"{len(lengths) - len(kept):,} {rows} left out, {cause}.")
    if excess.any():
        cut = f"{np.count_nonzero(excess):,} {rows} cut to max_seq_len ({most:,})"
        context.notes.append(f"{cut}, and lose {excess.sum():,} tokens. The longest has {lengths.max():,}.")
    if not len(kept):
        raise ValueError(" ".join(["no row is left.", *context.notes]))
    return kept


class Sequences(Dataset[dict[str, torch.Tensor]], Digested, HasOrigins):
    """Samples for a language model, of up to ``max_seq_len`` tokens. With ``pack``, each holds several rows.

    Positions begin anew with each row, by which the model keeps the rows of one sample apart. Without
    ``with_positions``, a sample has them only if its row has.
    """

    chat_template: Any = None
    """The Jinja that its rows were written in."""

    def __init__(self, context: Context, examples: Examples, pack: bool = False, with_positions: bool = True) -> None:
        self._examples = examples
        self._with_positions = with_positions
        self.digest = examples.digest
        self.max_seq_len = context.require_length()
        self.is_packed = pack or bool(examples.lengths("position_ids").any())
        lengths = examples.lengths("input_ids")
        self._rows = rows_that_fit(context, lengths, examples.numbers("first_target"))
        samples = np.arange(len(self._rows))
        if pack:
            lengths = np.minimum(lengths[self._rows], self.max_seq_len)
            samples = best_fit(lengths, self.max_seq_len)
            self._rows = self._rows[np.argsort(samples, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(samples))])
        if pack:
            full = lengths.sum() / (len(self) * self.max_seq_len)
            context.notes.append(f"{len(lengths):,} rows are packed into {len(self):,} samples, {full:.0%} full.")

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        rows = [self._row(row) for row in self._rows_of(index)]
        return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}

    def origins_of(self, index: int) -> list[Origin]:
        rows = self._rows_of(index)
        lengths = np.minimum(self._examples.lengths("input_ids")[rows], self.max_seq_len).tolist()
        spans = pairwise([0, *accumulate(lengths)])
        return [Origin(self._examples.place_of(row), *span) for row, span in zip(rows, spans, strict=True)]

    def _rows_of(self, index: int) -> np.ndarray:
        return self._rows[self._starts[index] : self._starts[index + 1]]

    def _row(self, row: int) -> dict[str, torch.Tensor]:
        values = {key: self._examples.get(key, row, self.max_seq_len) for key in ("input_ids", "labels")}
        positions = self._examples.get("position_ids", row, self.max_seq_len)
        if len(positions) or self._with_positions:
            values["position_ids"] = positions if len(positions) else torch.arange(len(values["input_ids"]))
        return values


def best_fit(lengths: np.ndarray, room: int) -> np.ndarray:
    """Give each row the number of its sample: from the longest on, the fullest one that still has room for it."""
    samples = np.empty(len(lengths), np.int64)
    with_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []
    count = 0
    for row in np.argsort(-lengths, kind="stable"):
        length = int(lengths[row])
        place = bisect_left(rooms, length)
        if place == len(rooms):
            sample = count
            count += 1
            left = room - length
        else:
            sample = with_room[rooms[place]].pop()
            left = rooms[place] - length
            if not with_room[rooms[place]]:
                del rooms[place]
        if not with_room[left]:
            insort(rooms, left)
        with_room[left].append(sample)
        samples[row] = sample
    return samples
