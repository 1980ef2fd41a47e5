"""What a rank holds that rank 0 does not: batch-norm statistics, or a callback's own counts."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from composer_ft.checkpoint.sharded import is_sharded
from composer_ft.equality import bytes_of
from composer_ft.tree import Path


def outline(value: Any) -> Any:
    """The same nesting, with digests for leaves. It is small enough to send to every rank."""
    if (parts := _parts(value)) is not None:
        return {key: outline(part) for key, part in parts.items()}
    if is_sharded(value):
        return "sharded"
    if isinstance(value, torch.Tensor):
        return xxhash.xxh3_64_hexdigest(bytes_of(value).numpy().data)
    return xxhash.xxh3_64_hexdigest(pickle.dumps(value))


def differences(value: Any, own: Any, first: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The smallest parts of ``value`` in which its outline ``own`` differs from rank 0's, ``first``."""
    if own == first:
        return
    if isinstance(own, dict) and isinstance(first, dict) and own.keys() == first.keys():
        for key in own:
            yield from differences(value[key], own[key], first[key], (*path, key))
    else:
        yield path, value


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    has_depth = type(value) in (list, tuple) and any(
        isinstance(each, dict | list | tuple | torch.Tensor) for each in value
    )
    return dict(enumerate(value)) if has_depth else None
