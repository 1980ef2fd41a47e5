"""When to save, and what to keep."""

from collections.abc import Callable, Collection, Sequence

from composer.core import Event, State, Time
from composer.utils import create_interval_scheduler

from composer_ft import _composer, clock

Interval = int | str | Time | Callable[[State, Event], bool]

SAFE_EVENTS = (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT, Event.ITERATION_CHECKPOINT)


class WhenToSave:
    def __init__(self, interval: Interval) -> None:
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


def expired(history: Sequence[int], protected: Collection[int], keep: int) -> list[int]:
    """The checkpoints to delete, so that the newest ``keep`` remain beside the protected. Negative keeps all."""
    return [] if keep < 0 else [number for number in history if number not in protected][:-keep]
