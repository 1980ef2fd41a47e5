"""Repair what the ``load_state_dict`` of a user's callback or algorithm casts, replaces or leaves out.

A hook's other attributes are left alone: they may be timers, files or counts that belong to the process.
The notes on a hook hold the keys of its state that training has changed (``moved``), the attributes that point to
objects of the script (``links``), and the changed attributes that its state lacks (``unsaved``).
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from composer_ft.checkpoint.state import hooks
from composer_ft.objects import classes, fields
from composer_ft.objects.encoding import address_of
from composer_ft.objects.graph import Graph
from composer_ft.torch_utils import ordinary
from composer_ft.torch_utils.equality import cheap_digest, is_identical
from composer_ft.utils import tree

_Assign = Callable[[Any], None] | None
_Copy = Callable[[Any], Any]
_Load = Callable[[hooks.Pairs, _Copy], None]


class HookRepair:
    """Takes notes on the hooks at each save, and uses them around a restore."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._settings: dict[str, dict[Any, Any]] = {}
        """By a hook's path, the entries of its state that training has not changed, in outline.

        Such an entry may be an argument that is saved only for the record, and that the script may edit.
        """

    def notes(self, objects: Iterable[Any], states: hooks.Saved) -> hooks.Saved:
        """What ``restore`` needs to know of each hook, beside its state."""
        return [(name, self._notes_on(hook, state)) for hook, (name, state) in zip(objects, states, strict=True)]

    def restore(
        self, pairs: hooks.Pairs, load: _Load, notes: dict[int, Any], copied: _Copy, loaded: dict[int, Any]
    ) -> list[str]:
        """Load the hooks and repair them. Return what is still wrong.

        Args:
            pairs: The hooks, with their saved states.
            load: Calls their ``load_state_dict``, given ``pairs`` and ``copied``.
            notes: The saved notes, by the hook's id.
            copied: Copies a part of a saved state.
            loaded: Empty for a new restore. It gets, by the hook's id, the keys that have come back as saved.
        """
        followed = [
            (hook, saved, node.path, _outline(_state_or_none(hook)), self._linked_objects(notes[id(hook)]))
            for hook, saved in pairs
            if notes.get(id(hook)) and (node := self._graph.node_of(hook))
        ]
        load(pairs, copied)
        lost = []
        for hook, saved, path, before, linked in followed:
            moved = notes[id(hook)]["moved"]
            # At the second load, after FIT_START, an unchanged value does not mean that the hook has left it out.
            wrong = _repair_state(hook, saved, before, loaded.get(id(hook), moved), copied)
            if id(hook) not in loaded:
                lost += [f"{type(hook).__name__}'s {key!r}" for key in wrong]
                now = _state_or_none(hook) if moved else None
                loaded[id(hook)] = [key for key in moved if is_identical(_part(now, key), _part(saved, key))]
            for name, original in linked.items():
                self._link_again(hook, name, original)
            self._settings[path] = {key: _outline(saved[key]) for key in saved if key not in moved}
        return lost

    def _notes_on(self, hook: Any, state: Any) -> dict[str, Any] | None:
        node = self._graph.node_of(hook)
        if node is None or not isinstance(state, dict):
            return None
        settings = self._settings.get(node.path)
        if settings is None:
            settings = self._settings[node.path] = _outline(state)
        for key in [key for key in settings if not is_identical(settings[key], _outline(state.get(key)))]:
            del settings[key]
        attributes = fields.attributes_of(hook)
        nodes = {name: self._graph.node_of(value) for name, value in attributes.items()}
        changed = {*node.changes(), *(name for name, part in nodes.items() if part and part.owner and part.changes())}
        saved = {str(key).lstrip("_") for key in state}
        return {
            "moved": [key for key in state if key not in settings],
            "links": {name: part.path for name, part in nodes.items() if part is not None},
            "unsaved": [name for name in attributes if name in changed and name.lstrip("_") not in saved],
        }

    def _linked_objects(self, notes: dict[str, Any]) -> dict[str, Any]:
        nodes = {name: self._graph.node_at(path) for name, path in notes["links"].items()}
        return {name: node.value for name, node in nodes.items() if node is not None and node.value is not None}

    def _link_again(self, hook: Any, name: str, original: Any) -> None:
        """Give the hook back an object that it shares, say with a sampler, if it has loaded a copy in its place."""
        loaded = fields.attributes_of(hook).get(name)
        node = self._graph.node_of(original)
        is_alike = type(loaded) is type(original) or (fields.is_tensor(loaded) and fields.is_tensor(original))
        if loaded is original or node is None or not is_alike or self._graph.node_of(loaded) is not None:
            return
        # Of anything else, such as a file or an iterator, the new one has a state that the old one cannot get.
        is_followed = node.policy is not None and not node.policy.is_a_search
        if node.is_passive:
            has_the_saved_state = is_followed and _copy_into(loaded, original)
        else:
            has_the_saved_state = is_followed or fields.is_container(original)
        if has_the_saved_state:
            fields.set_fields(hook, {name: original})


