"""The insides of Composer's own algorithms and callbacks."""

import functools
from typing import Any

SEQ_LENGTH_WARMUP_HAS_REHEARSED = "_activated"


def composer_names(hook: Any) -> frozenset[str]:
    """The classes of Composer that ``hook`` is an instance of.

    They go by name, because importing ``composer.algorithms`` imports transformers, which takes seconds.
    """
    kind: type = type(hook)
    return _composer_names(kind)


@functools.lru_cache(maxsize=1024)
def _composer_names(kind: type) -> frozenset[str]:
    return frozenset(each.__name__ for each in kind.__mro__ if each.__module__.startswith("composer."))


def is_composers(hook: Any, *names: str) -> bool:
    return not composer_names(hook).isdisjoint(names)
