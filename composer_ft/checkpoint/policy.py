"""When to save."""

import datetime
from collections.abc import Callable

from composer.core import Event, State, Time
from composer.utils import create_interval_scheduler

from composer_ft import _composer, clock
from composer_ft.checkpoint.pace import Pace
from composer_ft.spelling import seconds_in

Interval = int | str | Time | datetime.timedelta | Callable[[State, Event], bool]

SAFE_EVENTS = (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT, Event.ITERATION_CHECKPOINT)


class WhenToSave:
    def __init__(self, interval: Interval) -> None:
        seconds = _seconds_of(interval)
        self.pace = Pace(seconds)
        """It measures what saves cost under any interval."""
        self.goes_by_the_wall_clock = seconds is not None or (isinstance(interval, str) and interval.lower() == "auto")
        self.is_due: Callable[[State, Event], bool] = lambda state, event: False
        if not (self.goes_by_the_wall_clock or isinstance(interval, datetime.timedelta)):
            self.is_due = interval if callable(interval) else create_interval_scheduler(interval, False)
        self.requested = False
        """Whether this rank wants a save."""
        self.owed = False
        """Whether all ranks know that the next safe point is saved."""


def can_save(state: State) -> bool:
    """Whether a restart can go on from the end of a checkpoint event.

    At the fit's last step, the save comes after the hooks and the evaluation that are still due.
    """
    return not clock.is_at_last_step(state) and not iteration_is_ending(state)


def iteration_is_ending(state: State) -> bool:
    length = _composer.iteration_length(state)
    if length is None:
        return False
    timestamp = state.timestamp
    return bool((timestamp.epoch_in_iteration if length.unit.value == "ep" else timestamp.token_in_iteration) >= length)


def _seconds_of(interval: Interval) -> float | None:
    seconds = None
    if isinstance(interval, datetime.timedelta):
        seconds = interval.total_seconds()
    elif isinstance(interval, str | Time):
        seconds = seconds_in(str(interval))
    if seconds is not None and seconds <= 0:
        raise ValueError(f"save_interval must be longer than 0, not {interval!r}.")
    return seconds
