"""Loaders that can only be resumed by reading their epoch again."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from composer_ft import ResumeWarning, SetupChangedError
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.parts import Log, crash


class ShuffleBuffer(IterableDataset):
    def __init__(self, first=0):
        self._samples = parts.Numbered(20, first)

    def __iter__(self):
        buffer, worker = [], torch.utils.data.get_worker_info()
        for index in range(20)[worker.id :: worker.num_workers] if worker else range(20):
            buffer.append(self._samples[index])
            if len(buffer) > 5:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


class LazySampler(Sampler):
    def __len__(self):
        return 20

    def __iter__(self):
        left = list(range(20))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class OwnGenerator(parts.Numbered):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        return features + torch.tensor([0, self.rng.random(), 0, 0], dtype=torch.float32), label


LOADERS = {
    "augmented": lambda workers: parts.loader(augment=True, num_workers=workers),
    "own loader generator": lambda workers: parts.loader(
        generator=torch.Generator().manual_seed(1), num_workers=workers
    ),
    "own dataset generator": lambda workers: DataLoader(OwnGenerator(), 4, shuffle=True, num_workers=workers),
    "lazy sampler": lambda workers: DataLoader(
        parts.Numbered(augment=True), 4, sampler=LazySampler(), num_workers=workers
    ),
    "shuffle buffer": lambda workers: DataLoader(ShuffleBuffer(), 4, num_workers=workers),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", LOADERS)
def test_a_shuffled_loader_killed_in_later_epochs_keeps_the_reference_order(tmp_path, source, workers):
    def script(folder, probe):
        trainer = parts.trainer(folder, probe, save_interval="1ba")
        trainer.fit(train_dataloader=LOADERS[source](workers), duration="17ba")

    KillTest(script, tmp_path).check(
        Kill("batch_end", 8), Kill("batch_end", 2), Kill("epoch_start"), Kill("batch_end", 4)
    )


def test_persistent_workers_keep_the_order_and_declare_the_rest(tmp_path):
    def script(folder, probe):
        persistent = {"num_workers": 1, "persistent_workers": True}
        trainer = parts.trainer(folder, probe, eval_dataloader=parts.loader(4, **persistent), eval_interval="3ba")
        with pytest.warns(ResumeWarning, match="persistent_workers=False"):
            trainer.fit(train_dataloader=parts.loader(**persistent), duration="3ep")

    KillTest(script, tmp_path).check(Kill("batch_end", 8))


def stream(folder, log, first=0, **options):
    parts.trainer(folder, log, **options).fit(train_dataloader=DataLoader(ShuffleBuffer(first), 4), duration="5ba")


@pytest.mark.filterwarnings("ignore:.*change the bits")
@pytest.mark.parametrize("key", ["data", "order"])
def test_a_stream_that_changed_is_found_out_by_its_first_batch(folder, key):
    crash(stream, folder, after=3)
    log = Log()
    with pytest.raises(SetupChangedError, match="not the one that was trained on"):
        stream(folder, log, first=100)
    with pytest.warns(ResumeWarning, match="As allowed"):
        stream(folder, log, first=100, allow_changes=[key])
    assert len(log.steps) == 3
    assert (119 in log.samples) == (key == "order")
