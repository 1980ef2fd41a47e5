"""Read the trainer's ``save_interval``."""

import datetime
from collections.abc import Callable

from composer.core import Event, State, Time, TimeUnit
from composer.utils import create_interval_scheduler

from composer_ft.checkpoint.save_policy import SavePolicy
from composer_ft.composer_adapter.internals.timing import iteration_length
from composer_ft.ledger.time import Span
from composer_ft.utils.parsing import seconds_in

IsDue = Callable[[State, Event], bool]
Interval = int | str | Time | datetime.timedelta | IsDue


def parse_interval(interval: Interval) -> tuple[SavePolicy, IsDue]:
    """Make the policy, which keeps an interval of wall time, and the test for one that Composer counts."""
    seconds = None
    if isinstance(interval, datetime.timedelta):
        seconds = interval.total_seconds()
    elif isinstance(interval, str | Time):
        seconds = seconds_in(str(interval))
    if seconds is not None and seconds <= 0:
        raise ValueError(f"save_interval must be longer than 0, not {interval!r}.")
    is_automatic = isinstance(interval, str) and interval.lower() == "auto"
    if isinstance(interval, datetime.timedelta) or seconds is not None or is_automatic:
        return SavePolicy(by_wall_clock=True, seconds=seconds), lambda state, event: False
    if callable(interval):
        return SavePolicy(), interval
    is_due = create_interval_scheduler(interval, False)
    time = Time.from_input(interval, TimeUnit.EPOCH)
    return SavePolicy(counted=Span(int(time.value), time.unit.value) if time.value >= 1 else None), is_due


def iteration_is_ending(state: State) -> bool:
    """Whether the events that end an iteration are still to come, which a restart from here would miss."""
    length = iteration_length(state)
    if length is None:
        return False
    timestamp = state.timestamp
    return bool((timestamp.epoch_in_iteration if length.unit.value == "ep" else timestamp.token_in_iteration) >= length)
