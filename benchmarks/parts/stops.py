"""How long a stop takes while a save is in flight.

A trainer in an interpreter of its own saves twice. Within the step after the second save has begun, before its backward
pass, it gets SIGTERM. The times run from there to the last commit, and to the end of the process.
The peer writes as many bytes to one file with one call, and syncs it. It has the machine to itself.
"""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from composer.core import Event, State
from composer.loggers import Logger

from parts.figures import at_most, in_turns, show
from parts.forks import TrialFailed, in_fork
from parts.timeline import Timeline
from parts.workload import ENDLESS, OURS, AdamW, Workload, fit, on_commit, saving

PLAIN = "one write + fsync"
STOPPED = 75


class Signals(Timeline):
    """Has the second save begin two steps after the first is committed, and signals in the step after that."""

    def __init__(self, workload: Workload, notes: Path) -> None:
        super().__init__(workload, ENDLESS)
        self.due = {2}
        self._notes = notes
        self._noted: dict[str, float] = {}
        on_commit(self._committed)

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        super().run_event(event, state, logger)
        if event is Event.BEFORE_BACKWARD and len(self.due) == 2 and state.timestamp.batch == max(self.due):
            self._note("signal")
            os.kill(os.getpid(), signal.SIGTERM)
        if event is Event.BATCH_END and "signal" in self._noted:
            self._note("step")

    def _committed(self, step: int) -> None:
        if len(self.due) == 1:
            self.due.add(self._step + 2)
        elif step == max(self.due):
            self._note("earlier save")
        else:
            self._note("commit")

    def _note(self, name: str) -> None:
        self._noted[name] = time.monotonic()
        self._notes.write_text(json.dumps(self._noted))


def train(workload: Workload, scratch: Path) -> None:
    torch.set_num_threads(1)
    network = workload.network()
    signals = Signals(workload, scratch / "notes")
    fit(OURS, workload, network, AdamW(network), callbacks=[signals], **saving(scratch / "run", signals.due))


def stop(workload: Workload) -> dict[str, float]:
    """The seconds from the signal to each moment."""
    with tempfile.TemporaryDirectory() as scratch, (output := Path(scratch, "output")).open("w") as file:
        command = [sys.executable, "-m", __name__, str(workload.megabytes), workload.device, scratch]
        os.sync()
        code = subprocess.call(command, cwd=Path(__file__).parents[1], stdout=file, stderr=file)
        ended = time.monotonic()
        if code != STOPPED:
            raise TrialFailed(code, output)
        noted = json.loads(Path(scratch, "notes").read_text()) | {"exit": ended}
    return {name: moment - noted["signal"] for name, moment in noted.items()}


def plain_write(workload: Workload) -> dict[str, float]:
    content = os.urandom(1_000_000) * math.ceil(workload.megabytes)
    with tempfile.NamedTemporaryFile() as file:
        began = time.monotonic()
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        return {"commit": time.monotonic() - began}


def report(workload: Workload, rounds: int) -> None:
    def trial(way: str) -> dict[str, float]:
        return stop(workload) if way == OURS else in_fork(plain_write, workload)

    trials = in_turns((OURS, PLAIN), rounds + 1, trial)
    in_flight = [times for times in trials[OURS] if times.get("earlier save", math.inf) > 0]
    print(f"Time from SIGTERM, with a save in flight in {len(in_flight)} of {len(trials[OURS])} trials")
    plain = show(PLAIN, [times["commit"] for times in trials[PLAIN]])
    for moment, label in (("step", "the step's end"), ("commit", "the commit"), ("exit", "the exit")):
        ours = show(f"{OURS}, to {label}", [times[moment] for times in trials[OURS]])
        if moment != "step":
            at_most(f"against {PLAIN}", ours / plain, 1.3)


if __name__ == "__main__":
    train(Workload(float(sys.argv[1]), sys.argv[2]), Path(sys.argv[3]))
