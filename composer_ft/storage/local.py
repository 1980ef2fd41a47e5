"""The backend for a folder in the file system, which may be a mounted bucket."""

import contextlib
import errno
import functools
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from composer_ft.storage.backend import PARTIAL, Backend, Range, Sink

_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
_REFUSED = (*_UNSUPPORTED, errno.EXDEV, errno.EIO, errno.EACCES, errno.EMLINK)
"""What mounts of buckets answer to a link or a rename. If the fault is real, the plain write that follows shows it."""
_WRITE_BACK_EVERY = 4 << 20
_WRITING_THREADS = 4


class LocalBackend(Backend):
    """A folder. It uses links, renames and symlinks where they work, and needs none of them."""

    root: Path

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.location = str(self.root)
        self._has_links = True

    @functools.cached_property
    def can_append(self) -> bool:
        with contextlib.suppress(OSError):
            return not _is_fuse(self.root)
        return False

    @property
    def publishes_atomically(self) -> bool:
        return self._has_links

    @property
    def can_write_ranges(self) -> bool:
        return self.can_append

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    def names(self, folder: str = "") -> list[str]:
        try:
            return sorted(path.name for path in (self.root / folder).iterdir())
        except FileNotFoundError:
            return []

    def read(self, name: str) -> BinaryIO:
        return (self.root / name).open("rb")

    @contextlib.contextmanager
    def create(self, name: str, size: int = 0) -> Iterator[Sink]:
        with self._durable(name, os.O_EXCL) as descriptor, contextlib.closing(_EagerWriter(descriptor)) as writer:
            yield writer

    def write_ranges(self, name: str, ranges: Sequence[Range], check: Callable[[], None]) -> None:
        def write(part: Range) -> None:
            check()
            left = memoryview(part.content())
            end = part.offset + len(left)
            while left:
                left = left[os.pwrite(descriptor, left, end - len(left)) :]
            if end - part.offset >= _WRITE_BACK_EVERY:  # So that the disk works while the other threads copy.
                os.fsync(descriptor)

        with self._durable(name, 0) as descriptor, ThreadPoolExecutor(_WRITING_THREADS) as threads:
            list(threads.map(write, ranges))

    def publish(self, name: str, content: bytes) -> None:
        """Write ``<name>.<token>.partial``, and give it its name by a link, else by a rename, else by a copy.

        A kill can tear the copy. The complete partial file then stays, and ``Store.manifest`` reads that instead.
        """
        partial_name = f"{name}.{secrets.token_hex(4)}{PARTIAL}"
        path = self.root / name
        partial = self.root / partial_name
        is_torn = False
        try:
            with self.create(partial_name) as file:
                file.write(content)
            self._has_links = _link(partial, path)
            if not self._has_links and not _rename(partial, path, content):
                try:
                    with self.create(name) as file:
                        is_torn = True
                        file.write(content)
                    is_torn = False
                finally:
                    if is_torn:
                        path.unlink(missing_ok=True)
                        is_torn = False
        finally:
            if not is_torn:
                partial.unlink(missing_ok=True)
        _sync_folder(path.parent)

    def overwrite(self, name: str, content: bytes) -> None:
        """Replace a small file without waiting for the disk. It is atomic where there are renames."""
        path = self.root / name
        partial = path.with_name(path.name + PARTIAL)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_anew(partial, content)
            try:
                partial.replace(path)
            except OSError as error:
                if error.errno not in (*_REFUSED, errno.EEXIST):
                    raise
                _write_anew(path, content)
        finally:
            partial.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        path = self.root / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, onerror=_unless_gone)
        elif os.path.lexists(path):
            path.unlink()
            with contextlib.suppress(FileNotFoundError):  # In a mounted bucket, the folder went with its last file.
                _sync_folder(path.parent)

    def check_writable(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        if not os.access(self.root, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def point(self, name: str, target: str) -> None:
        link = self.root / name
        relative = os.path.relpath(self.root / target, link.parent)
        partial = link.with_name(link.name + PARTIAL)
        with contextlib.suppress(OSError):
            if str(link.readlink()) == relative if link.is_symlink() else link.exists():
                return
            link.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
            partial.symlink_to(relative)
            partial.replace(link)

    @contextlib.contextmanager
    def _durable(self, name: str, flags: int) -> Iterator[int]:
        """Give a descriptor, as a loader's worker that is forked meanwhile could write a buffer a second time."""
        path = self.root / name
        # Also those within the run's folder that exist: whoever made them may have failed before the sync.
        new_folders = [folder for folder in path.parents if self.root in folder.parents or not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666)
        try:
            yield descriptor
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        for entry in (path, *new_folders):
            _sync_folder(entry.parent)


class _EagerWriter:
    """Writes to a descriptor and syncs it in the background, so that the final sync has little left to do."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unsynced = 0
        self._syncer = ThreadPoolExecutor(1)  # It starts no thread before the first sync.
        self._sync: Future[None] | None = None

    def write(self, chunk: Any, /) -> int:
        left = whole = memoryview(chunk)
        while left:
            left = left[os.write(self._descriptor, left) :]
        self._unsynced += len(whole)
        if self._unsynced >= _WRITE_BACK_EVERY and self._can_sync_early:
            self._sync_meanwhile()
        return len(whole)

    def close(self) -> None:
        self._syncer.shutdown()
        if self._sync is not None:
            self._sync.result()  # The system reports a failed write to one sync only.

    @functools.cached_property
    def _can_sync_early(self) -> bool:
        """Whether a sync may come before the end. A mounted bucket takes one to mean that the file is complete."""
        return sys.platform == "linux" and not _is_fuse(self._descriptor)

    def _sync_meanwhile(self) -> None:
        if self._sync is not None:
            if not self._sync.done():
                return
            self._sync.result()
        self._unsynced = 0
        self._sync = self._syncer.submit(os.fdatasync, self._descriptor)


def _link(partial: Path, path: Path) -> bool:
    """Give ``partial`` the name ``path`` too, unless that is taken. Return False if there are no links."""
    # NFS can report a failure after it has made the link.
    return _works(lambda: os.link(partial, path), lambda: path.exists() and path.samefile(partial))


def _rename(partial: Path, path: Path, content: bytes) -> bool:
    """Rename ``partial``, unless ``path`` is seen to be taken. Return False if there are no renames."""
    if path.exists():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    # A mount renames by a copy and a delete, and can fail in between.
    return _works(lambda: partial.rename(path), lambda: path.exists() and path.read_bytes() == content)


def _works(operation: Callable[[], Any], has_taken_effect: Callable[[], bool]) -> bool:
    """Try a link or a rename. Return False if the file system has no such operation."""
    try:
        operation()
    except OSError as error:
        if has_taken_effect():
            return True
        if error.errno not in _REFUSED:
            raise
        return False
    return True


def _write_anew(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)  # mountpoint-s3 opens no existing file for writing.
    path.write_bytes(content)


def _unless_gone(function: Any, path: str, raised: Any) -> None:
    """Let ``rmtree`` pass over what is missing: in a mounted bucket, a folder vanishes with its last file."""
    if not isinstance(raised[1], FileNotFoundError):
        raise raised[1]


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # From a disk, EIO means that the entry may be lost.
        if error.errno not in _UNSUPPORTED and not (error.errno in _REFUSED and _is_fuse(descriptor)):
            raise
    finally:
        os.close(descriptor)


def _is_fuse(file: int | Path) -> bool:
    device = os.stat(file).st_dev  # noqa: PTH116
    with contextlib.suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        return any(line.split()[2] == f"{os.major(device)}:{os.minor(device)}" and " - fuse" in line for line in mounts)
    return False
