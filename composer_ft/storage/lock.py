"""Keep a second copy of a run from writing into its folder.

The lock belongs to an open file, so the system frees it when its process dies, but not when other code opens and closes
that file. It only spares the second copy its work: the commit protocol is safe without it.
"""

import contextlib
import errno
import fcntl
import json
import os
import struct
from pathlib import Path
from typing import Any

LOCK_FILE = "lock"

_descriptors: dict[tuple[int, int, int], tuple[int, set["Lock"]]] = {}
"""The open lock files and their owners, by process, device and inode."""


class Lock:
    """The lock of a run's folder. Trainers in one process share it. ``folder`` is None where there are no locks."""

    def __init__(self, folder: Path | None) -> None:
        self._path = None if folder is None else folder / LOCK_FILE
        self._key: tuple[int, int, int] | None = None
        self.holder: dict[str, Any] = {}
        """Who has the lock, or had it before this one."""

    @property
    def is_held(self) -> bool:
        return self._key is not None

    def acquire(self, holder: dict[str, Any]) -> bool:
        """Take the lock, and write ``holder`` into its file. Return False if another process has it.

        Where locks do not work, it returns True and ``is_held`` stays false.
        """
        if self.is_held or self._path is None:
            return True
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._path.exists() or (key := _key_of(self._path)) not in _descriptors:
                if (descriptor := self._open_and_lock(self._path)) is None:
                    return False
                key = _key_of(self._path)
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
        """Give up this object's share of the lock. The process keeps it until its last owner does so."""
        key = self._key
        self._key = None
        if key is None or key[0] != os.getpid():
            return
        descriptor, owners = _descriptors[key]
        owners.discard(self)
        if not owners:
            del _descriptors[key]
            with contextlib.suppress(OSError), os.fdopen(descriptor, "rb"):
                _set_lock(descriptor, is_locked=False)  # A child that has only just been forked still shares the file.

    def _open_and_lock(self, path: Path) -> int | None:
        with contextlib.ExitStack() as unless_locked:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            unless_locked.callback(os.close, descriptor)
            try:
                _set_lock(descriptor, is_locked=True)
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
    """Say whether ``attempt`` still has the lock, without taking it. None means that the lock cannot tell."""
    path = folder / LOCK_FILE
    try:
        if (own := _descriptors.get(_key_of(path))) is not None:
            return json.loads(os.pread(own[0], 4096, 0))["attempt"] == attempt or None
        with path.open("rb") as file:
            if json.load(file)["attempt"] != attempt:
                return None
            os.lockf(file.fileno(), os.F_TEST, 0)
    except (OSError, ValueError, KeyError, TypeError) as error:
        # Unlike a file that may not be opened, a test of a lock that is taken fails without a file name.
        is_taken = isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EAGAIN) and not error.filename
        return True if is_taken else None
    return False


def _key_of(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return os.getpid(), status.st_dev, status.st_ino


def _set_lock(descriptor: int, is_locked: bool) -> None:
    if not hasattr(fcntl, "F_OFD_SETLK"):  # Only Linux has it. Elsewhere, closing any descriptor frees the lock.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)
        return
    whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK if is_locked else fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)


def _close_in_child() -> None:
    """A loader's worker can outlive the process that forked it, and must not keep its lock."""
    while _descriptors:
        _, (descriptor, _) = _descriptors.popitem()
        with contextlib.suppress(OSError):
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_in_child)
