"""Documents, joined and cut into samples of one length."""

import functools
import io
import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from torch.utils.data import Dataset

from composer_ft.curriculum.components import BadArgument, Context
from composer_ft.curriculum.components import paths as find
from composer_ft.curriculum.components.chunks import Part
from composer_ft.curriculum.components.counts import Counts
from composer_ft.curriculum.components.origins import HasOrigins, Origin
from composer_ft.curriculum.components.tables.rows import Row, open_text
from composer_ft.curriculum.components.tables.table import Table
from composer_ft.curriculum.components.tokens import token_cache
from composer_ft.curriculum.components.tokens.documents import DocumentTokenizer, Piece, pieces_of
from composer_ft.data.fingerprint import Digested

_CHARACTERS_A_PIECE = 1 << 16
"""It decides the tokens of runs in edition 1."""


def text(context: Context, paths: str | Sequence[str]) -> "PackedText":
    """UTF-8 files, each of them one document. They may be compressed.

    Args:
        paths: One or more paths or globs.
    """
    if context.labels is not None:
        raise ValueError("plain text has no labels for a classifier. Use hf, with JSON Lines, CSV or Parquet")
    files = find.matching(context.folder, paths, "paths")
    names = [os.path.relpath(path, context.folder) for path in files]
    named = zip(files, names, strict=True)
    parts = [Part(path.stat().st_size, functools.partial(_pieces_of_a_file, path, name)) for path, name in named]
    return _packed(context, [find.stamps(files), names], parts, lambda pieces, counts: pieces)


def packed_column(context: Context, table: Table, column: str) -> "PackedText":
    """Take each row's value in ``column`` as a document."""
    pieces = functools.partial(_pieces_of_rows, context.is_legacy, column)
    return _packed(context, [table.identity, column], table.parts, pieces)


def tokens_of_rows(documents: DocumentTokenizer, column: str, rows: Sequence[Row], counts: Counts) -> list[int]:
    """Tokenise the documents in ``column``, and count the rows that have none."""
    return documents.tokens_of(_pieces_of_rows(documents.is_legacy, column, rows, counts))


def _pieces_of_rows(is_legacy: bool, column: str, rows: Sequence[Row], counts: Counts) -> list[Piece]:
    pieces: list[Piece] = []
    for row in rows:
        counts.rows += 1
        document = text_in(row, column)
        if not document:
            counts.add(f"left out, as they have no {column!r}", row.place)
        elif len(document) <= _CHARACTERS_A_PIECE or is_legacy:
            pieces.append(Piece(document, row.place))
        else:
            pieces += pieces_of(_blocks(io.StringIO(document, newline="")), row.place)
    return pieces


def text_in(row: Row, column: str) -> str | None:
    """A row's text. An export from a spreadsheet has a number where the text is one, such as 1984."""
    value = row.get(column)
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"{column!r} holds no text, but {value!r:.60}")
    return None if value is None or value != value else str(value)


def _packed(
    context: Context, identity: Any, parts: Sequence[Part], to_pieces: Callable[[list[Any], Counts], list[Piece]]
) -> "PackedText":
    documents = DocumentTokenizer.of(context)

    def encode(items: list[Any], counts: Counts) -> dict[str, Sequence[int]]:
        tokens, origins = documents.tokens_and_origins(to_pieces(items, counts))
        return {"tokens": tokens, **token_cache.origin_columns(origins)}

    dtype = "<u2" if len(context.tokenizer) <= 1 << 16 else "<u4"
    entry = token_cache.cached(
        context, ["text", context.is_legacy, identity], parts, encode, {"tokens": dtype}, "tokens"
    )
    return PackedText(context, _CachedTokens(entry))


class _CachedTokens:
    def __init__(self, entry: token_cache.Entry) -> None:
        self._entry = entry
        self.digest = entry.digest
        self.count = entry.lengths["tokens"]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._entry["tokens"][start:stop]

    @property
    def starts(self) -> np.ndarray:
        return self._entry["origin_starts"]

    def place_of(self, number: int) -> str:
        return self._entry.place_of(number)


class PackedText(Dataset[dict[str, torch.Tensor]], Digested, HasOrigins):
    """Consecutive stretches of ``max_seq_len`` tokens.

    ``tokens`` has a ``count``, a ``digest`` and ``read``; and for its documents, their ``starts`` and ``place_of``.
    """

    def __init__(self, context: Context, tokens: Any) -> None:
        self._tokens = tokens
        self.digest = tokens.digest
        self.max_seq_len = context.require_length()
        self._length, rest = divmod(tokens.count, self.max_seq_len)
        if not self._length:
            causes = "".join(f". {note.rstrip('.')}" for note in context.notes)
            raise ValueError(f"it has {tokens.count:,} tokens, too few for one sample of {self.max_seq_len:,}{causes}")
        if rest:
            context.notes.append(f"The last {rest:,} of {tokens.count:,} tokens are left out, as they fill no sample.")

    def __len__(self) -> int:
        return int(self._length)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if not 0 <= index < self._length:
            raise IndexError(index)
        start = index * self.max_seq_len
        ids = torch.from_numpy(np.array(self._tokens.read(start, start + self.max_seq_len), dtype=np.int64))
        return {"input_ids": ids, "labels": ids.clone()}

    def origins_of(self, index: int) -> list[Origin]:
        start = index * self.max_seq_len
        stop = start + self.max_seq_len
        starts = self._tokens.starts
        numbers = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        edges = [*(int(starts[number]) - start for number in numbers), self.max_seq_len]
        return [
            Origin(self._tokens.place_of(number), max(first, 0), end, max(-first, 0))
            for number, (first, end) in zip(numbers, pairwise(edges), strict=True)
            if first < end
        ]


def _pieces_of_a_file(path: Path, name: str) -> Iterator[Piece]:
    try:
        with open_text(path) as file:
            yield from pieces_of(_without_nul(_blocks(file)), name)
    except UnicodeError:
        raise BadArgument("paths", f"{path} is not text in UTF-8. Save it in that encoding") from None
    except (OSError, EOFError) as error:
        raise BadArgument("paths", f"{path} cannot be read: {error}") from None


def _blocks(file: TextIO) -> Iterator[str]:
    while block := file.read(_CHARACTERS_A_PIECE):
        yield block + file.readline(_CHARACTERS_A_PIECE)


def _without_nul(blocks: Iterable[str]) -> Iterator[str]:
    for block in blocks:
        if "\0" in block:  # UTF-16 without a mark is valid UTF-8.
            raise UnicodeError
        yield block
