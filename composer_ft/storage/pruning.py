"""Apply the rules of retention to a store: after a commit, or by ``composer-ft prune`` without one."""

import contextlib
from dataclasses import fields, replace
from typing import NamedTuple

from composer_ft.errors import CheckpointError
from composer_ft.ledger.records import Ledger
from composer_ft.storage.backend import Backend
from composer_ft.storage.retention import Retention
from composer_ft.storage.retry import checkpoint_error
from composer_ft.storage.store import Store
from composer_ft.storage.verified_read import Keep


class Pruned(NamedTuple):
    """The numbers of the checkpoints that ``prune`` has deleted and left."""

    deleted: list[int]
    kept: list[int]


class Pruner:
    """Works out which of a store's checkpoints have expired. It does not look again at those that stay for good."""

    def __init__(self, store: Store, retention: Retention, keeps_fit_ends: bool) -> None:
        self._store = store
        self._retention = retention
        self._keeps_fit_ends = keeps_fit_ends
        self._first_own_number = store.next_number
        self._settled: set[int] = set()

    def expired(self, ledger: Ledger) -> list[int]:
        """List the checkpoints to delete, given the latest one's ``ledger``."""
        store = self._store
        retention = self._retention
        if retention.last < 0:
            return []
        first = 0 if ledger.resumed_from is None else ledger.first_checkpoint
        history = sorted(number for number in store.known_history() - self._settled if number >= first)
        fit_ends = sorted(ledger.fit_ends().intersection(history)) if self._keeps_fit_ends else []
        for_good = retention.for_good(history, store.facts)
        best = retention.best_of(history, store.facts)
        if retention.metric and not best:  # They may be the best by the metric that was meant.
            best = [number for number in history if number < self._first_own_number and store.facts(number).scores]
        rewind_points = [] if store.latest is None else map(store.newest_at, store.latest.rewind_points)
        kept = {*fit_ends, *for_good, *best, *rewind_points}
        # A later checkpoint can still take the place of the last of each kind, and the best count among the best.
        self._settled |= {*fit_ends[:-1], *for_good[:-1]}.difference(best)
        return [number for number in history if number not in kept][: -retention.last]


def prune(backend: Backend, keep: int) -> Pruned:
    """Delete all but the newest ``keep`` checkpoints, and those that the run's other rules protect.

    It writes nothing, so it works on a full disk. The newest good checkpoint is verified first, and always stays.
    """
    store = Store(backend)
    if (latest := store.open_newest(keep=lambda manifest: Keep.NOTHING)) is None:
        raise CheckpointError(f"There is no checkpoint in {backend.location}.")
    rules = latest.retention or {}
    saved = {member.name: rules[member.name] for member in fields(Retention) if member.name in rules}
    retention = replace(Retention(**saved), last=keep)
    ledger = store.ledger(latest)
    try:
        numbers = Pruner(store, retention, rules.get("fit_ends", True)).expired(ledger)
        folders_of = store.listing.folders()
        folders = {folder for number in numbers for folder in folders_of.get(number, ())}
        store.prune(numbers)
        _unlink(backend, folders)
        return Pruned(numbers, store.numbers())
    except OSError as error:
        raise checkpoint_error(f"Cannot prune {backend.location}: {error}", error) from error


def _unlink(backend: Backend, folders: set[str]) -> None:
    """Remove the symlinks into ``folders``. The next restart removes any that lie in a subfolder."""
    if backend.root is None:
        return
    for path in backend.root.iterdir():
        with contextlib.suppress(OSError):  # Most are no links.
            if path.readlink().parts[0] in folders:
                path.unlink()
