"""Begin a new run at one of an old run's checkpoints. The old one is only read."""

import contextlib

from composer_ft.checkpoint import contents
from composer_ft.checkpoint.attempts import ATTEMPTS
from composer_ft.checkpoint.files import Files
from composer_ft.checkpoint.lock import LOCK_FILE
from composer_ft.checkpoint.manifest import Damaged, Manifest
from composer_ft.checkpoint.store import Store, manifest_name
from composer_ft.errors import CheckpointError
from composer_ft.history.starts import read_starts
from composer_ft.history.summary import Checkpoint, describe, ledger_of
from composer_ft.notices import some, warn


def rewind(old: Files, new: Files, number: int) -> Checkpoint:
    """Copy checkpoint ``number``, and the ends of the fits before it. Called again, it completes a copy cut short."""
    source, target = Store(old), Store(new)
    if _is_within(new, old) or _is_within(old, new):
        raise CheckpointError(f"The new run needs a folder apart from {old.location}.")
    try:
        manifests = _needed(source, number)
        missing = _still_missing(target, manifests)
        for manifest in missing:
            _copy(old, new, manifest)
        # The newest first: without the others it refuses to replay, while they alone would pass for an earlier run.
        for manifest in missing:
            new.publish(manifest_name(manifest.number), manifest.encode())
    except Damaged as damage:
        raise CheckpointError(f"Cannot rewind {old.location}, as a checkpoint is damaged: {damage}.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot copy {old.location} to {new.location}: {error}") from error
    return describe(manifests[0])


def _needed(source: Store, number: int) -> list[Manifest]:
    numbers = source.numbers()
    if number not in numbers:
        kept = some(map(str, reversed(numbers)), 20) or "none"
        raise CheckpointError(f"{source.files.location} has no checkpoint {number}. It has: {kept}.")
    manifest = source.manifest(number)
    fit_ends = ledger_of(manifest).fit_ends() - {number}
    if fit_ends - set(numbers):
        warn("Not all ends of earlier fits were kept, so a script needs keep_fit_ends=False. A curriculum has that.")
    return [manifest, *map(source.manifest, sorted(fit_ends & set(numbers), reverse=True))]


def _still_missing(target: Store, manifests: list[Manifest]) -> list[Manifest]:
    present, wanted = target.numbers(), {each.number: each for each in manifests}
    own = {"manifests", ATTEMPTS, LOCK_FILE, *(_folder_of(each) for each in manifests)}
    is_in_use = any(each.status == "running" for each in read_starts(target.files))
    if (
        is_in_use
        or set(target.files.names()) - own
        or any(wanted.get(each) != target.manifest(each) for each in present)
    ):
        raise CheckpointError(f"{target.files.location} is not empty. The new run needs a folder of its own.")
    return [each for each in manifests if each.number not in present]


def _copy(old: Files, new: Files, manifest: Manifest) -> None:
    new.delete(_folder_of(manifest))
    try:
        for entry in manifest.files:
            with old.read(entry.path) as file, new.create(entry.path, entry.size) as copy:
                contents.copy_verified(file, entry, copy.write)
    except (Damaged, OSError):
        with contextlib.suppress(OSError):
            new.delete(_folder_of(manifest))
        raise


def _folder_of(manifest: Manifest) -> str:
    return manifest.files[0].path.split("/")[0]


def _is_within(one: Files, other: Files) -> bool:
    places = [f"{each.location if each.root is None else each.root.resolve()}/" for each in (one, other)]
    return places[0].startswith(places[1])
