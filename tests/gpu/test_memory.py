"""What saves and restarts take of the device's memory and the host's."""

import os
import signal
from unittest import mock

import pytest
import torch
from composer.core import Callback

from composer_ft import Preempted, ResumeWarning
from composer_ft.checkpoint import broadcast
from composer_ft.objects.tensors import tensors_in
from composer_ft.testing import Kill
from tests import parts, simulated_cuda
from tests.gpu.parts import STRATEGIES, check, data, in_a_fork, needs_gpus, on_gpu, on_gpus

pytestmark = pytest.mark.gpu


def train(folder, *callbacks, **options):
    trainer = on_gpu(folder, *callbacks, net=parts.large_model(12), **options)
    trainer.fit(train_dataloader=data(), duration="5ba")


class Peaks(Callback):
    def __init__(self):
        self.between_steps, self.in_steps = [], []

    def batch_start(self, state, logger):
        self.between_steps.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    def batch_end(self, state, logger):
        self.in_steps.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()


@needs_gpus(2)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp1"])
def test_neither_a_save_nor_a_resume_takes_more_of_the_device_than_a_step(folder, strategy):
    def peaks(steps):
        parts.crash(train, folder, found := Peaks(), after=steps, **STRATEGIES[strategy]())
        return max(found.between_steps), max(found.in_steps)

    first, second = on_gpus(2, lambda: peaks(3)), on_gpus(2, lambda: peaks(1))
    for (save, step), (resume, step_after) in zip(first, second, strict=True):
        assert max(save, resume, step_after) <= 1.01 * step


@needs_gpus(2)
def test_a_ddp_restart_holds_the_checkpoint_in_the_host_memory_of_rank_zero_alone(folder):
    def on_the_host():
        def measure(*given):
            snapshot = send(*given)
            sizes.append(sum(tensor.nbytes for _, tensor in tensors_in(snapshot.payload) if tensor.is_cpu))
            return snapshot

        sizes, send = [], broadcast.from_rank_zero
        with mock.patch.object(broadcast, "from_rank_zero", measure):
            train(folder)
        return sizes[0]

    on_gpus(2, lambda: parts.crash(train, folder, after=3) and None)
    first, second = on_gpus(2, on_the_host)
    assert second < first / 100


def test_a_stop_reuses_the_pinned_memory(folder):
    def script():
        pinning = mock.Mock(wraps=torch.cuda.cudart())
        with mock.patch("torch.cuda.cudart", lambda: pinning), pytest.raises(Preempted):
            train(folder, parts.Sends(signal.SIGTERM, "batch_end", 3))
        devices = set()
        torch.load(parts.payloads(folder)[-1], lambda data, place: devices.add(place) or data, weights_only=False)
        return pinning.cudaHostRegister.call_count, devices

    assert in_a_fork(script) == (1, {"cpu"})
    assert parts.saved_steps(folder) == [2, 3]


@needs_gpus(2)
def test_a_stop_that_the_ranks_share_resumes_exactly(tmp_path):
    check(train, tmp_path, Kill("batch_end", 3, signal.SIGTERM), ranks=2)


@pytest.mark.skipif(not simulated_cuda.IS_ACTIVE, reason="only the stand-in can be told to refuse pinning")
def test_training_waits_for_its_saves_where_pinning_fails(folder):
    def script():
        os.environ["SIMULATED_NO_PINNING"] = "1"
        with pytest.warns(ResumeWarning, match="waits for each save"):
            train(folder)

    in_a_fork(script)
    assert parts.saved_steps(folder) == [2, 4, 5]
