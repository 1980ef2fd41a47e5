"""A curriculum's datasets, each built when it is first needed, and the loaders over them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from composer.core import DataSpec
from composer.utils import dist, reproducibility
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from composer_ft.curriculum.build import build
from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.counts import RunningCounts
from composer_ft.curriculum.components.stored_samples import StoredSamples
from composer_ft.curriculum.components.tokens.collate import ForLanguage
from composer_ft.curriculum.components.tokens.documents import DocumentTokenizer
from composer_ft.curriculum.components.tokens.sequences import IGNORED
from composer_ft.curriculum.config.schema import Curriculum, Stage
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.config.values import parse_span
from composer_ft.curriculum.lengths import Shape
from composer_ft.data import Mixture, ResumableLoader
from composer_ft.data.fingerprint import Digested
from composer_ft.data.identity import length_of
from composer_ft.data.libraries import describe_dataset, is_mosaic_stream
from composer_ft.torch_utils import rng


class Data:
    """Builds and keeps the datasets, so that stages on the same one share it.

    Where a method takes a ``length``, that is a stage's own ``max_seq_len``, or None for the model's.
    """

    def __init__(self, source: Source, curriculum: Curriculum, context: Context) -> None:
        self._source = source
        self._curriculum = curriculum
        self._context = context
        self.built: dict[str, Any] = {}
        """By their names, with the length for those of a stage's own."""
        self.notes: dict[str, list[str]] = {}
        """What each of them drops, cuts or alters."""
        self._sample_tokens: dict[str, int] = {}
        self._stored: dict[tuple[str, int | None], StoredSamples] = {}
        """The evaluation sets that are streams, by their name and the most samples that were asked for."""

    def dataset(self, name: str, length: int | None = None) -> Any:
        title = self.title(name, length)
        if title in self.built:
            return self.built[title]
        curriculum = self._curriculum
        keys = ("datasets", name)
        context = replace(self._context, max_seq_len=length or self._context.max_seq_len, title=title, notes=[])
        with rng.preserved():
            # Seeded anew for each, so that adding a dataset changes no other.
            reproducibility.seed_all(curriculum.seed + 1 if curriculum.seed < reproducibility.MAX_SEED else 0)
            dataset = build(self._source, keys, "dataset", curriculum.datasets[name], context=context)
        if not isinstance(dataset, IterableDataset) and not (length_of(dataset) and hasattr(dataset, "__getitem__")):
            raise self._source.error(keys, "must build an IterableDataset, or a dataset with at least one sample")
        self.built[title] = dataset
        self.notes[title] = context.notes
        return dataset

    def title(self, name: str, length: int | None) -> str:
        """Name a dataset as it is built for a length. A built-in stream has one position, and so serves all."""
        is_shared = length in (None, self._context.max_seq_len) or self._curriculum.is_a_built_in_stream(name)
        return name if is_shared else f"{name} at {length} tokens"

    def is_stream(self, name: str) -> bool:
        return isinstance(self.dataset(name), IterableDataset)

    def length_of(self, name: str, stage: Stage) -> int | None:
        """The samples of a stage's dataset, or None for a stream."""
        dataset = self.dataset(name, stage.max_seq_len)
        return None if isinstance(dataset, IterableDataset) else len(dataset)

    def shape_of(self, index: int, stage: Stage, needs_tokens: bool) -> Shape:
        """Check the data of the ``stage`` at ``index``, and work out how it falls into batches."""
        at = ("stages", index)
        self._check_length(index)
        size = self._curriculum.batch_size_of(stage)
        ranks = dist.get_world_size()
        datasets = self._datasets_of(stage)
        streams = [name for name, dataset in datasets.items() if isinstance(dataset, IterableDataset)]
        if streams and stage.is_mixture:
            cause = "a mixture picks samples by index, which a stream cannot. Leave streaming out, or give it a stage"
            raise self._source.error((*at, "data", streams[0]), cause)
        if size < ranks or (streams and size % ranks):
            keys = (*at, "global_train_batch_size") if stage.global_train_batch_size else ("global_train_batch_size",)
            raise self._source.error(keys, f"{size} cannot be split between {ranks} ranks")

        needs_tokens |= stage.duration.endswith("tok")
        tokens = {self._tokens_in_a_sample(name, stage, needs_tokens) for name in stage.data}
        if len(tokens) > 1 and needs_tokens:
            raise self._source.error((*at, "data"), f"the samples differ in length: {sorted(tokens)} tokens")
        if stage.duration.endswith("tok") and tokens == {0}:
            fix = "Use ep, ba or sp; or give the samples input_ids, or the dataset a max_seq_len"
            raise self._source.error((*at, "duration"), f"its data has no tokens. {fix}")
        sample_tokens = max(tokens) if len(tokens) == 1 else 0
        if streams:
            dataset = datasets[streams[0]]
            return Shape(size, len(dataset) * ranks if is_mosaic_stream(dataset) else None, sample_tokens)
        samples = sum(map(len, datasets.values()))
        if not stage.is_mixture:
            return Shape(size, samples, sample_tokens)
        shape = Shape(size, -(-samples // size) * size, sample_tokens)  # A mixture is endless: no batch need be short.
        length = shape.length_of(parse_span(stage.duration))
        assert length is not None
        return Shape(size, length.samples, sample_tokens) if stage.ramps else shape

    def has_tokens(self, stage: Stage) -> bool:
        return all(self._tokens_in_a_sample(name, stage, may_read=True) for name in stage.data)

    def is_packed(self, stage: Stage) -> bool:
        """Whether a sample that the stage trains or evaluates on holds several sequences."""
        evaluated = map(self.dataset, self._curriculum.all_eval_datasets())
        return any(getattr(dataset, "is_packed", False) for dataset in (*self._datasets_of(stage).values(), *evaluated))

    def chat_template_of(self, stage: Stage) -> Any:
        """The Jinja that the stage's conversations are written in, if it has any. Of several, the most used."""
        names = sorted(stage.shares, key=lambda name: -sum(stage.shares[name]))
        datasets = (self.dataset(name, stage.max_seq_len) for name in filter(self._curriculum.has_conversations, names))
        return next(filter(None, (dataset.chat_template for dataset in datasets)), None)

    def weighs_targets(self, stage: Stage) -> bool:
        """Whether each of a step's target tokens counts equally. Otherwise each sample does, as Composer has it."""
        if self._has_conversations(stage.data):  # Edition 1 had none, so there is no older behaviour to keep.
            return not stage.is_dpo
        return self._context.loss_is_per_token and not self._context.is_legacy

    def train_loader(
        self, stage: Stage, shape: Shape, wrap: Callable[[str, Any], Any] | None = None
    ) -> DataLoader[Any]:
        """``wrap`` takes each dataset with its name, and gives what the loader reads in its place."""
        datasets = {name: wrap(name, one) if wrap else one for name, one in self._datasets_of(stage).items()}
        dataset = next(iter(datasets.values()))
        options = self._options(stage.data, stage.max_seq_len)
        if stage.is_mixture:
            first, last = ({name: ends[end] for name, ends in stage.data.items() if ends} for end in (0, 1))
            dataset = Mixture(datasets, first, final_weights=last if stage.ramps else None, length=shape.epoch_samples)
            if shape.sample_tokens:
                vars(dataset)["max_seq_len"] = shape.sample_tokens  # Composer counts tokens by it.
        if isinstance(dataset, IterableDataset):
            size = shape.batch_size // dist.get_world_size()
            return _stream_loader(dataset, size, drop_last=shape.epoch_samples is None, **options)
        return ResumableLoader(dataset, shape.batch_size, shuffle=True, seed=self._curriculum.seed, **options)

    def begin_stage(self, stage: Stage, loader: DataLoader[Any]) -> DataLoader[Any] | DataSpec:
        """Set up the streams that stages share, and return what Composer trains on."""
        _sync_batch_size(loader)
        if hasattr(loader.dataset, "cut_text_to"):
            loader.dataset.cut_text_to(stage.max_seq_len or self._context.max_seq_len)
        if self.weighs_targets(stage):
            return DataSpec(loader, get_num_tokens_in_batch=_tokens_and_targets)
        return DataSpec(loader, get_num_tokens_in_batch=_tokens) if stage.is_dpo else loader

    def end_stage(self, loader: Any) -> None:
        """Log what was left out or cut while the stage trained. Workers have counts of their own, which stay there."""
        for holder in (getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)):
            if isinstance(counts := getattr(holder, "counts", None), RunningCounts):
                counts.log()

    def eval_loader(self, name: str, ranks: int | None = None) -> DataLoader[Any]:
        """``ranks`` are those of the run whose samples it must have, if they are not this job's."""
        curriculum = self._curriculum
        dataset = self.dataset(name)
        size = self._eval_batch_size(dist.get_world_size())
        if self.is_stream(name) and any(name in stage.data for stage in curriculum.stages):
            raise self._source.error(("datasets", name), "a stream has one position: give it two names to evaluate it")
        if self.is_stream(name) and not self._context.is_legacy:
            dataset = self._by_index(name, self._eval_batch_size(ranks or dist.get_world_size()))
        if not isinstance(dataset, IterableDataset):
            return ResumableLoader(dataset, size, **self._options([name]))
        loader = _stream_loader(dataset, size // dist.get_world_size(), drop_last=False, **self._options([name]))
        loader.generator = torch.Generator()  # Or each evaluation would draw from the model's RNG.
        return loader

    def first_batch(self, names: list[str], length: int | None = None) -> Any:
        """Make a batch with a sample of each of those datasets that reading does not advance, or return None."""
        datasets = (self.dataset(name, length) for name in names)
        readable = [one for one in datasets if not isinstance(one, IterableDataset) or is_mosaic_stream(one)]
        collate = self._collate(names, length) or default_collate
        with rng.preserved():
            return collate([dataset[0] for dataset in readable]) if readable else None

    def _eval_batch_size(self, ranks: int) -> int:
        curriculum = self._curriculum
        return (curriculum.device_eval_batch_size or 0) * ranks or max(curriculum.global_train_batch_size, ranks)

    def _by_index(self, name: str, batch_size: int) -> Any:
        """As a stream, an evaluation set would be padded, or end with the rank that has least. The user's stays one."""
        dataset = self.dataset(name)
        if self._curriculum.kind_of(name) == "streaming":
            return _ShardsByIndex(dataset)
        if not self._curriculum.is_a_built_in_stream(name):
            return dataset
        batches = self._curriculum.eval_subset_num_batches
        key = (name, batches and batches * batch_size)
        if key not in self._stored:
            with rng.preserved():
                self._stored[key] = StoredSamples(islice(dataset.whole(), key[1]), dataset.digest)
        if not self._stored[key]:
            raise self._source.error(("datasets", name), "has too few rows for one sample")
        return self._stored[key]

    def _datasets_of(self, stage: Stage) -> dict[str, Any]:
        datasets = {name: self.dataset(name, stage.max_seq_len) for name in stage.data}
        if not stage.is_mixture:
            return datasets
        return {name: _ShardsByIndex(one) if is_mosaic_stream(one) else one for name, one in datasets.items()}

    def _check_length(self, index: int) -> None:
        length = self._curriculum.stages[index].max_seq_len
        keys = ("stages", index, "max_seq_len")
        if length is not None and self._context.max_seq_len is None:
            raise self._source.error(keys, "needs a max_seq_len of the model or at the top too, for the evaluations")
        if length is not None and not 1 < length <= (self._context.most_positions or length):
            raise self._source.error(keys, f"must be from 2 to {self._context.most_positions or 'any number'}")

    def _tokens_in_a_sample(self, name: str, stage: Stage, may_read: bool) -> int:
        """Count the tokens of a sample as Composer will."""
        length = stage.max_seq_len
        if self._context.has_a_built_in_collate or self._has_conversations(stage.data):
            return (length or self._context.max_seq_len or 0) * (2 if stage.is_dpo else 1)
        dataset = self.dataset(name, length)
        title = self.title(name, length)
        if not hasattr(dataset, "max_seq_len") and may_read and title not in self._sample_tokens:
            batch = self.first_batch([name], length)
            has_ids = isinstance(batch, Mapping) and "input_ids" in batch
            self._sample_tokens[title] = batch["input_ids"].shape[1] if has_ids else 0
        return getattr(dataset, "max_seq_len", None) or self._sample_tokens.get(title, 0)

    def _has_conversations(self, names: Iterable[str]) -> bool:
        return any(map(self._curriculum.has_conversations, names))

    def _collate(self, names: Iterable[str], length: int | None) -> Any:
        context = self._context
        length = length or context.max_seq_len
        if self._has_conversations(names):  # A model of the user's needs them padded too.
            return ForLanguage(DocumentTokenizer.of(replace(context, is_legacy=False)), length or 0)
        return context.collate and replace(context.collate, max_seq_len=length)

    def _options(self, names: Iterable[str], length: int | None = None) -> dict[str, Any]:
        workers = self._curriculum.num_workers
        is_pinned = torch.cuda.is_available()
        return {"num_workers": workers, "collate_fn": self._collate(names, length), "pin_memory": is_pinned}


class _ShardsByIndex(Dataset[Any], Digested):
    """The shards of a ``StreamingDataset``, from which a mixture picks any sample. One that is not there is fetched."""

    def __init__(self, shards: Any) -> None:
        self._shards = shards
        self.digest = (describe_dataset(shards) or {})["data"]["shards"]

    def __len__(self) -> int:
        return int(self._shards.num_samples)

    def __getitem__(self, index: int) -> Any:
        return self._shards[index]


def _tokens(batch: Mapping[str, torch.Tensor]) -> int:
    return batch["input_ids"].numel()


def _tokens_and_targets(batch: Mapping[str, torch.Tensor]) -> dict[str, int]:
    targets = batch.get("labels", batch["input_ids"])[:, 1:] != IGNORED  # Nothing predicts a row's first token.
    return {"total": _tokens(batch), "loss_generating": int(targets.sum())}


def _stream_loader(dataset: Any, size: int, **options: Any) -> DataLoader[Any]:
    loader = DataLoader(dataset, size, **options)
    _sync_batch_size(loader)
    return loader


def _sync_batch_size(loader: Any) -> None:
    """Give a ``StreamingDataset`` its loader's batch size. It orders its samples for one, and stages may differ."""
    if is_mosaic_stream(dataset := getattr(loader, "dataset", None)):
        dataset.batch_size = loader.batch_size  # type: ignore[union-attr]
