"""What shows on a small model: the cost of a step without a save, and memory over many saves.

Step: two processes on one core, one of each trainer, both with a save_folder, take turns of ten steps, so that both
    see the same machine. Each has saved once, so that whatever a save leaves behind counts. A pair's ratio is the
    median over its turns, and the median of the pairs decides. Every step of ours is recorded for the restart check.
    A second round gives ours a SpikeGuard and a hang_timeout, and Composer's nothing.
Record: the restart check's file and the memory behind it, over a million steps that are handed to it as a trainer
    would, with no model. A save begins at an interval, and is committed 50 steps later.
Flat: the resident size after save 10 and after save 1,000, with a save at every step and two checkpoints kept.
"""

import os
import tempfile
import tracemalloc
from functools import partial
from itertools import pairwise
from multiprocessing import Semaphore
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from composer.core import Event

from composer_ft.algorithms import SpikeGuard
from composer_ft.resume_check.comparison import Step
from composer_ft.resume_check.record import Origin, StepRecord
from composer_ft.storage.registry import backend_for
from parts.figures import at_most, show
from parts.forks import in_fork, in_forks
from parts.timeline import Timeline
from parts.workload import COMPOSER, OURS, AdamW, Workload, fit, saving

TURN, WARM_UP = 10, 5
EARLY, LATE = 10, 1000
MILLION, STEPS_TO_A_COMMIT = 1_000_000, 50


def turns_of(way: str, workload: Workload, count: int, mine: Any, other: Any, **arguments: Any) -> list[float]:
    """The median time of a step in each turn."""

    def after_step(step: int) -> None:
        if not step % TURN:
            other.release()
            if step < TURN * count:
                mine.acquire()

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    network, timeline = workload.network(), Timeline(workload, TURN * count, after_step)
    mine.acquire()
    with tempfile.TemporaryDirectory() as folder:
        fit(way, workload, network, AdamW(network), callbacks=[timeline], **saving(folder, {2}), **arguments)
    ends = list(timeline.times[Event.BATCH_END].values())
    turns = (ends[start : start + TURN] for start in range(WARM_UP * TURN, len(ends) - TURN, TURN))
    return [median(later - earlier for earlier, later in pairwise(turn)) for turn in turns]


def report_step(workload: Workload, count: int, turns: int, limit: float, is_guarded: bool = False) -> None:
    """``count`` pairs of processes take ``turns`` turns."""
    pairs = []
    guards = {"algorithms": [SpikeGuard(rewind_interval=MILLION)], "hang_timeout": "10min"} if is_guarded else {}
    for _ in range(count):
        first, second = Semaphore(1), Semaphore(0)
        ours, stock = (OURS, workload, turns, first, second), (COMPOSER, workload, turns, second, first)
        pairs.append(in_forks(partial(turns_of, *ours, **guards), partial(turns_of, *stock)))
    print("A step with no save" + (", with SpikeGuard and hang_timeout" if is_guarded else ""))
    for side, way in enumerate((OURS, COMPOSER)):
        show(way, [median(pair[side]) for pair in pairs])
    ratios = [median(ours / stock for ours, stock in zip(*pair, strict=True)) for pair in pairs]
    at_most(f"against {COMPOSER}", show("ratio within a pair", ratios, "x", 1), limit)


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


def record_sizes(interval: int) -> list[tuple[int, int]]:
    """The largest file and the peak memory, in bytes, within the first tenth of the steps and within all."""
    step = Step(*["0123abcd"] * 5, "0.0009876543210987654", "2.3456789012345678")
    peaks = []
    largest = 0
    with tempfile.TemporaryDirectory() as folder:
        record = StepRecord(backend_for(folder), "start", 0)
        record.begin_fit(0, Origin(None, 0), {})
        (path,) = Path(folder).glob("attempts/*")
        tracemalloc.start()
        for number in range(1, MILLION + 1):
            if record.wants(number - 1):
                record.add(number - 1, step)
                largest = max(largest, path.stat().st_size)
            if not number % interval:
                record.save_began(number)
            if number > interval and number % interval == STEPS_TO_A_COMMIT:
                record.saved(number - STEPS_TO_A_COMMIT)
            if number in (MILLION // 10, MILLION):
                peaks.append((largest, tracemalloc.get_traced_memory()[1]))
        record.end_fit()
    return peaks


def report_record() -> None:
    print(f"The restart check's record over {MILLION:,} steps")
    for interval in (100, 2000, 30_000, MILLION):
        (early, _), (late, memory) = in_fork(record_sizes, interval)
        print(f"  a save every {interval:,} steps: at most {late / 1e3:.0f} kB, and {memory / 1e3:.0f} kB of memory")
        at_most("growth after the first tenth", late / early, 1.02)
