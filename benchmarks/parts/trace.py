"""A seeded trace of faults, and the save interval that suits it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from composer_ft.checkpoint.save_timer import best_interval

GRACE = 30
"""Seconds from SIGTERM to SIGKILL: Kubernetes' default, and about the shortest notice of a spot machine."""
RANKS = 2


@dataclass(frozen=True)
class Allocation:
    seconds: float
    """From the start of the processes to the fault."""
    victim: int | None
    """The rank whose machine is lost without notice. None if the whole job is preempted, with notice."""

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s {'notice' if self.victim is None else f'rank {self.victim} lost'}"


def draw(seconds: float, count: int, seed: int) -> list[Allocation]:
    """Allocations of ``seconds`` in all, of which half end with a loss. Each is half the mean plus an exponential."""
    generator = random.Random(seed)
    lengths = [1 + generator.expovariate(1) for _ in range(count)]
    victims = [generator.randrange(RANKS) if number % 2 else None for number in range(count)]
    generator.shuffle(victims)
    return [
        Allocation(length * seconds / sum(lengths), victim) for length, victim in zip(lengths, victims, strict=True)
    ]


def steps_between_saves(trace: Sequence[Allocation], step: float, save: float) -> int:
    """Daly's optimum for a trainer that saves on notice, and so has only the losses to fear."""
    losses = sum(allocation.victim is not None for allocation in trace)
    return max(round(best_interval(save, sum(allocation.seconds for allocation in trace) / losses) / step), 1)
