"""Go on with a run that Composer's own trainer began."""

import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from glob import escape
from pathlib import Path
from typing import Any

from composer.core import Time

from composer_ft import rates
from composer_ft.checkpoint import safe_load
from composer_ft.checkpoint.payload import TRACKER, Snapshot
from composer_ft.clock import to_span
from composer_ft.counters import Span, Stamp
from composer_ft.describe import describe_rates
from composer_ft.errors import CheckpointError, ResumeError
from composer_ft.ledger import FitRecord, Ledger
from composer_ft.notices import warn


def stock_files(folder: Path, filename: str, latest_filename: str | None) -> list[Path]:
    """Composer's checkpoints in ``folder``, newest first."""
    found = sorted(folder.glob(_as_glob(filename)), key=lambda path: path.lstat().st_mtime, reverse=True)
    # Composer moves its link only after a save is whole, so the link outranks a newer file.
    latest = sorted(folder.glob(_as_glob(latest_filename))) if latest_filename else []
    latest = latest or [path for path in sorted(folder.glob("*.pt")) if path.is_symlink()]
    shards = [path.parent for path in folder.glob("ep*-ba*/.metadata")]  # Unusable, but no reason to start over.
    return list(dict.fromkeys(path.resolve() for path in (*latest, *found, *shards)))


def load_newest(paths: Iterable[Path], trusted: bool) -> tuple[Path, Snapshot] | None:
    """None if there is no checkpoint of a run that has trained."""
    problems = []
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            snapshot = Snapshot(safe_load.load(path, trusted), {})
        except (zipfile.BadZipFile, pickle.PickleError, FileNotFoundError, IsADirectoryError) as error:
            problems.append(f"  {path.name}: {error}")
            continue
        if "timestamp" not in snapshot.payload.get("state", {}) or "optimizers" not in snapshot.state:
            problems.append(f"  {path.name}: it holds no optimizer or no clock")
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
