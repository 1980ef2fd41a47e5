"""Read a checkpoint's files once: the pass that verifies them also keeps their bytes for the load."""

import contextlib
import enum
import io
import mmap
import tempfile
from collections.abc import Callable
from typing import Any, BinaryIO, cast

import xxhash

from composer_ft.storage.manifest import Damaged, FileEntry
from composer_ft.utils import host_memory

_CHUNK = 4 << 20
_BLOCK = 64 << 10


class Keep(enum.Enum):
    """Where the verified bytes wait until they are loaded."""

    NOTHING = enum.auto()
    IN_MEMORY = enum.auto()
    ON_DISK = enum.auto()
    """For a download that is needed only after other checkpoints, with which it must not share the memory."""


def verified(file: BinaryIO, entry: FileEntry, keep: Keep) -> BinaryIO | None:
    """Check ``file`` against ``entry``, or raise ``Damaged``. Return the content, if it is to be kept and has room."""
    if keep is Keep.IN_MEMORY:
        block = host_memory.block(entry.size, for_children=True)
        with memoryview(block) as whole:
            _check(file, entry, lambda at: whole[at : min(at + _CHUNK, entry.size)], lambda chunk: None)
        return cast(BinaryIO, _FreeingReader(block, entry.size))
    if keep is Keep.ON_DISK:
        return _copy_to_disk(file, entry)
    copy_verified(file, entry, lambda chunk: None)
    return None


def copy_verified(file: BinaryIO, entry: FileEntry, write: Callable[[Any], Any]) -> None:
    """Pass the content of ``file`` to ``write``. If it does not match ``entry``, raise ``Damaged`` at the end."""
    scratch = memoryview(bytearray(min(_CHUNK, entry.size)))
    _check(file, entry, lambda at: scratch[: entry.size - at], write)


def _check(file: Any, entry: FileEntry, room_at: Callable[[int], memoryview], use: Callable[[Any], None]) -> None:
    """Read each chunk into the buffer ``room_at(offset)``, ``use`` it, and compare the size and checksum of all."""
    checksum = xxhash.xxh3_128()
    size = 0
    while size < entry.size and (count := file.readinto(room := room_at(size))):
        checksum.update(room[:count])
        use(room[:count])
        size += count
    if size == entry.size and file.read(1):
        size = file.seek(0, io.SEEK_END)
    if size != entry.size:
        raise Damaged(f"{entry.path} has {size:,} bytes instead of {entry.size:,}")
    if checksum.hexdigest() != entry.xxh3_128:
        raise Damaged(f"{entry.path} does not match its checksum")


def _copy_to_disk(file: BinaryIO, entry: FileEntry) -> BinaryIO | None:
    """Verify ``file`` into a temporary file. A full disk costs only the copy, as the bytes can be fetched again."""
    copy: Any = None
    with contextlib.suppress(OSError):
        copy = tempfile.TemporaryFile()  # noqa: SIM115

    def write(chunk: Any) -> None:
        nonlocal copy
        try:
            if copy is not None:
                copy.write(chunk)
                copy.flush()
        except OSError:
            with contextlib.suppress(OSError):
                copy.close()
            copy = None

    copy_verified(file, entry, write)
    if copy is not None:
        copy.seek(0)
    return copy


class _FreeingReader(io.RawIOBase):
    """A file in memory that frees what is read, so that the bytes and the tensors made from them never both exist."""

    def __init__(self, block: mmap.mmap, size: int) -> None:
        self._block = block
        self._size = size
        self._at = 0
        self._is_freed = bytearray(size // _BLOCK + 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start = self._at
        end = self._at = max(start, min(start + len(target), self._size))
        if end > start and any(self._is_freed[start // _BLOCK : (end - 1) // _BLOCK + 1]):
            raise RuntimeError("A part of the checkpoint was asked for twice, and is no longer in memory.")
        first = -(-start // _BLOCK)
        last = end // _BLOCK
        with memoryview(self._block) as whole:
            for at in range(start, end, 8 * _CHUNK):
                stop = min(at + 8 * _CHUNK, end)
                target[at - start : stop - start] = whole[at:stop]
                if first < stop // _BLOCK:
                    self._block.madvise(mmap.MADV_DONTNEED, first * _BLOCK, (stop // _BLOCK - first) * _BLOCK)
        if first < last:
            self._is_freed[first:last] = b"\1" * (last - first)
        return end - start

    def close(self) -> None:
        super().close()
        self._block = mmap.mmap(-1, 1)
