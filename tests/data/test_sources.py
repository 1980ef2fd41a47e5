"""Every kind of loader, killed after every step."""

import io
import logging
from itertools import pairwise

import pytest
import torch

from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.data.sources import SOURCES

CASES = [
    (name, workers, tier)
    for name, (_, *tiers) in SOURCES.items()
    for workers, tier in zip((0, 2), tiers, strict=True)
    if tier
]
each_source = pytest.mark.parametrize(
    ("name", "workers", "tier"), CASES, ids=[f"{name}-{workers}" for name, workers, _ in CASES]
)


def script_for(name, workers, files, tier):
    def script(folder, probe):
        torch.manual_seed(0)
        data = SOURCES[name][0](files, workers)
        log = parts.Log()
        said = io.StringIO()
        logging.getLogger("composer_ft").addHandler(logging.StreamHandler(said))
        trainer = parts.trainer(
            folder, probe, log, save_interval=lambda state, event: True, save_num_checkpoints_to_keep=1
        )
        # The second fit goes on in mid-epoch, and the third comes back to the loader after another.
        trainer.fit(train_dataloader=data, duration="8ba")
        trainer.fit(duration="6ba")
        trainer.fit(train_dataloader=parts.loader(4, first=500), duration="1ba")
        trainer.fit(train_dataloader=data, duration="2ba")
        if log.steps[:1] == [0]:
            assert said.getvalue().count(f"is {tier}:") == (4 if tier == "seek" else 3)
            epochs = [0, *(step for step, batch in enumerate(log.in_epoch) if batch == 0 and 0 < step < 14)]
            whole = [sorted(i for batch in log.batches[start:end] for i in batch) for start, end in pairwise(epochs)]
            assert min(map(len, whole)) >= 19
            assert name == "Mixture" or all(len(set(epoch)) == len(epoch) and epoch == whole[0] for epoch in whole)

    return script


LIKE_ANOTHER_WITH_WORKERS = {
    *("LitData", "LitData, combined", "torchdata, weighted", "torchdata, datasets stream", "DataLoader, lazy sampler"),
    *("datasets, map", "datasets, filtered stream", "stream with a shuffle buffer", "DataLoader, sampler with memory"),
}
# The first launch saves the epoch's last batch. The second only ends the epoch, and saves again.
AROUND_AN_EPOCHS_END = Kill("epoch_end"), Kill("epoch_start")


@each_source
def test_killed_within_an_epoch_and_on_either_side_of_its_end(tmp_path, files, name, workers, tier, full_sweep):
    if workers and name in LIKE_ANOTHER_WITH_WORKERS and not full_sweep:
        pytest.skip("takes long; set FULL_SWEEP=1")
    kills = [Kill("batch_start", 3), *AROUND_AN_EPOCHS_END]
    kills += [] if workers else [Kill("batch_start", 8)]  # In a later fit. Workers make each launch slow.
    KillTest(script_for(name, workers, files, tier), tmp_path).check(*kills)


@pytest.mark.slow
@each_source
@pytest.mark.parametrize("kills", [[Kill("batch_start", 2)] * 16, AROUND_AN_EPOCHS_END * 2], ids=["steps", "epochs"])
def test_killed_again_and_again(tmp_path, files, name, workers, tier, kills):
    KillTest(script_for(name, workers, files, tier), tmp_path).check(*kills)


@pytest.mark.slow
@each_source
def test_killed_once_after_each_save(tmp_path, files, name, workers, tier):
    test = KillTest(script_for(name, workers, files, tier), tmp_path)
    # A save for each of 17 steps, and for each epoch that ends within a fit. With 7 batches an epoch, one does.
    assert test.sweep(parts.after_each_save(test)) >= 18


@pytest.mark.parametrize("name", [name for name, (_, tier, _) in SOURCES.items() if tier == "delegate"])
def test_a_loader_that_was_resumed_in_mid_epoch_comes_back_in_the_same_process(tmp_path, files, name):
    KillTest(script_for(name, 0, files, "delegate"), tmp_path).check(Kill("batch_start", 14))
