"""Run a function on several ranks."""

import contextlib
import fcntl
import os
import tempfile
import time
from pathlib import Path

import psutil
import torch

from composer_ft.testing.harness.job import Job


def on_ranks(count, function, timeout=60, connected=True):
    """What ``function`` returned on each rank. Unless they begin ``connected`` by gloo, its trainer connects them."""
    with tempfile.TemporaryDirectory() as results:

        def in_rank(rank):
            torch.save(function(), Path(results, str(rank)))
            if count > 1:
                torch.distributed.barrier()

        with Job(in_rank, count, None, Path(results, "rendezvous") if connected else None) as job:
            assert job.wait(timeout) == [0] * count
        return [torch.load(Path(results, str(rank)), "cpu", weights_only=False) for rank in range(count)]


def exit_codes(count, function):
    """How each rank ended, with None for one that hangs."""
    with tempfile.TemporaryDirectory() as place, Job(lambda rank: function(), count, None, Path(place, "store")) as job:
        return job.wait(60)


@contextlib.contextmanager
def streaming_lock():
    """mosaicml-streaming takes the first free number for its shared memory, and two processes can take the same."""
    with Path(tempfile.gettempdir(), f"composer_ft-tests-{os.getuid()}.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def wait_until(condition, what):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up, f"Gave up waiting for {what}."
        time.sleep(0.0005)


def alive_in(groups):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) in groups and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.pid)
    return found
