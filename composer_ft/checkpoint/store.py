"""Commit, find, verify and delete checkpoints, so that a kill at any instant leaves a folder that resumes.

Files are written once, under names never used before. The manifest comes last, only if its name is free,
and is deleted first. The store knows nothing of what the files hold.
All ranks call the methods that open, verify and commit; rank 0 alone decides and deletes.
"""

import contextlib
import errno
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import xxhash

from composer_ft.checkpoint.files import PARTIAL, LocalFiles
from composer_ft.checkpoint.manifest import Damaged, FileEntry, Manifest
from composer_ft.errors import CheckpointError
from composer_ft.notices import warn
from composer_ft.team import Team

_MANIFESTS = "manifests"
_MANIFEST_NAME = re.compile(r"(\d{6,})\.json")
_PAYLOAD_FOLDER = re.compile(r"(\d{6,})-[0-9a-f]{8}")
_CHUNK = 4 << 20
_READING = "Reading the checkpoints"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Part:
    """One file of a checkpoint, still to be written."""

    role: str
    name: str
    write: Callable[[Any], Any]


class Store:
    def __init__(self, files: LocalFiles, team: Team | None = None) -> None:
        self.files = files
        self.latest: Manifest | None = None
        """The checkpoint that this run goes on from."""
        self.is_sole_writer = False
        """Whether a lock shows that files without a manifest are not another process's save in progress."""
        self._team = team or Team()
        self._highest = max(self._agreed_numbers(), default=0)

    def numbers(self) -> list[int]:
        matches = map(_MANIFEST_NAME.fullmatch, self.files.names(_MANIFESTS))
        return sorted(int(match[1]) for match in matches if match)

    def history(self) -> list[int]:
        """The numbers of the checkpoints that lead up to the latest."""
        if self.latest is None:
            return []
        return [each for each in self.numbers() if each <= self.latest.number and each not in self.latest.abandoned]

    def has_moved_on(self) -> bool:
        """Whether another process has committed since this one last looked."""
        with self.reading():
            return max(self.numbers(), default=0) > self._highest

    def open_newest(self) -> Manifest | None:
        """Go on from the newest good checkpoint. None means that the folder never had one."""
        problems: list[str] = []
        abandoned: set[int] = set()
        numbers = self._agreed_numbers()
        self._highest = max(numbers, default=0)
        for number in reversed(numbers):
            if number in abandoned:
                continue
            try:
                manifest = self.agreed_manifest(number)
                abandoned.update(manifest.abandoned)
                self.verify(manifest)
            except Damaged as damage:
                if self._team.first(_READING, self.has_moved_on):  # A live run has pruned it meanwhile.
                    return self.open_newest()
                problems.append(f"  checkpoint {number}: {damage}")
                continue
            if problems:
                using = f"Falling back to checkpoint {number} ({manifest.load_path}) in {self.files.root}."
                warn("\n".join([f"{using} Newer ones are damaged:", *problems]))
            self.latest = manifest
            return manifest
        # Only the first save can be torn without any manifest before it.
        with self.reading():
            orphans = [each for each in self._team.first(_READING, self._folders) if each > self._highest + 1]
        if self._team.first(_READING, self.has_moved_on):
            return self.open_newest()
        if problems := problems + [f"  checkpoint {each}: it has no manifest" for each in orphans]:
            raise CheckpointError(
                "\n".join([f"No checkpoint in {self.files.root} is good:", *problems])
                + "\nRestore the folder from a copy. To start over, move it away or choose another save_folder."
            )
        return None

    def newest_manifest(self) -> Manifest | None:
        """The newest that can be read, without a look at its files."""
        for number in reversed(self._agreed_numbers()):
            with contextlib.suppress(Damaged):
                return self.agreed_manifest(number)
        return None

    def agreed_manifest(self, number: int) -> Manifest:
        found = self._team.first(_READING, lambda: _or_damage(lambda: self.manifest(number)))
        if isinstance(found, Damaged):
            raise found
        return found

    def manifest(self, number: int) -> Manifest:
        with self._opened(_manifest_name(number)) as file:
            return Manifest.decode(file.read(), number)

    def verify(self, manifest: Manifest) -> None:
        """The ranks share the files out. Rank 0 takes all that it has written, should others not see the folder."""
        team, shards = self._team, [entry for entry in manifest.files if entry.role == "shard"]
        own = shards[team.rank :: team.size] + [each for each in manifest.files if each not in shards and not team.rank]
        for damage in team.each(_READING, lambda: _or_damage(lambda: self._verify(own))):
            if damage is not None:
                raise damage

    @property
    def next_number(self) -> int:
        return self._highest + 1

    def commit(
        self, parts: Sequence[Part], ledger: dict[str, Any], index: Callable[[list[Any]], Part] | None = None
    ) -> Manifest:
        """Write each rank's ``parts``, and commit them as one checkpoint.

        ``index`` makes one more file, from what writing its last part returned on each rank.
        """
        number, team = self.next_number, self._team
        what = f"Saving checkpoint {number}"

        def begin() -> str:
            with self._writing(number):
                self._refuse_if_overtaken(number)
                self._delete_leftovers()
            return f"{number:06d}-{secrets.token_hex(4)}"

        def write() -> list[tuple[FileEntry, Any]]:
            with self._writing(number):
                return [self._write(folder, part) for part in parts]

        def publish() -> Manifest:
            with self._writing(number):
                entries = [entry for of_rank in written for entry, _ in of_rank]
                if index is not None:
                    entries.append(self._write(folder, index([of_rank[-1][1] for of_rank in written]))[0])
                self._refuse_if_overtaken(number)
                abandoned = sorted(each for each in set(self.numbers()) - set(self.history()) if each < number)
                manifest = Manifest(number, tuple(entries), ledger, tuple(abandoned))
                self.files.publish(_manifest_name(number), manifest.encode())
                return manifest

        folder = team.first(what, begin)
        try:
            written = team.each(what, write)
            self.latest = team.first(what, publish)
        except Exception:
            with contextlib.suppress(OSError, CheckpointError):
                self._delete_unless_committed(number, [folder] if team.rank == 0 else [])
            raise
        self._highest = number
        return self.latest

    def prune(self, numbers: Collection[int]) -> None:
        """Delete ``numbers``, what the latest checkpoint has abandoned, and what torn writes left."""
        assert self.latest is not None and self.latest.number not in numbers
        for number in sorted({*numbers, *self.latest.abandoned}):
            self.files.delete(_manifest_name(number))
        self._delete_leftovers()

    def _agreed_numbers(self) -> list[int]:
        def listed() -> list[int]:
            with self.reading():
                return self.numbers()

        return self._team.first(_READING, listed)

    def _verify(self, entries: Sequence[FileEntry]) -> None:
        for entry in entries:
            checksum, size = xxhash.xxh3_128(), 0
            with self._opened(entry.path) as file:
                while chunk := file.read(_CHUNK):
                    checksum.update(chunk)
                    size += len(chunk)
            if size != entry.size:
                raise Damaged(f"{entry.path} has {size:,} bytes instead of {entry.size:,}")
            if checksum.hexdigest() != entry.xxh3_128:
                raise Damaged(f"{entry.path} does not match its checksum")

    def _refuse_if_overtaken(self, number: int) -> None:
        # Not only that number: the other process may have pruned it already.
        if max(self.numbers(), default=0) >= number:
            raise FileExistsError

    def _delete_leftovers(self) -> None:
        # Folders are listed first, so that one which is committed in between is seen with its manifest.
        folders_of, numbers = self._folders(), set(self.numbers())
        for number, folders in folders_of.items():
            if (number not in numbers or len(folders) > 1) and self._is_settled(number):
                self._delete_unless_committed(number, folders)
        for name in self.files.names(_MANIFESTS):
            if (match := _MANIFEST_NAME.match(name)) and name.endswith(PARTIAL) and self._is_settled(int(match[1])):
                self.files.delete(f"{_MANIFESTS}/{name}")

    def _is_settled(self, number: int) -> bool:
        """Whether nobody else can still commit that number."""
        return self.is_sole_writer or number <= self._highest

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

    def _write(self, folder: str, part: Part) -> tuple[FileEntry, Any]:
        path = f"{folder}/{part.name}"
        with self.files.create(path) as file:
            writer = _HashingWriter(file)
            try:
                result = part.write(writer)
            finally:
                # torch.save hides a full disk behind an error of its own.
                if writer.error is not None:
                    raise writer.error
        return FileEntry(part.role, path, writer.size, writer.checksum.hexdigest()), result

    @contextlib.contextmanager
    def _writing(self, number: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(self._why_not_saved(number, error)) from error

    def _why_not_saved(self, number: int, error: OSError) -> str:
        root = self.files.root
        # The winner deletes the files that the loser is writing.
        if isinstance(error, FileExistsError) or (isinstance(error, FileNotFoundError) and self.has_moved_on()):
            return f"Another process has written checkpoint {number} in {root}. Two runs cannot share a save_folder."
        cure = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
        kept = f"Checkpoint {self.latest.number} is whole." if self.latest else "There is no earlier checkpoint."
        return f"Cannot write checkpoint {number} in {root}: {error.strerror}. {kept} {cure} and run the job again."

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[BinaryIO]:
        with self.reading():
            try:
                with self.files.read(name) as file:
                    yield file
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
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


def _or_damage(work: Callable[[], Result]) -> Result | Damaged:
    """Damage is an answer that the ranks share, not a failure of one."""
    try:
        return work()
    except Damaged as damage:
        return damage


def _manifest_name(number: int) -> str:
    return f"{_MANIFESTS}/{number:06d}.json"
