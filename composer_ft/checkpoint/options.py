"""The settings that say what a ``save_folder`` holds."""

from collections.abc import Callable
from dataclasses import dataclass

from composer_ft.ledger.branching import Resumes
from composer_ft.ledger.time import Stamp
from composer_ft.storage.retention import Retention


@dataclass(frozen=True)
class SaveOptions:
    """Where checkpoints go, under which names, and how many stay."""

    folder: str
    """A path or a bucket's URL."""
    filename: str
    """The pattern for the name of a checkpoint's main file."""
    latest_filename: str | None
    """The pattern for the name of the link to the newest checkpoint."""
    format_name: Callable[[str, Stamp], str]
    """Fills in a pattern for a moment of the run."""
    retention: Retention
    keep_fit_ends: bool
    """Whether each fit's last checkpoint stays, whatever ``retention`` says."""
    trusted: bool
    """Whether loading may run code from a checkpoint."""
    in_background: bool
    """Whether training continues while a checkpoint is written."""
    allow_nonfinite: tuple[str, ...]
    """Patterns for the names of the weights that need not be finite."""
    resumes_trunk: Resumes
    """For a branch that has not saved yet."""
