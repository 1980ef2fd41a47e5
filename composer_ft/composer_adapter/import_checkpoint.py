"""Resume a run that Composer's own trainer began."""

import contextlib
import fnmatch
import pickle
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from posixpath import join
from typing import Any

from composer.core import Time

from composer_ft.checkpoint import links, safe_load
from composer_ft.checkpoint.async_writer import SaveResult
from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.links import as_glob
from composer_ft.checkpoint.manager import LOADING, CheckpointManager, cut_to_fit, make_room
from composer_ft.checkpoint.options import SaveOptions
from composer_ft.checkpoint.snapshot import TRACKER, Snapshot
from composer_ft.composer_adapter import learning_rates
from composer_ft.composer_adapter.clock import to_span
from composer_ft.composer_adapter.fit_config.describe import describe_learning_rates
from composer_ft.errors import CheckpointError, ResumeError
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.ledger.time import Span, Stamp
from composer_ft.storage.backend import Backend
from composer_ft.storage.fit_archive import FITS, FitArchive
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.manifest import Damaged
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.utils.logging import log_info, warn


class ImportingManager(CheckpointManager):
    """A manager that falls back on Composer's own checkpoints, in a folder that has none of this package's.

    ``names_taken`` are the file names under which other savers write into the folder.
    """

    def __init__(self, options: SaveOptions, coordinator: TorchCoordinator, names_taken: tuple[str, ...]) -> None:
        super().__init__(options, coordinator)
        self._names_taken = names_taken
        self._imported: tuple[str, Snapshot] | None = None
        """The path and the content of Composer's newest checkpoint, until this run has committed one."""
        self._imported_ledger: str | None = None

    @property
    def is_importing(self) -> bool:
        """Whether the newest checkpoint is still one of Composer's own."""
        return self._imported is not None and self.latest() is None

    def holds_checkpoints(self) -> bool:
        return bool(self.store.numbers() or self._composers_files())

    def open(self, replays: bool = False, loads_another_first: bool = False) -> bool:
        if super().open(replays, loads_another_first):
            return True
        self._imported = self._patient.run_on_all(
            LOADING, lambda: _load_newest(self.backend, self._composers_files(), self.options.trusted)
        )
        return self.is_importing

    def seed(self) -> int | None:
        """The seed of the run that ``open`` has found."""
        if self._imported is not None:
            return self._imported[1].state.get("rank_zero_seed")
        latest = self.latest()
        return None if latest is None else latest.ledger["seed"]

    def import_ledger(self, max_duration: Time | None, total: Span | None) -> None:
        """Make a ledger for Composer's checkpoint, if ``open`` has found one."""
        if self._imported is not None:
            path, snapshot = self._imported
            self._imported_ledger = _ledger_of(snapshot, max_duration, total, path).to_json()
            log_info(f"Taking over the run that Composer saved in {path}.")

    def ledger(self) -> Ledger | None:
        if self.latest() is None and self._imported_ledger is not None:
            return Ledger.from_json(self._imported_ledger)
        return super().ledger()

    def restore(self, fit: FitState) -> Snapshot:
        if self._imported is None or not self.is_importing:
            return super().restore(fit)
        make_room(fit)
        return cut_to_fit(self._imported[1], fit.live_shards())

    def wait_until_finished(self) -> SaveResult:
        result = super().wait_until_finished()
        if not self.is_importing:
            self._imported = None
        return result

    def _composers_files(self) -> list[str]:
        """Composer's checkpoints, newest first, but for those that other savers have written."""
        options = self.options
        with self.store.reading():
            if self.backend.root is None:
                found = _in_bucket(self.backend, options.filename)
            else:
                found = [str(path) for path in _on_disk(self.backend.root, options.filename, options.latest_filename)]
        return [name for name in found if not any(Path(name).match(as_glob(taken)) for taken in self._names_taken)]


def _in_bucket(backend: Backend, filename: str) -> list[str]:
    """An object is whole or absent, so the one that has trained furthest is the one to take."""
    found = [""]
    for pattern in as_glob(filename).split("/"):
        found = [join(folder, name) for folder in found for name in fnmatch.filter(backend.names(folder), pattern)]
    # Unusable, or under another name, but no reason to start over.
    others = [name for name in backend.names() if re.fullmatch(r"ep\d+-ba\d+|.*\.symlink", name)]
    found.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)], reverse=True)
    return found or others


