"""Show the watchdog and the launcher that long work without any event, such as a replay of the data, is moving."""

import contextlib
import os
from pathlib import Path

SAVING_FILE = "COMPOSER_FT_SAVING_FILE"
"""The environment variable with the file that a rank touches to have ``composer-ft run`` wait for it."""
ticks = 0


def tick() -> int:
    """Count one piece of work, and return 1, so that a caller can sum the pieces."""
    global ticks
    ticks += 1
    return 1


def tell_the_launcher() -> None:
    """Show that this rank is at work on a save, although another has ended."""
    if (path := os.environ.get(SAVING_FILE)) is not None:
        with contextlib.suppress(OSError):
            Path(path).touch()
