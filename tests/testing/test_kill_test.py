"""The harness has to fail when a resume is wrong."""

import shutil
import time

import pytest
import torch
from composer.core import Callback

from composer_ft.testing import Kill, KillTest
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


def test_a_kill_in_a_write_leaves_a_torn_file(tmp_path):
    def sizes_at_start(folder, probe):
        sizes = [path.stat().st_size for path in parts.payloads(folder)]
        script(folder, probe)
        return sizes

    assert KillTest(sizes_at_start, tmp_path, compare=["weights"]).check(Kill("write")).returned == [200]


def test_a_sweep_counts_its_failures(tmp_path):
    with pytest.raises(AssertionError, match="1 of 2 points failed"):
        KillTest(starts_over, tmp_path).sweep([Kill("batch_end", 1), Kill("batch_end", 3)])
