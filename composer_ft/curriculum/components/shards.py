"""Shards of mosaicml-streaming."""

import inspect
import tempfile
from typing import Any

import streaming

from composer_ft.curriculum.components import BadArgument, Context, paths
from composer_ft.curriculum.components.counts import Counts, count_if_cut, notes_on_the_first
from composer_ft.utils.parsing import unknown

_SAMPLES_TO_LOOK_AT = 128


def dataset(context: Context, local: str | None = None, remote: str | None = None, **options: Any) -> Any:
    """Shards of mosaicml-streaming, in an order that does not depend on the number of nodes.

    Args:
        local: The folder of the shards, or with ``remote`` that of their cache.
        remote: A folder or a URL from which shards are fetched.
        **options: Those of ``StreamingDataset``. By default it shuffles by the run's seed, with one canonical node.
    """
    known = set(inspect.signature(streaming.StreamingDataset).parameters) - {"batch_size", "streams"}
    for key in options:
        if key not in known:
            raise BadArgument(key, unknown("argument of streaming", key, known))
    if remote is None:
        if local is None:
            raise ValueError("it needs local, remote or both")
        local = str(paths.require_folder(context.folder, local, "local"))
    else:
        remote = remote if "://" in remote else str(paths.require_folder(context.folder, remote, "remote"))
        local = local and str(context.folder / local)
        local = local if context.scratch is None else tempfile.mkdtemp(dir=context.scratch)
    options = {"shuffle": True, "shuffle_seed": context.seed, "num_canonical_nodes": 1, "predownload": 1024, **options}
    shards = streaming.StreamingDataset(local=local, remote=remote, batch_size=1, **options)
    if context.has_a_built_in_collate:
        counts = Counts(rows=min(shards.num_samples, _SAMPLES_TO_LOOK_AT))
        for index in range(counts.rows):
            count_if_cut(counts, context.collate.length_of(shards[index]), context.require_length())
        context.notes += notes_on_the_first(counts)
    return shards
