"""Run a function on several ranks, forked from this process so that none has to import Composer."""

import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
from composer.utils import get_free_tcp_port


def on_ranks(count, function):
    """What ``function`` returned on each rank."""

    def in_rank(rank, port, results):
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "NODE_RANK": 0}
        os.environ.update({name: str(value) for name, value in ranks.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo")
        torch.save(function(), results / str(rank))
        torch.distributed.barrier()

    with tempfile.TemporaryDirectory() as results:
        port, fork = get_free_tcp_port(), multiprocessing.get_context("fork")
        processes = [fork.Process(target=in_rank, args=(rank, port, Path(results))) for rank in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        assert codes == [0] * count
        return [torch.load(Path(results, str(rank)), weights_only=False) for rank in range(count)]
