"""Build a curriculum's schedulers, and work out their rates without training."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from composer.core import Time, Timestamp

from composer_ft import tree
from composer_ft.clock import to_time
from composer_ft.counters import Span
from composer_ft.curriculum.build import build
from composer_ft.curriculum.lengths import Amount, Shape
from composer_ft.curriculum.names import is_import_path
from composer_ft.curriculum.schema import Part
from composer_ft.curriculum.source import Keys, Source
from composer_ft.curriculum.values import parse_span
from composer_ft.spelling import training_time

Scheduler = Callable[..., float]


@dataclass
class _State:
    """All that Composer's schedulers read of the state."""

    timestamp: Timestamp
    max_duration: Time
    dataloader_len: Time | None

    def get_elapsed_duration(self) -> Time:
        return self.timestamp.get(self.max_duration.unit) / self.max_duration


def times_in(part: Part) -> list[str]:
    """The times among a part's arguments, in Composer's spelling."""
    found: list[str] = []
    tree.mapped(
        part.arguments, lambda path, each: found.append(training_time(each) or "") if isinstance(each, str) else 0
    )
    return list(filter(None, found))


def unit_of(part: Part | None) -> str:
    """The unit in which to measure a curve, since Composer compares no two units."""
    times = [] if part is None else times_in(part)
    return next((unit for unit in ("tok", "sp") if any(time.endswith(unit) for time in times)), "ba")


def build_scheduler(source: Source, keys: Keys, part: Part, end: Span, shape: Shape) -> Scheduler:
    """A scheduler for a clock that ends at ``end``, with its times in that clock's unit if it needs them so."""
    scheduler: Scheduler = build(source, keys, "scheduler", part)
    if is_import_path(part.name) or _problem(scheduler, end, shape) is None:
        return scheduler
    unit = "ba" if end.unit == "ep" else end.unit

    def in_that_unit(path: tree.Path, value: Any) -> Any:
        time = training_time(value) if isinstance(value, str) else None
        if (
            time is None
            or not re.fullmatch(r"\d+(ep|ba|sp|tok)", time)
            or time.endswith(("ep", "ba") if unit == "ba" else unit)
        ):
            return value
        if (converted := shape.converted(parse_span(time), unit)) is None:
            raise source.error((*keys, *path), f"{value} cannot be counted in {unit} on this data")
        return str(converted)

    scheduler = build(source, keys, "scheduler", Part.of(part.name, **tree.mapped(part.arguments, in_that_unit)))
    if (error := _problem(scheduler, end, shape)) is not None:
        bare = [
            name for name, value in part.arguments.items() if name.startswith("t_") and isinstance(value, int | float)
        ]
        cause = f"{bare[0]} needs a unit, such as {part.arguments[bare[0]]}ba or 0.1dur" if bare else error
        raise source.error((*keys, *bare[:1]), f"{part.name} does not work over {end}: {cause}")
    return scheduler


def _problem(scheduler: Scheduler, end: Span, shape: Shape) -> Exception | None:
    """Composer's schedulers check their arguments only when they are called."""
    try:
        length = shape.length_of(end) or Amount()
        for now in (Amount(), length):
            factor(scheduler, now, end, shape.epoch_batches)
    except (ValueError, TypeError, AttributeError, ZeroDivisionError, RuntimeError) as error:
        return error
    return None


def factor(scheduler: Scheduler, now: Amount, end: Span, epoch_batches: int | None) -> float:
    epoch = now.batches // epoch_batches if epoch_batches else 0
    timestamp = Timestamp(epoch=epoch, batch=now.batches, sample=now.samples, token=now.tokens)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Training will give them.
        return scheduler(_State(timestamp, to_time(end), Time.from_batch(epoch_batches) if epoch_batches else None))
