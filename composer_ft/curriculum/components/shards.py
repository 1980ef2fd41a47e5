"""Shards of mosaicml-streaming."""

import inspect
from typing import Any

import streaming

from composer_ft.curriculum.parts import BadArgument, Context, paths
from composer_ft.spelling import unknown


def dataset(context: Context, local: str | None = None, remote: str | None = None, **options: Any) -> Any:
    """A ``StreamingDataset``, by default shuffled, and in an order that does not depend on the number of nodes."""
    known = set(inspect.signature(streaming.StreamingDataset).parameters) - {"batch_size", "streams"}
    for key in options:
        if key not in known:
            raise BadArgument(key, unknown("argument of streaming", key, known))
    if remote is None:
        if local is None:
            raise ValueError("it needs local, remote or both")
        local = str(paths.a_folder(context.folder, local, "local"))
    else:
        remote = remote if "://" in remote else str(paths.a_folder(context.folder, remote, "remote"))
        local = local and str(context.folder / local)
    options = {"shuffle": True, "shuffle_seed": context.seed, "num_canonical_nodes": 1, "predownload": 1024, **options}
    return streaming.StreamingDataset(local=local, remote=remote, batch_size=1, **options)
