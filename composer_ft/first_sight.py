"""Remember what an object looked like before training could change it.

A replayed script skips the training that filled a cache or moved a counter in the first pass,
so only the first look at an object is the same in both.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def at_first_sight(look: Callable[..., Result]) -> Callable[..., Result]:
    """Cache ``look`` by the identity of its first argument, for as long as that object lives."""
    seen: dict[int, Result] = {}

    @functools.wraps(look)
    def remembered(value: Any, **options: Any) -> Result:
        if id(value) in seen:
            return seen[id(value)]
        result = look(value, **options)
        with contextlib.suppress(TypeError):  # Built-in containers take no weak references.
            weakref.finalize(value, seen.pop, id(value), None)
            seen[id(value)] = result
        return result

    return remembered
