"""The few things that the store asks of a place that holds files. Names are relative and use slashes."""

import contextlib
import errno
import functools
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, Protocol

_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
_REFUSED = (*_UNSUPPORTED, errno.EXDEV, errno.EIO, errno.EACCES, errno.EMLINK)
"""What mounts of buckets answer to a link or a rename. If the fault is real, the plain write that follows shows it."""
_WRITE_BACK_EVERY = 4 << 20
SCHEMES = ("s3", "gs", "az")
PARTIAL = ".partial"
"""The suffix of a file that is about to get its real name."""


class Sink(Protocol):
    def write(self, chunk: Any, /) -> int:
        """Take all of ``chunk``, a buffer of bytes that is valid during the call only."""


class Files(Protocol):
    """Every failure is an ``OSError``, and ``FileNotFoundError`` only if the file is known not to exist."""

    location: str
    """The absolute path, or the URL."""
    root: Path | None
    """The folder, if it is in the file system."""

    def names(self, folder: str = "") -> list[str]:
        """The files and folders right within ``folder``, sorted. One that does not exist is empty."""

    def exists(self, name: str) -> bool:
        """A quick look that is not retried, as training waits for it."""

    def read(self, name: str) -> BinaryIO:
        """A file that can seek."""

    def create(self, name: str, size: int = 0) -> contextlib.AbstractContextManager[Sink]:
        """Write a new file of about ``size`` bytes. It is durable when the block ends."""

    def publish(self, name: str, content: bytes) -> None:
        """Make a small file appear, or raise ``FileExistsError`` if the name is taken."""

    def overwrite(self, name: str, content: bytes) -> None:
        """Replace a small file that no resume depends on."""

    def delete(self, name: str) -> None:
        """Delete a file, or a folder with all that is in it or on its way there. It need not exist."""

    def point(self, name: str, target: str) -> None:
        """Aim a symlink at ``target``, where there are symlinks."""

    def unfinished(self) -> list[str]:
        """The top-level folders that hold unfinished uploads, which ``names`` does not show. Empty if unknown."""

    def check_writable(self) -> None:
        """Raise now what the first save would."""


def files_at(place: str | Path) -> Files:
    if "://" not in str(place):
        return LocalFiles(Path(place).expanduser())
    from composer_ft.checkpoint.bucket.files import BucketFiles

    return BucketFiles(str(place))


class LocalFiles:
    root: Any

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.location = str(self.root)

    def exists(self, name: str) -> bool:
        return bool((self.root / name).exists())

    def names(self, folder: str = "") -> list[str]:
        """List a folder. Only one that does not exist is empty: any other error is the caller's to see."""
        try:
            return sorted(path.name for path in (self.root / folder).iterdir())
        except FileNotFoundError:
            return []

    def read(self, name: str) -> BinaryIO:
        return (self.root / name).open("rb")

    @contextlib.contextmanager
    def create(self, name: str, size: int = 0) -> Iterator[Sink]:
        """Write a new file. It is durable, and so is the way to it, when the block ends."""
        path = self.root / name
        new_folders = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without a buffer, which a loader's worker that is forked meanwhile could write a second time.
        with path.open("xb", buffering=0) as file:
            with contextlib.closing(_EagerWriter(file.fileno())) as writer:
                yield writer
            os.fsync(file.fileno())
        for entry in (path, *new_folders):
            _sync_folder(entry.parent)

    def publish(self, name: str, content: bytes) -> None:
        """Make a file appear whole or not at all.

        Without links and renames a kill can tear it, but then its whole ``<name>.<token>.partial`` is still there.

        Raises:
            FileExistsError: The name is taken.
        """
        partial_name = f"{name}.{secrets.token_hex(4)}{PARTIAL}"
        path, partial = self.root / name, self.root / partial_name
        is_torn = False
        try:
            with self.create(partial_name) as file:
                file.write(content)
            if not _link(partial, path) and not _rename(partial, path, content):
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
        """Replace a small file, whole where there are renames, without waiting for the disk."""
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
        """Delete a file, durably, or a folder with all that is in it."""
        path = self.root / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, onerror=_unless_gone)
        elif os.path.lexists(path):
            path.unlink()
            with contextlib.suppress(FileNotFoundError):  # In a mounted bucket, the folder went with its last file.
                _sync_folder(path.parent)

    def unfinished(self) -> list[str]:
        return []

    def check_writable(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        if not os.access(self.root, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def point(self, name: str, target: str) -> None:
        """Aim a symlink at ``target``, where the file system has them. A real file of that name is left alone."""
        link = self.root / name
        relative = os.path.relpath(self.root / target, link.parent)
        if str(link.readlink()) == relative if link.is_symlink() else link.exists():
            return
        partial = link.with_name(link.name + PARTIAL)
        with contextlib.suppress(OSError):
            link.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
            partial.symlink_to(relative)
            partial.replace(link)


class _EagerWriter:
    """Has the disk work while the rest is still being written, and not only at the sync."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._written = self._sent = 0
        self._syncer: ThreadPoolExecutor | None = None
        self._sync: Future[None] | None = None

    def write(self, chunk: Any, /) -> int:
        left = whole = memoryview(chunk)
        while left:
            left = left[os.write(self._descriptor, left) :]
        self._written += len(whole)
        if self._written - self._sent >= _WRITE_BACK_EVERY and self._can_sync_early:
            self._sync_meanwhile()
        return len(whole)

    def close(self) -> None:
        if self._syncer is not None and self._sync is not None:
            self._syncer.shutdown()
            self._sync.result()  # The system reports a failed write to one sync only.

    @functools.cached_property
    def _can_sync_early(self) -> bool:
        """To a mounted bucket, a sync means that the file is complete."""
        return sys.platform == "linux" and not _is_fuse(self._descriptor)

    def _sync_meanwhile(self) -> None:
        if self._sync is not None:
            if not self._sync.done():
                return
            self._sync.result()
        self._syncer = self._syncer or ThreadPoolExecutor(1)
        self._sent, self._sync = self._written, self._syncer.submit(os.fdatasync, self._descriptor)


def _link(partial: Path, path: Path) -> bool:
    try:
        os.link(partial, path)
    except OSError as error:
        # NFS can report a failure after it has made the link.
        if path.exists() and path.samefile(partial):
            return True
        if error.errno not in _REFUSED:
            raise
        return False
    return True


def _rename(partial: Path, path: Path, content: bytes) -> bool:
    if path.exists():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    try:
        partial.rename(path)
    except OSError as error:
        # A mount renames by a copy and a delete, and can fail in between.
        if path.exists() and path.read_bytes() == content:
            return True
        if error.errno not in _REFUSED:
            raise
        return False
    return True


def _write_anew(path: Path, content: bytes) -> None:
    """mountpoint-s3 opens no existing file for writing."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def _unless_gone(function: Any, path: str, raised: Any) -> None:
    """In a mounted bucket, a folder vanishes with its last file."""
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


def _is_fuse(descriptor: int) -> bool:
    device = os.fstat(descriptor).st_dev
    with contextlib.suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        return any(line.split()[2] == f"{os.major(device)}:{os.minor(device)}" and " - fuse" in line for line in mounts)
    return False
