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

_BYTES_OF_AN_END = 4096


@cache_by_identity
def digest_of_files(stream: Any) -> str:
    """A file counts by its size and its two ends, so that it may move. A folder or a URL counts by its name."""
    places = filter(None, map(_place_of, set(_texts_in(stream, {}))))
    return xxhash.xxh3_64_hexdigest(ascii(sorted(places)))


def _texts_in(value: Any, seen: dict[int, Any]) -> Iterator[str | PurePath]:
    if isinstance(value, str | PurePath):
        yield value
    elif id(value) not in seen:
        seen[id(value)] = value
        for part in _parts_of(value):
            yield from _texts_in(part, seen)


def _parts_of(value: Any) -> list[Any]:
    """A script's settings are not searched, as they would bring the run's own folder and its logs."""
    if (parts := libraries.sources_of(value)) is not None:
        return parts
    if isinstance(value, list | tuple):
        return spread(value)
    if isinstance(value, dict):
        parts = spread(list(value.values()))
        return parts if all(isinstance(part, list | tuple) or _is_a_file(part) for part in parts) else []
    return list(getattr(value, "__dict__", {}).values()) if isinstance(value, Dataset) else []


def _is_a_file(value: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):  # A text may be too long for a path.
        return isinstance(value, str | PurePath) and Path(value).is_file()
    return False


def _place_of(text: str | PurePath) -> str | None:
    """Whether a folder exists says nothing: a cache does only after the first start."""
    with contextlib.suppress(OSError):
        if _is_a_file(text):
            return _ends_of(Path(text))
    return str(text).rstrip("/") if isinstance(text, PurePath) or "/" in text else None


def _ends_of(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        first = file.read(_BYTES_OF_AN_END)
        file.seek(max(size - _BYTES_OF_AN_END, 0))
        return ascii([size, first, file.read(_BYTES_OF_AN_END)])
