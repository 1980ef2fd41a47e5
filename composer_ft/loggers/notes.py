"""Which run of each back end belongs to a folder.

It lies beside the checkpoints and not in them, so that a run which begins from a copy of one gets logs of its own.
"""

import contextlib
import copy
import json
from typing import Any

from composer_ft.checkpoint.attempts import ATTEMPTS
from composer_ft.checkpoint.files import Files
from composer_ft.notices import warn
from composer_ft.team import Team

PATH = f"{ATTEMPTS}/loggers.ids"
_DOING = "Opening the loggers"


class Notes:
    def __init__(self, files: Files, team: Team, begins_anew: bool) -> None:
        self._files, self._team = files, team
        self._stored: dict[str, Any] = {} if begins_anew else team.first(_DOING, self._read)
        self._own: dict[str, dict[str, Any]] = {}

    def of(self, logger: str) -> dict[str, Any]:
        """This rank's note, to be edited in place."""
        key = f"{logger}, rank {self._team.rank}"
        return self._own.setdefault(key, copy.deepcopy(self._stored.get(key, {})))

    def write(self) -> None:
        """On all ranks together."""
        each = self._team.each(_DOING, lambda: copy.deepcopy(self._own))
        before, self._stored = self._stored, self._stored | {key: own[key] for own in each for key in own}
        if self._team.rank == 0 and self._stored != before:
            with contextlib.suppress(OSError):  # A script may only evaluate. One that trains is told by its fit.
                self._files.overwrite(PATH, json.dumps(self._stored, indent=1).encode())

    def _read(self) -> dict[str, Any]:
        try:
            with self._files.read(PATH) as file:
                return {key: dict(note) for key, note in dict(json.load(file)).items()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, TypeError) as error:
            warn(f"Cannot read {self._files.location}/{PATH}, so the loggers begin new runs: {error}")
            return {}
