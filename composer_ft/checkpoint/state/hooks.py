"""Match saved states to callbacks, algorithms and schedulers, which are together called hooks.

Composer keys these by class name, so two of one class ("twins") collide. Here twins are told apart by their order.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from composer_ft.utils.logging import warn

Saved = list[tuple[str, Any]]
"""Class names with states, in order."""
Pairs = list[tuple[Any, Any]]
"""Live hooks with their saved states."""


def twins_of(saved: Saved) -> Saved:
    """The entries that share a class name, which a dictionary by class name cannot hold."""
    counts = Counter(name for name, _ in saved)
    return [(name, state) for name, state in saved if counts[name] > 1]


def with_twins(by_class: dict[str, Any], twins: Saved) -> Saved:
    """Rebuild the whole list from Composer's dictionary and the result of ``twins_of``."""
    shared_names = {name for name, _ in twins}
    return [*((name, state) for name, state in by_class.items() if name not in shared_names), *twins]


def pair(hooks: Iterable[Any], saved: Saved, warn_if_new: bool = False) -> Pairs:
    """Each hook that has a saved state, with that state."""
    waiting = list(saved)
    pairs = []
    for hook in hooks:
        name = type(hook).__qualname__
        place = next((place for place, (saved_name, _) in enumerate(waiting) if saved_name == name), None)
        if place is not None:
            pairs.append((hook, waiting.pop(place)[1]))
        elif warn_if_new and set(hook.state_dict()) - {"repr"}:
            warn(f"{name} is not in the checkpoint, so it starts with a fresh state.")
    return pairs
