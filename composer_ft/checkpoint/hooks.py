"""The state of callbacks, algorithms and schedulers.

Composer keys these by class name, so two of one class collide. Here each is told apart by its place among its kind.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from composer_ft import tree
from composer_ft.checkpoint.sharded import local_part
from composer_ft.equality import first_difference
from composer_ft.notices import warn
from composer_ft.shipped import memory

Saved = list[tuple[str, Any]]
"""Class names with states, in order."""


def capture(objects: Iterable[Any]) -> Saved:
    return [(type(each).__qualname__, _state_of(each)) for each in objects]


def twins_of(saved: Saved) -> Saved:
    """The entries that a dictionary by class name would lose, with their namesakes."""
    counts = Counter(name for name, _ in saved)
    return [(name, state) for name, state in saved if counts[name] > 1]


def with_twins(by_class: dict[str, Any], twins: Saved) -> Saved:
    shared_names = {name for name, _ in twins}
    return [*((name, state) for name, state in by_class.items() if name not in shared_names), *twins]


def pair(objects: Iterable[Any], saved: Saved, warn_if_new: bool = False) -> list[tuple[Any, Any]]:
    """Each object that has a saved state, with that state."""
    waiting = list(saved)
    pairs = []
    for each in objects:
        name = type(each).__qualname__
        place = next((place for place, (saved_name, _) in enumerate(waiting) if saved_name == name), None)
        if place is not None:
            pairs.append((each, waiting.pop(place)[1]))
        elif warn_if_new and set(each.state_dict()) - {"repr"}:
            warn(f"{name} is not in the checkpoint, so it starts with a fresh state.")
    return pairs


def restore(
    pairs: Iterable[tuple[Any, Any]], copied: Callable[[Any], Any] = copy.deepcopy, only_if_changed: bool = False
) -> None:
    for each, state in pairs:
        if only_if_changed and first_difference(_own_shards(_state_of(each)), _own_shards(state)) is None:
            continue
        # A copy, as some keep or edit what they are given, and the state may be needed again.
        each.load_state_dict(memory.restore(each, copied(state)))


def _own_shards(state: Any) -> Any:
    return tree.mapped(state, lambda path, value: local_part(value))


def _state_of(each: Any) -> Any:
    return memory.added(each, each.state_dict())
