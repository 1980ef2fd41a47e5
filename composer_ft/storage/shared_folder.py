"""A run's folder as all ranks of a job share it."""

import time
from collections.abc import Callable
from typing import Any

from composer_ft.storage.backend import Backend
from composer_ft.storage.lock import Lock
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import warn

_SECONDS_FOR_A_FILE_TO_SHOW = 5


class FolderLock:
    """The folder's lock, which rank 0 holds for all ranks."""

    def __init__(self, backend: Backend, coordinator: Coordinator) -> None:
        self._lock = Lock(backend.root)
        self._coordinator = coordinator
        self.is_acquired = False
        """The same on all ranks. It is true too where the folder has no locks."""

    def acquire(self, identity: dict[str, Any], on_acquired: Callable[[Any], None]) -> str | None:
        """Take the lock, or say who has it. On rank 0, ``on_acquired`` gets the name of its last holder."""

        def on_rank_zero() -> str | None:
            if not self._lock.acquire(identity):
                known = {"pid": "?", "host": "?", "started": "?"} | self._lock.holder
                return "process {pid} on {host}, started {started}".format_map(known)
            if self._lock.is_held:
                on_acquired(self._lock.holder.get("attempt"))
            return None

        holder = self._coordinator.broadcast("Locking the folder", on_rank_zero)
        self.is_acquired = holder is None
        return holder

    def release(self) -> None:
        self._lock.release()
        self.is_acquired = False


def warn_unless_all_ranks_see(backend: Backend, path: str, folder: str, coordinator: Coordinator) -> bool:
    """Say whether all ranks are known to see ``folder``, and warn if it is on a disk of each node's own.

    ``path`` is a file in it that rank 0 has just written.
    """
    if coordinator.size == 1 or backend.root is None:
        return True
    file = backend.root / path
    if not coordinator.broadcast("Reading the folder", file.exists):
        return False

    def sees_it() -> bool:
        give_up = time.monotonic() + _SECONDS_FOR_A_FILE_TO_SHOW
        while not file.exists() and time.monotonic() < give_up:
            time.sleep(0.1)
        return file.exists()

    seen = coordinator.all_gather("Reading the folder", sees_it)
    if blind := [str(rank) for rank, sees in enumerate(seen) if not sees]:
        warn(
            f"Rank {', '.join(blind)} does not see what rank 0 writes to {folder}, so a restart cannot load it. "
            "Choose a save_folder that all nodes share."
        )
    return not blind
