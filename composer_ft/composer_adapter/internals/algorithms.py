"""Recognise Composer's built-in algorithms and callbacks without importing them."""

import functools
from typing import Any

SEQ_LENGTH_WARMUP_FLAG = "_activated"


def is_composers(hook: Any, *names: str) -> bool:
    """Whether ``hook`` is an instance of one of the named classes of Composer.

    They go by name, because importing ``composer.algorithms`` imports transformers, which takes seconds.
    """
    kind: type = type(hook)
    return not _composer_names(kind).isdisjoint(names)


@functools.lru_cache(maxsize=1024)
def _composer_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__ if base.__module__.startswith("composer."))
