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
_PASSED_ON = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)
_POLL_SECONDS = 0.02


class Launcher:
    def __init__(self, nproc: int) -> None:
        from torch.distributed.elastic import multiprocessing  # Not at the top, as it takes seconds.

        self._nproc, self._elastic = nproc, multiprocessing
        # It reports exit code 75 as a failure.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)

    def run(self, arguments: Sequence[str]) -> int:
        """Run Python with ``arguments`` on each rank."""
        # The ranks inherit the mask, so a signal waits for them until they can answer it.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        received: list[int] = []
        ignored = [each for each in _PASSED_ON if each not in STOP_SIGNALS and signal.getsignal(each) is signal.SIG_IGN]
        shared, places = self._environment(), range(self._nproc)
        with tempfile.TemporaryDirectory() as logs:
            ranks = self._elastic.start_processes(
                "composer-ft",
                sys.executable,
                args=dict.fromkeys(places, ("-u", *arguments)),
                envs={rank: {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in places},
                logs_specs=self._elastic.DefaultLogsSpecs(logs),
            )
            pids = ranks.pids()

            def pass_on(number: int, frame: object) -> None:
                received.append(number)
                for pid in pids.values():
                    _signal_group(pid, number if number in STOP_SIGNALS else signal.SIGTERM)

            for each in _PASSED_ON:
                signal.signal(each, signal.SIG_IGN if each in ignored else pass_on)  # As under nohup.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            try:
                while (result := ranks.wait(0)) is None:
                    time.sleep(_POLL_SECONDS)
            finally:
                for each in _PASSED_ON:
                    signal.signal(each, signal.SIG_IGN)
                ranks.close()
                for pid in pids.values():
                    _signal_group(pid, signal.SIGKILL)  # A killed rank leaves its loader's workers behind.
        codes = {rank: failure.exitcode for rank, failure in result.failures.items()}
        for rank, code in sorted(codes.items()):
            if code < 0:
                print(f"Rank {rank} was killed by {signal.Signals(-code).name}.", file=sys.stderr)
        return exit_code(codes.values(), received)

    def _environment(self) -> dict[str, str]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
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
    """The job's code, from those of the first ranks to fail and the signals that the launcher has passed on."""
    if not failures:
        return 0
    if received:  # A rank that was still starting leaves at once, and the others fail for want of it.
        return INTERRUPTED if INTERRUPTED in failures else Preempted.EXIT_CODE
    worst = min(failures, key=lambda code: (code == Preempted.EXIT_CODE, code))
    return worst if worst > 0 else 128 - worst


def stop_when_orphaned() -> None:
    """A rank whose launcher was killed would train on, and its lock would keep the restart out."""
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
