"""Go through a large input a bounded piece at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

CHUNK_SIZE = 1 << 17
"""About how many characters a worker is given at a time. A tokenizer needs over a hundred bytes for each."""


class Part(NamedTuple):
    """A stretch of the input that can be read by itself, such as a file."""

    size: int
    """About the sum of its items' sizes."""
    read: Callable[[], Iterator[Any]]
    """Gives the items. Each has a ``size`` in characters, and a ``place`` to name it by."""


def in_chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Group items by their ``size``, so that long ones come in short lists."""
    chunk: list[Any] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += item.size + 1
        if size >= CHUNK_SIZE:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk
