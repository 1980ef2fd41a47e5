"""Text, tokenised and packed once, and then read from a memory map."""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from composer_ft.curriculum.components import BadArgument, Context
from composer_ft.curriculum.components import paths as find
from composer_ft.data.fingerprint import Digested
from composer_ft.utils.caching import cache_by_identity
from composer_ft.utils.logging import log_info

Piece = tuple[str, bool]
"""Some text, and whether a document ends with it."""

_LAYOUT = 1
"""Change it with whatever changes the tokens, or saved runs would meet other data under the same name."""
_CHARACTERS_A_PIECE = 1 << 16
_PIECES_A_CALL = 64


def text(context: Context, paths: str | Sequence[str]) -> "PackedText":
    """UTF-8 files, each of them one document.

    Args:
        paths: One or more paths or globs.
    """
    if context.labels is not None:
        raise ValueError("plain text has no labels for a classifier. Use hf, with JSON Lines, CSV or Parquet")
    files = find.matching(context.folder, paths, "paths")
    stamps = [(str(path.resolve()), (status := path.stat()).st_size, status.st_mtime_ns) for path in files]
    return packed(context, stamps, lambda: (piece for path in files for piece in _pieces(path)))


def packed(context: Context, identity: Any, pieces: Callable[[], Iterable[Piece]]) -> "PackedText":
    """Tokenise ``pieces`` into the cache, unless they are there. ``identity`` must change whenever they do."""
    length = context.require_tokenizer()
    key = xxhash.xxh3_128_hexdigest(json.dumps([_LAYOUT, identity, _digest_of(context.tokenizer)]).encode())
    place = context.cache / key
    if (contents := _contents(place)) is None:
        place = (context.scratch or context.cache) / key
        place.parent.mkdir(parents=True, exist_ok=True)
        with place.with_suffix(".lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # The first rank to come tokenises, and the others find it done.
            contents = _contents(place) or _write(place, context.tokenizer, pieces())
    if contents["tokens"] < length:
        raise ValueError(f"it has {contents['tokens']:,} tokens, too few for one sample of {length:,}")
    return PackedText(place.with_suffix(".tokens"), contents, length)


def tokenised(tokenizer: Any, pieces: Sequence[Piece]) -> list[int]:
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    rows = tokenizer([text for text, _ in pieces], add_special_tokens=False, verbose=False)["input_ids"]
    tokens: list[int] = []
    for row, (_, is_last) in zip(rows, pieces, strict=True):
        tokens += [*row, end] if is_last and end is not None else row
    return tokens


class PackedText(Dataset[dict[str, torch.Tensor]], Digested):
    """Consecutive stretches of ``max_seq_len`` tokens. What is left over at the end is dropped."""

    def __init__(self, path: Path, contents: dict[str, Any], max_seq_len: int) -> None:
        self._path = path
        self._dtype = contents["dtype"]
        self.digest = contents["digest"]
        self.max_seq_len = max_seq_len
        self._length = contents["tokens"] // max_seq_len
        self._tokens: np.ndarray | None = None

    def __len__(self) -> int:
        return int(self._length)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if not 0 <= index < self._length:
            raise IndexError(index)
        if self._tokens is None:
            self._tokens = np.memmap(self._path, self._dtype, "r")
        start = index * self.max_seq_len
        ids = torch.from_numpy(np.array(self._tokens[start : start + self.max_seq_len], dtype=np.int64))
        return {"input_ids": ids, "labels": ids.clone()}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tokens": None}  # Pickling a memory map would copy the whole file.


def _pieces(path: Path) -> Iterator[Piece]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while piece := file.read(_CHARACTERS_A_PIECE):
                if "\0" in piece:
                    raise UnicodeError
                yield piece + file.readline(_CHARACTERS_A_PIECE), False
            if file.tell():
                yield "", True
    except UnicodeError:
        raise BadArgument("paths", f"{path} is not text in UTF-8. Save it in that encoding") from None


def _contents(place: Path) -> dict[str, Any] | None:
    """What a cache entry says of itself, if it is whole."""
    try:
        contents: dict[str, Any] = json.loads(place.with_suffix(".json").read_bytes())
        size = contents["tokens"] * np.dtype(contents["dtype"]).itemsize
        return contents if place.with_suffix(".tokens").stat().st_size == size else None
    except (FileNotFoundError, ValueError, KeyError):
        return None


def _write(place: Path, tokenizer: Any, pieces: Iterable[Piece]) -> dict[str, Any]:
    """Write a cache entry, and return its contents."""
    log_info(f"Tokenising into {place.parent}.", any_rank=True)
    dtype = "<u2" if len(tokenizer) <= 1 << 16 else "<u4"
    digest = xxhash.xxh3_64()
    count = 0
    left = iter(pieces)
    partial = place.with_suffix(f".{os.uname().nodename}.partial")
    try:
        with partial.open("wb") as file:
            while some := list(islice(left, _PIECES_A_CALL)):
                tokens = np.array(tokenised(tokenizer, some), dtype=dtype)
                digest.update(content := tokens.tobytes())
                file.write(content)
                count += len(tokens)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(place.with_suffix(".tokens"))
        contents = {"dtype": dtype, "tokens": count, "digest": digest.hexdigest()}
        partial.write_text(json.dumps(contents))
        partial.replace(place.with_suffix(".json"))
        return contents
    finally:
        partial.unlink(missing_ok=True)


@cache_by_identity
def _digest_of(tokenizer: Any) -> str:
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
    if tokenizer.is_fast:
        rules.update(truncation=None, padding=None)  # Each call sets these anew.
    described = [type(tokenizer).__name__, tokenizer.eos_token_id, rules]
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True).encode())