def unsaved_attributes(notes: hooks.Saved) -> list[str]:
    """The attributes that training had changed and that their hook's ``state_dict`` does not name."""
    return [f"{kind}.{name}" for kind, of_hook in notes if of_hook for name in of_hook["unsaved"]]


def _copy_into(source: Any, target: Any) -> bool:
    """Give ``target`` the content of ``source``, if that can be done in place."""
    if isinstance(source, torch.nn.Module) or (isinstance(source, np.ndarray) and source.shape != target.shape):
        return False
    is_data = isinstance(source, (torch.Tensor, np.ndarray, *ordinary.NAMESPACES)) or fields.is_container(source)
    if not (is_data or fields.is_generator(source) or classes.is_pure_python(type(source))):
        return False
    fields.replace_fields(target, fields.fields_of(source))
    return True


def _repair_state(hook: Any, saved: Any, before: Any, keys: list[Any], copied: _Copy) -> list[Any]:
    """Repair the ``keys`` of the hook's state. Return those that stay wrong."""
    now = _state_or_none(hook)
    again = _state_or_none(hook)
    if not (keys and isinstance(now, dict) and isinstance(again, dict)):
        return []
    wrong = []
    for key in (key for key in keys if key in now and key in saved):
        assign = _attribute_setter(hook, key, now[key])
        if not _repair(now[key], again.get(key), saved[key], _part(before, key), assign, copied):
            wrong.append(key)
    return wrong


def _repair(now: Any, again: Any, saved: Any, before: Any, assign: _Assign, copied: _Copy) -> bool:
    """Make one part of a hook's state what was saved, and return whether that has worked.

    A ``state_dict`` mostly holds the live objects themselves. Those that two calls return alike can be written to.

    Args:
        now: The part, after loading.
        again: The same from a second call.
        saved: What it should be.
        before: Its outline before loading.
        assign: Puts another value in its place, if that is possible.
        copied: Copies ``saved``.
    """
    if _have_the_same_keys(now, saved):
        keys = now if isinstance(now, dict) else range(len(now))
        is_live = now is again and not isinstance(now, tuple)
        repaired = []
        for key in list(keys):
            set_item = functools.partial(now.__setitem__, key) if is_live else None
            repaired.append(_repair(now[key], _part(again, key), saved[key], _part(before, key), set_item, copied))
        if all(repaired):
            return True
    elif is_identical(now, saved) or not (_was_cast(now, saved) or is_identical(_outline(now), before)):
        return True  # Or the hook has changed it on purpose, such as a count of restarts.
    elif fields.is_tensor(now) and fields.is_tensor(saved) and _can_be_filled(now, again, saved):
        fields.fill_tensor(now, saved)
        return True
    if assign is not None:
        assign(copied(saved))
    return assign is not None


def _have_the_same_keys(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return bool(one.keys() == other.keys())
    return type(one) in (list, tuple) and len(one) == len(other)


def _was_cast(now: Any, saved: Any) -> bool:
    return type(now) is not type(saved) or getattr(now, "dtype", None) != getattr(saved, "dtype", None)


def _can_be_filled(now: torch.Tensor, again: Any, saved: torch.Tensor) -> bool:
    is_a_view = isinstance(again, torch.Tensor) and address_of(now) == address_of(again) != 0
    return now is again or (is_a_view and (now.shape, now.dtype) == (saved.shape, saved.dtype))


def _attribute_setter(hook: Any, key: Any, value: Any) -> _Assign:
    """A setter for the attribute that the state's ``key`` comes from, if its name and value show which that is."""
    attributes = fields.attributes_of(hook)
    for name in (str(key), f"_{key}"):
        if name in attributes and is_identical(attributes[name], value):
            return lambda saved: fields.set_fields(hook, {name: saved})
    return None


def _part(value: Any, key: Any) -> Any:
    try:
        return value[key] if not isinstance(value, dict) or key in value else fields.MISSING
    except (IndexError, TypeError):
        return fields.MISSING


def _state_or_none(hook: Any) -> Any:
    """The hook's ``state_dict``, or None if that fails, as it may before the hook's first event."""
    with contextlib.suppress(Exception):
        return hook.state_dict()
    return None


def _outline(value: Any) -> Any:
    """A copy with digests in place of tensors."""

    def small(path: tree.Path, leaf: Any) -> Any:
        if type(leaf) in ordinary.IMMUTABLE:
            return leaf
        if fields.is_tensor(leaf) or fields.is_array(leaf):
            return cheap_digest(leaf)
        with contextlib.suppress(Exception):  # The check of what can be saved names what is wrong with it.
            return copy.deepcopy(leaf)
        return None

    return tree.mapped(value, small)
