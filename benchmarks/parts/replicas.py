"""torchft on the same trace. Each rank is a replica, with a lighthouse beside them that is never lost.

When one is killed, the other trains on alone, on half the batch. The killed one starts again at once, and gets the
state from it. So the replicas never save, except on notice. Two half batches count as one step.
"""

import contextlib
import datetime
import importlib
import os
import signal
import socket
import sys
import time
import types
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from parts.forks import TrialFailed, forked
from parts.trace import GRACE, RANKS, Allocation
from parts.trainers import batch_of, newest_checkpoint, save_plainly
from parts.transformer import Size, optimizer_for

# Its telemetry, which is off anyway, imports a class that current versions of OpenTelemetry lack.
sys.modules["torchft.otel"] = types.SimpleNamespace(setup_logger=lambda name: None)
torchft = importlib.import_module("torchft")
LighthouseServer = importlib.import_module("torchft.coordination").LighthouseServer

TIMEOUT = datetime.timedelta(seconds=10)
MILLISECONDS_TO_NOTICE = 1000
"""A fifth of its default, which suits a trace of minutes."""


class Gloo(torchft.ProcessGroupGloo):
    """Leaves out two options for debugging, which gloo lacks in torch 2.7."""

    def _create_pg(self, store: torch.distributed.Store, rank: int, world_size: int) -> torch.distributed.ProcessGroup:
        group = torch.distributed.ProcessGroup(store, rank, world_size)
        kind = torch.distributed.ProcessGroup.BackendType.GLOO
        backend = torch.distributed.ProcessGroupGloo(store, rank, world_size, TIMEOUT)
        group._set_default_backend(kind)  # noqa: SLF001
        group._register_backend(torch.device("cpu"), kind, backend)  # noqa: SLF001
        return group


def lighthouse(port: int) -> None:
    timeouts = {"join_timeout_ms": MILLISECONDS_TO_NOTICE, "heartbeat_timeout_ms": MILLISECONDS_TO_NOTICE}
    server = LighthouseServer(f"127.0.0.1:{port}", min_replicas=1, **timeouts)
    signal.pause()
    server.shutdown()


def replica(number: int, size: Size, folder: Path, port: int) -> None:
    socket.gethostname = lambda: "127.0.0.1"  # Under that name it offers its state to the other.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda received, frame: signals.append(received))
    network = size.network()
    inner = optimizer_for(network)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def state() -> dict:
        return {"model": network.state_dict(), "optimizer": inner.state_dict()}

    def load(saved: dict) -> None:
        network.load_state_dict(saved["model"])
        inner.load_state_dict(saved["optimizer"])

    where = {"store_addr": "127.0.0.1", "store_port": store.port, "hostname": "127.0.0.1"}
    manager = torchft.Manager(
        Gloo(TIMEOUT),
        load,
        state,
        min_replica_size=1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        lighthouse_addr=f"http://127.0.0.1:{port}",
        replica_id=f"replica_{number}",
        init_sync=False,
        **where,
    )
    if (newest := newest_checkpoint(folder)) is not None:
        load(saved := torch.load(newest))
        manager.load_state_dict(saved["manager"])
    # One flat gradient for the manager to average, as torchft's own DDP fails an assertion when a replica dies.
    gradients = torch.zeros(sum(parameter.numel() for parameter in network.parameters()))
    views = gradients.split([parameter.numel() for parameter in network.parameters()])
    for parameter, view in zip(network.parameters(), views, strict=True):
        parameter.grad = view.view_as(parameter)
    optimizer = torchft.Optimizer(manager, inner)
    with (folder / "log").open("ab", buffering=0) as log:
        while not signals:
            optimizer.zero_grad(set_to_none=False)
            network(**batch_of(size, manager.current_step(), number))["loss"].backward()
            manager.allreduce(gradients).wait()
            optimizer.step()
            log.write(f"{manager.batches_committed()}\n".encode())
    if not number:
        save_plainly(folder, manager.current_step(), {**state(), "manager": manager.state_dict()})


def run_trace(trace: list[Allocation], size: Size, folder: Path) -> tuple[float, float, float]:
    """Return the steps that are kept, those that were finished, and the seconds held."""
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    held = 0.0
    with contextlib.ExitStack() as stack:
        stack.enter_context(forked(partial(lighthouse, port), folder / "lighthouse"))
        running = {}
        for allocation in trace:
            for number in set(range(RANKS)) - running.keys():
                script = partial(replica, number, size, folder, port)
                running[number] = stack.enter_context(forked(script, folder / f"output-{number}"))
            began = time.monotonic()
            time.sleep(allocation.seconds)
            for number, process in running.items():
                if process.exitcode is not None:
                    raise TrialFailed(process.exitcode, folder / f"output-{number}")
            if allocation.victim is not None:
                running.pop(allocation.victim).kill()
            else:
                _stop(running, folder)
            held += time.monotonic() - began
    counts = [int(line) for line in (folder / "log").read_text().split()]
    redone = sum(earlier - later for earlier, later in pairwise(counts) if later < earlier - RANKS)
    return counts[-1] / RANKS, (counts[-1] + redone) / RANKS, held


def _stop(running: dict, folder: Path) -> None:
    """Give notice. The job's time ends with its checkpoint, as its threads keep the processes from ending."""
    before = newest_checkpoint(folder)
    for process in running.values():
        process.terminate()
    give_up = time.monotonic() + GRACE
    while newest_checkpoint(folder) == before and time.monotonic() < give_up:
        time.sleep(0.005)
    while running:
        running.popitem()[1].kill()
