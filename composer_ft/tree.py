"""Walk the dicts, lists and tuples that state is made of."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

Path = tuple[Any, ...]


def mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """New containers of the same types, with ``change(path, leaf)`` in place of each leaf."""
    if isinstance(value, dict):
        changed = copy.copy(value)  # A model's state_dict has an attribute with its modules' versions.
        for key, item in value.items():
            changed[key] = mapped(item, change, (*path, key))
        return changed
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change, (*path, index)) for index, item in enumerate(value))
    return change(path, value)


def leaves(value: Any) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict | list | tuple):
            waiting.extend(each.values() if isinstance(each, dict) else each)
        else:
            yield each


def replaced(value: Any, path: Path, part: Any) -> Any:
    """``value`` with ``part`` at ``path``. Only the containers on the way are copied."""
    if not path:
        return part
    changed = copy.copy(value) if isinstance(value, dict) else list(value)
    changed[path[0]] = replaced(value[path[0]], path[1:], part)
    return tuple(changed) if isinstance(value, tuple) else changed
