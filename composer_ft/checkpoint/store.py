"""Commit, find, verify and delete checkpoints, so that a kill at any instant leaves a folder that resumes.

Files are written once, under names never used before. The manifest comes last, only if its name is free,
and is deleted first. The store knows nothing of what the files hold.
"""

import contextlib
import errno
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import xxhash

from composer_ft.checkpoint.files import PARTIAL, LocalFiles
from composer_ft.checkpoint.manifest import Damaged, FileEntry, Manifest
from composer_ft.errors import CheckpointError
from composer_ft.notices import warn

_MANIFESTS = "manifests"
_MANIFEST_NAME = re.compile(r"(\d{6,})\.json")
_PAYLOAD_FOLDER = re.compile(r"(\d{6,})-[0-9a-f]{8}")
_CHUNK = 4 << 20


@dataclass(frozen=True)
class Part:
    """One file of a checkpoint, still to be written."""

    role: str
    name: str
    write: Callable[[Any], None]


class Store:
    def __init__(self, files: LocalFiles) -> None:
        self.files = files
        self.latest: Manifest | None = None
        """The checkpoint that this run goes on from."""
        with self._reading():
            self._highest = max(self.numbers(), default=0)

    def numbers(self) -> list[int]:
        matches = map(_MANIFEST_NAME.fullmatch, self.files.names(_MANIFESTS))
        return sorted(int(match[1]) for match in matches if match)

    def history(self) -> list[int]:
        """The numbers of the checkpoints that lead up to the latest."""
        if self.latest is None:
            return []
        return [each for each in self.numbers() if each <= self.latest.number and each not in self.latest.abandoned]

    def open_newest(self) -> Manifest | None:
        """Go on from the newest good checkpoint. None means that the folder never had one."""
        problems: list[str] = []
        abandoned: set[int] = set()
        with self._reading():
            for number in reversed(self.numbers()):
                if number in abandoned:
                    continue
                try:
                    manifest = self.manifest(number)
                    abandoned.update(manifest.abandoned)
                    self.verify(manifest)
                except Damaged as damage:
                    problems.append(f"  checkpoint {number}: {damage}")
                    continue
                if problems:
                    using = f"Falling back to checkpoint {number} ({manifest.files[0].path}) in {self.files.root}."
                    warn("\n".join([f"{using} Newer ones are damaged:", *problems]))
                self.latest = manifest
                return manifest
            # Only the first save can be torn without any manifest before it.
            problems += [
                f"  checkpoint {each}: it has no manifest" for each in self._folders() if each > self._highest + 1
            ]
        if problems:
            raise CheckpointError(
                "\n".join([f"No checkpoint in {self.files.root} is good:", *problems])
                + "\nRestore the folder from a copy. To start over, move it away or choose another save_folder."
            )
        return None

    def manifest(self, number: int) -> Manifest:
        with self._opened(_manifest_name(number)) as file:
            return Manifest.decode(file.read(), number)

    def verify(self, manifest: Manifest) -> None:
        for entry in manifest.files:
            checksum, size = xxhash.xxh3_128(), 0
            with self._opened(entry.path) as file:
                while chunk := file.read(_CHUNK):
                    checksum.update(chunk)
                    size += len(chunk)
            if size != entry.size:
                raise Damaged(f"{entry.path} has {size:,} bytes instead of {entry.size:,}")
            if checksum.hexdigest() != entry.xxh3_128:
                raise Damaged(f"{entry.path} does not match its checksum")

    @property
    def next_number(self) -> int:
        return self._highest + 1

    def commit(self, parts: Sequence[Part], ledger: dict[str, Any]) -> Manifest:
        number = self.next_number
        folder = f"{number:06d}-{secrets.token_hex(4)}"
        try:
            if number in self.numbers():
                raise FileExistsError
            self._delete_leftovers()
            entries = tuple(self._write(f"{folder}/{part.name}", part) for part in parts)
            manifest = Manifest(number, entries, ledger, tuple(sorted(set(self.numbers()) - set(self.history()))))
            self.files.publish(_manifest_name(number), manifest.encode())
        except OSError as error:
            with contextlib.suppress(OSError):
                self._delete_unless_committed(number, [folder])
            raise CheckpointError(self._why_not_saved(number, error)) from error
        self.committed(manifest)
        return manifest

    def committed(self, manifest: Manifest) -> None:
        """Go on from ``manifest``, which this rank or another has just written."""
        self.latest, self._highest = manifest, manifest.number

    def prune(self, numbers: Collection[int]) -> None:
        """Delete ``numbers``, what the latest checkpoint has abandoned, and what torn writes left."""
        assert self.latest is not None and self.latest.number not in numbers
        for number in sorted({*numbers, *self.latest.abandoned}):
            self.files.delete(_manifest_name(number))
        self._delete_leftovers()

    def _delete_leftovers(self) -> None:
        numbers = set(self.numbers())
        for number, folders in self._folders().items():
            if number not in numbers or len(folders) > 1:
                self._delete_unless_committed(number, folders)
        for name in self.files.names(_MANIFESTS):
            if name.endswith(PARTIAL):
                self.files.delete(f"{_MANIFESTS}/{name}")

    def _delete_unless_committed(self, number: int, folders: list[str]) -> None:
        try:
            committed = {entry.path.split("/")[0] for entry in self.manifest(number).files}
        except Damaged:
            committed = set(folders) if number in self.numbers() else set()
        for folder in set(folders) - committed:
            self.files.delete(folder)

    def _folders(self) -> dict[int, list[str]]:
        folders = defaultdict(list)
        for match in filter(None, map(_PAYLOAD_FOLDER.fullmatch, self.files.names())):
            folders[int(match[1])].append(match[0])
        return folders

    def _write(self, path: str, part: Part) -> FileEntry:
        with self.files.create(path) as file:
            writer = _HashingWriter(file)
            try:
                part.write(writer)
            finally:
                # torch.save hides a full disk behind an error of its own.
                if writer.error is not None:
                    raise writer.error
        return FileEntry(part.role, path, writer.size, writer.checksum.hexdigest())

    def _why_not_saved(self, number: int, error: OSError) -> str:
        root = self.files.root
        if isinstance(error, FileExistsError):
            return f"Another process has written checkpoint {number} in {root}. Two runs cannot share a save_folder."
        cure = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
        kept = f"Checkpoint {self.latest.number} is whole." if self.latest else "There is no earlier checkpoint."
        return f"Cannot write checkpoint {number} in {root}: {error.strerror}. {kept} {cure} and run the job again."

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[BinaryIO]:
        with self._reading():
            try:
                with self.files.read(name) as file:
                    yield file
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A folder that cannot be read now may be fine later, so this is neither damage nor a fresh run."""
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"Cannot read the run in {self.files.root}: {error}") from error


class _HashingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.checksum = xxhash.xxh3_128()
        self.size = 0
        self.error: OSError | None = None

    def write(self, chunk: bytes) -> int:
        try:
            written = self.file.write(chunk)
        except OSError as error:
            self.error = self.error or error
            raise
        self.checksum.update(chunk)
        self.size += written
        return written

    def flush(self) -> None:
        """The store flushes once, when the file is complete."""


def _manifest_name(number: int) -> str:
    return f"{_MANIFESTS}/{number:06d}.json"
