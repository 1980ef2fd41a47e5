"""A folder's checkpoints as a Composer program sees them: in ``saved_checkpoints``, and under Composer's names."""

from collections.abc import Collection
from posixpath import dirname, join

from composer_ft.checkpoint.extras import AT, BEFORE, Extras, Place
from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.links import Link, Links
from composer_ft.checkpoint.options import SaveOptions
from composer_ft.errors import CheckpointError
from composer_ft.ledger.records import Ledger
from composer_ft.ledger.time import Stamp
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.store import Store
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import warn


class Catalog:
    """Puts the run's own checkpoints and the extra ones in one order. Only rank 0 changes the folder through it."""

    def __init__(self, store: Store, options: SaveOptions, coordinator: Coordinator) -> None:
        self._store = store
        self._options = options
        self._links = Links(store.backend)
        self._shard_folder = "ep{epoch}-ba{batch}"
        self.extras = Extras(store.backend, coordinator, options.trusted)

    def note_shard_folder(self, fit: FitState) -> None:
        """Take the name of sharded checkpoints from the trainer."""
        if fit.shard_folder is not None:
            self._shard_folder = fit.shard_folder

    def filename(self, ledger: Ledger) -> str:
        """The name of the main file of a checkpoint that has this ledger."""
        return self._formatted(self._options.filename, ledger.records[-1].now)

    def load_paths(self, first: int, last: int | None, reached: Collection[Place]) -> list[str]:
        """Those from checkpoint ``first`` to ``last``, oldest first, and any later extra one that is ``reached``."""
        numbers = [number for number in self._store.history() if first <= number and (last is None or number <= last)]
        newest = Place(max(numbers, default=0))
        with self._store.reading():
            extras = [
                place for place in self.extras.manifests if place in reached or Place(first, BEFORE) < place < newest
            ]
        links = map(self._link_of, sorted([*map(Place, numbers), *extras]))
        return [link[1] for link in links if link is not None]

    def link(self, place: Place) -> None:
        """Link a checkpoint that has just been committed or resumed."""
        if self._store.backend.root is None:
            return
        if self._links.needs_repair:
            latest = self._store.latest
            numbers = set(self._store.numbers()).difference(() if latest is None else latest.abandoned)
            names = [self._options.filename, self._name_of_shards]
            self._links.repair({*map(Place, numbers), *self.extras.manifests}, names, self._link_of)
        if (link := self._link_of(place)) is not None:
            self._links.add(place, *link)
        if self._options.latest_filename:
            newest = max([place, *self.extras.manifests])
            newest = max(newest, Place(0 if self._store.latest is None else self._store.latest.number))
            name = self._formatted(self._options.latest_filename, _stamp_of(self._manifest(newest)))
            self._store.backend.point(name, self._target(newest, self._manifest(newest)))

    def after_extra(self, place: Place, ledger: Ledger) -> None:
        """Do what follows the commit of an extra checkpoint."""
        try:
            self.link(place)
            self.extras.delete_replaced(place)
            self.prune_extras(ledger)
        except (OSError, CheckpointError) as error:
            warn(f"Cannot delete old checkpoints in {self._store.backend.location}: {error}")

    def unlink(self, numbers: Collection[int]) -> None:
        """Unlink checkpoints that are about to be deleted."""
        for number in numbers:
            self._links.remove(Place(number))

    def prune_extras(self, ledger: Ledger) -> None:
        if not self.extras.manifests:
            return
        keep = self._options.retention.last
        history = self._store.history() if keep > 0 else []
        # Until this run has a checkpoint of its own, all that an earlier run has left stays.
        keeps_earlier = ledger.resumed_from is not None or self._store.latest is None
        for place in self.extras.expired(history, keep, ledger.first_checkpoint, keeps_earlier):
            self._links.remove(place)
            self.extras.delete(place)

    @property
    def _name_of_shards(self) -> str:
        return join(dirname(self._options.filename.lstrip("/")), self._shard_folder)

    def _manifest(self, place: Place) -> Manifest:
        if place.side != AT:
            return self.extras.manifests[place]
        latest = self._store.latest
        return latest if latest is not None and latest.number == place.number else self._store.manifest(place.number)

    def _link_of(self, place: Place) -> Link | None:
        try:
            manifest = self._manifest(place)
        except Damaged:
            return None
        target = self._target(place, manifest)
        if manifest.is_sharded:
            return self._formatted(self._name_of_shards, _stamp_of(manifest)), target
        return manifest.load_path.partition("/")[2], target

    @staticmethod
    def _target(place: Place, manifest: Manifest) -> str:
        return manifest.load_path if place.side == AT else f"{place.folder}/{manifest.load_path}"

    def _formatted(self, name: str, now: Stamp) -> str:
        return self._options.format_name(name.lstrip("/"), now)


def _stamp_of(manifest: Manifest) -> Stamp:
    return Stamp(**manifest.ledger["records"][-1]["now"])
