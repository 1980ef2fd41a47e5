"""Convert between Composer's times and the ledger's, and put a ``State`` on a fit's clock or on the run's.

Composer's own schedulers and algorithms then work on those clocks unchanged.
"""

import datetime
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from composer.core import State, Time, Timestamp, TimeUnit

from composer_ft.composer_adapter.internals.timing import other_clock
from composer_ft.ledger.records import FitRecord
from composer_ft.ledger.time import COUNTER_OF_UNIT, Span, Stamp


@dataclass(frozen=True)
class Reading:
    """What a clock shows as ``timestamp``, ``max_duration`` and ``dataloader_len``."""

    now: Stamp
    end: Span
    epoch_length: int | None

    @functools.cached_property
    def timestamp(self) -> Timestamp:
        return to_timestamp(self.now)


class Clocked:
    """Base class of the schedulers of ``over_fit`` and ``over_run``, which have no value before their fit is open."""

    span: str
    scheduler: Callable[..., float]


SPAN = "_composer_ft_clock"
"""The attribute that names an algorithm's clock."""


def span_of(algorithm: object) -> str | None:
    """The clock that an algorithm is on: ``"fit"``, ``"run"``, or None for the trainer's."""
    return getattr(algorithm, SPAN, None)


def shown(state: State, reading: Reading) -> AbstractContextManager[None]:
    """Within the block, ``state`` shows ``reading`` in place of the trainer's clock."""
    return other_clock(state, reading.timestamp, to_time(reading.end), reading.epoch_length)


def fit_reading(record: FitRecord, moment: Stamp) -> Reading:
    """What the fit's clock shows when the trainer's shows ``moment``."""
    elapsed = moment.since(record.start)
    length = record.start.until(record.target)
    if length.unit == "ep" and record.epoch_length is not None:
        # Schedulers turn epochs into batches by the loader's length, so count batches the same way.
        before = record.start.batch_in_epoch
        elapsed = replace(elapsed, batch=elapsed.epoch * record.epoch_length + moment.batch_in_epoch - before)
        if before:
            length = Span(length.value * record.epoch_length - before, "ba")
    return Reading(elapsed, length, record.epoch_length)


def run_reading(record: FitRecord, moment: Stamp, horizon: Span, first_epoch_length: int | None) -> Reading:
    """What the run's clock shows when the trainer's shows ``moment``.

    Loaders differ in length and a curve needs one unit, so an epoch always counts as the first fit's.
    """
    now = record.on_run_clock(moment)
    if horizon.unit == "ep" and first_epoch_length is not None and record.epoch_length is not None:
        into_epoch = moment.batch_in_epoch * first_epoch_length // record.epoch_length
        now = replace(now, batch=now.epoch * first_epoch_length + into_epoch)
    return Reading(now, horizon, first_epoch_length)


def to_stamp(timestamp: Timestamp) -> Stamp:
    return Stamp.from_counters(timestamp.state_dict())


def to_timestamp(stamp: Stamp) -> Timestamp:
    values = {
        name: datetime.timedelta(seconds=value) if name.endswith("_wct") else value
        for name, value in vars(stamp).items()
    }
    return Timestamp(**values)  # type: ignore[arg-type]


def to_span(time: Time) -> Span:
    return Span(int(time), time.unit.value)


def to_time(span: Span) -> Time:
    return Time(span.value, TimeUnit(span.unit))


def epoch_length(state: State) -> int | None:
    return None if state.dataloader_len is None else int(state.dataloader_len)


def is_at_last_step(state: State) -> bool:
    """Whether the fit has no batch left, even if its last epoch has still to end."""
    now = to_stamp(state.timestamp)
    end = to_span(state.max_duration)
    return now.reached(end) or now.batches_until(end, epoch_length(state)) == 0


def parse_total(total_duration: int | str | Time | None) -> Span | None:
    if total_duration is None:
        return None
    total = Time.from_input(total_duration, TimeUnit.EPOCH)
    if total.unit.value not in COUNTER_OF_UNIT or total.value <= 0:
        raise ValueError(
            f"total_duration must be a positive number of epochs, batches, samples or tokens, such as '10ep' or "
            f"'5000ba', not {total_duration!r}."
        )
    return to_span(total)
