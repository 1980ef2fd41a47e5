"""Start and end ranks as forks of this process, which spares them the seconds that importing Composer takes."""

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from composer.utils import collect_env
from tqdm import tqdm

from composer_ft.composer_adapter.internals.state import cache_machine_facts
from composer_ft.data.shared_memory import remove_stale_segments
from composer_ft.errors import Preempted


class Job:
    """Runs ``function(rank)`` on each rank. All its processes form one group, which ends with the block.

    ``outputs`` has a file for each rank's stdout and stderr, or is None to share this process's.
    Without a ``rendezvous`` file, the ranks are left to connect by themselves, as under a launcher.
    """

    def __init__(
        self, function: Callable[[int], None], ranks: int, outputs: Sequence[Path] | None, rendezvous: Path | None
    ) -> None:
        self._function = function
        self._ranks = ranks
        self._outputs = outputs
        self._rendezvous = rendezvous
        self.processes: list[multiprocessing.process.BaseProcess] = []
        self.group = 0
        """The first rank's process id, or 0 before it is forked."""
        self._port = _free_port() if rendezvous is None and ranks > 1 else None

    def __enter__(self) -> "Job":
        # These are slow the first time in a process, so do them before the fork. Nothing here may start CUDA.
        collect_env.get_cpu_model()
        cache_machine_facts()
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
        except BaseException:
            self.__exit__()  # Or the ranks that did start would wait for the others.
            raise
        finally:
            gc.unfreeze()
        return self

    def __exit__(self, *error: object) -> None:
        if self.group > 0 and self.group != os.getpgrp():  # To the system, group 0 is the caller's own.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGKILL)
        for process in self.processes:
            process.kill()  # It may not have joined the group, or have left it.
            process.join()

    def wait(self, timeout: float, grace: float = math.inf) -> list[int | None]:
        """Return the exit codes, with None for a rank that outlasts ``timeout``, or another's failure by ``grace``."""
        deadline = time.monotonic() + timeout
        # A join would wait for a killed rank's workers too, as they have inherited its pipe.
        while None in (codes := [process.exitcode for process in self.processes]) and time.monotonic() < deadline:
            if set(codes) - {None, 0, Preempted.EXIT_CODE}:
                deadline = min(deadline, time.monotonic() + grace)
            time.sleep(0.005)
        return codes

    def _in_child(self, rank: int) -> None:
        # If this fails the rank ends here, so that a kill of its own group never reaches the caller's.
        os.setpgid(0, self.group)
        if self._outputs is not None:
            sys.stdout = self._outputs[rank].open("w", buffering=1)
            sys.stderr = sys.stdout
            for descriptor in (1, 2):
                os.dup2(sys.stdout.fileno(), descriptor)
        # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
        _renew_locks(tqdm, threading.RLock())
        # A real restart does not inherit the RNG state, so a fork must not either.
        random.seed()
        np.random.seed()
        torch.default_generator.seed()
        # Libraries tell a loader's worker from the script by this name.
        multiprocessing.current_process().name = "MainProcess"
        if rank == 0:
            remove_stale_segments()  # As importing the trainer does in a new process.
        if self._ranks > 1:
            size = self._ranks
            ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "NODE_RANK": 0}
            os.environ.update({name: str(value) for name, value in ranks.items()})
            if sys.platform == "linux":
                os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            if self._rendezvous is None:
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self._port))
            else:
                torch.distributed.init_process_group("gloo", self._rendezvous.as_uri(), world_size=size, rank=rank)
        self._function(rank)


def _renew_locks(bars: type[tqdm], lock: object) -> None:
    """All forks share tqdm's lock, so one that is killed while it draws would block the parent and each later fork."""
    bars.set_lock(lock)
    for subclass in bars.__subclasses__():
        _renew_locks(subclass, lock)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
