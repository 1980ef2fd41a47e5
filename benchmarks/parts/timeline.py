"""What a process notes of itself while it trains under Composer's events."""

import math
import resource
from collections import defaultdict
from collections.abc import Callable

import psutil
from composer.core import Callback, Event, State
from composer.loggers import Logger

from parts.workload import Stopped, Workload

UPDATE = "update"
MARKED = (Event.BATCH_START, Event.BEFORE_TRAIN_BATCH, Event.AFTER_BACKWARD, Event.BATCH_END)


class Timeline(Callback):
    """Notes ``times[event][step]``, with steps counted from 1, and stops after ``steps`` steps in this process."""

    def __init__(self, workload: Workload, steps: int, after_step: Callable[[int], object] = lambda step: None) -> None:
        self.times: dict[Event | str, dict[int, float]] = defaultdict(dict)
        self._now, self._steps, self._after_step, self._step = workload.now, steps, after_step, 0

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.BATCH_START:
            self._step = int(state.timestamp.batch) + 1
        if event in MARKED:
            self.times[event][self._step] = self._now()
        if event is Event.BATCH_END:
            self._after_step(self._step)
            if len(self.times[event]) == self._steps:
                raise Stopped

    def note_update(self) -> None:
        self.times[UPDATE][self._step] = self._now()


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def bytes_read() -> float:
    """``rchar``: through system calls, not through a memory map. NaN where the kernel does not count."""
    try:
        return psutil.Process().io_counters().read_chars
    except (AttributeError, OSError, ValueError):
        return math.nan
