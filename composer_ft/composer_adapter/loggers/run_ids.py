"""Record which run of each logging backend belongs to a save folder.

The file lies beside the checkpoints and not in them, so that a run which begins from a copy of one gets its own logs.
It names its folder, so that a copy of the whole folder does too.
"""

import copy
import errno
import json
import secrets
from typing import Any

from composer_ft.attempts.record import ATTEMPTS
from composer_ft.composer_adapter.loggers.backend import ORIGINAL
from composer_ft.composer_adapter.loggers.copies import Relation, relation, whereabouts
from composer_ft.composer_adapter.loggers.small_files import store_durably
from composer_ft.storage.backend import Backend
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import log_info, warn

_PATH = f"{ATTEMPTS}/loggers.ids"
_FOLDER = "folder"
_DOING = "Opening the loggers"
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_Entries = dict[str, dict[str, Any]]


class RunIds:
    """The content of ``loggers.ids``: an entry for each logger and rank, with its run's id or path.

    ``new_file`` is a file that this attempt has written to the folder.
    """

    def __init__(self, backend: Backend, coordinator: Coordinator, begins_anew: bool, new_file: str) -> None:
        self._backend = backend
        self._coordinator = coordinator
        self._stored: _Entries = {}
        """What the file holds. Only rank 0 knows."""
        self._may_be_a_mount = False
        self._has_warned = False
        self._is_complete = False
        self._own: _Entries = {}
        self._entries = coordinator.broadcast(_DOING, lambda: self._load(begins_anew, new_file))

    def entry(self, logger: str) -> dict[str, Any]:
        """This rank's entry for a logger, to be edited in place."""
        key = f"{logger}, rank {self._coordinator.rank}"
        return self._own.setdefault(key, copy.deepcopy(self._entries.get(key, {})))

    def gather(self, is_complete: bool) -> None:
        """Collect the ranks' entries, until each has said that its own are complete. Every rank must call it."""
        if not self._is_complete:
            gathered = self._coordinator.all_gather(_DOING, lambda: (copy.deepcopy(self._own), is_complete))
            self._is_complete = all(complete for _, complete in gathered)
            for entries, _ in gathered:
                self._entries.update(entries)

    def store(self, trains: bool) -> None:
        """On rank 0, write the file unless it is up to date. ``trains`` is false while the script may only evaluate."""
        entries = self._entries | copy.deepcopy(self._own)
        # A script that evaluates through an unknown mount must not take the logs from the job that trains.
        if self._coordinator.rank != 0 or entries == self._stored or (self._may_be_a_mount and not trains):
            return
        try:
            store_durably(self._backend, _PATH, json.dumps(entries, indent=1).encode())
            self._stored = entries
        except OSError as error:
            if not self._has_warned and (trains or error.errno not in _READ_ONLY):
                self._has_warned = True
                warn(
                    f"Cannot write {self._backend.location}/{_PATH}: {error}. Each save tries again. "
                    "Until one succeeds, a restart may begin new logs."
                )

    def _load(self, begins_anew: bool, new_file: str) -> _Entries:
        try:
            self._stored = {} if begins_anew else _read(self._backend)
        except (OSError, ValueError, TypeError) as error:
            warn(f"Cannot read {self._backend.location}/{_PATH}, so the loggers begin new runs: {error}")
        entries = dict(self._stored)
        saved = entries.pop(_FOLDER, {})  # Older releases did not name the folder.
        token = saved.get("token")

        def holds_run(other: Backend) -> bool:
            return _read(other).get(_FOLDER, {}).get("token") == token

        found = relation(saved, self._backend, new_file, holds_run) if saved else Relation.SAME
        if found is not Relation.SAME:
            self._may_be_a_mount = found is Relation.UNKNOWN
            verb = "is" if found is Relation.COPY else "may be"
            log_info(f"{self._backend.location} {verb} a copy of {saved.get('location')}, so it gets logs of its own.")
            entries = {key: {ORIGINAL: _without_original(entry)} for key, entry in entries.items()}
            token = None
        return entries | {_FOLDER: whereabouts(self._backend) | {"token": token or secrets.token_hex(8)}}


def _read(backend: Backend) -> _Entries:
    try:
        with backend.read(_PATH) as file:
            return {key: dict(entry) for key, entry in dict(json.load(file)).items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _without_original(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key != ORIGINAL}
