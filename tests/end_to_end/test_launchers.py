"""One run under Composer's launcher and then on two ``torchrun`` nodes. This file is also the script that they run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from composer.utils import dist, get_free_tcp_port

from composer_ft.data import ResumableLoader
from tests import parts
from tests.ranks import on_ranks

BIN = Path(sys.executable).parent


def train(folder, *callbacks):
    log = parts.Log()
    trainer = parts.trainer(folder, log, *callbacks, save_interval="100ba", **parts.fsdp2())
    for first in (0, 100):
        data = ResumableLoader(parts.Numbered(24, first, augment=True), 8, shuffle=True, num_workers=1)
        trainer.fit(train_dataloader=data, duration="2ep")
    return parts.weights(trainer), log.steps


@pytest.mark.slow
def test_a_run_stopped_under_composer_goes_on_under_torchrun_on_two_nodes(tmp_path):
    def start(launcher, *options, stage):
        address = ["--master_addr", "127.0.0.1", "--master_port", port]
        command = [BIN / launcher, *options, *address, "-m", "tests.end_to_end.test_launchers", tmp_path, stage]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment)

    port = str(get_free_tcp_port())
    assert start("composer", "-n", "2", stage="stopped").wait() == 75
    port = str(get_free_tcp_port())
    nodes = [start("torchrun", "--nnodes", "2", "--node_rank", str(node), stage="resumed") for node in range(2)]
    assert [node.wait() for node in nodes] == [0, 0]
    for rank, (weights, steps) in enumerate(on_ranks(2, lambda: train(tmp_path / "reference"))):
        parts.assert_same(torch.load(tmp_path / f"rank-{rank}.pt"), (weights, steps[8:]))


if __name__ == "__main__":
    place, stops = Path(sys.argv[1]), sys.argv[2] == "stopped" and os.environ["RANK"] == "1"
    result = train(place / "run", parts.Sends(signal.SIGTERM, "after_backward", 8 if stops else 1000))
    torch.save(result, place / f"rank-{dist.get_global_rank()}.pt")
