"""Stop early enough for a last step and a save to fit into the job's time."""

import datetime
import math
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable

import psutil

from composer_ft.preemption.launcher_link import ELASTIC_SINCE
from composer_ft.preemption.signals import in_notebook
from composer_ft.utils.parsing import seconds_in

_STEPS_REMEMBERED = 100
_SLACK = 15.0
"""Seconds for the launcher's start and the process's exit, or a tenth of the time if that is less."""


def parse_limit(limit: str | float | datetime.timedelta | None, argument: str = "time_limit") -> float | None:
    """Read a time that was given as ``argument``, as seconds."""
    if limit is None:
        return None
    seconds = limit.total_seconds() if isinstance(limit, datetime.timedelta) else limit
    seconds = seconds_in(seconds) if isinstance(seconds, str) else seconds  # type: ignore[assignment]
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"{argument} takes seconds above 0, a timedelta, or a time such as '3h30m', not {limit!r}.")
    return seconds


def process_start() -> float:
    """When this process began, in seconds since the epoch."""
    # psutil counts from a boot time that it knows only to the second.
    boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else psutil.boot_time()
    return float(psutil.Process().create_time() - psutil.boot_time() + boot)


class Deadline:
    """Times the steps of a job that runs from ``start`` to ``end``, in seconds since the epoch."""

    def __init__(self, start: float, end: float, clock: Callable[[], float] = time.time) -> None:
        self._end = end - min(_SLACK, max(end - start, 0) / 10)
        self._clock = clock
        self._steps: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._count = 0
        self._since: float | None = None

    @classmethod
    def of_this_job(cls, limit: float | None) -> "Deadline":
        """``limit`` seconds after the process or its elastic launcher began, or the SLURM job's end if sooner."""
        start = time.time() if in_notebook() else float(os.environ.get(ELASTIC_SINCE) or process_start())
        slurm = os.environ.get("SLURM_JOB_END_TIME", "")
        ends = [int(slurm)] if slurm.isdigit() and int(slurm) else []
        return cls(start, min([*ends, start + (limit or math.inf)]))

    @property
    def usual_step(self) -> float:
        """The seconds from one vote to the next, or 0 while only the first step has been timed."""
        return statistics.median(self._steps) if self._count > 1 else 0.0

    def begin_step(self) -> None:
        self._since = self._since or self._clock()

    def pause(self) -> None:
        """What comes until the next step is no part of it."""
        self._since = None

    def has_passed(self) -> bool:
        return self._clock() >= self._end

    def is_near(self, save_seconds: float) -> bool:
        """Whether to stop at this vote. Never before the first step, so that each attempt gets somewhere."""
        now = self._clock()
        if self._since is not None:
            self._count += 1
            if self._count == 2:
                self._steps.clear()  # The first step also compiles and warms up.
            self._steps.append(now - self._since)
            self._since = now
        return bool(self._steps) and now + 2 * (max(self._steps) + save_seconds) >= self._end
