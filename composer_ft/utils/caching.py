"""Cache a function's result for an object, so that it describes the object as it was before training.

A restart skips the training that filled a cache or moved a counter in the first attempt. So only the first call sees
the same object in both.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def cache_by_identity(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache ``function`` by the identity of its first argument, for as long as that object lives."""
    results: dict[int, Result] = {}

    @functools.wraps(function)
    def cached(value: Any, **options: Any) -> Result:
        if id(value) in results:
            return results[id(value)]
        result = function(value, **options)
        with contextlib.suppress(TypeError):  # Built-in containers take no weak references.
            weakref.finalize(value, results.pop, id(value), None)
            results[id(value)] = result
        return result

    return cached
