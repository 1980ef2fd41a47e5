"""Checkpoints that a script asks for outside a fit, such as after pruning the weights.

A restart must load the fit's own end and let the script edit it again. So these lie apart from the run's
checkpoints, where no restart looks. Each has a store of its own, named for the call that wrote it, and a call that is
replayed replaces its earlier result.
"""

import bisect
import re
from collections.abc import Sequence
from typing import NamedTuple

from composer_ft.checkpoint.async_writer import AsyncWriter, SaveOrder
from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.storage.backend import Backend
from composer_ft.storage.manifest import Manifest
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.utils.coordinator import Coordinator

EXTRAS = "extra"
BEFORE = -1
AT = 0
AFTER = 1
_NAME = re.compile(r"(before|after)-(\d{6,})-ba(\d+)-(\d+)")


class Place(NamedTuple):
    """Where a checkpoint stands among all those of a folder. Places sort from old to new."""

    number: int
    """Of one of the run's own checkpoints."""
    side: int = AT
    """``AT`` for that checkpoint itself. An extra one comes ``BEFORE`` or ``AFTER`` it."""
    batch: int = 0
    call: int = 0
    """Tells apart several calls in a row."""

    @property
    def folder(self) -> str:
        """Of an extra checkpoint, within the ``save_folder``."""
        return f"{EXTRAS}/{'before' if self.side == BEFORE else 'after'}-{self.number:06d}-ba{self.batch}-{self.call}"

    @classmethod
    def of_extra(cls, name: str) -> "Place | None":
        if (match := _NAME.fullmatch(name)) is None:
            return None
        return cls(int(match[2]), BEFORE if match[1] == "before" else AFTER, int(match[3]), int(match[4]))


class Extras:
    """The extra checkpoints of one ``save_folder``."""

    def __init__(self, backend: Backend, coordinator: Coordinator, trusted: bool) -> None:
        self._backend = backend
        self._coordinator = coordinator
        self._trusted = trusted
        self._manifests: dict[Place, Manifest] | None = None

    @property
    def manifests(self) -> dict[Place, Manifest]:
        """Those that are committed. The folder is read once."""
        if self._manifests is None:
            found = {}
            for place in filter(None, map(Place.of_extra, self._backend.names(EXTRAS))):
                if (manifest := Store(self._backend_of(place)).newest_manifest()) is not None:
                    found[place] = manifest
            self._manifests = found
        return self._manifests

    def save(self, place: Place, fit: FitState, snapshot: Snapshot, filename: str) -> None:
        """Commit a checkpoint. All ranks call this. One that was at ``place`` stays until ``delete_replaced``."""
        writer = AsyncWriter(Store(self._backend_of(place), self._coordinator), self._coordinator, self._trusted)
        writer.save(fit, snapshot, SaveOrder(filename))
        manifest = writer.wait_until_finished().manifest
        assert manifest is not None
        self.manifests[place] = manifest

    def delete_replaced(self, place: Place) -> None:
        store = Store(self._backend_of(place))
        store.set_latest(self.manifests[place])
        store.prune(())

    def expired(self, history: Sequence[int], keep: int, first: int, keeps_earlier: bool) -> list[Place]:
        """Those with ``keep`` newer checkpoints, and those from before checkpoint ``first`` unless they are to stay."""
        places = sorted(self.manifests)
        expired = []
        for index, place in enumerate(places):
            older = bisect.bisect_left(history, place.number + (place.side == AFTER))
            newer = len(history) - older + len(places) - index - 1
            if (not keeps_earlier) if place.number < first else 0 <= keep <= newer:
                expired.append(place)
        return expired

    def delete(self, place: Place) -> None:
        self._backend.delete(f"{place.folder}/manifests")  # First, so that no kill leaves a commit without its files.
        self._backend.delete(place.folder)
        del self.manifests[place]

    def _backend_of(self, place: Place) -> Backend:
        return backend_for(f"{self._backend.location}/{place.folder}")
