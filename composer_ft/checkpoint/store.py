"""Find, verify and delete checkpoints, so that a kill at any instant leaves a folder that resumes.

Files are written once, under names never used before. The manifest comes last, only if its name is free,
and is deleted first. The store knows nothing of what the files hold.
All ranks call the methods that open and verify; rank 0 alone decides and deletes.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import BinaryIO, TypeVar

from composer_ft.checkpoint import contents
from composer_ft.checkpoint.contents import Keep
from composer_ft.checkpoint.files import PARTIAL, Files
from composer_ft.checkpoint.manifest import Damaged, FileEntry, Manifest
from composer_ft.errors import CheckpointError
from composer_ft.notices import warn
from composer_ft.team import Team

_MANIFESTS = "manifests"
_MANIFEST_NAME = re.compile(r"(\d{6,})\.json")
_PAYLOAD_FOLDER = re.compile(r"(\d{6,})-[0-9a-f]{8}")
_READING = "Reading the checkpoints"

Result = TypeVar("Result")


class Store:
    def __init__(self, files: Files, team: Team | None = None) -> None:
        self.files = files
        self.latest: Manifest | None = None
        """The checkpoint that this run goes on from."""
        self.is_sole_writer = False
        """Whether a lock shows that files without a manifest are not another process's save in progress."""
        self._team = team or Team()
        self._highest = max(self._agreed_numbers(), default=0)
        self._kept: dict[str, BinaryIO] = {}
        """Verified content that has not been loaded yet, by path."""
        self._scores: dict[int, dict[str, float]] = {}
        self._unfinished: set[str] | None = None

    def numbers(self) -> list[int]:
        return _numbers_in(self.files.names(_MANIFESTS))

    def history(self, numbers: list[int] | None = None) -> list[int]:
        """The numbers of the checkpoints that lead up to the latest."""
        if (latest := self.latest) is None:
            return []
        return [each for each in numbers or self.numbers() if each <= latest.number and each not in latest.abandoned]

    def has_moved_on(self) -> bool:
        """Whether another process has committed since this one last looked."""
        with self.reading():
            return max(self.numbers(), default=0) > self._highest

    def open_newest(self, is_loaded_next: Callable[[Manifest], bool] = lambda manifest: True) -> Manifest | None:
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
                self.verify(manifest, self._how_to_keep(is_loaded_next(manifest)))
            except Damaged as damage:
                if self._team.first(_READING, self.has_moved_on):  # A live run has pruned it meanwhile.
                    return self.open_newest(is_loaded_next)
                problems.append(f"  checkpoint {number}: {damage}")
                continue
            if problems:
                using = f"Falling back to checkpoint {number} ({manifest.load_path}) in {self.files.location}."
                warn("\n".join([f"{using} Newer ones are damaged:", *problems]))
            self.latest = manifest
            return manifest
        # Only the first save can be torn without any manifest before it.
        with self.reading():
            orphans = [each for each in self._team.first(_READING, self._folders) if each > self._highest + 1]
        if self._team.first(_READING, self.has_moved_on):
            return self.open_newest(is_loaded_next)
        if problems := problems + [f"  checkpoint {each}: it has no manifest" for each in orphans]:
            raise CheckpointError(
                "\n".join([f"No checkpoint in {self.files.location} is good:", *problems])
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
        content = self._content(manifest_name(number))
        try:
            return Manifest.decode(content, number)
        except Damaged:
            # A mount without links and renames gets a manifest by a copy, which a kill can cut short.
            with self.reading():
                wholes = self._partials().get(number, [])
            for whole in map(self._content, wholes):
                with contextlib.suppress(Damaged):
                    if whole.startswith(content):
                        return Manifest.decode(whole, number)
            raise

    def scores(self, number: int) -> dict[str, float]:
        if number not in self._scores:
            found = _or_damage(lambda: self.manifest(number))
            self._scores[number] = {} if isinstance(found, Damaged) else found.scores
        return self._scores[number]

    def verify(self, manifest: Manifest, keep: Keep = Keep.NOTHING) -> None:
        """Each rank reads what it will load, and the ranks share out the shards."""
        team, shards = self._team, [entry for entry in manifest.files if entry.role == "shard"]
        common = [entry for entry in manifest.files if entry.role != "shard"]

        def read(entries: list[FileEntry], keep: Keep) -> Damaged | None:
            return _or_damage(lambda: self._read(entries, keep))

        def read_own() -> tuple[Damaged | None, Damaged | None]:
            of_shards = read(shards[team.rank :: team.size], keep if len(shards) == team.size else Keep.NOTHING)
            return of_shards, read(common, keep) if keep is not Keep.NOTHING or not team.rank else None

        of_shards, of_common = zip(*team.each(_READING, read_own), strict=True)
        if any((*of_shards, *of_common)):
            self.forget(manifest)
        # What rank 0 reads whole is no damage, so a rank that does not see the folder must not cost a checkpoint.
        for rank, damage in enumerate(of_common):
            if damage is not None and of_common[0] is None:
                raise CheckpointError(f"Rank {rank} cannot read {self.files.location} as rank 0 does: {damage}.")
        if damage := next(filter(None, (of_common[0], *of_shards)), None):
            raise damage

    def take(self, entry: FileEntry) -> BinaryIO:
        """The verified content of a file, to be read once and closed."""
        if entry.path not in self._kept:
            try:
                self._read([entry], Keep.IN_MEMORY)
            except Damaged as damage:
                raise CheckpointError(
                    f"{self.files.location} has changed since it was verified: {damage}. Run the job again."
                ) from None
        return self._kept.pop(entry.path)

    def take_shard(self, path: str) -> BinaryIO:
        """As ``take``. A shard that another rank has verified is opened as it is, for the few parts that are needed."""
        return self._kept.pop(path) if path in self._kept else self.files.read(path)

    def forget(self, manifest: Manifest) -> None:
        for entry in manifest.files:
            if entry.path in self._kept:
                self._kept.pop(entry.path).close()

    @property
    def next_number(self) -> int:
        return self._highest + 1

    def go_on_from(self, manifest: Manifest) -> None:
        """Note a commit."""
        if self.latest is not None:
            self.forget(self.latest)
        self.latest, self._highest = manifest, manifest.number
        self._scores[manifest.number] = manifest.scores

    def prune(self, numbers: Collection[int]) -> None:
        """Delete ``numbers``, what the latest checkpoint has abandoned, and what torn writes left."""
        assert self.latest is not None and self.latest.number not in numbers
        for number in sorted({*numbers, *self.latest.abandoned}):
            self.files.delete(manifest_name(number))
            self._scores.pop(number, None)
        self.delete_leftovers()

    def delete_leftovers(self, but: str | None = None) -> None:
        if self._unfinished is None:
            self._unfinished = set(self.files.unfinished())
        # Folders are listed first, so that one which is committed in between is seen with its manifest.
        folders_of, listed = self._folders(self._unfinished, but), self.files.names(_MANIFESTS)
        numbers = set(_numbers_in(listed))
        for number, folders in folders_of.items():
            if (number not in numbers or len(folders) > 1) and self._is_settled(number):
                self.delete_unless_committed(number, folders)
                self._unfinished.difference_update(folders)
        for number, partials in self._partials(listed).items():
            if self._is_settled(number) and not (number in numbers and self._is_torn(number)):
                for name in partials:
                    self.files.delete(name)

    def delete_unless_committed(self, number: int, folders: list[str]) -> None:
        try:
            committed = {entry.path.split("/")[0] for entry in self.manifest(number).files}
        except Damaged:
            committed = set(folders) if number in self.numbers() else set()
        for folder in set(folders) - committed:
            self.files.delete(folder)

    def _agreed_numbers(self) -> list[int]:
        def listed() -> list[int]:
            with self.reading():
                return self.numbers()

        return self._team.first(_READING, listed)

    def _how_to_keep(self, is_loaded_next: bool) -> Keep:
        """A file that is needed only later stays in the system's cache, where it takes no memory from the run."""
        return Keep.IN_MEMORY if is_loaded_next else Keep.ON_DISK if self.files.root is None else Keep.NOTHING

    def _read(self, entries: list[FileEntry], keep: Keep) -> None:
        for entry in entries:
            with self._opened(entry.path) as file:
                if (content := contents.verified(file, entry, keep)) is not None:
                    self._kept[entry.path] = content

    def _content(self, name: str) -> bytes:
        with self._opened(name) as file:
            return file.read()

    def _is_torn(self, number: int) -> bool:
        return isinstance(_or_damage(lambda: Manifest.decode(self._content(manifest_name(number)), number)), Damaged)

    def _partials(self, listed: list[str] | None = None) -> dict[int, list[str]]:
        partials = defaultdict(list)
        for name in self.files.names(_MANIFESTS) if listed is None else listed:
            if (match := _MANIFEST_NAME.match(name)) and name.endswith(PARTIAL):
                partials[int(match[1])].append(f"{_MANIFESTS}/{name}")
        return partials

    def _is_settled(self, number: int) -> bool:
        """Whether nobody else can still commit that number."""
        return self.is_sole_writer or number <= self._highest

    def _folders(self, also: Collection[str] = (), but: str | None = None) -> dict[int, list[str]]:
        folders = defaultdict(list)
        for match in filter(None, map(_PAYLOAD_FOLDER.fullmatch, sorted({*self.files.names(), *also}))):
            if match[0] != but:
                folders[int(match[1])].append(match[0])
        return folders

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
            raise CheckpointError(f"Cannot read the run in {self.files.location}: {error}") from error


def _or_damage(work: Callable[[], Result]) -> Result | Damaged:
    """Damage is an answer that the ranks share, not a failure of one."""
    try:
        return work()
    except Damaged as damage:
        return damage


def _numbers_in(names: list[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_MANIFEST_NAME.fullmatch, names) if match)


def manifest_name(number: int) -> str:
    return f"{_MANIFESTS}/{number:06d}.json"
