"""Map over nested dicts, lists and tuples, such as a ``state_dict``. No function here changes its input."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

Path = tuple[Any, ...]
"""The keys and indices that lead from the root to a value."""


def mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """New containers of the same types, with ``change(path, leaf)`` in place of each leaf."""
    if isinstance(value, dict):
        changed = copy.copy(value)  # A model's state_dict has an attribute with its modules' versions.
        for key, item in value.items():
            changed[key] = mapped(item, change, (*path, key))
        return changed
    if type(value) in (list, tuple, deque):
        items = (mapped(item, change, (*path, index)) for index, item in enumerate(value))
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    return change(path, value)


def replaced(value: Any, path: Path, part: Any) -> Any:
    """``value`` with ``part`` at ``path``. Only the containers on the way are copied."""
    if not path:
        return part
    changed = list(value) if isinstance(value, tuple) else copy.copy(value)
    changed[path[0]] = replaced(value[path[0]], path[1:], part)
    return tuple(changed) if isinstance(value, tuple) else changed


def rewritten(value: Any, change: Callable[[Any], Any], done: dict[int, Any] | None = None) -> Any:
    """``value`` with ``change(part)`` in place of each container or leaf, top down. Shared parts stay shared."""
    done = {} if done is None else done
    if id(value) in done:
        return done[id(value)][1]
    result = change(value)
    if result is value and isinstance(value, dict):
        items = {key: rewritten(item, change, done) for key, item in value.items()}
        if any(items[key] is not item for key, item in value.items()):
            result = copy.copy(value)
            result.clear()
            result.update(items)
    elif result is value and type(value) in (list, tuple):
        parts = [rewritten(item, change, done) for item in value]
        if any(new is not old for new, old in zip(parts, value, strict=True)):
            result = type(value)(parts)
    done[id(value)] = value, result
    return result


def at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key] if isinstance(value, dict | list | tuple | deque) else getattr(value, key)
    return value
