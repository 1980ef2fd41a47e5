"""Samplers, datasets and transforms come back with the state that they keep in attributes."""

import contextlib
import functools
import gc
import io
import itertools
import random
import weakref
from collections import deque

import albumentations
import numpy as np
import pytest
import requests
import torch
from composer.core import Callback, DataSpec
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, WeightedRandomSampler, default_collate

from composer_ft import ResumeWarning
from composer_ft.data import ResumableLoader
from composer_ft.testing import Kill
from tests import parts
from tests.objects.scenarios import KILLS, assert_exact, at_batch, fit, on
from tests.parts import Log, Numbered

ALSO_AT_AN_EPOCHS_END = (*KILLS, Kill("batch_end", 5), Kill("batch_end", 8))


class Buckets(Sampler):
    def __init__(self):
        self.buckets = {"wide": list(range(12)), "tall": np.arange(12, 20)}

    def __len__(self):
        return 5

    def __iter__(self):
        for bucket in self.buckets.values():
            np.random.shuffle(bucket)
            yield from (list(bucket[start : start + 4]) for start in range(0, len(bucket), 4))


class Queue:
    __slots__ = ("left", "rounds")

    def __init__(self):
        self.left = deque()
        self.rounds = 0


class CarriesOver(Sampler):
    """What one epoch leaves of a shuffle is the start of the next."""

    def __init__(self):
        self.queues = [{"all": Queue()}]

    def __len__(self):
        return 5

    def __iter__(self):
        queue = self.queues[0]["all"]
        for _ in range(5):
            if len(queue.left) < 4:
                queue.rounds += 1
                queue.left = deque([*queue.left, *random.Random(queue.rounds).sample(range(20), 13)])
            left = queue.left
            yield [left.popleft() for _ in range(4)]


class Transformed(Numbered):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        return self.transform(features), label


class Shift:
    def __init__(self, amount):
        self.amount = amount
        self.noise = np.random.default_rng(0)

    def __call__(self, features):
        return features + self.amount * self.noise.random()


class Lazy(Dataset):
    rows = None

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if self.rows is None:
            self.rows = torch.randn(20, parts.FEATURES)
        return self.rows[index], index % parts.CLASSES


class Reshuffles(IterableDataset):
    def __init__(self):
        self.order = list(range(20))

    def __iter__(self):
        random.shuffle(self.order)
        return map(Numbered().__getitem__, self.order)


def buckets(fit, workers):
    fit(data=DataLoader(Numbered(), batch_sampler=Buckets(), num_workers=workers), device_train_microbatch_size=4)


def leftovers(fit, workers):
    fit(data=DataLoader(Numbered(), batch_sampler=CarriesOver(), num_workers=workers), device_train_microbatch_size=4)


def moved_weights(fit, workers):
    sampler = WeightedRandomSampler(torch.ones(20), 20)
    moves = on("batch_end", lambda state: sampler.weights[int(state.timestamp.batch)].mul_(5))
    fit(moves, data=DataLoader(Numbered(), 4, sampler=sampler, num_workers=workers))


def nested_albumentations(fit, workers):
    noise = albumentations.OneOf([albumentations.GaussNoise(p=1), albumentations.MultiplicativeNoise(p=1)], p=1)
    compose = albumentations.Compose([albumentations.Sequential([albumentations.OneOf([noise], p=1)], p=1)], seed=1)
    transform = lambda features: torch.from_numpy(compose(image=features.numpy().reshape(2, 2) / 5)["image"]).ravel()  # noqa: E731
    fit(data=DataLoader(Transformed(transform), 4, shuffle=True, num_workers=workers))


def moved_setting(fit, workers):
    data = Transformed(Shift(1))
    moves = on("batch_end", lambda state: setattr(data.transform, "amount", data.transform.amount * 1.5))
    fit(moves, data=DataLoader(data, 4, num_workers=workers))


