"""A seeded trace of preemptions, and the arithmetic that predicts how a trainer fares on it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

GRACE = 30
"""Seconds from SIGTERM to SIGKILL: Kubernetes' default, and about the shortest notice of a spot machine."""
WITHOUT_NOTICE = 0.25
GRID = sorted({round(1.2**power) for power in range(70)})


@dataclass(frozen=True)
class Allocation:
    seconds: float
    """From the start of the process to the signal."""
    has_notice: bool


@dataclass(frozen=True)
class Costs:
    """A trainer's measured costs, in seconds."""

    restart: float
    step: float
    save: float
    """What one save adds to the run."""
    lag: float
    """From the end of a step until its checkpoint can be resumed from."""
    exit: float
    """From SIGTERM to the end of the process."""
    saves_on_notice: bool


def draw(seconds: float, count: int, seed: int) -> list[Allocation]:
    """Allocations of ``seconds`` in all. Each is half the mean plus an exponential, so that few end in start-up."""
    generator = random.Random(seed)
    lengths = [1 + generator.expovariate(1) for _ in range(count)]
    sudden, scale = generator.sample(range(count), math.ceil(count * WITHOUT_NOTICE)), seconds / sum(lengths)
    return [Allocation(length * scale, number not in sudden) for number, length in enumerate(lengths)]


def predict(trace: Sequence[Allocation], costs: Costs, interval: int) -> tuple[float, float]:
    """Steps kept for each second held, and the share of steps redone."""
    work = interval * costs.step
    period = max(work + costs.save, costs.lag)
    done = kept = held = 0.0
    for allocation in trace:
        seconds = max(allocation.seconds - costs.restart, 0)
        periods, rest = divmod(seconds, period)
        steps = periods * interval + min(rest // costs.step, interval)
        if allocation.has_notice and costs.saves_on_notice:
            steps += 1  # The one that the signal came into.
            kept += steps
        else:
            kept += interval * max((seconds - work - costs.lag) // period + 1, 0)
        done += steps
        held += allocation.seconds + costs.exit * allocation.has_notice
    return kept / held, 1 - kept / max(done, 1)


def best_interval(trace: Sequence[Allocation], costs: Costs) -> int:
    """The best over copies of the trace stretched by up to 20%, as a save just before a kill cannot be planned."""
    stretches = [1 + percent / 100 for percent in range(-20, 21)]
    blurred = [Allocation(each.seconds * stretch, each.has_notice) for each in trace for stretch in stretches]
    return max(GRID, key=lambda interval: predict(blurred, costs, interval)[0])
