"""Run a function on several ranks."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path

import torch

from composer_ft.testing.job import Job


def on_ranks(count, function, timeout=60):
    """What ``function`` returned on each rank."""
    with tempfile.TemporaryDirectory() as results:

        def in_rank(rank):
            torch.save(function(), Path(results, str(rank)))
            if count > 1:
                torch.distributed.barrier()

        with Job(in_rank, count, None, Path(results, "rendezvous")) as job:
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
