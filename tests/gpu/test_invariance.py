"""On GPUs too, the bits do not depend on the number of ranks, and a survivor saves."""

import signal

import pytest

from composer_ft.testing.harness.job import Job
from tests import language, parts
from tests.gpu.parts import TIMEOUT, needs_gpus, on_gpus
from tests.survivors.test_losses import NEVER, Fault

pytestmark = [pytest.mark.gpu, needs_gpus(2)]


@pytest.mark.parametrize("precision", ["amp_bf16", pytest.param("amp_fp16", marks=pytest.mark.slow)])
def test_a_run_that_loses_rank_zero_ends_on_the_bits_of_one_rank(folder, precision):
    def train(folder, fault):
        return language.train(folder, fault, device="gpu", precision=precision, deterministic_mode=True, **NEVER)

    with Job(lambda rank: train(folder, Fault(0, "after_backward", 4)), 2, None, None) as job:
        assert job.wait(TIMEOUT) == [-signal.SIGKILL, 75]
    assert parts.saved_steps(folder) == [4]
    parts.assert_same(*on_gpus(1, lambda: [train(folder, Fault()), train(None, Fault())])[0])
