"""The last save does not queue, is shared out over threads and ranks, and is known to fit the notice or not."""

import os
import signal
import time
import zipfile
from functools import partial
from pathlib import Path

import composer
import pytest
import torch
from composer.core import Callback
from composer.utils import dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from composer_ft import Preempted, ResumeWarning
from composer_ft.callbacks import Preemption
from composer_ft.checkpoint import layout, per_rank
from composer_ft.checkpoint.async_writer import AsyncWriter
from composer_ft.checkpoint.save_timer import SaveTimer
from composer_ft.data import ResumableLoader
from composer_ft.preemption import stop_time
from composer_ft.storage import commit, local
from composer_ft.storage.local import LocalBackend
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum import files
from tests.ranks import on_ranks


def train(folder, *callbacks, steps=5, net=parts.large_model, **options):
    trainer = parts.trainer(folder, *callbacks, net=net(), lr=0.001, **{"save_interval": "100ba"} | options)
    trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 6), duration=f"{steps}ba")
    return trainer


def stop(folder, *callbacks, at=3, **options):
    with pytest.raises(Preempted):
        train(folder, *callbacks, parts.Sends(signal.SIGTERM, "batch_end", at), **options)


def bytes_written_by(function, monkeypatch):
    def counted(descriptor, *given):
        size = pwrite(descriptor, *given)
        sizes.append(size if Path(f"/proc/self/fd/{descriptor}").readlink().suffix == ".pt" else 0)
        return size

    sizes, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", counted)
    function()
    return sum(sizes)


def test_three_ranks_each_write_a_third_of_the_one_file_that_composer_loads(tmp_path, monkeypatch):
    def script():
        size = bytes_written_by(lambda: stop(tmp_path / "run"), monkeypatch)
        return size, parts.weights(train(tmp_path / "reference", steps=3))

    sizes, weights = zip(*on_ranks(3, script), strict=True)
    (path,) = parts.payloads(tmp_path / "run")
    assert sum(sizes) == path.stat().st_size
    assert max(sizes) < 0.45 * sum(sizes)
    assert zipfile.ZipFile(path).testzip() is None
    loaded = composer.Trainer(model=parts.large_model(), load_path=str(path), load_weights_only=True)
    parts.assert_same(parts.weights(loaded), weights[0])


class OwnBuffer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(2**20))

    def forward(self, inputs):
        self.seen += inputs.detach().sum()
        return inputs


def with_state_of_each_rank():
    net = parts.large_model()
    net.module.insert(0, OwnBuffer())
    return {"net": lambda: net, "optimizer": partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)}


@pytest.mark.parametrize(("ranks", "options"), [(1, dict), (2, with_state_of_each_rank), (2, parts.fsdp2)])
def test_a_stop_that_is_written_in_parallel_resumes_exactly(tmp_path, ranks, options):
    def script(folder, probe):
        train(folder, probe, **{"net": partial(parts.large_model, 12)} | options())

    KillTest(script, tmp_path, ranks=ranks).check(Kill("batch_end", 2, signal.SIGTERM))


def test_a_file_without_the_zips_checksums_resumes_and_can_be_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_MOST_BYTES_WITH_CRCS", 0)
    stop(tmp_path / "run")
    (path,) = parts.payloads(tmp_path / "run")
    assert not any(record.CRC for record in zipfile.ZipFile(path).infolist())
    assert torch.serialization.get_crc32_options()
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / path.name).write_bytes(path.read_bytes())
    reader = parts.trainer(tmp_path / "copy", net=parts.large_model())
    reader.load_latest()
    assert reader.state.timestamp.batch == 3
    parts.assert_same(parts.weights(train(tmp_path / "run")), parts.weights(train(tmp_path / "reference")))


def test_a_mounted_bucket_gets_the_file_from_rank_zero_in_order(folder, monkeypatch):
    monkeypatch.setattr(local, "_is_fuse", lambda file: True)
    assert on_ranks(2, lambda: bytes_written_by(lambda: stop(folder), monkeypatch)) == [0, 0]
    assert files.command("verify", folder).exit_code == 0


def test_a_rank_whose_share_fails_leaves_no_checkpoint(folder, monkeypatch):
    def refuse(*given):
        raise PermissionError(13, "Permission denied")

    def script():
        if dist.get_global_rank():
            monkeypatch.setattr(LocalBackend, "write_ranges", refuse)
        with pytest.raises(Exception, match=r"failed on rank 1.*Permission denied"):
            train(folder, parts.Sends(signal.SIGTERM, "batch_end", 3))

    on_ranks(2, script)
    assert parts.saved_steps(folder) == []


def mostly_zeros():
    net = parts.model()
    net.module.register_buffer("sparse", torch.zeros(2**21).index_fill_(0, torch.tensor([700_001]), 1))
    return net


