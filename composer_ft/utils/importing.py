"""Shorten the import of torch and Composer, which is most of a restart."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections(for_good: bool = False) -> Iterator[None]:
    """Pause the garbage collector, which would go through the half a million new objects again and again.

    ``for_good`` keeps them from all later collections too, that at the exit included. That is for our own command.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if for_good:
            gc.freeze()
        if was_enabled:
            gc.enable()
