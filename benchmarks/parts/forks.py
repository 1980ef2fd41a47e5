"""Each trial is a fork of one warm import, so it has its own memory and no import to pay for.

The parent must run no torch operation and must not start CUDA: neither one's threads survive a fork.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
from composer.utils.collect_env import get_cpu_model

T = TypeVar("T")
PATIENCE = 600


class TrialFailed(Exception):
    def __init__(self, code: int | None, output: Path) -> None:
        super().__init__(f"A trial ended with code {code}:\n{output.read_text(errors='replace')[-3000:]}")


@contextlib.contextmanager
def forked(function: Callable[[], object], output: Path) -> Iterator[BaseProcess]:
    """A process that runs ``function`` and prints to ``output``. Its group is killed when the block ends."""

    def child() -> None:
        os.setpgid(0, 0)
        sys.stdout = sys.stderr = output.open("w", buffering=1)
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        tempfile.tempdir = str(output.parent)  # So that what a kill leaves is removed with the rest.
        torch.set_num_threads(1)
        function()

    # These are slow the first time in a process.
    get_cpu_model()
    for module in ("composer.algorithms", "composer_ft.trainer", "torch._dynamo"):
        importlib.import_module(module)
    os.sync()  # Or this trial would pay for what the last one left unwritten.
    gc.freeze()  # Or the child's first collection would copy every page.
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    assert process.pid is not None
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def in_fork(function: Callable[..., T], *arguments: Any) -> T:
    """What ``function(*arguments)`` returns in a process of its own."""
    return in_forks(lambda: function(*arguments))[0]


def in_forks(*functions: Callable[[], T]) -> list[T]:
    """What each returns in a process of its own. They run at the same time."""
    with contextlib.ExitStack() as stack:
        trials = []
        for function in functions:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            keep = partial(_keep_result, function, scratch / "result")
            trials.append((stack.enter_context(forked(keep, scratch / "output")), scratch))
        for process, scratch in trials:
            process.join(PATIENCE)
            if not (scratch / "result").exists():
                raise TrialFailed(process.exitcode, scratch / "output")
        return [pickle.loads((scratch / "result").read_bytes()) for _, scratch in trials]


def on_ranks(count: int, function: Callable[[], T]) -> list[T]:
    """What ``function`` returns on each rank."""
    return in_forks(*as_ranks(count, function))


def as_ranks(count: int, function: Callable[[], T]) -> list[Callable[[], T]]:
    """``function`` in the environment of each rank. Its trainer connects them, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def as_rank(rank: int) -> T:
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "NODE_RANK": 0, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({name: str(value) for name, value in sizes.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        return function()

    return [partial(as_rank, rank) for rank in range(count)]


def _keep_result(function: Callable[[], object], path: Path) -> None:
    path.write_bytes(pickle.dumps(function()))
