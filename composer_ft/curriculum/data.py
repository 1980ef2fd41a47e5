"""A curriculum's datasets, each built when it is first needed, and the loaders over them."""

from collections.abc import Mapping
from typing import Any

import torch
from composer.utils import dist, reproducibility
from torch.utils.data import DataLoader, IterableDataset, default_collate

from composer_ft.curriculum.build import build
from composer_ft.curriculum.components import Context
from composer_ft.curriculum.config.schema import Curriculum, Stage
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.config.values import parse_span
from composer_ft.curriculum.lengths import Shape
from composer_ft.data import Mixture, ResumableLoader
from composer_ft.data.identity import length_of
from composer_ft.data.libraries import is_mosaic_stream
from composer_ft.torch_utils import rng

ENDLESS = 2**31 - 1
"""Composer wants the length of an epoch. One that is said to be this long ends when its stream does."""


class Data:
    """Builds and keeps the datasets, so that stages on the same one share it."""

    def __init__(self, source: Source, curriculum: Curriculum, context: Context) -> None:
        self._source = source
        self._curriculum = curriculum
        self._context = context
        self.built: dict[str, Any] = {}
        self._sample_tokens: dict[str, int] = {}

    def dataset(self, name: str) -> Any:
        if name in self.built:
            return self.built[name]
        curriculum = self._curriculum
        keys = ("datasets", name)
        with rng.preserved():
            # Seeded anew for each, so that adding a dataset changes no other.
            reproducibility.seed_all(curriculum.seed + 1 if curriculum.seed < reproducibility.MAX_SEED else 0)
            dataset = build(self._source, keys, "dataset", curriculum.datasets[name], context=self._context)
        if not isinstance(dataset, IterableDataset) and not (length_of(dataset) and hasattr(dataset, "__getitem__")):
            raise self._source.error(keys, "must build an IterableDataset, or a dataset with at least one sample")
        self.built[name] = dataset
        return dataset

    def is_stream(self, name: str) -> bool:
        return isinstance(self.dataset(name), IterableDataset)

    def shape_of(self, index: int, needs_tokens: bool) -> Shape:
        """Check a stage's data, and work out how it falls into batches."""
        stage = self._curriculum.stages[index]
        at = ("stages", index)
        size = self._curriculum.batch_size_of(stage)
        ranks = dist.get_world_size()
        streams = [name for name in stage.data if self.is_stream(name)]
        if streams and stage.is_mixture:
            cause = "a mixture picks samples by index, which a stream cannot. Leave streaming out, or give it a stage"
            raise self._source.error((*at, "data", streams[0]), cause)
        if size < ranks or (streams and size % ranks):
            keys = (*at, "global_train_batch_size") if stage.global_train_batch_size else ("global_train_batch_size",)
            raise self._source.error(keys, f"{size} cannot be split between {ranks} ranks")

        needs_tokens |= stage.duration.endswith("tok")
        tokens = {self._tokens_in_a_sample(name, needs_tokens) for name in stage.data}
        if len(tokens) > 1 and needs_tokens:
            raise self._source.error((*at, "data"), f"the samples differ in length: {sorted(tokens)} tokens")
        if stage.duration.endswith("tok") and tokens == {0}:
            fix = "Use ep, ba or sp; or give the samples input_ids, or the dataset a max_seq_len"
            raise self._source.error((*at, "duration"), f"its data has no tokens. {fix}")
        sample_tokens = max(tokens) if len(tokens) == 1 else 0
        if streams:
            dataset = self.dataset(streams[0])
            return Shape(size, len(dataset) * ranks if is_mosaic_stream(dataset) else None, sample_tokens)
        samples = sum(len(self.dataset(name)) for name in stage.data)
        if not stage.is_mixture:
            return Shape(size, samples, sample_tokens)
        shape = Shape(size, -(-samples // size) * size, sample_tokens)  # A mixture is endless: no batch need be short.
        length = shape.length_of(parse_span(stage.duration))
        assert length is not None
        return Shape(size, length.samples, sample_tokens) if stage.ramps else shape

    def has_tokens(self, stage: Stage) -> bool:
        return all(self._tokens_in_a_sample(name, may_read=True) for name in stage.data)

    def train_loader(self, stage: Stage, shape: Shape) -> DataLoader[Any]:
        datasets = {name: self.dataset(name) for name in stage.data}
        dataset = next(iter(datasets.values()))
        if stage.is_mixture:
            first, last = ({name: ends[end] for name, ends in stage.data.items() if ends} for end in (0, 1))
            dataset = Mixture(datasets, first, final_weights=last if stage.ramps else None, length=shape.epoch_samples)
            if shape.sample_tokens:
                vars(dataset)["max_seq_len"] = shape.sample_tokens  # Composer counts tokens by it.
        if isinstance(dataset, IterableDataset):
            return self._stream_loader(dataset, shape.batch_size // dist.get_world_size(), shape.epoch_samples is None)
        return ResumableLoader(dataset, shape.batch_size, shuffle=True, seed=self._curriculum.seed, **self._options())

    def eval_loader(self, name: str) -> DataLoader[Any]:
        curriculum = self._curriculum
        ranks = dist.get_world_size()
        size = (curriculum.device_eval_batch_size or 0) * ranks or max(curriculum.global_train_batch_size, ranks)
        if not self.is_stream(name):
            return ResumableLoader(self.dataset(name), size, **self._options())
        if any(name in stage.data for stage in curriculum.stages):
            raise self._source.error(("datasets", name), "a stream has one position: give it two names to evaluate it")
        loader = self._stream_loader(self.dataset(name), size // ranks, drop_last=False)
        loader.generator = torch.Generator()  # Or each evaluation would draw from the model's RNG.
        return loader

    def first_batch(self, names: list[str]) -> Any:
        """Make a batch with a sample of each of those datasets that reading does not advance, or return None."""
        readable = [self.dataset(n) for n in names if not self.is_stream(n) or is_mosaic_stream(self.dataset(n))]
        collate = self._context.collate or default_collate
        with rng.preserved():
            return collate([dataset[0] for dataset in readable]) if readable else None

    def _tokens_in_a_sample(self, name: str, may_read: bool) -> int:
        """Count the tokens of a sample as Composer will."""
        if self._context.collate is not None:
            return self._context.max_seq_len or 0
        if not hasattr(dataset := self.dataset(name), "max_seq_len") and may_read and name not in self._sample_tokens:
            batch = self.first_batch([name])
            has_ids = isinstance(batch, Mapping) and "input_ids" in batch
            self._sample_tokens[name] = batch["input_ids"].shape[1] if has_ids else 0
        return getattr(dataset, "max_seq_len", None) or self._sample_tokens.get(name, 0)

    def _stream_loader(self, dataset: Any, size: int, drop_last: bool) -> DataLoader[Any]:
        loader = DataLoader(dataset, size, drop_last=drop_last, **self._options())
        sync_batch_size(loader)
        return loader

    def _options(self) -> dict[str, Any]:
        workers = self._curriculum.num_workers
        is_pinned = torch.cuda.is_available()
        return {"num_workers": workers, "collate_fn": self._context.collate, "pin_memory": is_pinned}


def sync_batch_size(loader: Any) -> None:
    """Give a ``StreamingDataset`` its loader's batch size. It orders its samples for one, and stages may differ."""
    if is_mosaic_stream(dataset := getattr(loader, "dataset", None)):
        dataset.batch_size = loader.batch_size  # type: ignore[union-attr]
