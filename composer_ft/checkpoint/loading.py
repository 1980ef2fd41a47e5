"""Turn a verified checkpoint's files into values."""

from collections.abc import Mapping
from typing import Any, BinaryIO

from composer_ft.checkpoint import safe_load, sharded
from composer_ft.checkpoint.manifest import Manifest
from composer_ft.checkpoint.store import Store
from composer_ft.errors import CheckpointError


def read(store: Store, manifest: Manifest, role: str, trusted: bool) -> Any:
    entry = manifest.entry_of(role)
    with store.reading(), store.take(entry) as file:
        return safe_load.read(file, f"{store.files.location}/{entry.path}", trusted)


def whole(store: Store, manifest: Manifest, trusted: bool, live: Mapping[str, Any]) -> list[Any]:
    """The payload and the resume state, with this rank's shards of the tensors that are sharded in ``live``."""
    values = [
        read(store, manifest, role, trusted) for role in ("outline" if manifest.is_sharded else "payload", "resume")
    ]
    return list(with_shards(store, manifest, values, live)) if manifest.is_sharded else values


def with_shards(store: Store, manifest: Manifest, outline: Any, live: Mapping[str, Any]) -> Any:
    verified = {entry.path for entry in manifest.files}

    def open_shard(name: str) -> BinaryIO:
        if (path := f"{manifest.load_path}/{name}") not in verified:
            raise CheckpointError(f"The index of checkpoint {manifest.number} names {name}, which is no part of it.")
        return store.take_shard(path)

    with store.reading(), store.take(manifest.entry_of("index")) as index:
        return sharded.read(outline, index, open_shard, live)