def moved_setting_in_a_resumable_loader(fit, workers):
    data = Transformed(torch.nn.Dropout(0.1))
    moves = on("batch_end", lambda state: setattr(data.transform, "p", data.transform.p + 0.04))
    fit(moves, data=ResumableLoader(data, 4, num_workers=workers))


def new_transform(fit, workers):
    data = Transformed(Shift(1))
    fit(at_batch(2, lambda state: setattr(data, "transform", Shift(3))), data=DataLoader(data, 4, num_workers=workers))


def transform_from_a_callback(fit, workers):
    class Switch(Callback):
        def __init__(self):
            self.later = [Shift(2), lambda features: features * 2]

        def batch_end(self, state, logger):
            data.transform = self.later[int(state.timestamp.batch) % 3 == 2]

    data = Transformed(Shift(1))
    fit(Switch(), data=DataLoader(data, 4, num_workers=workers))


def lazy_data(fit, workers):
    held_out = DataLoader(Lazy(), 10, num_workers=workers)
    fit(data=DataLoader(Lazy(), 4, shuffle=True, num_workers=workers), eval_dataloader=held_out, eval_interval="2ba")


def stream(fit, workers):
    fit(data=DataLoader(Reshuffles(), 4, num_workers=workers))


SCENARIOS = [
    *(buckets, leftovers, moved_weights, nested_albumentations, moved_setting, moved_setting_in_a_resumable_loader),
    *(new_transform, transform_from_a_callback, lazy_data, stream),
]


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.quick), 1])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_data_resumes_exactly(tmp_path, scenario, workers):
    def longer(fit):
        scenario(lambda *callbacks, **options: fit(*callbacks, duration="19ba", **options), workers)

    assert_exact(longer, tmp_path, ALSO_AT_AN_EPOCHS_END)


def test_what_reading_opens_or_counts_belongs_to_the_process(tmp_path):
    class Opens(Numbered):
        is_open = False
        reads = 0

        def __getitem__(self, index):
            if not self.is_open:
                self.is_open = True
                self.file = (tmp_path / "rows").open("a")
            self.reads += 1
            self.file.write("")
            features, label = super().__getitem__(index)
            return features * self.scale, label

    def scenario(fit):
        data = Opens()
        data.scale = 1.0
        fit(at_batch(2, lambda state: setattr(data, "scale", 0.5)), data=DataLoader(data, 4))

    assert_exact(scenario, tmp_path)


def test_the_objects_of_other_libraries_are_not_saved(folder):
    data = Numbered()
    data.session = requests.Session()
    fit(folder, at_batch(1, lambda state: setattr(data.session, "auth", ("me", "secret"))), data=DataLoader(data, 4))
    assert not any(b"secret" in content for content in parts.files_in(folder).values())


def test_the_data_of_a_finished_fit_is_freed(folder):
    trainer = parts.trainer(folder, Log())
    rows = []
    for first in (0, 100, 200):
        data = Numbered(first=first)
        data.notes = [Shift(0)]
        rows.append(weakref.ref(data.notes[0]))
        trainer.fit(train_dataloader=DataLoader(data, 4), duration="1ep")
    gc.collect()
    assert [row() is None for row in rows] == [True, True, False]


def test_an_iterator_in_an_attribute_is_declared(folder):
    class Endless(Buckets):
        def __init__(self):
            self.indices = itertools.cycle(range(18))

        def __iter__(self):
            return (list(itertools.islice(self.indices, 4)) for _ in range(5))

    with pytest.warns(ResumeWarning, match=r"position of the iterator in Endless\.indices cannot be saved"):
        fit(folder, Log(), data=DataLoader(Numbered(), batch_sampler=Endless()), device_train_microbatch_size=4)


@pytest.mark.filterwarnings("ignore:.*the state_dict of Stateful is not saved")
def test_a_sampler_whose_state_dict_no_loader_uses_resumes_through_its_attributes(tmp_path):
    class Stateful(CarriesOver):
        def state_dict(self):
            raise NotImplementedError

    data = lambda: DataLoader(Numbered(), batch_sampler=Stateful())  # noqa: E731
    assert_exact(lambda fit: fit(data=data(), device_train_microbatch_size=4) and None, tmp_path)


