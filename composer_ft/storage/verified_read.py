"""Read a checkpoint's files once: the pass that verifies them also keeps their bytes for the load."""

import contextlib
import enum
import io
import mmap
import tempfile
from collections.abc import Callable
from typing import Any, BinaryIO, cast

import xxhash

from composer_ft.checkpoint import memory
from composer_ft.checkpoint.manifest import Damaged, FileEntry

_CHUNK = 4 << 20
_BLOCK = 64 << 10


class Keep(enum.Enum):
    NOTHING = enum.auto()
    IN_MEMORY = enum.auto()
    ON_DISK = enum.auto()
    """For a download that is needed only after other checkpoints, with which it must not share the memory."""


def verified(file: BinaryIO, entry: FileEntry, keep: Keep) -> BinaryIO | None:
    """The content of ``file``, if it is to be kept and there is room.

    Raises:
        Damaged: It is not what ``entry`` says.
    """
    if keep is Keep.IN_MEMORY:
        block = memory.block(entry.size, for_children=True)
        with memoryview(block) as whole:
            _check(file, entry, lambda at: whole[at : min(at + _CHUNK, entry.size)], lambda chunk: None)
        return cast(BinaryIO, _Melting(block, entry.size))
    spool = _Spool(keep is Keep.ON_DISK)
    copy_verified(file, entry, spool.write)
    return spool.rewound()


def copy_verified(file: BinaryIO, entry: FileEntry, write: Callable[[Any], Any]) -> None:
    """``Damaged`` comes only once all has been written."""
    scratch = memoryview(bytearray(min(_CHUNK, entry.size)))
    _check(file, entry, lambda at: scratch[: entry.size - at], write)


def _check(file: Any, entry: FileEntry, room_at: Callable[[int], memoryview], use: Callable[[Any], None]) -> None:
    checksum, size = xxhash.xxh3_128(), 0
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


class _Spool:
    """A temporary file that gives up when the disk is full: the bytes can be fetched again."""

    def __init__(self, is_wanted: bool) -> None:
        self._file: Any = None
        with contextlib.suppress(OSError):
            self._file = tempfile.TemporaryFile() if is_wanted else None  # noqa: SIM115

    def write(self, chunk: Any) -> None:
        try:
            if self._file is not None:
                self._file.write(chunk)
                self._file.flush()
        except OSError:
            file, self._file = self._file, None
            with contextlib.suppress(OSError):
                file.close()

    def rewound(self) -> BinaryIO | None:
        if self._file is not None:
            self._file.seek(0)
        return cast(BinaryIO | None, self._file)


class _Melting(io.RawIOBase):
    """Frees what each large read has taken, so that the bytes and the tensors made from them never both exist."""

    def __init__(self, block: mmap.mmap, size: int) -> None:
        self._block, self._size, self._at = block, size, 0
        self._is_gone = bytearray(size // _BLOCK + 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self._at
        end = self._at = max(start, min(start + len(target), self._size))
        if end > start and any(self._is_gone[start // _BLOCK : (end - 1) // _BLOCK + 1]):
            raise RuntimeError("A part of the checkpoint was asked for twice, and is no longer in memory.")
        first, last = -(-start // _BLOCK), end // _BLOCK
        with memoryview(self._block) as whole:
            for at in range(start, end, 8 * _CHUNK):
                stop = min(at + 8 * _CHUNK, end)
                target[at - start : stop - start] = whole[at:stop]
                if first < stop // _BLOCK:
                    self._block.madvise(mmap.MADV_DONTNEED, first * _BLOCK, (stop // _BLOCK - first) * _BLOCK)
        if first < last:
            self._is_gone[first:last] = b"\1" * (last - first)
        return end - start

    def close(self) -> None:
        super().close()
        self._block = mmap.mmap(-1, 1)
