"""Turn a verified checkpoint's files into values."""

from collections.abc import Mapping
from typing import Any, BinaryIO

from composer_ft.checkpoint import safe_load, sharded
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.errors import CheckpointError
from composer_ft.storage.manifest import FileEntry, Manifest
from composer_ft.storage.store import Store
from composer_ft.utils.coordinator import Coordinator


def read(store: Store, manifest: Manifest, role: str, trusted: bool) -> Any:
    """Load the one file of a checkpoint that has ``role``."""
    return _read_entry(store, manifest.entry_of(role), trusted)


def whole(
    store: Store, manifest: Manifest, trusted: bool, live: Mapping[str, Any], coordinator: Coordinator | None = None
) -> Snapshot:
    """Load a whole checkpoint, with this rank's shards of the tensors that are sharded in ``live``.

    It has the files of all ranks, unless ``coordinator`` has as many ranks as the run that saved it. An unsharded
    payload is empty on all but that one's rank 0.
    """
    resume = read(store, manifest, "resume", trusted)
    if manifest.is_sharded:
        payload, resume = with_shards(store, manifest, [read(store, manifest, "outline", trusted), resume], live)
    else:
        payload = read(store, manifest, "payload", trusted) if coordinator is None or not coordinator.rank else {}
    entries = manifest.rank_files
    if coordinator is not None and coordinator.size == len(resume["ranks"]):
        entries = {rank: entry for rank, entry in entries.items() if rank == coordinator.rank}
    return Snapshot(payload, resume, {rank: _read_entry(store, entry, trusted) for rank, entry in entries.items()})


def with_shards(store: Store, manifest: Manifest, outline: Any, live: Mapping[str, Any]) -> Any:
    """Replace the descriptions of tensors in ``outline`` by the tensors, from the checkpoint's shards."""
    verified = {entry.path for entry in manifest.files}

    def open_shard(name: str) -> BinaryIO:
        if (path := f"{manifest.load_path}/{name}") not in verified:
            raise CheckpointError(f"The index of checkpoint {manifest.number} names {name}, which is no part of it.")
        return store.take_shard(path)

    with store.reading(), store.take(manifest.entry_of("index")) as index:
        return sharded.read(outline, index, open_shard, live)


def _read_entry(store: Store, entry: FileEntry, trusted: bool) -> Any:
    with store.reading(), store.take(entry) as file:
        return safe_load.read(file, f"{store.backend.location}/{entry.path}", trusted)
