"""Read the private parts of Composer's clock, schedulers and intervals."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from composer.core import State, Time, Timestamp
from composer.optim import scheduler as composer_schedulers
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

convert_time = composer_schedulers._convert_time


@contextlib.contextmanager
def other_clock(state: Any, timestamp: Timestamp, end: Time | None, epoch_length: int | None) -> Iterator[None]:
    """Within the block, ``state`` shows another time, ``max_duration`` and epoch length."""
    real = state.timestamp, state._max_duration, state._dataloader_len
    state.timestamp = timestamp
    state._max_duration = end
    state._dataloader_len = None if epoch_length is None else Time.from_batch(epoch_length)
    try:
        yield
    finally:
        state.timestamp, state._max_duration, state._dataloader_len = real


def iteration_length(state: State) -> Time | None:
    return state._iteration_length


def _closure_cell(function: Any, name: str) -> types.CellType | None:
    """A variable that one of Composer's own closures keeps."""
    if not isinstance(function, types.FunctionType) or not function.__module__.startswith("composer."):
        return None
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get(name)


def scheduler_function(scheduler: LRScheduler) -> Callable[..., float] | None:
    """The Composer scheduler that ``scheduler`` was compiled from, or None for a native one."""
    cell = _closure_cell(scheduler.lr_lambdas[0], "scheduler") if isinstance(scheduler, LambdaLR) else None
    return None if cell is None else cell.cell_contents


def interval_of(is_due: Any) -> Time | None:
    """The interval behind a function that Composer made from a time string."""
    cell = _closure_cell(is_due, "time_interval")
    return None if cell is None else cell.cell_contents


def last_batch_due(is_due: Any) -> types.CellType | None:
    """The cell in which an interval function keeps its last batch, so as not to be due again at the fit's end."""
    return _closure_cell(is_due, "last_batch_seen")
