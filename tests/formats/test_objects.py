"""What run folders hold of other people's objects keeps coming back.

``format-N-objects-R/`` is ``script`` on R ranks, stopped at the end of its eighth step. Never regenerate one: add a
folder for each new format, with ``python -m tests.formats.test_objects``. The script must stay as it is too.
"""

import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from composer.core import Callback
from composer.models import ComposerClassifier
from composer.utils import dist
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, Sampler

from composer_ft import Trainer
from composer_ft.composer_adapter.state import payload
from composer_ft.storage.manifest import FORMAT_VERSION
from tests.ranks import exit_codes, on_ranks

HERE = Path(__file__).parent


class Rows(Dataset):
    def __init__(self):
        self.noise = np.random.default_rng(dist.get_global_rank())

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, self.noise.integers(9)]) / 8, index % 2


class Reshuffles(Sampler):
    def __init__(self):
        self.order, self.shuffler = list(range(10)), random.Random(dist.get_global_rank())

    def __len__(self):
        return 5

    def __iter__(self):
        self.shuffler.shuffle(self.order)
        return (self.order[start : start + 2] for start in range(0, 10, 2))


class Counting(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.steps = inner, 0

    def step(self, closure=None):
        self.steps += 1
        return self.inner.step(closure)


class History(Callback):
    def __init__(self, layers, version, stop_at):
        self.layers, self.version, self.stop_at, self.steps = layers, version, stop_at, []

    def batch_end(self, state, logger):
        self.layers[1].p /= 2
        if self.version > 2:  # What older formats could not hold.
            own = state.optimizers[0].state[self.layers[0].bias]
            own["seen"] = own.get("seen", torch.zeros(1, dtype=torch.float64)) + dist.get_global_rank()
            if state.timestamp.batch == 1:
                prune.custom_from_mask(self.layers[0], "weight", torch.eye(2))
        self.steps.append((state.batch[0].tolist(), self.layers[1].p, state.optimizers[0].steps))
        if state.timestamp.batch == self.stop_at:
            raise SystemExit


def script(folder, version, stop_at=None):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(0.5))
    optimizer = Counting(torch.optim.Adam(layers.parameters(), lr=0.01))
    rows = Rows()
    is_alone = dist.get_world_size() == 1
    loader = (
        DataLoader(rows, batch_sampler=Reshuffles()) if is_alone else DataLoader(rows, sampler=dist.get_sampler(rows))
    )
    history = History(layers, version, stop_at)
    Trainer(
        model=ComposerClassifier(layers, num_classes=2),
        optimizers=optimizer,
        callbacks=[history],
        run_name="pinned",
        seed=3,
        save_folder=folder,
        save_interval="7ba",
        save_latest_filename=None,
        autoresume=True,
        progress_bar=False,
    ).fit(
        train_dataloader=loader,
        duration="3ep",
        device_train_microbatch_size=2,
    )
    return history.steps, layers.state_dict(), list(optimizer.state.values())


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
@pytest.mark.filterwarnings("ignore:.*differ bitwise")
def test_the_objects_in_a_committed_run_folder_resume(tmp_path, version, ranks):
    folder = shutil.copytree(HERE / f"format-{version}-objects-{ranks}", tmp_path / "run")
    for resumed, reference in on_ranks(
        ranks, lambda: [script(place, version) for place in (folder, tmp_path / "whole")]
    ):
        assert resumed[0] == reference[0][7:]
        torch.testing.assert_close(resumed[1:], reference[1:])  # Another processor rounds differently.


def write(ranks):
    written = HERE / f"format-{FORMAT_VERSION}-objects-{ranks}"
    with mock.patch.object(payload, "_MOST_BYTES_TO_GATHER", 0, create=True):  # So that rank 1 has a file.
        exit_codes(ranks, lambda: script(written, FORMAT_VERSION, stop_at=8))
    shutil.rmtree(written / "attempts")  # These two name the machine.
    for path in written.iterdir():
        if path.is_symlink() or path.name == "lock":
            path.unlink()


if __name__ == "__main__":
    write(1)
    write(2)
