"""Change something that the whole process shares, for one block only."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute of an object, a class or a module another value within the block.

    One that was inherited, or absent, is so again afterwards.
    """
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def ignoring(pattern: str) -> Iterator[None]:
    """Hide the warnings that begin with ``pattern`` within the block.

    ``warnings.catch_warnings`` would also undo the filters that the user's hooks set meanwhile.
    """
    entry = ("ignore", re.compile(pattern), Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        # Someone may have put a copy of the list in its place.
        lists: list[Any] = [filters, warnings.filters]
        for entries in lists:
            entries[:] = [other for other in entries if other is not entry]