@pytest.mark.parametrize("net", [parts.large_model, mostly_zeros])
def test_rank_zero_writes_a_share_that_has_not_arrived(folder, monkeypatch, net):
    def script():
        if dist.get_global_rank():  # Its mount is another folder.
            write = LocalBackend.write_ranges
            monkeypatch.setattr(LocalBackend, "write_ranges", lambda _, *given: write(elsewhere, *given))
        stop(folder, net=net)

    elsewhere = LocalBackend(folder.parent / "elsewhere")
    on_ranks(2, script)
    assert files.command("verify", folder).exit_code == 0


class OneValueDiffers(Callback):
    """Far from the samples that rank 0 reads back, so that only the checksums show it."""

    def batch_end(self, state, logger):
        max(state.model.buffers(), key=torch.numel)[300_000] = dist.get_global_rank()


@pytest.mark.parametrize(
    ("callbacks", "net"),
    [([], lambda: with_state_of_each_rank()["net"]()), ([OneValueDiffers()], mostly_zeros)],
    ids=["all values", "one value"],
)
def test_rank_zero_writes_what_another_rank_has_wrongly_taken_for_equal(folder, monkeypatch, callbacks, net):
    monkeypatch.setattr(per_rank, "differences", lambda *given: [])
    on_ranks(2, lambda: stop(folder, *callbacks, net=net))
    assert files.command("verify", folder).exit_code == 0


@pytest.fixture
def slow_first_save(monkeypatch):
    """Checkpoint 1 is written only once it is cancelled, or after a second."""
    write = commit.Commit._write  # noqa: SLF001
    waited = []

    def slowly(self, *given):
        for _ in range(0 if waited else 100):
            time.sleep(0.01)
            try:
                self.future.raise_if_cancelled()
            finally:
                waited.append(True)
        return write(self, *given)

    monkeypatch.setattr(AsyncWriter, "thins_saves", True)
    monkeypatch.setattr(commit.Commit, "_write", slowly)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"save_interval": "2ba"}, [3]),
        ({"keep_every": "2ba"}, [2, 3]),
        ({"save_interval": "2ba", "save_num_checkpoints_to_keep": -1}, [2, 3]),
    ],
)
def test_a_stop_gives_up_the_running_save_unless_that_is_to_be_kept(folder, slow_first_save, ranks, options, saved):
    on_ranks(ranks, lambda: stop(folder, net=parts.model, **{"save_num_checkpoints_to_keep": 5} | options))
    assert parts.saved_steps(folder) == saved


def test_a_stop_that_cannot_fit_is_pointed_out_once_and_again_at_a_restart(folder, slow_first_save):
    def warnings_until(step):
        with pytest.warns(ResumeWarning) as caught, pytest.raises(parts.Crash):
            train(folder, Preemption(notice=1e-4), parts.Log(step), net=parts.model, save_interval="1ba", steps=20)
        return [str(warning.message) for warning in caught if warning.category is ResumeWarning]

    AsyncWriter.thins_saves = False
    (message,) = warnings_until(4)
    assert "With a notice of 0.0001 s, a preemption can lose" in message
    assert len(warnings_until(1)) == 1


def test_a_large_state_is_saved_after_the_first_step_to_time_it(folder, monkeypatch):
    monkeypatch.setattr(stop_time, "_ASSUMED_BYTES_A_SECOND", 1)
    with pytest.raises(parts.Crash):
        train(folder, parts.Log(3), net=parts.model)
    train(folder, net=parts.model)
    assert parts.saved_steps(folder) == [1, 5]


def test_the_first_guess_goes_by_this_ranks_shards(folder, monkeypatch):
    """The time limit leaves room for two saves of half of the state, and not of all."""
    size = 3 * sum(parameter.nbytes for parameter in parts.large_model().parameters())
    monkeypatch.setattr(stop_time, "_ASSUMED_BYTES_A_SECOND", size / 600)

    def script():
        trainer = train(folder, Preemption(time_limit=1000, notice=1000), **parts.fsdp2())
        return int(trainer.state.timestamp.batch)

    assert on_ranks(2, script) == [5, 5]


def test_auto_counts_stops_as_kills_once_they_do_not_fit():
    timer = SaveTimer(None, clock=lambda: 0.0)
    timer.learn(seconds=36_000, failures=0, save_cost=1.0, stops=15)
    before = timer.interval
    timer.note_notice(is_too_short=True)
    assert timer.interval == pytest.approx(before / 4, rel=0.01)


def test_one_slow_save_does_not_count_once_a_quick_one_has_come():
    times = stop_time.StopTime(notice=30)
    times.note_saves(100, 100)
    assert times.is_too_slow
    times.note_saves(5, 5)
    assert not times.is_too_slow
    assert not times.has_time_for_two_saves
