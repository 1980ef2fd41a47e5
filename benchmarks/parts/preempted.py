"""A training job on two ranks that is started again and again, and ended each time by a real signal."""

import contextlib
import math
import shutil
import time
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import median

from parts.forks import PATIENCE, TrialFailed, as_ranks, forked
from parts.trace import GRACE, RANKS, Allocation
from parts.trainers import SCRIPTS, newest_checkpoint
from parts.transformer import Size
from parts.workload import OURS


@dataclass
class Attempt:
    """Times are in seconds from the start of the processes."""

    steps: dict[int, float]
    """When each step had ended on any rank."""
    held: float

    def step_times(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.steps.values())]


@dataclass
class Job:
    trainer: str
    size: Size
    interval: int
    scratch: Path
    repairs: int = 0

    def run(self, allocation: Allocation, steps: float = math.inf) -> Attempt:
        """One attempt, until the allocation ends or it has trained ``steps`` steps.

        If a peer fails by itself, its newest checkpoint is deleted, and it gets the whole allocation again for free.
        """
        try:
            return self._attempt(allocation, steps)
        except TrialFailed:
            torn = newest_checkpoint(self.scratch / "checkpoints")
            if self.trainer == OURS or torn is None:
                raise
        if torn.is_dir():
            shutil.rmtree(torn)
        else:
            torn.unlink()
        self.repairs += 1
        return self._attempt(allocation, steps)

    def kept(self) -> int:
        """The step that one more attempt goes on from."""
        return min(self.run(Allocation(PATIENCE, victim=0), steps=1).steps) - 1

    def _attempt(self, allocation: Allocation, steps: float) -> Attempt:
        folder, log = (self.scratch / name for name in ("checkpoints", "log"))
        folder.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")

        def script() -> None:
            with log.open("ab", buffering=0) as file:

                def note(step: int) -> None:
                    file.write(f"{step} {time.monotonic()}\n".encode())

                SCRIPTS[self.trainer](self.size, folder, self.interval, note)

        outputs = [self.scratch / f"output-{rank}" for rank in range(RANKS)]
        with contextlib.ExitStack() as stack:
            ranks = [stack.enter_context(forked(*rank)) for rank in zip(as_ranks(RANKS, script), outputs, strict=True)]
            began = time.monotonic()
            while time.monotonic() < began + allocation.seconds and log.read_text().count("\n") < steps * RANKS:
                time.sleep(0.02)
                for process, output in zip(ranks, outputs, strict=True):
                    if process.exitcode is not None:
                        raise TrialFailed(process.exitcode, output)
            self._strike(ranks, allocation.victim)
            held = time.monotonic() - began
        ends: dict[int, float] = {}
        for step, moment in map(str.split, log.read_text().splitlines()):
            ends.setdefault(int(step), float(moment) - began)
        return Attempt(ends, held)

    def _strike(self, ranks: list[BaseProcess], victim: int | None) -> None:
        """After a loss only composer_ft has anything left to do, so the others' time ends there."""
        if victim is None:
            for process in ranks:
                process.terminate()
        else:
            ranks[victim].kill()
        if victim is None or self.trainer == OURS:
            give_up = time.monotonic() + GRACE
            while any(process.exitcode is None for process in ranks) and time.monotonic() < give_up:
                time.sleep(0.002)


def calibrate(trainer: str, size: Size, scratch: Path) -> tuple[float, float]:
    """The seconds of a step and of a save, from a short run with a save every fourth step."""
    ends = Job(trainer, size, 4, scratch).run(Allocation(PATIENCE, victim=0), steps=18).steps
    shutil.rmtree(scratch)
    step = median(ends[number + 1] - ends[number] for number in range(2, 17) if number % 4)
    return step, max(median(ends[number + 1] - ends[number] for number in (4, 8, 12, 16)) - step, 0.001)
