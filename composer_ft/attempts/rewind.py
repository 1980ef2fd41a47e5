"""Begin a new run at one of an old run's checkpoints. The old one is only read."""

import contextlib

from composer_ft.attempts.record import ATTEMPTS, read_attempts
from composer_ft.attempts.scores import SCORES
from composer_ft.attempts.summary import Checkpoint, describe
from composer_ft.errors import CheckpointError
from composer_ft.storage.backend import Backend, is_within
from composer_ft.storage.fit_archive import FITS
from composer_ft.storage.listing import MANIFESTS, manifest_name
from composer_ft.storage.lock import LOCK_FILE
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.store import Store
from composer_ft.utils.logging import first_few, warn


def rewind(old: Backend, new: Backend, number: int) -> Checkpoint:
    """Copy checkpoint ``number``, and the earlier ones that it needs. Called again, it completes a copy cut short."""
    source = Store(old)
    target = Store(new)
    if is_within(new, old) or is_within(old, new):
        raise CheckpointError(f"The new run needs a folder apart from {old.location}.")
    try:
        manifests = _needed(source, number)
        missing = _still_missing(target, manifests)
        for manifest in missing:
            _copy(source, new, manifest)
            target.archive.copy_from(source.archive, manifest.ledger.get("archived"))
        target.archive.write()
        # The newest first: without the others it refuses to replay, while they alone would pass for an earlier run.
        for manifest in missing:
            new.publish(manifest_name(manifest.number), manifest.encode())
    except Damaged as damage:
        raise CheckpointError(f"Cannot rewind {old.location}, as a checkpoint is damaged: {damage}.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot copy {old.location} to {new.location}: {error}") from error
    return describe(manifests[0])


def _needed(source: Store, number: int) -> list[Manifest]:
    """Return the manifests to copy, newest first."""
    numbers = source.numbers()
    if number not in numbers:
        kept = first_few(map(str, reversed(numbers)), 20) or "none"
        raise CheckpointError(f"{source.backend.location} has no checkpoint {number}. It has: {kept}.")
    manifest = source.manifest(number)
    fit_ends = source.ledger(manifest).fit_ends() - {number}
    if fit_ends - set(numbers):
        warn("Not all ends of earlier fits were kept, so a script needs keep_fit_ends=False. A curriculum has that.")
    source.go_back_to(manifest)
    rewind_points = set(filter(None, map(source.newest_at, manifest.rewind_points))) - {number}
    return [manifest, *map(source.manifest, sorted((fit_ends | rewind_points) & set(numbers), reverse=True))]


def _still_missing(target: Store, manifests: list[Manifest]) -> list[Manifest]:
    """Return those that ``target`` does not have yet. Raise if it holds anything but the beginning of this copy."""
    present = target.numbers()
    wanted = {manifest.number: manifest for manifest in manifests}
    own = {MANIFESTS, FITS, ATTEMPTS, SCORES, LOCK_FILE, *(one.folder for one in manifests)}
    foreign = set(target.backend.names()) - own
    is_in_use = any(attempt.status == "running" for attempt in read_attempts(target.backend))
    if is_in_use or foreign or any(wanted.get(number) != target.manifest(number) for number in present):
        raise CheckpointError(f"{target.backend.location} is not empty. The new run needs a folder of its own.")
    return [manifest for manifest in manifests if manifest.number not in present]


def _copy(old: Store, new: Backend, manifest: Manifest) -> None:
    new.delete(manifest.folder)
    try:
        for entry in manifest.files:
            with new.create(entry.path, entry.size) as copy:
                old.copy_file(entry, copy)
    except (Damaged, OSError):
        with contextlib.suppress(OSError):
            new.delete(manifest.folder)
        raise
