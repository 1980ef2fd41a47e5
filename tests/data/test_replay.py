"""Loaders that can only be resumed by reading their epoch again."""

import random
import re

import pytest
from composer.core import Callback
from torch.utils.data import DataLoader, Sampler

from composer_ft import ResumeWarning, SetupChangedError
from composer_ft.data import ResumableLoader
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.data.sources import ShuffleBuffer
from tests.parts import Log, crash


def test_persistent_workers_keep_the_order_and_declare_the_rest(tmp_path):
    def script(folder, probe):
        persistent = {"num_workers": 1, "persistent_workers": True}
        trainer = parts.trainer(folder, probe, eval_dataloader=parts.loader(4, **persistent), eval_interval="3ba")
        with pytest.warns(ResumeWarning, match="persistent_workers=False"):
            trainer.fit(train_dataloader=parts.loader(**persistent), duration="3ep")

    KillTest(script, tmp_path).check(Kill("batch_end", 8))


def stream(folder, log, first=0, **options):
    parts.trainer(folder, log, **options).fit(train_dataloader=DataLoader(ShuffleBuffer(first), 4), duration="5ba")


@pytest.mark.filterwarnings("ignore:.*differ bitwise")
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


def test_reading_again_shows_a_bar_that_names_the_faster_way(folder, capsys):
    crash(stream, folder, after=3)
    stream(folder, Log())
    assert re.search(r"Reading the epoch again \(.*ResumableLoader.* 2/2", capsys.readouterr().err)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_that_a_callback_gives_the_sampler_holds_in_mid_epoch(tmp_path, workers):
    class ByEpoch(Sampler):
        epoch = 0

        def __len__(self):
            return 12

        def __iter__(self):
            return iter(random.Random(self.epoch).sample(range(12), 12))

    class SetsEpoch(Callback):
        def epoch_start(self, state, logger):
            state.dataloader.sampler.epoch = int(state.timestamp.epoch)

    def script(folder, probe):
        data = DataLoader(parts.Numbered(12), 4, sampler=ByEpoch(), num_workers=workers)
        parts.trainer(folder, probe, SetsEpoch()).fit(train_dataloader=data, duration="3ep")

    KillTest(script, tmp_path).check(Kill("batch_end", 5), Kill("batch_end", 5))


@pytest.mark.filterwarnings("ignore:.*iterator's randomness")
def test_an_iterator_is_neither_skipped_nor_repeated_across_fits_and_restarts(folder):
    def script(log):
        batches = iter(list(parts.loader(40, shuffle=False)))
        trainer = parts.trainer(folder, log, device_train_microbatch_size=4)
        trainer.fit(train_dataloader=batches, duration="3ba")
        trainer.fit(duration="2ep", train_subset_num_batches=2)

    lost = crash(script, after=5)
    resumed = Log()
    script(resumed)
    assert lost.samples[:16] + resumed.samples == list(range(28))


@pytest.mark.parametrize(
    "empty",
    [
        DataLoader([], 4),
        DataLoader(parts.Numbered(3), 4, drop_last=True),
        ResumableLoader([], 4),
        ResumableLoader(parts.Numbered(3), 4, drop_last=True),
        iter([]),
    ],
)
@pytest.mark.parametrize("duration", ["3ba", "5sp"])
def test_an_empty_loader_is_an_error_and_no_endless_loop(empty, duration):
    with pytest.raises(ValueError, match="gave no batch"):
        parts.trainer(None, device_train_microbatch_size=4).fit(train_dataloader=empty, duration=duration)
