"""Go on with a run that Composer's own trainer began."""

import contextlib
import fnmatch
import pickle
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from glob import escape
from pathlib import Path
from posixpath import join
from typing import Any

from composer.core import Time

from composer_ft import rates
from composer_ft.checkpoint import safe_load
from composer_ft.checkpoint.files import Files
from composer_ft.checkpoint.payload import TRACKER, Snapshot
from composer_ft.clock import to_span
from composer_ft.counters import Span, Stamp
from composer_ft.describe import describe_rates
from composer_ft.errors import CheckpointError, ResumeError
from composer_ft.ledger import FitRecord, Ledger
from composer_ft.notices import warn


def stock_files(files: Files, filename: str, latest_filename: str | None) -> list[str]:
    """Composer's checkpoints, newest first."""
    if files.root is None:
        return _in_bucket(files, filename)
    return [str(path) for path in _on_disk(files.root, filename, latest_filename)]


def _in_bucket(files: Files, filename: str) -> list[str]:
    """An object is whole or absent, so the one that has trained furthest is the one to take."""
    found = [""]
    for pattern in _as_glob(filename).split("/"):
        found = [join(folder, name) for folder in found for name in fnmatch.filter(files.names(folder), pattern)]
    # Unusable, or under another name, but no reason to start over.
    others = [name for name in files.names() if re.fullmatch(r"ep\d+-ba\d+|.*\.symlink", name)]
    found.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)], reverse=True)
    return found or others


@contextlib.contextmanager
def _local_copy(files: Files, name: str) -> Iterator[Path]:
    if files.root is not None:
        yield Path(name)
        return
    with tempfile.TemporaryDirectory() as scratch:
        with files.read(name) as source, (copy := Path(scratch, Path(name).name)).open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def _on_disk(folder: Path, filename: str, latest_filename: str | None) -> list[Path]:
    found = sorted(folder.glob(_as_glob(filename)), key=lambda path: path.lstat().st_mtime, reverse=True)
    # Composer moves its link only after a save is whole, so the link outranks a newer file.
    latest = sorted(folder.glob(_as_glob(latest_filename))) if latest_filename else []
    latest = latest or [path for path in sorted(folder.glob("*.pt")) if path.is_symlink()]
    shards = [path.parent for path in folder.glob("ep*-ba*/.metadata")]  # Unusable, but no reason to start over.
    return list(dict.fromkeys(path.resolve() for path in (*latest, *found, *shards)))


def load_newest(files: Files, names: Iterable[str], trusted: bool) -> tuple[str, Snapshot] | None:
    """None if there is no checkpoint of a run that has trained."""
    problems = []
    for name in names:
        path = join(files.location, name)
        try:
            with _local_copy(files, name) as copy, zipfile.ZipFile(copy) as archive:
                if damaged := archive.testzip():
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
    return Stamp.from_counters(snapshot.state["timestamp"]["Timestamp"])


def ledger_of(snapshot: Snapshot, max_duration: Time | None, total: Span | None, source: str) -> Ledger:
    if tracked := snapshot.state.get("callbacks", {}).get(TRACKER):
        return Ledger.from_json(tracked["ledger"])
    (optimizer,) = snapshot.state["optimizers"].values()
    steps = [scheduler["last_epoch"] for scheduler in snapshot.state.get("schedulers", {}).values()]
    ledger = ledger_of_one_fit(stamp_of(snapshot), max_duration, total, optimizer["param_groups"], steps, source)
    if size := (metadata := snapshot.state.get("metadata", {})).get("train_dataloader_batch_size"):
        ledger.records[0].setup["batch_size"] = {"global batch size": size * metadata["world_size"]}
    return ledger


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
    end, settings = to_span(max_duration), rates.settings_of(groups)
    # With a scheduler, the saved rate is no longer the one that the script gave.
    setup = {
        "duration": {"duration": str(end)},
        "lr": describe_rates(settings, bool(scheduler_steps), not scheduler_steps),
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


def _as_glob(filename: str) -> str:
    return re.sub(r"(\{[^}]*\})+", "*", escape(filename.lstrip("/")))
