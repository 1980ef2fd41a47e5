import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from composer_ft.data.identity import describe_data
from composer_ft.ledger.config_diff import compare


class Files:
    def __init__(self, root, names):
        self.paths = [f"{root}/{name}.png" for name in names]
        self.cache = np.random.rand(len(names))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        raise AssertionError("No sample may be read.")


def noise(seed):
    return TensorDataset(torch.randn(500, 9, generator=torch.Generator().manual_seed(seed)))


def changed(one, other):
    return [change.label for change in compare(*(describe_data(DataLoader(rows), None) for rows in (one, other)))]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (noise(0), noise(1)),
        (Subset(noise(0), range(10)), Subset(noise(0), range(10, 20))),
        (ConcatDataset([noise(0), noise(1)]), ConcatDataset([noise(1), noise(0)])),
        ([{"text": "a"}], [{"text": "b"}]),
        (Files("/data", "abc"), Files("/data", "abd")),
    ],
)
def test_other_samples_of_the_same_length_are_told_apart(one, other):
    assert changed(one, other) == ["fingerprint"]


def test_rounding_another_mount_point_or_a_cache_is_the_same_data():
    assert changed(noise(0), TensorDataset(noise(0).tensors[0] * 3 / 3 + 1e-8)) == []
    assert changed(Files("/data", "abc"), Files("/scratch/7", "abc")) == []


def test_a_dataset_that_fills_up_in_training_keeps_its_fingerprint_inside_another():
    class Lazy:
        def __init__(self):
            self.images = [None] * 9

        def __len__(self):
            return 9

    trained = Lazy()
    describe_data(DataLoader(Subset(trained, range(4))), None)
    trained.images[0] = torch.ones(2)
    assert changed(trained, Lazy()) == []
