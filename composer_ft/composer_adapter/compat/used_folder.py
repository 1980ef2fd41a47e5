"""Whether a trainer without ``autoresume`` may train in a folder that holds checkpoints."""

import functools
from collections.abc import Callable

from composer.core import State
from composer.utils import ensure_folder_has_no_conflicting_files

from composer_ft.checkpoint.manager import CheckpointManager
from composer_ft.composer_adapter.compat.load_path import LoadPath
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker
from composer_ft.errors import ResumeError


class UsedFolderError(ResumeError, FileExistsError):
    """The folder holds another run's checkpoints. Programs written for Composer catch ``FileExistsError``."""


def begin_run(
    manager: CheckpointManager | None, tracker: LedgerTracker, load_path: LoadPath, is_used: bool, overwrites: bool
) -> Callable[[State], None] | None:
    """Decide what becomes of the checkpoints that are there, and begin the new run's ledger with that.

    Returns:
        The check for the first fit, if any. As in Composer, a trainer that only evaluates is never refused.
    """
    if manager is None:
        tracker.start_run(load_path=load_path.text)
        return None
    resumed_from = None
    if load_path.own is not None or (is_used and load_path.is_given and not overwrites):
        resumed_from = load_path.own or load_path.text
        manager.store.keep_earlier()
    tracker.start_run(load_path=load_path.text, first_checkpoint=manager.store.next_number, resumed_from=resumed_from)
    return None if overwrites or not is_used else functools.partial(_check_first_fit, manager, load_path)


def _check_first_fit(manager: CheckpointManager, load_path: LoadPath, state: State) -> None:
    """Refuse a fit that checkpoints are in the way of. As in Composer, after a ``load_path`` only later ones are."""
    if not load_path.is_given:
        raise UsedFolderError(
            f"{manager.name} already holds checkpoints. Pass autoresume=True to resume that run, or another "
            "save_folder to begin a new one. save_overwrite=True begins a new one here, and deletes the old run's "
            "checkpoints."
        )
    if _is_ahead(manager, state):
        outcome = "deletes the old run's checkpoints" if load_path.own is None else "keeps those checkpoints"
        raise UsedFolderError(
            f"{manager.name} already holds checkpoints later than batch {int(state.timestamp.batch):,}, where this fit "
            "would begin. Pass autoresume=True to resume from the newest, or another save_folder to resume from here. "
            f"save_overwrite=True resumes from here in this folder, and {outcome}."
        )


def _is_ahead(manager: CheckpointManager, state: State) -> bool:
    if (newest := manager.store.newest_manifest()) is not None:
        return newest.batch > int(state.timestamp.batch)
    if manager.backend.root is None:
        return False  # Composer does not look into a bucket either.
    try:
        ensure_folder_has_no_conflicting_files(manager.backend.root, manager.options.filename, state.timestamp)
    except FileExistsError:
        return True
    return False