class Scales:
    """Has a state_dict that nothing asks for."""

    def __init__(self, inner=lambda batch: batch):
        self.inner = inner
        self.count = 0
        self.generator = np.random.default_rng(0)

    def __call__(self, batch):
        self.count += 1
        inputs, *rest = self.inner(batch)
        return inputs * (self.generator.random() + self.count / 9), *rest

    def state_dict(self):
        raise NotImplementedError


def transforms_in_a_data_spec(fit):
    fit(data=DataSpec(parts.loader(), batch_transforms=Scales(), microbatch_transforms=Scales()))


def collate_function_with_a_state_dict(fit):
    fit(data=parts.loader(collate_fn=Scales(default_collate)))


def new_collate_function_in_a_resumable_loader(fit):
    class Doubles:
        def __call__(self, samples):
            inputs, labels = default_collate(samples)
            return inputs * 2, labels

    loader = ResumableLoader(Numbered(), 4)
    fit(on("epoch_end", lambda state: setattr(loader, "collate_fn", Doubles())), data=loader)


def rows_that_are_relabelled_in_place(fit):
    class Rows(Dataset):
        def __init__(self):
            self.rows = [{"x": torch.full((4,), row / 99), "y": 0} for row in range(100)]

        def __len__(self):
            return 20

        def __getitem__(self, index):
            inputs, _ = Numbered()[index]
            return inputs + self.rows[index]["x"].sum(), self.rows[index]["y"]

    def relabel(state):
        chosen[0]["y"] = 1 - chosen[0]["y"]
        chosen[2]["x"].add_(1)
        dataset.rows[:20] = dataset.rows[1:20] + dataset.rows[:1]

    dataset = Rows()
    chosen = dataset.rows[7:10]
    fit(on("batch_end", relabel), data=DataLoader(dataset, 4))
    return dataset.rows[:20]


def attribute_of_a_loader(fit):
    class Scaled(DataLoader):
        scale = 1.0

        def __iter__(self):
            return ((inputs * self.scale, labels) for inputs, labels in super().__iter__())

    loader = Scaled(Numbered(), 4)
    fit(on("epoch_end", lambda state: setattr(loader, "scale", loader.scale / 2)), data=loader)


def stream_that_is_its_own_iterator(fit):
    class Rounds(IterableDataset):
        epoch = 0

        def __iter__(self):
            self.epoch += 1
            self.left = np.random.default_rng(self.epoch).permutation(20).tolist()
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return Numbered()[self.left.pop()]

    fit(data=DataLoader(Rounds(), 4))


def flag_for_a_file_in_a_helper(fit):
    class Reader:
        file = None

    class Opens(IterableDataset):
        def __init__(self):
            self.reader = Reader()
            self.is_open = False

        def __iter__(self):
            if not self.is_open:
                self.reader.file = io.BytesIO(bytes(range(20)))
                self.is_open = True
            return (Numbered()[index] for index in self.reader.file.getvalue())

    fit(data=DataLoader(Opens(), 4))


@pytest.mark.parametrize(
    "scenario",
    [
        transforms_in_a_data_spec,
        collate_function_with_a_state_dict,
        new_collate_function_in_a_resumable_loader,
        rows_that_are_relabelled_in_place,
        attribute_of_a_loader,
        stream_that_is_its_own_iterator,
        flag_for_a_file_in_a_helper,
    ],
)
def test_state_in_other_places_of_the_data_comes_back(tmp_path, scenario):
    assert_exact(scenario, tmp_path)


def test_a_restart_names_the_state_that_an_edit_has_moved(folder, caplog):
    def script(wrap, log):
        fit(folder, log, data=parts.loader(collate_fn=wrap(Scales(default_collate))))

    parts.crash(script, lambda collate: collate, after=4)
    with contextlib.suppress(ResumeWarning):
        script(functools.partial, Log())
    assert "saved state is left out: loader.collate_fn.generator" in caplog.text
