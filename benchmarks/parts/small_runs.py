"""What shows on a small model: the cost of a step without a save, and memory over many saves.

Step: two processes on one core, one of each trainer, both with a save_folder, take turns of ten steps, so that both
    see the same machine. Each has saved once, so that whatever a save leaves behind counts. A pair's ratio is the
    median over its turns, and the median of the pairs decides.
Flat: the resident size after save 10 and after save 1,000, with a save at every step and two checkpoints kept.
"""

import os
import tempfile
from functools import partial
from itertools import pairwise
from multiprocessing import Semaphore
from statistics import median
from typing import Any

import psutil
from composer.core import Event

from parts.figures import at_most, show
from parts.forks import in_fork, in_forks
from parts.timeline import Timeline
from parts.workload import COMPOSER, OURS, AdamW, Workload, fit, saving

TURN, TURNS, WARM_UP = 10, 50, 5
EARLY, LATE = 10, 1000


def turns_of(way: str, workload: Workload, mine: Any, other: Any) -> list[float]:
    """The median time of a step in each turn."""

    def after_step(step: int) -> None:
        if not step % TURN:
            other.release()
            if step < TURN * TURNS:
                mine.acquire()

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    network, timeline = workload.network(), Timeline(workload, TURN * TURNS, after_step)
    mine.acquire()
    with tempfile.TemporaryDirectory() as folder:
        fit(way, workload, network, AdamW(network), callbacks=[timeline], **saving(folder, {2}))
    ends = list(timeline.times[Event.BATCH_END].values())
    turns = (ends[start : start + TURN] for start in range(WARM_UP * TURN, len(ends) - TURN, TURN))
    return [median(later - earlier for earlier, later in pairwise(turn)) for turn in turns]


def report_step(device: str, rounds: int) -> None:
    workload, pairs = Workload(0.3, device, layers=1), []
    for _ in range(3 * rounds):
        first, second = Semaphore(1), Semaphore(0)
        ours, stock = (OURS, workload, first, second), (COMPOSER, workload, second, first)
        pairs.append(in_forks(partial(turns_of, *ours), partial(turns_of, *stock)))
    print("A step with no save")
    for side, way in enumerate((OURS, COMPOSER)):
        show(way, [median(pair[side]) for pair in pairs])
    ratios = [median(ours / stock for ours, stock in zip(*pair, strict=True)) for pair in pairs]
    at_most(f"against {COMPOSER}", show("ratio within a pair", ratios, "x", 1), 1.03)


def resident_sizes(workload: Workload) -> tuple[int, int]:
    network, sizes = workload.network(), []
    timeline = Timeline(workload, LATE + 1, lambda step: sizes.append(psutil.Process().memory_info().rss))
    with tempfile.TemporaryDirectory() as folder:
        fit(OURS, workload, network, AdamW(network), callbacks=[timeline], **saving(folder, "1ba"))
    return sizes[EARLY], sizes[LATE]


def report_flat(device: str) -> None:
    workload = Workload(1, device, layers=2)
    early, late = in_fork(resident_sizes, workload)
    print(f"Memory over {LATE:,} saves of {workload.megabytes} MB")
    print(f"  {early / 1e6:.1f} MB after save {EARLY}, {late / 1e6:.1f} MB after save {LATE:,}")
    at_most("growth", late / early, 1.02)
