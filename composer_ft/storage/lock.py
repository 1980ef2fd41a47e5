"""Keep a second copy of a run from writing into its folder.

It is a POSIX record lock: the system frees it when its process dies, and a loader's workers do not inherit it.
"""

import contextlib
import errno
import fcntl
import json
import os
from pathlib import Path
from typing import Any

LOCK_FILE = "lock"

_descriptors: dict[tuple[int, int, int], tuple[int, set["Lock"]]] = {}
"""By process, device and inode. Closing any descriptor of the file would free the lock, so trainers share one."""


class Lock:
    def __init__(self, folder: Path | None) -> None:
        """``folder`` is None for an object store, which has no locks."""
        self._can_lock, self._path = folder is not None, (folder or Path()) / LOCK_FILE
        self._key: tuple[int, int, int] | None = None
        self.holder: dict[str, Any] = {}
        """Who has the lock, or had it before this one."""

    @property
    def is_held(self) -> bool:
        return self._key is not None

    def acquire(self, holder: dict[str, Any]) -> bool:
        """False if another process has it. Where locks do not work, true without ``is_held``."""
        if self.is_held or not self._can_lock:
            return True
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if (key := self._identity()) not in _descriptors:
                if (descriptor := self._lock_anew()) is None:
                    return False
                key = self._identity()
                _descriptors[key] = descriptor, set()
        except OSError:
            return True
        descriptor, owners = _descriptors[key]
        owners.add(self)
        self._key = key
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, os.pwrite(descriptor, json.dumps(holder).encode(), 0))
        return True

    def release(self) -> None:
        key, self._key = self._key, None
        if key is None or key[0] != os.getpid():
            return
        descriptor, owners = _descriptors[key]
        owners.discard(self)
        if not owners:
            del _descriptors[key]
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _identity(self) -> tuple[int, int, int]:
        if not self._path.exists():
            return 0, 0, 0
        status = self._path.stat()
        return os.getpid(), status.st_dev, status.st_ino

    def _lock_anew(self) -> int | None:
        with contextlib.ExitStack() as unless_locked:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            unless_locked.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                return None
            finally:
                with contextlib.suppress(OSError, ValueError, TypeError):
                    self.holder = dict(json.loads(os.pread(descriptor, 4096, 0)))
            unless_locked.pop_all()
            return descriptor


def is_held_by(folder: Path, attempt: str) -> bool | None:
    """Whether that start still has the lock, or None if it never had. It never takes the lock."""
    path = folder / LOCK_FILE
    try:
        status = path.stat()
        if (own := _descriptors.get((os.getpid(), status.st_dev, status.st_ino))) is not None:
            return json.loads(os.pread(own[0], 4096, 0))["attempt"] == attempt or None
        with path.open("rb") as file:
            if json.load(file)["attempt"] != attempt:
                return None
            os.lockf(file.fileno(), os.F_TEST, 0)
    except (OSError, ValueError, KeyError, TypeError) as error:
        return (
            isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EAGAIN) and not error.filename
        ) or None
    return False
