"""Data-parallel training under Composer's launcher. This file is also the script that the ranks run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from composer.core import Callback
from composer.utils import dist, get_free_tcp_port
from torch.utils.data import DataLoader, DistributedSampler

from tests import parts


class Dies(Callback):
    def __init__(self, batch):
        self.batch = batch

    def batch_end(self, state, logger):
        if state.timestamp.batch == self.batch:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, dies_at=-1):
    log = parts.Log()
    trainer = parts.trainer(folder, log, Dies(dies_at))
    for first in (0, 100):
        data = parts.Numbered(24, first, augment=True)
        trainer.fit(train_dataloader=DataLoader(data, 4, sampler=DistributedSampler(data)), duration="2ep")
    return parts.weights(trainer), log.steps, log.batches


def test_two_ranks_resume_with_their_own_random_streams(tmp_path):
    def launch(stage):
        launcher = [Path(sys.executable).with_name("composer"), "-n", "2", "--master_port", str(get_free_tcp_port())]
        command = [*launcher, "--master_addr", "127.0.0.1", "-m", "tests.test_two_ranks", tmp_path, stage]
        return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)

    assert launch("first").returncode != 0
    second = launch("second")
    assert second.returncode == 0, second.stderr
    for rank in range(2):
        reference, resumed = (torch.load(tmp_path / f"{stage}-{rank}.pt") for stage in ("first", "second"))
        parts.assert_same(resumed, (reference[0], reference[1][8:], reference[2][8:]))


if __name__ == "__main__":
    place, stage = Path(sys.argv[1]), sys.argv[2]
    torch.save(
        train(place / ("reference" if stage == "first" else "run")), place / f"{stage}-{dist.get_global_rank()}.pt"
    )
    if stage == "first":
        train(place / "run", dies_at=9)
