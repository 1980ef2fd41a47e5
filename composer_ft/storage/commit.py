"""Write a checkpoint's files, and then the manifest that commits them. It uses no collective, so any thread can."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO

import xxhash

from composer_ft.errors import CheckpointError
from composer_ft.storage.backend import Range, Result, Sink
from composer_ft.storage.background import Abandoned, SaveFuture
from composer_ft.storage.listing import manifest_name
from composer_ft.storage.manifest import MANIFEST_COPY, FileEntry, Manifest
from composer_ft.storage.retry import TransientError, checkpoint_error, is_full, may_pass
from composer_ft.storage.store import Store
from composer_ft.utils.coordinator import Coordinator

COMMIT_EVENT = "composer_ft.commit"
"""Raised through ``sys.audit`` with the folder and the batch, once a checkpoint is durable."""
_CHUNK = 4 << 20
_SECONDS_TO_MAKE_ROOM = 5
_FREE_SPACE = " Free some space, as `composer-ft prune` or keeping fewer checkpoints does, and run the job again."


@dataclass(frozen=True)
class Part:
    """One file of a checkpoint, still to be written."""

    role: str | None
    """As in ``FileEntry``. None for a share of a file that another rank answers for."""
    name: str
    write: Callable[[Any], Any]
    """Writes the content to the file object that it is given."""
    size: int = 0
    """Roughly, for an upload to choose the size of its parts."""
    ranges: Sequence[Range] | None = None
    """If given, this rank writes only these bytes, in parallel, and ``write`` serves the checksum alone."""
    missing: Callable[[BinaryIO, list[Any]], Sequence[Range]] | None = None
    """Gives what the other ranks have failed to write, from the file and the results of their shares' ``write``."""


class Overtaken(TransientError):
    """Another copy of the job has committed first. A restart resumes from its checkpoint."""


