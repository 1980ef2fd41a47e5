"""Start the ranks of one machine, pass signals in, wait for their saves, and pass the exit code out.

``torchrun`` dies of SIGUSR1, kills the ranks 30 seconds after SIGTERM or a failure, and turns every exit code into 1.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from composer_ft.errors import Preempted
from composer_ft.preemption import launcher_link
from composer_ft.preemption.signals import STOP_SIGNALS

INTERRUPTED = 128 + signal.SIGINT
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGQUIT)
"""These reach the ranks as SIGTERM."""
_PASSED_ON = (*STOP_SIGNALS, *_OTHER_SIGNALS)
_POLL_SECONDS = 0.02
_SECONDS_WITHOUT_A_SIGN_OF_LIFE = 30


class Ranks:
    """The processes of one attempt on this machine. Each runs Python with ``arguments``, in its own environment."""

    def __init__(self, arguments: Sequence[str], environments: Sequence[Mapping[str, str]]) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="composer_ft-")
        self._folder = Path(self._temporary.name)
        self._failures: dict[int, int] = {}
        """The exit codes of the ranks that had failed before the others were told to end."""
        self._ending_since: float | None = None
        shared = {
            "OMP_NUM_THREADS": "1",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
            **os.environ,
            "LOCAL_WORLD_SIZE": str(len(environments)),
            launcher_link.PID: str(os.getpid()),
            launcher_link.FOLDER: str(self._folder),
        }
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-u", *arguments],
                env={**shared, **own, "LOCAL_RANK": str(rank)},
                start_new_session=True,
            )
            for rank, own in enumerate(environments)
        ]

    @property
    def ask_to_leave(self) -> bool:
        return (self._folder / launcher_link.LEAVE).exists()

    def place(self, environments: Sequence[Mapping[str, str]]) -> None:
        """Give ranks that wait in ``take_a_place`` the rest of their environments."""
        draft = self._folder / "draft"
        draft.write_text(json.dumps(environments))
        draft.rename(self._folder / launcher_link.PLACES)

    def send(self, number: int) -> None:
        for process in self.processes:
            if process.returncode is None:
                _signal_group(process.pid, number)

    def end(self) -> None:
        """Ask the ranks to stop, and from now on kill those that show no sign of life."""
        if self._ending_since is None:
            self._ending_since = time.time()
            self.send(signal.SIGTERM)

    def announce_regrouping(self) -> None:
        """Tell the ranks that the next signal comes because a machine joins."""
        (self._folder / launcher_link.REGROUPING).touch()

    def poll(self) -> list[int] | None:
        """Once all have ended, the exit codes that tell why. The first failure ends the others."""
        codes = [process.poll() for process in self.processes]
        if not self._failures and any(codes):
            self._failures = {rank: code for rank, code in enumerate(codes) if code}
            self.end()
        if None not in codes:
            return [*self._failures.values(), *(code for code in codes if code == Preempted.EXIT_CODE)]
        if self._ending_since is not None:
            self._kill_the_lifeless(self._ending_since)
        return None

    def wait(self) -> list[int]:
        while (failures := self.poll()) is None:
            time.sleep(_POLL_SECONDS)
        return failures

    def close(self) -> None:
        for process in self.processes:
            _signal_group(process.pid, signal.SIGKILL)  # A killed rank leaves its loader's workers behind.
            process.wait()
        for rank, code in sorted(self._failures.items()):
            if code < 0:
                print(f"Local rank {rank} was killed by {signal.Signals(-code).name}.", file=sys.stderr)
        self._temporary.cleanup()

    def _kill_the_lifeless(self, since: float) -> None:
        with contextlib.suppress(OSError):
            since = max(since, (self._folder / launcher_link.ALIVE).stat().st_mtime)
        is_overdue = time.time() - since > _SECONDS_WITHOUT_A_SIGN_OF_LIFE
        for process in self.processes:
            if process.returncode is None and (is_overdue or _is_frozen(process.pid)):
                _signal_group(process.pid, signal.SIGKILL)


def launch(nproc: int, arguments: Sequence[str]) -> int:
    """Run Python with ``arguments`` on ``nproc`` ranks, for ``composer-ft run --nproc``, and return the exit code."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # The ranks inherit that, until they can answer a signal.
    with socket.socket() as reserved:
        # While it is bound, the system gives the port to no one else. Rank 0 can still listen on it, as this
        # socket does not listen and both allow reuse.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        master = reserved.getsockname()
        ranks = Ranks(arguments, [environment_of(rank, nproc, 0, master) for rank in range(nproc)])
        with contextlib.closing(ranks), passing_signals_to(ranks.send) as received:
            return exit_code(ranks.wait(), received)


def environment_of(rank: int, size: int, node: int, master: tuple[str, int]) -> dict[str, str]:
    values = {"RANK": rank, "WORLD_SIZE": size, "NODE_RANK": node, "MASTER_ADDR": master[0], "MASTER_PORT": master[1]}
    return {name: str(value) for name, value in values.items()}


@contextlib.contextmanager
def passing_signals_to(send: Callable[[int], None]) -> Iterator[list[int]]:
    """Give the signals that come within the block to ``send``, and list them. Afterwards they are ignored."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        send(number if number in STOP_SIGNALS else signal.SIGTERM)

    for number in _PASSED_ON:
        if number in STOP_SIGNALS or signal.getsignal(number) is not signal.SIG_IGN:  # As SIGHUP is under nohup.
            signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield received
    finally:
        for number in _PASSED_ON:
            signal.signal(number, signal.SIG_IGN)


def exit_code(failures: Collection[int], received: Sequence[int]) -> int:
    """Choose the job's exit code, from those of its ranks and the signals that were passed on."""
    if not failures:
        return 0
    if received:  # A rank that was still starting leaves at once, and the others fail for want of it.
        return INTERRUPTED if INTERRUPTED in failures else Preempted.EXIT_CODE
    if set(failures) == {-signal.SIGKILL, Preempted.EXIT_CODE}:  # The survivors have seen to the loss.
        return Preempted.EXIT_CODE
    worst = min(failures, key=lambda code: (code == Preempted.EXIT_CODE, code))
    return worst if worst > 0 else 128 - worst


def _is_frozen(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
