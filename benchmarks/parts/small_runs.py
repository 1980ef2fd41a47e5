"""What shows on a small model: the cost of a step without a save, and memory over many saves.

Step: many short pairs of processes, one of each trainer, both with a save_folder. Each saves once, so that whatever
    a save leaves behind counts, and later gives the median time of its steps. The pairs' median ratio decides.
Flat: the resident size after save 10 and after save 1,000, with a save at every step and two checkpoints kept.
"""

import tempfile
from itertools import pairwise
from statistics import median

import psutil
from composer.core import Event

from parts.figures import at_most, in_turns, show
from parts.forks import in_fork
from parts.timeline import Timeline
from parts.workload import COMPOSER, OURS, AdamW, Workload, fit, saving

WARM_UP, TIMED = 30, 70
EARLY, LATE = 10, 1000


def step_time(way: str, workload: Workload) -> float:
    network, timeline = workload.network(), Timeline(workload, WARM_UP + TIMED)
    with tempfile.TemporaryDirectory() as folder:
        fit(way, workload, network, AdamW(network), callbacks=[timeline], **saving(folder, {2}))
    ends = list(timeline.times[Event.BATCH_END].values())[WARM_UP:]
    return median(later - earlier for earlier, later in pairwise(ends))


def report_step(device: str, rounds: int) -> None:
    workload = Workload(1, device, layers=2)
    times = in_turns((OURS, COMPOSER), 15 * rounds, lambda way: in_fork(step_time, way, workload))
    print("A step with no save")
    for way in times:
        show(way, times[way])
    ratios = [ours / stock for ours, stock in zip(*times.values(), strict=True)]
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
