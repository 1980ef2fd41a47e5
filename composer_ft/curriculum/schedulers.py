"""Build a curriculum's schedulers, and work out their learning rates without training."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from composer.core import Time, Timestamp

from composer_ft.composer_adapter.clock import to_time
from composer_ft.curriculum.build import build
from composer_ft.curriculum.config.names import is_import_path
from composer_ft.curriculum.config.schema import Component
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.curriculum.config.values import parse_span
from composer_ft.curriculum.lengths import Amount, Shape
from composer_ft.ledger.time import Span
from composer_ft.utils import tree
from composer_ft.utils.parsing import training_time

Scheduler = Callable[..., float]


@dataclass
class _State:
    """All that Composer's schedulers read of the state."""

    timestamp: Timestamp
    max_duration: Time
    dataloader_len: Time | None

    def get_elapsed_duration(self) -> Time:
        return self.timestamp.get(self.max_duration.unit) / self.max_duration


def units_in(value: Any) -> set[str]:
    """Find the units of all the times within a value of the file, such as a component's arguments."""
    if isinstance(value, dict | list):
        return set().union(*map(units_in, value.values() if isinstance(value, dict) else value))
    time = training_time(value) if isinstance(value, str) else None
    return {time.lstrip("0123456789.")} if time else set()


def unit_of(component: Component | None) -> str:
    """Choose the unit in which to measure a component's progress, since Composer compares no two units."""
    units = units_in(component and component.arguments)
    return next((unit for unit in ("tok", "sp") if unit in units), "ba")


def build_scheduler(source: Source, keys: Keys, component: Component, end: Span, shape: Shape) -> Scheduler:
    """Build a scheduler that ends at ``end``. Its times are converted to that unit if it fails without."""
    scheduler: Scheduler = build(source, keys, "scheduler", component)
    if is_import_path(component.name) or _problem(scheduler, end, shape) is None:
        return scheduler
    unit = "ba" if end.unit == "ep" else end.unit

    def in_that_unit(path: tree.Path, value: Any) -> Any:
        time = (isinstance(value, str) and training_time(value)) or ""
        if not re.fullmatch(r"\d+(ep|ba|sp|tok)", time) or time.endswith(("ep", "ba") if unit == "ba" else unit):
            return value
        if (converted := shape.converted(parse_span(time), unit)) is None:
            raise source.error((*keys, *path), f"{value} cannot be counted in {unit} on this data")
        return str(converted)

    given = component.arguments
    scheduler = build(source, keys, "scheduler", Component.of(component.name, **tree.mapped(given, in_that_unit)))
    if (error := _problem(scheduler, end, shape)) is not None:
        bare = [name for name, value in given.items() if name.startswith("t_") and isinstance(value, int | float)]
        cause = f"{bare[0]} needs a unit, such as {given[bare[0]]}ba or 0.1dur" if bare else error
        raise source.error((*keys, *bare[:1]), f"{component.name} does not work over {end}: {cause}")
    return scheduler


def _problem(scheduler: Scheduler, end: Span, shape: Shape) -> Exception | None:
    """Call a scheduler at its start and its end, since Composer's check their arguments only then."""
    try:
        for now in (Amount(), shape.length_of(end) or Amount()):
            lr_factor(scheduler, now, end, shape.epoch_batches)
    except (ValueError, TypeError, AttributeError, ZeroDivisionError, RuntimeError) as error:
        return error
    return None


def lr_factor(scheduler: Scheduler, now: Amount, end: Span, epoch_batches: int | None) -> float:
    """Compute what a scheduler multiplies the learning rate by at ``now``."""
    epoch = now.batches // epoch_batches if epoch_batches else 0
    timestamp = Timestamp(epoch=epoch, batch=now.batches, sample=now.samples, token=now.tokens)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Training will give them.
        return scheduler(_State(timestamp, to_time(end), Time.from_batch(epoch_batches) if epoch_batches else None))
