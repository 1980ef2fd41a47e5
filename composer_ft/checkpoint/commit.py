"""Write a checkpoint's files and commit them. Nothing here takes a collective, so it can run on any thread."""

import contextlib
import errno
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from composer_ft.checkpoint.files import Sink
from composer_ft.checkpoint.flight import Abandoned
from composer_ft.checkpoint.manifest import FileEntry, Manifest
from composer_ft.checkpoint.store import Store, manifest_name
from composer_ft.errors import CheckpointError
from composer_ft.team import Team

COMMIT_EVENT = "composer_ft.commit"
"""Raised through ``sys.audit`` with the folder and the batch, once a checkpoint is durable."""
_CHUNK = 4 << 20


@dataclass(frozen=True)
class Part:
    """One file of a checkpoint, still to be written."""

    role: str
    name: str
    write: Callable[[Any], Any]
    size: int = 0
    """Roughly, for an upload to choose the size of its parts."""


@dataclass(frozen=True)
class Commit:
    store: Store
    number: int
    token: str
    """The same on all ranks, and never used before."""
    ledger: dict[str, Any]
    notes: dict[str, Any]
    """The manifest's ``scores`` and ``retention``."""
    check: Callable[..., None]
    """Raises ``Abandoned`` once the save is called off."""

    @property
    def _folder(self) -> str:
        return f"{self.number:06d}-{self.token}"

    def run(
        self,
        team: Team,
        parts: Callable[[], Sequence[Part]],
        is_sound: Callable[[], bool],
        index: Callable[[list[Any]], Part] | None = None,
    ) -> Manifest | None:
        """Write this rank's ``parts``. Rank 0 commits once all of ``team`` have written theirs, and gets the manifest.

        ``index`` makes one more file, from what writing its last part returned on each rank.
        """
        written, by_rank = None, None
        try:
            try:
                with self._explaining():
                    own = parts()
                    if team.rank == 0:
                        self._make_room()
                    written = [self._write(part) for part in own]
                written = written if is_sound() else None
            finally:
                since = time.monotonic()
                by_rank = team.hand_to_first(self._folder, written, lambda: self.check(since))
            if None in by_rank:
                raise Abandoned
            if team.rank:
                return None
            with self._explaining():
                manifest = self._manifest(list(filter(None, by_rank)), index)
            self.check()
        except Exception:
            if team.rank == 0 and by_rank is not None:
                with contextlib.suppress(OSError, CheckpointError):
                    self.store.delete_unless_committed(self.number, [self._folder])
            raise
        with self._explaining():  # If this fails it may still have taken effect, so the files stay.
            self.store.files.publish(manifest_name(self.number), manifest.encode())
        self.store.go_on_from(manifest)
        sys.audit(COMMIT_EVENT, self.store.files.location, manifest.batch)
        return manifest

    def _make_room(self) -> None:
        self._numbers_unless_overtaken()
        if self.store.is_sole_writer:  # What a kill has left may be all that keeps this save from fitting.
            with contextlib.suppress(OSError, CheckpointError):  # The pruning after the commit warns of it.
                self.store.delete_leftovers(but=self._folder)

    def _manifest(
        self, written: list[list[tuple[FileEntry, Any]]], index: Callable[[list[Any]], Part] | None
    ) -> Manifest:
        store, entries = self.store, [entry for of_rank in written for entry, _ in of_rank]
        if index is not None:
            entries.append(self._write(index([of_rank[-1][1] for of_rank in written]))[0])
        numbers = self._numbers_unless_overtaken()
        abandoned = sorted(set(numbers) - set(store.history(numbers)))
        return Manifest(self.number, tuple(entries), self.ledger, tuple(abandoned), **self.notes)

    def _numbers_unless_overtaken(self) -> list[int]:
        # Not only this number: the other process may have pruned it already.
        if max(numbers := self.store.numbers(), default=0) >= self.number:
            raise FileExistsError
        return numbers

    def _write(self, part: Part) -> tuple[FileEntry, Any]:
        path = f"{self._folder}/{part.name}"
        with self.store.files.create(path, part.size) as file:
            writer = _HashingWriter(file, self.check)
            try:
                result = part.write(writer)
                writer.finish()
            finally:
                # torch.save hides a full disk behind an error of its own.
                if writer.error is not None:
                    raise writer.error
        return FileEntry(part.role, path, writer.size, writer.checksum.hexdigest()), result

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(self._why_not_saved(error)) from error

    def _why_not_saved(self, error: OSError) -> str:
        store, what = self.store, f"checkpoint {self.number} in {self.store.files.location}"
        # The winner deletes the files that the loser is writing.
        if isinstance(error, FileExistsError) or (isinstance(error, FileNotFoundError) and store.has_moved_on()):
            return f"Another process has written {what}. Two runs cannot share a save_folder."
        cure = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
        kept = f"Checkpoint {store.latest.number} is whole." if store.latest else "There is no earlier checkpoint."
        return f"Cannot write {what}: {error.strerror or error}. {kept} {cure} and run the job again."


class _HashingWriter:
    def __init__(self, file: Sink, check: Callable[[], None]) -> None:
        self._file, self._check = file, check
        self._small = bytearray()
        self.checksum = xxhash.xxh3_128()
        self.size = 0
        self.error: BaseException | None = None

    def write(self, chunk: Any) -> int:
        """Each call of the system hands the interpreter's lock back and forth, so small pieces are joined."""
        whole = memoryview(chunk).cast("B")
        self.size += len(whole)
        if len(self._small) + len(whole) > _CHUNK // 8:
            self.finish()
        if len(whole) <= _CHUNK // 8:
            self._small += whole
        else:
            for start in range(0, len(whole), _CHUNK):
                self._pass_on(whole[start : start + _CHUNK])
        return len(whole)

    def flush(self) -> None:
        """The store flushes once, when the file is complete."""

    def finish(self) -> None:
        small, self._small = self._small, bytearray()
        if small:
            self._pass_on(small)

    def _pass_on(self, chunk: Any) -> None:
        if self.error is not None:
            return  # torch writes the file's end on its way out, where another error would abort the process.
        try:
            self._check()
            self._file.write(chunk)
        except BaseException as error:
            self.error = error
            raise
        self.checksum.update(chunk)
