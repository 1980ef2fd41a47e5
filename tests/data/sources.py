"""One small loader of every kind. Each has about 20 samples in batches of 4, and augments them at random."""

import random
from functools import partial

import datasets
import litdata
import numpy as np
import streaming
import torch
from litdata.streaming import Cache
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Sampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from composer_ft.data import Mixture, ResumableLoader
from tests import parts

SAMPLES = 22
MODULE_RNG = np.random.default_rng(0)
_ALL = parts.Numbered(1000, augment=True)


def sample(number):
    return _ALL[int(number)]


def collate_rows(rows):
    return default_collate([sample(row["id"]) for row in rows])


def of_this_worker(items):
    worker = get_worker_info()
    return items[worker.id :: worker.num_workers] if worker else items


class ShuffleBuffer(IterableDataset):
    def __init__(self, first=0):
        self._first = first

    def __iter__(self):
        buffer = []
        for number in of_this_worker(range(self._first, self._first + 20)):
            buffer.append(sample(number))
            if len(buffer) > 5:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


class LazySampler(Sampler):
    def __len__(self):
        return SAMPLES

    def __iter__(self):
        left = list(range(SAMPLES))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class SamplerWithMemory(Sampler):
    def __init__(self):
        self.order = list(range(SAMPLES))
        self.epoch = 0

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        return iter(self.order)


class OwnGenerators(parts.Numbered):
    def __init__(self):
        super().__init__(SAMPLES)
        self.rng = random.Random(0)

    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        features[1] += self.rng.random() + MODULE_RNG.random()
        return features, label


def noisy_collate(samples, generator):
    features, labels = default_collate(samples)
    features[:, 1] += torch.rand(1, generator=generator)
    return features, labels


class ResetsItself(IterableDataset):
    """Keeps its place in attributes, and goes back to the start when it runs out. Workers get unequal shares."""

    def __init__(self):
        self.place = self.passes = 0

    def __iter__(self):
        worker = get_worker_info()
        numbers = list(range(SAMPLES) if worker is None else [range(5), range(5, SAMPLES)][worker.id])
        random.Random(self.passes).shuffle(numbers)
        while self.place < len(numbers):
            self.place += 1
            yield sample(numbers[self.place - 1])
        self.place = 0
        self.passes = self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        self.place = state["place"]
        self.passes = state["passes"]


class LoadsOnce:
    """A loader that is no DataLoader. A loaded state applies to the next iteration only."""

    batch_size = 4

    def __init__(self):
        self.done = self.skip = 0

    def __len__(self):
        return 5

    def __iter__(self):
        self.done = self.skip
        self.skip = 0
        while self.done < 5:
            self.done += 1
            yield default_collate([sample(4 * self.done - back) for back in (4, 3, 2, 1)])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = self.skip = state["done"]


def write_shards(folder, numbers=range(24)):
    with streaming.MDSWriter(out=str(folder), columns={"id": "int"}, size_limit=256, hashes=["xxh64"]) as writer:
        for number in numbers:
            writer.write({"id": number})
    return folder


def write_chunks(folder, numbers=range(24)):
    folder.mkdir(parents=True)
    cache = Cache(str(folder), chunk_size=7)
    for index, number in enumerate(numbers):
        cache[index] = {"id": number}
    cache.done()
    cache.merge()
    return folder


def mosaic(folder, workers=0, seed=1, **options):
    dataset = streaming.StreamingDataset(local=str(folder), batch_size=4, shuffle=True, shuffle_seed=seed, **options)
    return DataLoader(dataset, 4, num_workers=workers, collate_fn=collate_rows)


def lit(folder, workers=0, seed=1):
    dataset = litdata.StreamingDataset(str(folder), shuffle=True, seed=seed)
    return litdata.StreamingDataLoader(dataset, batch_size=4, num_workers=workers, collate_fn=collate_rows)


def lit_combined(files, workers):
    both = [litdata.StreamingDataset(str(files / name), shuffle=True) for name in ("few", "more")]
    dataset = litdata.CombinedStreamingDataset(both, seed=1)
    return litdata.StreamingDataLoader(dataset, batch_size=4, num_workers=workers, collate_fn=collate_rows)


