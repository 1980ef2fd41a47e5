"""The trainer's arguments that say what its ``save_folder`` holds."""

import re
from dataclasses import dataclass

from composer.utils import is_compressed_pt, is_tar

from composer_ft.checkpoint.manifest import stays_inside
from composer_ft.checkpoint.retention import Retention
from composer_ft.checkpoint.writer import RESUME_FILE


@dataclass(frozen=True)
class SaveOptions:
    folder: str
    filename: str
    latest_filename: str | None
    retention: Retention
    keep_fit_ends: bool
    trusted: bool
    in_background: bool

    def __post_init__(self) -> None:
        if unknown := set(re.findall(r"\{[^}]*\}", self.folder)) - {"{run_name}"}:
            raise ValueError(
                f"save_folder cannot use {min(unknown)}: every rank and every restart must find the same folder."
            )
        if is_tar(self.filename) or is_compressed_pt(self.filename):
            raise ValueError(f"save_filename={self.filename!r} is not supported: checkpoints are plain .pt files.")
        for name in filter(None, (self.filename, self.latest_filename)):
            if not stays_inside(name.lstrip("/")) or name == RESUME_FILE:
                raise ValueError(f"{name!r} cannot be the name of a checkpoint inside the save_folder.")
