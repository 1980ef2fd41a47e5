"""Start the ranks of one machine with torch's launcher, pass signals in, and pass the exit code out.

``torchrun`` itself dies of SIGUSR1, kills the ranks 30 seconds after SIGTERM, and turns every exit code into 1.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Sequence

from composer_ft.errors import Preempted
from composer_ft.preemption.signals import STOP_SIGNALS

INTERRUPTED = 128 + signal.SIGINT
_LAUNCHER_PID = "COMPOSER_FT_LAUNCHER_PID"
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGQUIT)
"""These reach the ranks as SIGTERM."""
_PASSED_ON = (*STOP_SIGNALS, *_OTHER_SIGNALS)
_POLL_SECONDS = 0.02


class Launcher:
    """Runs one Python process for each of ``nproc`` ranks, for ``composer-ft run --nproc``."""

    def __init__(self, nproc: int) -> None:
        from torch.distributed.elastic import multiprocessing  # Not at the top, as it takes seconds.

        self._nproc = nproc
        self._elastic = multiprocessing
        # It reports exit code 75 as a failure.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)

    def run(self, arguments: Sequence[str]) -> int:
        """Run Python with ``arguments`` on each rank, and return the job's exit code."""
        # The ranks inherit the mask, so a signal waits for them until they can answer it.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        received: list[int] = []
        # Under nohup, SIGHUP stays ignored.
        ignored = [number for number in _OTHER_SIGNALS if signal.getsignal(number) is signal.SIG_IGN]
        with tempfile.TemporaryDirectory() as logs, socket.socket() as reserved:
            # While it is bound, the system gives the port to no one else. Rank 0 can still listen on it, as this
            # socket does not listen and both allow reuse.
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            shared = self._environment(port=reserved.getsockname()[1])
            ranks = self._elastic.start_processes(
                "composer-ft",
                sys.executable,
                args=dict.fromkeys(range(self._nproc), ("-u", *arguments)),
                envs={rank: {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(self._nproc)},
                logs_specs=self._elastic.DefaultLogsSpecs(logs),
            )
            pids = ranks.pids()

            def pass_on(number: int, frame: object) -> None:
                received.append(number)
                for pid in pids.values():
                    _signal_group(pid, number if number in STOP_SIGNALS else signal.SIGTERM)

            for number in _PASSED_ON:
                signal.signal(number, signal.SIG_IGN if number in ignored else pass_on)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            try:
                while (result := ranks.wait(0)) is None:
                    time.sleep(_POLL_SECONDS)
            finally:
                for number in _PASSED_ON:
                    signal.signal(number, signal.SIG_IGN)
                ranks.close()
                for pid in pids.values():
                    _signal_group(pid, signal.SIGKILL)  # A killed rank leaves its loader's workers behind.
        codes = {rank: failure.exitcode for rank, failure in result.failures.items()}
        for rank, code in sorted(codes.items()):
            if code < 0:
                print(f"Rank {rank} was killed by {signal.Signals(-code).name}.", file=sys.stderr)
        return exit_code(codes.values(), received)

    def _environment(self, port: int) -> dict[str, str]:
        return {
            "WORLD_SIZE": str(self._nproc),
            "LOCAL_WORLD_SIZE": str(self._nproc),
            "NODE_RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
            _LAUNCHER_PID: str(os.getpid()),
        }


def exit_code(failures: Collection[int], received: Sequence[int]) -> int:
    """Choose the job's exit code, from those of the first ranks to fail and the signals that were passed on."""
    if not failures:
        return 0
    if received:  # A rank that was still starting leaves at once, and the others fail for want of it.
        return INTERRUPTED if INTERRUPTED in failures else Preempted.EXIT_CODE
    worst = min(failures, key=lambda code: (code == Preempted.EXIT_CODE, code))
    return worst if worst > 0 else 128 - worst


def stop_when_orphaned() -> None:
    """Stop this rank if its launcher is killed. Otherwise it would train on, and its lock would block the restart."""
    if (launcher := os.environ.get(_LAUNCHER_PID)) is None:
        return

    def watch() -> None:
        while os.getppid() == int(launcher):
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
