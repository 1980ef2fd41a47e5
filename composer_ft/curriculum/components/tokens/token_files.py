"""Flat files of token ids, as nanoGPT and others prepare them."""

import functools
import os
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from composer_ft.curriculum.components import BadArgument, Context
from composer_ft.curriculum.components import paths as find
from composer_ft.curriculum.components.tokens.text import PackedText
from composer_ft.data.fingerprint import spread_indices
from composer_ft.errors import CurriculumError
from composer_ft.utils.parsing import unknown

_DTYPES = ("uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
_STRETCHES_TO_CHECK = 64
_TOKENS_A_STRETCH = 1024
_MOST_OPEN_FILES = 128


def tokens(context: Context, paths: str | Sequence[str], dtype: str | None = None, offset: int = 0) -> PackedText:
    """Flat files of token ids, read as one sequence through memory maps.

    Args:
        paths: One or more paths or globs.
        dtype: The type of the ids, such as ``uint16``. A ``.npy`` file knows its own.
        offset: The bytes of a header before each file's ids.
    """
    if context.labels is not None:
        raise ValueError("token files have no labels for a classifier")
    if dtype not in (None, *_DTYPES):
        raise BadArgument("dtype", unknown("type", dtype, _DTYPES))
    files = [_file(path, dtype, offset) for path in find.matching(context.folder, paths, "paths")]
    return PackedText(context, _Tokens([file for file in files if file.length], context.vocabulary, context.folder))


class _File(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    length: int


def _file(path: Path, dtype: str | None, offset: int) -> _File:
    if path.suffix == ".npy":
        array = np.load(path, mmap_mode="r")
        if array.dtype.name not in ([dtype] if dtype else _DTYPES) or not array.flags.c_contiguous:
            raise BadArgument("paths", f"{path} holds {array.dtype.name}, not rows of {dtype or 'whole numbers'}")
        return _File(path, array.dtype, array.offset, array.size)
    if dtype is None:
        raise BadArgument("dtype", f"{path.name} does not say what type its ids have. Give it, such as dtype: uint16")
    length, rest = divmod(path.stat().st_size - offset, np.dtype(dtype).itemsize)
    if rest or length < 0:
        raise BadArgument("dtype", f"{path} is no whole number of {dtype}: it is cut off, or of another type")
    return _File(path, np.dtype(dtype).newbyteorder("<"), offset, length)


@functools.lru_cache(maxsize=_MOST_OPEN_FILES)  # Each map holds a file descriptor.
def _mapped(file: _File, owner: object) -> np.ndarray:
    return np.memmap(file.path, file.dtype, "r", file.offset, (file.length,))


class _Tokens:
    """The files' ids, end to end. They are too many to read at each attempt, so the digest is of a spread of them."""

    def __init__(self, files: list[_File], vocabulary: int | None, folder: Path) -> None:
        self._files = files
        self._folder = folder
        self.starts = [0, *accumulate(file.length for file in files)]
        self._vocabulary = vocabulary
        self.count = self.starts[-1]
        digest = xxhash.xxh3_64(repr(self.starts).encode())
        for start in sorted({*self.starts[:-1], *spread_indices(self.count, _STRETCHES_TO_CHECK)}):
            ids = self.read(start, min(start + _TOKENS_A_STRETCH, self.count))
            if len(ids) == _TOKENS_A_STRETCH and np.count_nonzero(ids[::2]) * np.count_nonzero(ids[1::2]) == 0:
                self._check_width(ids, start)
            digest.update(ids.tobytes())
        self.digest = digest.hexdigest()

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            number = bisect_right(self.starts, start) - 1
            first = self.starts[number]
            ids = _mapped(self._files[number], self)[start - first : stop - first].astype(np.int64)
            wrong = ids[(ids < 0) | (ids >= (self._vocabulary or np.inf))]
            if len(wrong):
                raise CurriculumError(
                    f"{self._files[number].path} has the id {wrong[0]}, which is no token of this model. "
                    "Its dtype, its offset or its tokenizer is another."
                )
            parts.append(ids)
            start += len(ids)
        return np.concatenate(parts)

    def place_of(self, number: int) -> str:
        return os.path.relpath(self._files[number].path, self._folder)

    def _check_width(self, ids: np.ndarray, start: int) -> None:
        """Wide ids that are read as narrow ones are all valid, so only their zeros show it."""
        if np.count_nonzero(ids) > len(ids) // 5 and len(np.unique(ids)) > 2:
            file = self._files[bisect_right(self.starts, start) - 1]
            raise BadArgument("dtype", f"every second id of {file.path} is 0, so they are wider than {file.dtype.name}")
