"""Run on however many machines there are, with torch's elastic agent and rendezvous.

The agent decides when the machines meet and which ranks each gets. This module gives it the ranks of ``launcher``.
"""

import contextlib
import ipaddress
import logging
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.agent.server import RunResult, SimpleElasticAgent, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous import registry, utils

from composer_ft.cli import launcher
from composer_ft.errors import Preempted
from composer_ft.preemption import launcher_link
from composer_ft.preemption.deadline import process_start
from composer_ft.preemption.hang_exit import exit_at_once
from composer_ft.preemption.signals import STOP_SIGNALS
from composer_ft.utils.logging import log_info

# With torch's own values, a job that has lost a machine stands still for 45 seconds.
_SETTINGS = {"keep_alive_interval": "2", "keep_alive_max_attempt": "5", "last_call_timeout": "5", "join_timeout": "600"}
_SECONDS_FOR_THE_OTHERS_TO_FINISH = 60
_SECONDS_BETWEEN_TRIES = 2


@dataclass(frozen=True)
class Meeting:
    """Where and how the machines of a job find each other. The fields are options of ``composer-ft run``."""

    name: str
    nnodes: tuple[int, int]
    endpoint: str
    settings: dict[str, str]
    local_addr: str | None

    def parameters(self) -> rendezvous.RendezvousParameters:
        address = self.local_addr
        with contextlib.suppress(ValueError):
            host, _ = utils.parse_rendezvous_endpoint(self.endpoint, default_port=0)
            if address is None and (host == "localhost" or ipaddress.ip_address(host).is_loopback):
                address = host
        settings: dict[str, Any] = _SETTINGS | self.settings
        return rendezvous.RendezvousParameters("c10d", self.endpoint, self.name, *self.nnodes, address, **settings)


class _Leave(BaseException):
    """Ends this machine's part in the job. torch's handlers for errors let it pass."""

    def __init__(self, code: int) -> None:
        self.code = code


class _Machine:
    """This machine's ranks, from one attempt to the next."""

    def __init__(self, nproc: int, arguments: Sequence[str]) -> None:
        self.nproc = nproc
        self._received: Sequence[int] = ()
        self._arguments = arguments
        self._environment = {launcher_link.ELASTIC_SINCE: str(process_start())}
        self._ranks: launcher.Ranks | None = None
        self._is_placed = False

    @contextlib.contextmanager
    def taking_signals(self) -> Iterator[None]:
        """Within the block, a signal stops the ranks and takes this machine out of the job."""
        with contextlib.closing(self), launcher.passing_signals_to(self._send) as self._received:
            yield

    def prepare(self) -> None:
        """Start the next attempt's processes, so that they import while the machines meet."""
        if self._ranks is None:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # They inherit that, until they can answer a signal.
            self._ranks = launcher.Ranks(self._arguments, [self._environment] * self.nproc)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def place(self, environments: list[dict[str, str]]) -> list[int]:
        """Let the ranks begin, and return their process ids."""
        assert self._ranks is not None
        self._is_placed = True
        self._ranks.place(environments)
        return [process.pid for process in self._ranks.processes]

    def _send(self, number: int) -> None:
        if self._ranks is None or not self._is_placed:
            raise _Leave(Preempted.EXIT_CODE)
        self._ranks.send(number)

    def state(self) -> WorkerState:
        """How the ranks are. After a failure that a restart cannot help, or a request to stop, it leaves the job."""
        assert self._ranks is not None
        if (failures := self._ranks.poll()) is None:
            return WorkerState.HEALTHY
        code = launcher.exit_code(failures, self._received)
        # NCCL aborts a process whose peer has gone, so no death by a signal is held against this machine.
        may_restart = all(failure < 0 or failure == Preempted.EXIT_CODE for failure in failures)
        if code and (self._received or self._ranks.ask_to_leave or not may_restart):
            raise _Leave(code)
        return WorkerState.FAILED if code else WorkerState.SUCCEEDED

    def finish_attempt(self, ends_it: bool) -> None:
        """Wait for the ranks that have begun, and prepare the next."""
        if self._ranks is not None and self._is_placed:
            if ends_it and not self._received:
                self._ranks.announce_regrouping()
            if ends_it:
                self._ranks.end()
            self._ranks.wait()
            if self.state() is WorkerState.SUCCEEDED and (self._received or not ends_it):
                raise _Leave(0)
            self.close()
        self.prepare()

    def close(self) -> None:
        ranks = self._ranks
        self._ranks = None
        self._is_placed = False
        if ranks is not None:
            ranks.close()


class _Agent(SimpleElasticAgent):
    """It has the four methods that torch's documentation leaves to an agent of one's own."""

    def __init__(self, machine: _Machine, handler: rendezvous.RendezvousHandler) -> None:
        spec = WorkerSpec("composer-ft", machine.nproc, handler, entrypoint=sys.executable, max_restarts=sys.maxsize)
        super().__init__(spec, exit_barrier_timeout=_SECONDS_FOR_THE_OTHERS_TO_FINISH)
        self._machine = machine
        self.has_met = False

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        group: Any = worker_group
        master = group.master_addr, group.master_port
        workers = group.workers
        self.has_met = True
        log_info(f"Machines in the job: {group.group_world_size}. Ranks: {workers[0].world_size}.")
        places = [launcher.environment_of(w.global_rank, w.world_size, group.group_rank, master) for w in workers]
        return dict(enumerate(self._machine.place(places)))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        state = self._machine.state()
        results = {worker.global_rank: None for worker in worker_group.workers}
        return RunResult(state, results if state is WorkerState.SUCCEEDED else {})

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        self._machine.finish_attempt(ends_it=True)

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        """Leave the rendezvous open, as the other machines go on."""


def launch(nproc: int, arguments: Sequence[str], meeting: Meeting) -> NoReturn:
    """Take part in the job until it has finished or this machine has to leave, and then end the process."""
    # Or the ranks of one attempt would find the addresses of the last in the agents' store.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
    machine = _Machine(nproc, arguments)
    try:
        with machine.taking_signals():
            code = _take_part(machine, meeting.parameters())
    except _Leave as leave:
        code = leave.code
    # A heartbeat that returns from torch's store while Python shuts down aborts the process. torch stops the
    # heartbeats only when it closes the rendezvous, which the other machines still need.
    exit_at_once(code)


def _take_part(machine: _Machine, parameters: rendezvous.RendezvousParameters) -> int:
    """Run an agent, and another whenever the rendezvous breaks, as it does if its host is the machine that is lost."""
    patience = float(parameters.get("join_timeout"))
    give_up = time.monotonic() + patience
    while True:
        agent = None
        machine.prepare()
        try:
            agent = _Agent(machine, registry.get_rendezvous_handler(parameters))
            agent.run()
            return 0
        except (rendezvous.RendezvousError, torch.distributed.DistError) as error:
            machine.finish_attempt(ends_it=False)
            if agent is not None and agent.has_met and not isinstance(error, rendezvous.RendezvousTimeoutError):
                give_up = time.monotonic() + patience
            if time.monotonic() > give_up:
                log_info(f"No job of {parameters.min_nodes} or more machines has formed at {parameters.endpoint}.")
                return Preempted.EXIT_CODE
            log_info(f"The rendezvous at {parameters.endpoint} has failed ({type(error).__name__}). Trying again.")
            time.sleep(_SECONDS_BETWEEN_TRIES)