def weighted(files, workers):
    sampler = WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES, replacement=False)
    return StatefulDataLoader(numbered(), 4, sampler=sampler, num_workers=workers)


def table(numbers=range(SAMPLES)):
    return datasets.Dataset.from_dict({"id": list(numbers)})


def hub_stream():
    return table().to_iterable_dataset(num_shards=3).map(lambda row: row)


def filtered_hub_stream():
    stream = table(range(26)).to_iterable_dataset(num_shards=4)
    return stream.filter(lambda row: row["id"] % 7 != 3).map(lambda rows: rows, batched=True, batch_size=3)


def numbered():
    return parts.Numbered(SAMPLES, augment=True)


def mixture():
    return Mixture(
        {"large": parts.Numbered(15, augment=True), "small": parts.Numbered(4, 100)}, {"large": 7, "small": 3}
    )


def plain(dataset, **options):
    return lambda files, workers: DataLoader(dataset(), 4, num_workers=workers, **options)


def torchdata(dataset, **options):
    return lambda files, workers: StatefulDataLoader(dataset(), 4, num_workers=workers, **options)


def resumable(dataset, persistent=False):
    return lambda files, workers: ResumableLoader(
        dataset(), 4, shuffle=True, seed=5, num_workers=workers, persistent_workers=persistent and workers > 0
    )


def with_generators(files, workers):
    generator = torch.Generator().manual_seed(1)
    collate = partial(noisy_collate, generator=torch.Generator().manual_seed(2))
    return DataLoader(OwnGenerators(), 4, shuffle=True, generator=generator, collate_fn=collate, num_workers=workers)


def with_sampler(kind):
    return lambda files, workers: DataLoader(numbered(), 4, sampler=kind(), num_workers=workers)


def persistent_stream(files, workers):
    return DataLoader(ResetsItself(), 4, num_workers=workers, persistent_workers=workers > 0)


# The builder of each, and its tiers without and with workers.
SOURCES = {
    "ResumableLoader": (resumable(numbered), "seek", "seek"),
    "ResumableLoader, persistent": (resumable(numbered, persistent=True), "seek", "seek"),
    "Mixture": (resumable(mixture), "seek", "seek"),
    "DataLoader": (plain(numbered, shuffle=True), "seek", "replay"),
    "DataLoader, own generators": (with_generators, "seek", "replay"),
    "DataLoader, lazy sampler": (with_sampler(LazySampler), "seek", "replay"),
    "DataLoader, sampler with memory": (with_sampler(SamplerWithMemory), "seek", "replay"),
    "stream with a shuffle buffer": (plain(ShuffleBuffer), "replay", "replay"),
    "stream with state_dict": (plain(ResetsItself), "delegate", "delegate"),
    "stream with state_dict, persistent": (persistent_stream, "delegate", "delegate"),
    "loader with state_dict": (lambda files, workers: LoadsOnce(), "delegate", None),
    "StreamingDataset": (lambda files, workers: mosaic(files / "shards", workers), "delegate", "delegate"),
    "LitData": (lambda files, workers: lit(files / "chunks", workers), "delegate", "delegate"),
    "LitData, combined": (lit_combined, "replay", "replay"),
    "torchdata, weighted": (weighted, "replay", "replay"),
    "torchdata, map": (torchdata(numbered, shuffle=True), "delegate", "delegate"),
    "torchdata, stream": (torchdata(ResetsItself), "delegate", "delegate"),
    "torchdata, datasets stream": (torchdata(hub_stream, collate_fn=collate_rows), "delegate", "delegate"),
    "datasets, map": (plain(table, shuffle=True, collate_fn=collate_rows), "seek", "replay"),
    "datasets, stream": (plain(hub_stream, collate_fn=collate_rows), "delegate", "delegate"),
    "datasets, filtered stream": (torchdata(filtered_hub_stream, collate_fn=collate_rows), "replay", "replay"),
    "datasets, shuffled stream": (
        plain(lambda: hub_stream().shuffle(seed=1, buffer_size=6), collate_fn=collate_rows),
        "replay",
        "replay",
    ),
}
