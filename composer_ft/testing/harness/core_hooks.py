"""All that the harness knows of how a run is saved. It watches saves through Python's audit events."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from composer.callbacks import CheckpointSaver
from composer.core import State

from composer_ft.attempts.record import ATTEMPTS
from composer_ft.checkpoint.async_writer import AsyncWriter
from composer_ft.composer_adapter.ledger_tracker import tracker_among
from composer_ft.storage.background import wait_for_all as wait_for_all
from composer_ft.storage.commit import COMMIT_EVENT
from composer_ft.storage.lock import LOCK_FILE

UPLOAD_EVENT = "composer_ft.upload"
_CHANGE_EVENT = "composer_ft.change"
_FILE_OPERATIONS = ("os.mkdir", "os.link", "os.symlink", "os.rename", "os.remove", "os.rmdir")
_EVENTS = frozenset([COMMIT_EVENT, UPLOAD_EVENT, _CHANGE_EVENT, "open", *_FILE_OPERATIONS])
# The attempts' records and the lock are also written by the clock, which would shift the count of moments.
_NOT_CHECKPOINTS = ((ATTEMPTS,), (LOCK_FILE,), ())


def watch(hook: Callable[[str, tuple[Any, ...]], None]) -> None:
    """Call ``hook`` for the audit events of saves and files, for the rest of this process."""

    # Each id() is an event too. A plain function, as Python calls a method several times more slowly here.
    def filtered(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            hook(event, arguments)

    sys.addaudithook(filtered)


def keep_every_save() -> None:
    """Have a save wait for the one before it, however slow. Otherwise chance would decide which kill points exist."""
    AsyncWriter.thins_saves = False


def committed_batch(event: str, arguments: tuple[Any, ...]) -> int | None:
    """The batch of the checkpoint that an audit event announces as committed, if it does."""
    return arguments[1] if event == COMMIT_EVENT else None


def file_moments(event: str, arguments: tuple[Any, ...], folder: Path) -> tuple[str, ...]:
    """Which of the moments ``"file"`` and ``"write"`` an audit event is, for a run in ``folder`` or in a bucket."""
    if event == UPLOAD_EVENT:
        return ("write",)
    if event == _CHANGE_EVENT:
        return () if arguments[0].startswith(f"{ATTEMPTS}/") else ("file",)
    within_rmtree = event == "os.remove" and arguments[1] not in (None, -1)
    paths = (path.relative_to(folder) for path in changed_paths(event, arguments) if path.is_relative_to(folder))
    if within_rmtree or any(path.parts[:1] not in _NOT_CHECKPOINTS for path in paths):
        return ("file", "write") if event == "open" else ("file",)
    return ()


def creates_manifest(event: str, arguments: tuple[Any, ...]) -> bool:
    """Whether an audit event announces the last write of a local commit."""
    creates_file = event in ("open", "os.link", "os.rename")
    return creates_file and any(path.parent.name == "manifests" for path in changed_paths(event, arguments))


def resumes_from_composers_saver(state: State) -> bool:
    """Whether Composer's ``CheckpointSaver`` writes the checkpoints. Our trainer resumes from no saver's file."""
    tracker = tracker_among(state.callbacks)
    has_saver = any(isinstance(callback, CheckpointSaver) for callback in state.callbacks)
    return has_saver and (tracker is None or not tracker.driven_by_trainer)


def changed_paths(event: str, arguments: tuple[Any, ...]) -> list[Path]:
    """The paths that an audit event is about to write, make, move or delete."""
    if event in _FILE_OPERATIONS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return [Path(os.fsdecode(path)) for path in arguments[:2] if isinstance(path, str | bytes | os.PathLike)]
    return []
