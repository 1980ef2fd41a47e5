"""A training job that is started again and again, and ended each time by a real signal."""

import math
import shutil
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

from parts.forks import PATIENCE, TrialFailed, forked
from parts.trace import GRACE, Allocation, Costs
from parts.trainers import SCRIPTS, newest_checkpoint
from parts.workload import OURS, Workload


@dataclass
class Start:
    """Times are in seconds from the start of the process."""

    steps: dict[int, float]
    commits: dict[int, float]
    signalled: float
    held: float

    def step_times(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.steps.values())]


@dataclass
class Job:
    trainer: str
    workload: Workload
    interval: int | str
    scratch: Path
    starts: list[Start] = field(default_factory=list)
    repairs: int = 0

    def run(self, allocation: Allocation, steps: float = math.inf) -> Start:
        """One start, until the allocation ends or it has trained ``steps`` steps.

        If a peer fails by itself, its newest checkpoint is deleted, and it gets the whole allocation again for free.
        """
        try:
            return self._start(allocation, steps)
        except TrialFailed:
            torn = newest_checkpoint(self.scratch / "checkpoints")
            if self.trainer == OURS or torn is None:
                raise
        if torn.is_dir():
            shutil.rmtree(torn)
        else:
            torn.unlink()
        self.repairs += 1
        return self._start(allocation, steps)

    def restart(self) -> Start:
        """A start that is killed after one step. That step's number shows what the earlier starts have kept."""
        return self.run(Allocation(PATIENCE, has_notice=False), steps=1)

    def _start(self, allocation: Allocation, steps: float) -> Start:
        folder, log, output = (self.scratch / name for name in ("checkpoints", "log", "output"))
        folder.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")

        def script() -> None:
            with log.open("ab", buffering=0) as file:

                def note(kind: str, step: int) -> None:
                    file.write(f"{kind} {step} {time.monotonic()}\n".encode())

                SCRIPTS[self.trainer](self.workload, folder, self.interval, note)

        with forked(script, output) as process:
            began = time.monotonic()
            while (left := began + allocation.seconds - time.monotonic()) > 0:
                process.join(left if math.isinf(steps) else 0.005)
                if process.exitcode is not None:
                    raise TrialFailed(process.exitcode, output)
                if log.read_text().count("step") >= steps:
                    break
            signalled = ended = time.monotonic()
            if allocation.has_notice:
                process.terminate()
                process.join(GRACE)
                ended = time.monotonic()
        notes: dict[str, dict[int, float]] = {"step": {}, "commit": {}}
        for kind, step, moment in map(str.split, log.read_text().splitlines()):
            notes[kind][int(step)] = float(moment) - began
        return Start(notes["step"], notes["commit"], signalled - began, ended - began)


def calibrate(trainer: str, workload: Workload, scratch: Path) -> Costs:
    """Train through two saves, give notice before the third, and restart."""
    interval = min(max(round(2000 / workload.megabytes), 6), 40)
    job, last, saved = Job(trainer, workload, interval, scratch), 3 * interval - 2, (interval, 2 * interval)
    first, second = job.run(Allocation(PATIENCE, has_notice=True), steps=last), job.restart()
    shutil.rmtree(scratch)
    ends, step = first.steps, median(first.step_times())
    extras, lags = [], []
    for each in saved:
        # A background save slows every step until its commit.
        commit = first.commits.get(each, ends[each])
        after = min((later for later in ends if ends[later] > commit), default=last)
        extras.append(max(ends[after] - ends[each] - (after - each) * step, 0))
        lags.append(commit - ends[each] if each in first.commits else extras[-1])
    return Costs(
        restart=min(second.steps.values()) - step,
        step=step,
        save=median(extras),
        lag=median(lags),
        exit=first.held - first.signalled,
        saves_on_notice=min(second.steps) > last,
    )
