"""Find, verify and delete checkpoints, so that a kill at any instant leaves a folder that resumes.

Files are written once, under names never used before. The manifest comes last, only if its name is free,
and is deleted first. The store knows nothing of what the files hold.
All ranks call the methods that open and verify; rank 0 alone decides and deletes.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

from composer_ft.errors import CheckpointError
from composer_ft.ledger.records import Ledger
from composer_ft.storage import verified_read
from composer_ft.storage.backend import Backend, Result, Sink
from composer_ft.storage.fit_archive import FitArchive
from composer_ft.storage.listing import Listing, manifest_name
from composer_ft.storage.manifest import MANIFEST_COPY, RANK_ROLE, Damaged, FileEntry, Manifest
from composer_ft.storage.retention import Facts
from composer_ft.storage.retry import checkpoint_error
from composer_ft.storage.verified_read import Keep
from composer_ft.utils.coordinator import Coordinator, PatientCoordinator
from composer_ft.utils.logging import warn

_READING = "Reading the checkpoints"


class Store:
    """The checkpoints of one run's folder. A ``Commit`` adds one."""

    def __init__(self, backend: Backend, coordinator: Coordinator | None = None) -> None:
        self.backend = backend
        self.listing = Listing(backend)
        self.archive = FitArchive(backend)
        self.latest: Manifest | None = None
        """The checkpoint that this process has resumed from, or last committed."""
        self.keeps_earlier = False
        self._coordinator = PatientCoordinator(coordinator or Coordinator())
        self._highest = max(self._agreed_numbers(), default=0)
        self._kept: dict[str, BinaryIO] = {}
        """Verified content that has not been loaded yet, by path."""
        self._facts: dict[int, Facts] = {}
        self._unfinished: set[str] | None = None

    @property
    def next_number(self) -> int:
        return self._highest + 1

    def numbers(self) -> list[int]:
        """List the committed checkpoints, oldest first."""
        return self.listing.numbers()

    def history(self) -> list[int]:
        """List the checkpoints that lead up to the latest, oldest first."""
        self.numbers()
        return sorted(self.known_history())

    def known_history(self) -> set[int]:
        """As ``history``, by the last listing and this process's own work since."""
        return self.listing.known - self.abandoned()

    def abandoned(self) -> set[int]:
        """The known checkpoints that do not lead up to the latest."""
        known = self.listing.known
        if (latest := self.latest) is None:
            return set() if self.keeps_earlier else set(known)
        return known.intersection([*latest.abandoned, *range(latest.number + 1, max(known, default=0) + 1)])

    def newest_at(self, step: int) -> int | None:
        """Find the newest checkpoint of a step of the run's clock, among those that lead up to the latest."""
        for number in sorted(self.known_history(), reverse=True):
            if 0 < (saved := self.facts(number).now.batch) <= step:
                return number if saved == step else None
        return None

    def between(self, first: int, step: int) -> list[int]:
        """List the checkpoints that are after step ``first`` and no later than ``step``, newest first."""
        return [number for number in reversed(self.history()) if first < self.facts(number).now.batch <= step]

    def go_back_to(self, manifest: Manifest) -> None:
        """Make an earlier checkpoint the latest. The next commit abandons those after it."""
        self.latest = manifest

    def keep_earlier(self) -> None:
        """Make the checkpoints that are there the history of a new run, whose first commit would abandon them."""
        self.keeps_earlier = True

    def has_moved_on(self) -> bool:
        """Whether another process has committed since this one last looked."""
        with self.reading():
            return max(self.numbers(), default=0) > self._highest

    def open_newest(self, keep: Callable[[Manifest], Keep] = lambda manifest: Keep.IN_MEMORY) -> Manifest | None:
        """Make the newest checkpoint that verifies the ``latest``. Return None only if the folder has none."""
        problems: list[str] = []
        abandoned: set[int] = set()
        numbers = self._agreed_numbers()
        self._highest = max(numbers, default=0)
        unlisted: dict[int, Manifest] = {}
        left = sorted(numbers)
        while left:
            if (number := left.pop()) in abandoned:
                continue
            try:
                manifest = unlisted.get(number) or self.agreed_manifest(number)
                abandoned.update(manifest.abandoned)
                self.verify(manifest, keep(manifest))
            except Damaged as damage:
                if self._coordinator.broadcast(_READING, self.has_moved_on):  # A live run has pruned it meanwhile.
                    return self.open_newest(keep)
                if not problems:
                    unlisted = self._coordinator.broadcast(_READING, lambda: self._unlisted(numbers))
                    left = sorted([*left, *unlisted])
                problems.append(f"  checkpoint {number}: {damage}")
                continue
            if problems:
                using = f"Falling back to checkpoint {number} ({manifest.load_path}) in {self.backend.location}."
                warn("\n".join([f"{using} Newer ones are damaged:", *problems]))
            self.latest = manifest
            self._highest = max(self._highest, number)
            return manifest
        with self.reading():
            folders = self._coordinator.broadcast(_READING, self.listing.folders)
        if self._coordinator.broadcast(_READING, self.has_moved_on):
            return self.open_newest(keep)
        # Only the first save can be torn without any manifest before it.
        problems += [f"  checkpoint {number}: it has no manifest" for number in folders if number > self.next_number]
        if problems:
            raise CheckpointError(
                "\n".join([f"No checkpoint in {self.backend.location} is good:", *problems])
                + "\nRestore the folder from a copy. To start over, move it away or choose another save_folder."
            )
        return None

    def newest_manifest(self) -> Manifest | None:
        """Return the newest manifest that can be read, without verifying its files."""
        for number in reversed(self._agreed_numbers()):
            with contextlib.suppress(Damaged):
                return self.agreed_manifest(number)
        return None

    def agreed_manifest(self, number: int) -> Manifest:
        """Have rank 0 read a manifest. All ranks return it, or all raise ``Damaged``."""
        found = self._coordinator.broadcast(_READING, lambda: _or_damage(self.manifest, number))
        if isinstance(found, Damaged):
            raise found
        return found

    def manifest(self, number: int) -> Manifest:
        """Read a manifest on this rank alone, or raise ``Damaged``."""
        content = self._content(manifest_name(number))
        try:
            return Manifest.decode(content, number)
        except Damaged:
            # A mount without links and renames gets a manifest by a copy, which a kill can cut short.
            with self.reading():
                wholes = self.listing.partials().get(number, [])
            for whole in map(self._content, wholes):
                with contextlib.suppress(Damaged):
                    if whole.startswith(content):
                        return Manifest.decode(whole, number)
            raise

    def ledger(self, manifest: Manifest) -> Ledger:
        """Decode a checkpoint's whole ledger on this rank alone, or raise ``Damaged``."""
        with self.reading():
            return self.archive.whole(Ledger.from_json(json.dumps(manifest.ledger)))

    def facts(self, number: int) -> Facts:
        if number not in self._facts:
            is_latest = self.latest is not None and self.latest.number == number
            found = self.latest if is_latest else _or_damage(self.manifest, number)
            self._facts[number] = Facts.of(found.record, found.scores) if isinstance(found, Manifest) else Facts()
        return self._facts[number]

    def is_in_place(self, manifest: Manifest) -> bool:
        """Whether the folder has this very manifest under its number, and not another process's."""
        found = _or_damage(self.manifest, manifest.number)
        return isinstance(found, Manifest) and found.folder == manifest.folder

    def verify(self, manifest: Manifest, keep: Keep = Keep.NOTHING) -> None:
        """Check the sizes and checksums of a checkpoint's files, or raise ``Damaged`` on all ranks.

        Each rank reads what it will load, and keeps it for ``take``. The ranks share out shards and per-rank files.
        Rank 0 alone reads the payload, whose tensors it sends to the others.
        """
        coordinator = self._coordinator
        shards = [entry for entry in manifest.files if entry.role == "shard"]
        of_others = ("shard", RANK_ROLE, "payload") if coordinator.rank else ("shard", RANK_ROLE)
        common = [entry for entry in manifest.files if entry.role not in of_others]

        def read_own() -> tuple[Damaged | None, Damaged | None]:
            keep_shards = keep if len(shards) == coordinator.size else Keep.NOTHING
            of_shards = _or_damage(self._read, shards[coordinator.rank :: coordinator.size], keep_shards)
            own = [entry for rank, entry in manifest.rank_files.items() if rank % coordinator.size == coordinator.rank]
            of_shards = of_shards or _or_damage(self._read, own, keep)
            reads_common = keep is not Keep.NOTHING or not coordinator.rank
            if not reads_common:
                return of_shards, None
            return of_shards, _or_damage(self._read_archive, manifest) or _or_damage(self._read, common, keep)

        of_shards, of_common = zip(*coordinator.all_gather(_READING, read_own), strict=True)
        if any((*of_shards, *of_common)):
            self.forget(manifest)
        # What rank 0 can read is not damaged: a rank that does not see the folder must not cost a checkpoint.
        for rank, damage in enumerate(of_common):
            if damage is not None and of_common[0] is None:
                raise CheckpointError(f"Rank {rank} cannot read {self.backend.location} as rank 0 does: {damage}.")
        if damage := next(filter(None, (of_common[0], *of_shards)), None):
            raise damage

    def take(self, entry: FileEntry) -> BinaryIO:
        """Hand over the verified content of a file, to be read once and closed."""
        if entry.path not in self._kept:
            try:
                self._read([entry], Keep.IN_MEMORY)
            except Damaged as damage:
                raise CheckpointError(
                    f"{self.backend.location} has changed since it was verified: {damage}. Run the job again."
                ) from None
        return self._kept.pop(entry.path)

    def take_shard(self, path: str) -> BinaryIO:
        """Hand over a shard. One that another rank has verified is only opened, as few of its bytes may be needed."""
        return self._kept.pop(path) if path in self._kept else self.backend.read(path)

    def copy_file(self, entry: FileEntry, target: Sink) -> None:
        """Write a checkpoint's file to ``target``, and raise ``Damaged`` at the end if it is not as committed."""
        try:  # Other errors stay OSErrors, as they may be the target's.
            with self.backend.read(entry.path) as file:
                verified_read.copy_verified(file, entry, target.write)
        except FileNotFoundError:
            raise Damaged(f"{entry.path} is missing") from None

    def forget(self, manifest: Manifest) -> None:
        """Free what ``verify`` has kept of a checkpoint."""
        for entry in manifest.files:
            if entry.path in self._kept:
                self._kept.pop(entry.path).close()

    def set_latest(self, manifest: Manifest) -> None:
        """Record that ``manifest`` has been committed."""
        if self.latest is not None:
            self.forget(self.latest)
        self.latest = manifest
        self._highest = manifest.number
        self.listing.note_commit(manifest.number, manifest.folder)

    def prune(self, numbers: Collection[int]) -> None:
        """Delete ``numbers``, what the latest checkpoint has abandoned, and what torn writes left."""
        assert self.latest is not None and self.latest.number not in numbers
        folders = []
        for number in sorted({*numbers, *self.latest.abandoned}):
            self.backend.delete(manifest_name(number))
            self._facts.pop(number, None)
            folders += self.listing.note_deletion(number)
        for folder in folders:
            self.backend.delete(folder)
        if self.listing.is_due:
            self.delete_leftovers()

    def delete_leftovers(self, writing: str | None = None) -> None:
        """Delete the partial manifests and the folders that no manifest names, if nobody can still commit them.

        A lock does not show that, as some mounts grant it on each host apart. Only a full disk is worth the risk:
        then ``writing`` names the folder of this process's save, and all other such folders go.
        """

        def is_closed(number: int) -> bool:
            return writing is not None or number < self._highest + self.backend.publishes_atomically

        if self._unfinished is None:
            self._unfinished = set(self.backend.unfinished())
        # Folders are listed first, so that one which is committed in between is seen with its manifest.
        folders_of = self.listing.folders(also=self._unfinished)
        numbers = set(self.numbers())
        spared = {writing, self.latest and self.latest.folder}
        for number, folders in folders_of.items():
            if (number not in numbers or len(folders) > 1) and is_closed(number):
                self.delete_unless_committed(number, [folder for folder in folders if folder not in spared])
                self._unfinished.difference_update(folders)
        for number, partials in self.listing.partials().items():
            if is_closed(number) and not (number in numbers and self._is_torn(number)):
                for name in partials:
                    self.backend.delete(name)

    def delete_unless_committed(self, number: int, folders: list[str]) -> None:
        try:
            committed = {self.manifest(number).folder}
        except Damaged:
            committed = set(folders) if self.backend.exists(manifest_name(number)) else set()
        for folder in set(folders) - committed:
            self.backend.delete(folder)

    def _agreed_numbers(self) -> list[int]:
        def listed() -> list[int]:
            with self.reading():
                return self.numbers()

        return self._coordinator.broadcast(_READING, listed)

    def _read(self, entries: list[FileEntry], keep: Keep) -> None:
        for entry in entries:
            with self._opened(entry.path) as file:
                if (content := verified_read.verified(file, entry, keep)) is not None:
                    self._kept[entry.path] = content

    def _read_archive(self, manifest: Manifest) -> None:
        with self.reading():
            self.archive.chain(manifest.ledger.get("archived"))

    def _content(self, name: str) -> bytes:
        with self._opened(name) as file:
            return file.read()

    def _is_torn(self, number: int) -> bool:
        return isinstance(_or_damage(lambda: Manifest.decode(self._content(manifest_name(number)), number)), Damaged)

    def _unlisted(self, numbers: Collection[int]) -> dict[int, Manifest]:
        """Read the copies of the manifests that ``manifests/`` lacks, as it may in a backup of a live run."""
        found = {}
        with self.reading():
            folders_of = self.listing.folders()
        for number in folders_of.keys() - numbers:
            for folder in folders_of[number]:
                with contextlib.suppress(Damaged):
                    found[number] = Manifest.decode(self._content(f"{folder}/{MANIFEST_COPY}"), number)
        return found

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[BinaryIO]:
        with self.reading():
            try:
                with self.backend.read(name) as file:
                    yield file
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turn an ``OSError`` into a ``CheckpointError``: an outage must pass neither for damage nor for a new run."""
        try:
            yield
        except OSError as error:
            raise checkpoint_error(f"Cannot read the run in {self.backend.location}: {error}", error) from error


def _or_damage(work: Callable[..., Result], *arguments: Any) -> Result | Damaged:
    """Return ``Damaged`` instead of raising it, so that the ranks can share it as a result and not as a failure."""
    try:
        return work(*arguments)
    except Damaged as damage:
        return damage
