"""Tell apart the streams of one class by the files that they name, without reading a sample."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import xxhash
from torch.utils.data import Dataset

from composer_ft.data import libraries
from composer_ft.data.fingerprint import spread
from composer_ft.utils.caching import cache_by_identity

_MAX_DEPTH = 12
_BYTES_OF_AN_END = 4096


@cache_by_identity
def digest_of_files(stream: Any) -> str:
    """A file counts by its size and its two ends, so that it may move. A folder or a URL counts by its name."""
    places = filter(None, map(_place_of, set(_texts_in(stream, _MAX_DEPTH))))
    return xxhash.xxh3_64_hexdigest(ascii(sorted(places)))


def _texts_in(value: Any, depth: int) -> Iterator[str]:
    """Other objects than datasets are not entered: a script's settings would bring the run's own folder."""
    if isinstance(value, str | PurePath):
        yield str(value)
    elif depth:
        for part in _parts_of(value):
            yield from _texts_in(part, depth - 1)


def _parts_of(value: Any) -> list[Any]:
    if (parts := libraries.sources_of(value)) is not None:
        return parts
    if isinstance(value, list | tuple):
        return spread(value)
    if isinstance(value, dict):
        return [part for part in spread(list(value.values())) if not _may_be_a_setting(part)]
    return list(getattr(value, "__dict__", {}).values()) if isinstance(value, Dataset) else []


def _may_be_a_setting(value: Any) -> bool:
    """Of the texts in a dictionary only files count, for the same reason."""
    return isinstance(value, str | PurePath) and _place_of(str(value)) in (None, str(value))


def _place_of(text: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):  # The text may be too long for a path.
        if (path := Path(text)).is_file():
            return _ends_of(path)
        if text and path.is_dir():
            return text
    return text if "/" in text else None


def _ends_of(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        first = file.read(_BYTES_OF_AN_END)
        file.seek(max(size - _BYTES_OF_AN_END, 0))
        return ascii([size, first, file.read(_BYTES_OF_AN_END)])