@dataclass(frozen=True)
class Commit:
    """The writing of checkpoint ``number``, into the folder ``<number>-<token>``."""

    store: Store
    number: int
    token: str
    """The same on all ranks, and used by no other process."""
    ledger: dict[str, Any]
    notes: dict[str, Any]
    """Further fields of the manifest."""
    future: SaveFuture
    """It knows whether the save is cancelled, and for how long to retry."""
    make_room: Callable[[str], None]
    """Frees what it can of a full disk, on rank 0. It gets the name of the folder that is being written."""

    @property
    def _folder(self) -> str:
        return f"{self.number:06d}-{self.token}"

    @property
    def _title(self) -> str:
        return f"checkpoint {self.number} in {self.store.backend.location}"

    def run(
        self,
        coordinator: Coordinator,
        parts: Callable[[], Sequence[Part]],
        is_intact: Callable[[], bool],
        index: Callable[[list[Any]], Part | None] = lambda results: None,
    ) -> Manifest | None:
        """Write this rank's files. Rank 0 commits once all ranks have written theirs, and alone returns the manifest.

        Args:
            coordinator: The ranks that write.
            parts: Returns this rank's files.
            is_intact: Asked once they are written. If any rank says no, the save is ``Abandoned``.
            index: May make one more file, from what the ``write`` of each rank's last part has returned.
        """
        check = self.future.raise_if_cancelled
        written = None
        by_rank = None
        try:
            try:
                own = parts()
                if coordinator.rank == 0:
                    self.store.listing.begin_save()
                    self._patiently(self._check_not_overtaken)
                entries = [self._write(part, coordinator.rank) for part in own]
                written = entries if is_intact() else None
            finally:
                since = time.monotonic()
                by_rank = coordinator.gather_to_rank_zero(self._folder, written, lambda: check(since))
            if None in by_rank:
                raise Abandoned
            if coordinator.rank:
                return None
            by_all = [of_rank for of_rank in by_rank if of_rank is not None]
            for part in own:
                self._complete(part, [result for of_rank in by_all for entry, result in of_rank if not entry.role])
            manifest = self._manifest(by_all, index)
            check()
        except Exception as error:
            is_an_outage = type(error) is TransientError  # A delete would only be retried for as long again.
            if coordinator.rank == 0 and by_rank is not None and not is_an_outage:
                with contextlib.suppress(OSError, CheckpointError):
                    self.store.delete_unless_committed(self.number, [self._folder])
            raise
        self._publish(manifest)  # If this fails it may still have taken effect, so the files stay.
        self.store.set_latest(manifest)
        sys.audit(COMMIT_EVENT, self.store.backend.location, manifest.batch)
        return manifest

    def _complete(self, part: Part, shares: list[Any]) -> None:
        """A mount can look shared and not be. Older checkpoints must not be deleted for a file that is not right."""
        backend = self.store.backend
        path = f"{self._folder}/{part.name}"

        def complete(missing: Callable[[BinaryIO, list[Any]], Sequence[Range]]) -> None:
            with backend.read(path) as file:
                ranges = missing(file, shares)
            if ranges:
                backend.write_ranges(path, ranges, self.future.raise_if_cancelled)

        if part.missing is not None:
            self._patiently(functools.partial(complete, part.missing))

    def _manifest(
        self, written: list[list[tuple[FileEntry, Any]]], index: Callable[[list[Any]], Part | None]
    ) -> Manifest:
        entries = [entry for of_rank in written for entry, _ in of_rank if entry.role]
        if (last := index([of_rank[-1][1] for of_rank in written if of_rank])) is not None:
            entries.append(self._write(last)[0])
        self._patiently(self.store.archive.write)
        self._patiently(self._check_not_overtaken)
        return Manifest(self.number, tuple(entries), self.ledger, tuple(sorted(self.store.abandoned())), **self.notes)

    def _publish(self, manifest: Manifest) -> None:
        backend = self.store.backend
        content = manifest.encode()

        def publish() -> None:
            # A try that has failed may have taken effect, and without atomic names a success proves nothing.
            with contextlib.suppress(FileExistsError):
                backend.publish(manifest_name(self.number), content)
                if backend.publishes_atomically:
                    return
            if not self.store.is_in_place(manifest):
                raise FileExistsError

        with contextlib.suppress(OSError):
            backend.overwrite(f"{self._folder}/{MANIFEST_COPY}", content)
        self._patiently(publish)

    def _check_not_overtaken(self) -> None:
        """A later number shows another writer too, as that may have pruned this one already.

        Between listings only the manifest's name decides. A copy that lags deletes nothing that is newer than itself.
        """
        store = self.store
        if max(store.numbers() if store.listing.is_due else store.listing.known, default=0) >= self.number:
            raise FileExistsError
        latest = None if store.backend.publishes_atomically else store.latest
        if latest is not None and latest.number in store.listing.known and not store.is_in_place(latest):
            raise FileExistsError

    def _write(self, part: Part, rank: int = 0) -> tuple[FileEntry, Any]:
        path = f"{self._folder}/{part.name}"
        tries = itertools.count()

        def write_ranges() -> tuple[FileEntry, Any]:
            check = self.future.raise_if_cancelled
            with ThreadPoolExecutor(1) as thread:
                writing = thread.submit(self.store.backend.write_ranges, path, part.ranges or (), check)
                writer = _HashingWriter(_Nowhere(), check)
                result = part.write(writer)
                writer.finish()
            writing.result()
            return writer.entry(part, path), result

        def write() -> tuple[FileEntry, Any]:
            if next(tries):  # All of it again: after a failed sync, nobody can tell which bytes are on the disk.
                self.store.backend.delete(path)
            with self.store.backend.create(path, part.size) as file:
                writer = _HashingWriter(file, self.future.raise_if_cancelled)
                try:
                    result = part.write(writer)
                    writer.finish()
                finally:
                    # torch.save hides a full disk behind an error of its own.
                    if writer.error is not None:
                        raise writer.error
            return writer.entry(part, path), result

        return self._patiently(write if part.ranges is None else write_ranges, rank)

    def _patiently(self, operation: Callable[[], Result], rank: int = 0) -> Result:
        """Run ``operation`` again while its error may pass, and once more after making room on a full disk."""
        with self._explaining_errors():
            try:
                return self.future.retries.run(self._title, operation)
            except OSError as error:
                if not is_full(error):
                    raise
            if rank:
                time.sleep(_SECONDS_TO_MAKE_ROOM)
            else:
                with contextlib.suppress(OSError, CheckpointError):  # The next try shows whether it was enough.
                    self.make_room(self._folder)
            return self.future.retries.run(self._title, operation)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn an ``OSError`` into a ``CheckpointError`` that says what is still saved, and what to do."""
        store = self.store
        try:
            yield
        except OSError as error:
            # The winner deletes the files that the loser is writing.
            if isinstance(error, FileExistsError) or (isinstance(error, FileNotFoundError) and store.has_moved_on()):
                message = f"Another process has written {self._title}. Two runs cannot share a save_folder."
                raise Overtaken(message) from error
            kept = f"Checkpoint {store.latest.number} is intact." if store.latest else "There is no earlier checkpoint."
            fix = "" if may_pass(error) else " Fix that and run the job again."
            if is_full(error):
                fix = _FREE_SPACE
            message = f"Cannot write {self._title}: {error.strerror or error}. {kept}{fix}"
            raise checkpoint_error(message, error) from error


class _Nowhere:
    def write(self, chunk: Any, /) -> int:
        return len(chunk)


class _HashingWriter:
    """The file object that ``Part.write`` gets. It sums and counts the bytes on their way to the backend."""

    def __init__(self, file: Sink, check: Callable[[], None]) -> None:
        self._file = file
        self._check = check
        self._small = bytearray()
        self._checksum = xxhash.xxh3_128()
        self.size = 0
        self.error: BaseException | None = None

    def write(self, chunk: Any) -> int:
        """Pass on large chunks, and join small ones, as each system call hands the GIL back and forth."""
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
        """Do nothing: the backend flushes once, when the file is complete."""

    def finish(self) -> None:
        small = self._small
        self._small = bytearray()
        if small:
            self._pass_on(small)

    def entry(self, part: Part, path: str) -> FileEntry:
        return FileEntry(part.role or "", path, self.size, self._checksum.hexdigest())

    def _pass_on(self, chunk: Any) -> None:
        if self.error is not None:
            return  # torch writes the file's end on its way out, where another error would abort the process.
        try:
            self._check()
            self._file.write(chunk)
        except BaseException as error:
            self.error = error
            raise
        self._checksum.update(chunk)
