"""Store a small file that a restart needs for its logs. ``Backend.overwrite`` alone neither insists nor syncs."""

import contextlib
import os
import time

from composer_ft.storage.backend import Backend
from composer_ft.storage.retry import may_pass

_PAUSES = (0.4, 0.8, 1.6)
"""In seconds. GCS and R2 take one write a second to a name, and answer 429 to the next."""


def store_durably(backend: Backend, name: str, content: bytes) -> None:
    """Create or replace the file, with a few retries if the store is busy. Raise ``OSError`` if that fails."""
    for pause in (*_PAUSES, None):
        try:
            backend.overwrite(name, content)
            break
        except OSError as error:
            if pause is None or not may_pass(error):
                raise
            time.sleep(pause)
    if backend.root is not None:
        for path in (backend.root / name, (backend.root / name).parent):
            with contextlib.suppress(OSError):  # Mounted buckets have no such sync, and need none.
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