@contextlib.contextmanager
def _local_copy(backend: Backend, name: str) -> Iterator[Path]:
    if backend.root is not None:
        yield Path(name)
        return
    with tempfile.TemporaryDirectory() as scratch:
        with backend.read(name) as source, (copy := Path(scratch, Path(name).name)).open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def _on_disk(folder: Path, filename: str, latest_filename: str | None) -> list[Path]:
    def theirs(pattern: str) -> list[Path]:
        return [path for path in sorted(folder.glob(pattern)) if not links.is_link(path)]

    found = sorted(theirs(as_glob(filename)), key=lambda path: path.lstat().st_mtime, reverse=True)
    # Composer moves its link only after a save is whole, so the link outranks a newer file.
    latest = sorted(folder.glob(as_glob(latest_filename))) if latest_filename else []
    latest = [path for path in latest if not links.is_link_to_an_extra(path)]
    latest = [path for path in latest if path.exists() or not links.is_link(path)]  # The attempts tell of such a loss.
    latest = latest or [path for path in theirs("*.pt") if path.is_symlink()]
    # Unusable, but no reason to start over.
    shards = [path for path in theirs("ep*-ba*") if (path / ".metadata").exists()]
    return list(dict.fromkeys(path.resolve() for path in (*latest, *found, *shards)))


def _load_newest(backend: Backend, names: Iterable[str], trusted: bool) -> tuple[str, Snapshot] | None:
    """None if there is no checkpoint of a run that has trained."""
    problems = []
    for name in names:
        path = join(backend.location, name)
        try:
            with _local_copy(backend, name) as copy, zipfile.ZipFile(copy) as archive:
                has_checksums = any(record.CRC for record in archive.infolist())  # torch.save can leave them out.
                if has_checksums and (damaged := archive.testzip()):
                    raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
                snapshot = Snapshot(safe_load.load(copy, trusted), {})
        except (zipfile.BadZipFile, pickle.PickleError, FileNotFoundError, IsADirectoryError) as error:
            problems.append(f"  {Path(name).name}: {error}")
            continue
        if "timestamp" not in snapshot.payload.get("state", {}) or "optimizers" not in snapshot.state:
            problems.append(f"  {Path(name).name}: it holds no optimizer or no clock")
        elif stamp_of(snapshot).batch:
            if problems:
                warn("\n".join([f"Falling back to {path}. Composer's newer checkpoints cannot be used:", *problems]))
            return path, snapshot
    if problems:
        raise CheckpointError(
            "\n".join(["None of the checkpoints that Composer left in the save_folder can be resumed:", *problems])
            + "\nTo begin a new run from one of them, pass it as load_path and choose another save_folder."
        )
    return None


def stamp_of(snapshot: Snapshot) -> Stamp:
    """The clock of a checkpoint."""
    return Stamp.from_counters(snapshot.state["timestamp"]["Timestamp"])


def _ledger_of(snapshot: Snapshot, max_duration: Time | None, total: Span | None, source: str) -> Ledger:
    if tracked := snapshot.state.get("callbacks", {}).get(TRACKER):
        return whole_ledger(Ledger.from_json(tracked["ledger"]), source)
    (optimizer,) = snapshot.state["optimizers"].values()
    steps = [scheduler["last_epoch"] for scheduler in snapshot.state.get("schedulers", {}).values()]
    ledger = ledger_of_one_fit(stamp_of(snapshot), max_duration, total, optimizer["param_groups"], steps, source)
    if size := (metadata := snapshot.state.get("metadata", {})).get("train_dataloader_batch_size"):
        ledger.records[0].setup["batch_size"] = {"global batch size": size * metadata["world_size"]}
    return ledger


def whole_ledger(ledger: Ledger, path: str) -> Ledger:
    """Add the archived records to the ledger of the checkpoint at ``path``, from the run's folder above it."""
    if ledger.archived is None:
        return ledger
    folder = next((parent for parent in Path(path).resolve().parents if (parent / FITS).is_dir()), Path(path).parent)
    try:
        return FitArchive(LocalBackend(folder)).whole(ledger)
    except Damaged as damage:
        raise CheckpointError(f"{path} is of a run with many fits, and needs that run's folder: {damage}.") from None


def ledger_of_one_fit(
    now: Stamp,
    max_duration: Time | None,
    total: Span | None,
    groups: Iterable[Mapping[str, Any]],
    scheduler_steps: list[int],
    source: str,
) -> Ledger:
    """Read a checkpoint without a ledger as part of one fit, whose length is the constructor's ``max_duration``."""
    if max_duration is None:
        raise ResumeError(
            f"{source} was written without a FitTracker. It stands at epoch {now.epoch:,}, batch {now.batch:,}, but "
            "does not say how long its fit was to be.\nSay so with max_duration= in the constructor, counted from "
            "the run's start, and call fit() without a duration for that fit. Leave out fits that were already "
            "finished; later ones follow as usual."
        )
    end = to_span(max_duration)
    settings = learning_rates.settings_of(groups)
    # With a scheduler, the saved rate is no longer the one that the script gave.
    setup = {
        "duration": {"duration": str(end)},
        "lr": describe_learning_rates(settings, bool(scheduler_steps), not scheduler_steps),
    }
    record = FitRecord(
        name=None,
        start=Stamp(),
        run_start=Stamp(),
        now=now,
        last_step=now,
        target=end,
        stop_at=end,
        horizon=total,
        setup=setup,
        groups=settings,
        scheduler_steps=scheduler_steps,
    )
    return Ledger([record], total)
