"""Evaluate in one process what several ranks did, in the same passes. A mean of the passes' means depends on them."""

import functools
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch

from composer_ft.curriculum.config.schema import Curriculum, Stage
from composer_ft.data import ResumableLoader


def on_one_rank(
    curriculum: Curriculum, stage: Stage, loader: Any, ranks: int, batch: int
) -> tuple[Curriculum, Stage, Any]:
    """The settings and the loader with which one rank evaluates all that ``ranks`` did, at that ``batch``."""
    own_size = curriculum.device_eval_batch_size
    microbatch = curriculum.microbatch_size_of(stage)
    if microbatch is None or (microbatch == "auto" and not torch.cuda.is_available()):
        microbatch = -(-curriculum.global_train_batch_size // ranks) if ranks > 1 else None
    is_shared_out = ranks > 1 and isinstance(loader, ResumableLoader) and not curriculum.rank_invariant
    if is_shared_out:
        size = own_size * ranks if own_size else max(curriculum.global_train_batch_size, ranks)
        loader = _RankByRank(loader, size, ranks, batch)
    subset = curriculum.eval_subset_num_batches
    if subset and (own_size or is_shared_out):
        subset *= ranks
    passes = {"device_train_microbatch_size": microbatch}
    curriculum = curriculum.model_copy(update={**passes, "eval_subset_num_batches": subset})
    return curriculum, stage.model_copy(update=passes), loader


class _RankByRank:
    """Gives each rank's share of a global batch as a batch of its own."""

    def __init__(self, loader: ResumableLoader, size: int, ranks: int, batch: int) -> None:
        dataset: Any = loader.dataset
        self.dataset = dataset
        self.batch_size = -(-size // ranks)
        collate = functools.partial(_shares, loader.collate_fn, ranks)
        self._loader = ResumableLoader(dataset, size, collate_fn=collate, num_workers=loader.num_workers)
        self._batch = batch
        whole, rest = divmod(len(dataset), size)
        self._length = whole * ranks + min(rest, ranks)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self._loader.set_epoch(self._batch)  # Composer seeds an evaluation's samples so.
        return chain.from_iterable(self._loader)


def _shares(collate: Callable[[list[Any]], Any], ranks: int, samples: list[Any]) -> list[Any]:
    size, extra = divmod(len(samples), ranks)
    edges = (rank * size + min(rank, extra) for rank in range(ranks + 1))
    return [collate(samples[start:stop]) for start, stop in pairwise(edges) if start < stop]
