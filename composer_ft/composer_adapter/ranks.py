"""Connect the ranks through Composer."""

import contextlib
import inspect
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from composer.utils import dist, get_device

from composer_ft.composer_adapter.internals.trainer import ComposerTrainer
from composer_ft.errors import Preempted
from composer_ft.preemption.hang_exit import exit_at_once
from composer_ft.preemption.watchdog import start_up_limit
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.utils.logging import log_info

DIST_TIMEOUT: float = inspect.signature(ComposerTrainer).parameters["dist_timeout"].default
_SECONDS_TO_END_A_HANG = 60
_SECONDS_TO_RAISE = 5
_ON_AN_NCCL_ERROR = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def default_timeout(hang_timeout: float | None) -> float:
    """The collectives' timeout. It must not come before the watchdog, as it ends the ranks with exit code 1."""
    if hang_timeout is None:
        return DIST_TIMEOUT
    return max(DIST_TIMEOUT, start_up_limit(hang_timeout) + _SECONDS_TO_END_A_HANG)


def join(device: Any, timeout: float, is_invariant: bool = False) -> TorchCoordinator:
    """Connect the ranks. Composer's constructor would, but they have to agree on a checkpoint before it runs."""
    if is_invariant:
        _use_the_threads_of_several_ranks()
        # Under NCCL's default and torchrun's, an error of the network ends the process before a survivor can save.
        if os.environ.get(_ON_AN_NCCL_ERROR, "1") in ("1", "3"):
            os.environ[_ON_AN_NCCL_ERROR] = "2"
    if "GROUP_RANK" in os.environ:  # torchrun's name for what Composer requires.
        os.environ.setdefault("NODE_RANK", os.environ["GROUP_RANK"])
    if dist.get_world_size() == 1:
        return TorchCoordinator()
    device = get_device(device)
    with _exiting_after(2 * timeout + _SECONDS_TO_RAISE):  # torch may try twice.
        dist.initialize_dist(device, timeout)
    return TorchCoordinator(device.tensor_to_device)


@contextlib.contextmanager
def _exiting_after(seconds: float) -> Iterator[None]:
    """torch's store has no timeout for a rank 0 that has accepted the connection, and then frozen or vanished."""

    def leave() -> None:
        log_info(f"Rank 0 has not answered for {seconds:g} s. Run the same command again.", any_rank=True)
        exit_at_once(Preempted.EXIT_CODE)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), leave)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _use_the_threads_of_several_ranks() -> None:
    """Launchers give each of several ranks one thread, while one rank alone takes all, and adds in another order."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(int(wanted), 1) if wanted.isdigit() else 1
    if torch.get_num_threads() > threads:
        torch.set_num_threads(threads)
        log_info(
            f"From here on torch computes on {threads} thread(s), as each of several ranks would. "
            "Set OMP_NUM_THREADS to choose the number, and to have it hold for building the model too."
        )
