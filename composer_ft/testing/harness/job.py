"""Ranks that are forks of this process, which spares them the seconds that importing Composer takes."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from composer.utils import collect_env

from composer_ft.data.shared_memory import remove_stale_segments


class Job:
    """Runs ``function(rank)`` on each rank. All its processes form one group, which ends with the block.

    Without a ``rendezvous`` file, the ranks are left to connect by themselves, as under a launcher.
    """

    def __init__(
        self, function: Callable[[int], None], ranks: int, outputs: Sequence[Path] | None, rendezvous: Path | None
    ) -> None:
        self._function, self._ranks, self._outputs, self._rendezvous = function, ranks, outputs, rendezvous
        self.processes: list[multiprocessing.process.BaseProcess] = []
        self.group = 0
        self._port = _free_port() if rendezvous is None and ranks > 1 else None

    def __enter__(self) -> "Job":
        # These are slow the first time in a process, so do them before the fork. Nothing here may start CUDA.
        collect_env.get_cpu_model()
        collect_env.get_composer_commit_hash()
        importlib.import_module("composer.algorithms")
        torchmetrics.MeanMetric()
        gc.freeze()  # Or the child's first collection would copy every page.
        try:
            for rank in range(self._ranks):
                process = multiprocessing.get_context("fork").Process(target=self._in_child, args=(rank,))
                process.start()
                assert process.pid is not None
                self.processes.append(process)
                self.group = self.group or process.pid
                with contextlib.suppress(OSError):  # Whichever of parent and child comes first.
                    os.setpgid(process.pid, self.group)
        finally:
            gc.unfreeze()
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.group, signal.SIGKILL)
        for process in self.processes:
            process.join()

    def wait(self, timeout: float) -> list[int | None]:
        """The ranks' exit codes, with None for one that still runs."""
        end = time.monotonic() + timeout
        # A join would wait for a killed rank's workers too, as they have inherited its pipe.
        while any(process.exitcode is None for process in self.processes) and time.monotonic() < end:
            time.sleep(0.002)
        return [process.exitcode for process in self.processes]

    def _in_child(self, rank: int) -> None:
        os.setpgid(0, self.group)
        if self._outputs is not None:
            sys.stdout = sys.stderr = self._outputs[rank].open("w", buffering=1)
            for descriptor in (1, 2):
                os.dup2(sys.stdout.fileno(), descriptor)
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
        # A real restart does not inherit a random state, so a fork must not either.
        random.seed()
        np.random.seed()
        torch.default_generator.seed()
        if rank == 0:
            remove_stale_segments()  # As importing the trainer does in a new process.
        if self._ranks > 1:
            size = self._ranks
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "NODE_RANK": 0}
            os.environ.update({name: str(value) for name, value in place.items()})
            if sys.platform == "linux":
                os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            if self._rendezvous is None:
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self._port))
            else:
                torch.distributed.init_process_group("gloo", self._rendezvous.as_uri(), world_size=size, rank=rank)
        self._function(rank)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
