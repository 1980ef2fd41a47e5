"""Check every checkpoint of a run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from composer_ft.attempts.summary import describe
from composer_ft.attempts.text import size
from composer_ft.errors import CheckpointError, DivergedError
from composer_ft.storage.backend import Backend
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.store import Store
from composer_ft.storage.verified_read import Keep
from composer_ft.utils import patching
from composer_ft.utils.logging import first_few

Loader = Callable[[Store, Manifest], object]
"""Loads a verified checkpoint, or raises. The caller supplies it, as loading needs torch."""


class Finding(NamedTuple):
    """One line of the output of ``verify``."""

    line: str
    is_good: bool


def verify(backend: Backend, load: Loader | None = None) -> Iterator[Finding]:
    """Check each checkpoint's checksums, ``load`` it if there is a loader, and say what a restart would do."""
    store = Store(backend)
    good = set()
    intact: list[Manifest] = []
    with store.reading():
        numbers = store.numbers()
    if not numbers:
        store.open_newest()  # It says so if only the manifests are gone.
        raise CheckpointError(f"There is no checkpoint in {backend.location}.")
    for number in _while_all_vanish(store, numbers, lambda: bool(intact)):
        try:
            store.verify(manifest := store.manifest(number), Keep.IN_MEMORY if load else Keep.NOTHING)
        except Damaged as damage:
            with store.reading():
                if number in store.numbers():  # Or a live run has pruned it meanwhile.
                    yield Finding(f"checkpoint {number}: DAMAGED: {damage}", False)
            continue
        intact[:] = [manifest]
        found = describe(manifest)
        what = f"checkpoint {number} (step {found.step:,}, {size(found.bytes)})"
        if load and (problem := _why_not_loadable(store, manifest, load)) is not None:
            yield Finding(f"{what}: {problem}", False)
        else:
            good.add(number)
            yield Finding(f"{what}: {'loads' if load else 'good'}", True)
    newest = intact[0] if intact else None
    if newest is not None and newest.number not in good:
        return
    if newest is None or newest.number < numbers[-1]:  # A backup can have a whole one that manifests/ does not name.
        with contextlib.suppress(CheckpointError), patching.ignoring("Falling back"):
            newest = store.open_newest(keep=lambda manifest: Keep.NOTHING)
    if newest is None:
        return
    good.add(newest.number)
    yield Finding(f"A restart resumes from checkpoint {newest.number}.", True)
    keeps_fit_ends = (newest.retention or {}).get("fit_ends")
    if keeps_fit_ends is not False and (lost := sorted(store.ledger(newest).fit_ends() - good)):
        ends = first_few(map(str, lost))
        yield Finding(f"It needs keep_fit_ends=False, as these ends of fits are not there: {ends}.", not keeps_fit_ends)


def _while_all_vanish(store: Store, numbers: list[int], has_checked_one: Callable[[], bool]) -> Iterator[int]:
    """Yield ``numbers``, and then newer ones for as long as a live run has pruned each before it could be checked."""
    while numbers:
        yield from numbers
        with store.reading():
            numbers = [] if has_checked_one() else [number for number in store.numbers() if number > numbers[-1]]


def _why_not_loadable(store: Store, manifest: Manifest, load: Loader) -> str | None:
    try:
        load(store, manifest)
    except Exception as error:  # Whatever keeps it from loading is the finding.
        verdict = "NOT FINITE" if isinstance(error, DivergedError) else "DOES NOT LOAD"
        return f"{verdict}: {str(error).strip().splitlines()[0]}"
    finally:
        store.forget(manifest)
    return None
