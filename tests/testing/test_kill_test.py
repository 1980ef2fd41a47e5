"""The harness has to fail when a resume is wrong."""

import multiprocessing
import os
import shutil
import signal
import time

import pytest
import torch
from composer.core import Callback

from composer_ft.testing import Kill, KillTest
from composer_ft.testing.harness.job import Job
from tests import parts


def script(folder, probe, *callbacks, **options):
    parts.trainer(folder, probe, *callbacks, **options).fit(train_dataloader=parts.loader(), duration="1ep")


class Forgetful(Callback):
    """Acts on its fourth batch, but keeps the count out of its state_dict."""

    def __init__(self, act):
        self.act, self.seen = act, 0

    def batch_start(self, state, logger):
        self.seen += 1
        if self.seen == 4:
            self.act(state)


def starts_over(folder, probe):
    shutil.rmtree(folder, ignore_errors=True)
    script(folder, probe)


def overtrains(folder, probe):
    parts.trainer(folder, probe, kind="plain").fit(train_dataloader=parts.loader(), duration="5ba")


def forgets(act):
    return lambda folder, probe: script(folder, probe, Forgetful(act))


@pytest.mark.parametrize(
    ("faulty", "finding"),
    [
        (starts_over, "began at step 0, although 2 steps were saved"),
        (overtrains, "steps differ .*7 instead of 5"),
        (forgets(lambda state: state.optimizers[0].param_groups[0].update(lr=0.5)), "rates differ .* index 3"),
        (forgets(lambda state: state.batch[0].add_(1)), "samples differ .* index 4|weights differ"),
        (forgets(lambda state: torch.rand(1)), "weights differ .*module.0.weight"),
        (lambda folder, probe: script(None, probe), "saved no checkpoint"),
        (lambda folder, probe: script(folder, Callback()), "among the callbacks"),
        (lambda folder, probe: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_fault_is_named(tmp_path, faulty, finding):
    with pytest.raises(AssertionError, match=finding):
        KillTest(faulty, tmp_path).check(Kill("batch_end", 3))


def test_a_kill_that_never_comes_fails(tmp_path):
    with pytest.raises(AssertionError, match="ended before it came to"):
        KillTest(script, tmp_path).check(Kill("batch_end", 6))
    with pytest.raises(ValueError, match="event's name"):
        Kill("BATCH_END")


def test_a_script_that_hangs_is_ended(tmp_path):
    with pytest.raises(AssertionError, match="did not end within"):
        KillTest(lambda folder, probe: time.sleep(600), tmp_path, timeout=0.5).check()


@pytest.mark.parametrize("delay", [0, 0.3])
def test_a_kill_in_a_write_leaves_a_torn_file(tmp_path, monkeypatch, delay):
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda *args, **kwargs: time.sleep(delay) or save(*args, **kwargs))

    def sizes_at_start(folder, probe):
        sizes = [path.stat().st_size for path in parts.payloads(folder)]
        script(folder, probe)
        return sizes

    assert KillTest(sizes_at_start, tmp_path, compare=["weights"]).check(Kill("write")).returned == [200]


def test_a_sweep_counts_its_failures(tmp_path):
    with pytest.raises(AssertionError, match="1 of 2 points failed"):
        KillTest(starts_over, tmp_path).sweep([Kill("batch_end", 1), Kill("batch_end", 3)])


@pytest.mark.parametrize("options", [{"ranks": 0}, {"ranks": -1}, {"ranks": 1.5}, {"timeout": 0}])
def test_bad_arguments_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KillTest(script, tmp_path, **options)


def test_a_kill_of_a_rank_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(ValueError, match="ranks=1"):
        KillTest(script, tmp_path).check(Kill("batch_end", rank=1))


@pytest.mark.parametrize("forks", [0, 1])
def test_a_failed_fork_ends_the_ranks_and_spares_the_caller(forks):
    def caller():
        os.setsid()  # So that a fault reaches no other process.
        fork = os.fork
        left = iter(range(forks))

        def failing_fork():
            if next(left, None) is None:
                raise BlockingIOError
            return fork()

        os.fork = failing_fork
        job = Job(lambda rank: time.sleep(20), 2, None, None)
        with pytest.raises(BlockingIOError):
            job.__enter__()
        assert [process.exitcode for process in job.processes] == [-signal.SIGKILL] * forks
        job.__exit__()

    process = multiprocessing.get_context("fork").Process(target=caller)
    process.start()
    process.join()
    assert process.exitcode == 0
