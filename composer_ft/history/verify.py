"""Check every checkpoint of a run."""

from collections.abc import Iterator
from typing import NamedTuple

from composer_ft.checkpoint.contents import Keep
from composer_ft.checkpoint.files import Files
from composer_ft.checkpoint.manifest import Damaged, Manifest
from composer_ft.checkpoint.store import Store
from composer_ft.errors import CheckpointError
from composer_ft.history.summary import describe, ledger_of
from composer_ft.history.wording import size
from composer_ft.notices import some


class Finding(NamedTuple):
    line: str
    is_good: bool


def verify(files: Files, load: bool, trusted: bool) -> Iterator[Finding]:
    store, good, newest = Store(files), set(), None
    with store.reading():
        numbers = store.numbers()
    if not numbers:
        store.open_newest()  # It says so if only the manifests are gone.
        raise CheckpointError(f"There is no checkpoint in {files.location}.")
    for number in numbers:
        try:
            store.verify(manifest := store.manifest(number), Keep.IN_MEMORY if load else Keep.NOTHING)
        except Damaged as damage:
            with store.reading():
                if number in store.numbers():  # Or a live run has pruned it meanwhile.
                    yield Finding(f"checkpoint {number}: DAMAGED: {damage}", False)
            continue
        newest, found = manifest, describe(manifest)
        what = f"checkpoint {number} (step {found.step:,}, {size(found.bytes)})"
        if load and (problem := _load(store, manifest, trusted)) is not None:
            yield Finding(f"{what}: DOES NOT LOAD: {problem}", False)
        else:
            good.add(number)
            yield Finding(f"{what}: {'loads' if load else 'good'}", True)
    if newest is None or newest.number not in good:
        return
    yield Finding(f"A restart goes on from checkpoint {newest.number}.", True)
    keeps_fit_ends = (newest.retention or {}).get("fit_ends")
    if keeps_fit_ends is not False and (lost := sorted(ledger_of(newest).fit_ends() - good)):
        ends = some(map(str, lost))
        yield Finding(f"It needs keep_fit_ends=False, as these ends of fits are not there: {ends}.", not keeps_fit_ends)


def _load(store: Store, manifest: Manifest, trusted: bool) -> str | None:
    from composer_ft.checkpoint import loading

    try:
        loading.whole(store, manifest, trusted, {})
    except Exception as error:  # Whatever keeps it from loading is the finding.
        return str(error).strip().splitlines()[0]
    finally:
        store.forget(manifest)
    return None
