"""Save the fields in which a scope's objects differ from their baselines, and restore them in place.

An object is saved together with its containers and tensors, because they may describe each other. If one changed field
cannot be saved, such as an open file or a large cache, the others are left out too, unless they are safe alone.
The checkpoint lists what could not be saved, so that a restart can name it.
"""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from composer_ft.objects import fields, policies
from composer_ft.objects.encoding import VIEW, Decoder, Encoder, Unresolved, Unsaveable, has_form_of, meta_tensor_of
from composer_ft.objects.fields import CONTENT, KEYS, MISSING, Fields
from composer_ft.objects.graph import Graph, Node, Scope
from composer_ft.objects.members import baseline_indices, reuse_baseline_members
from composer_ft.objects.walk import every_field, no_field
from composer_ft.torch_utils.equality import first_difference, is_identical
from composer_ft.torch_utils.internals import modules

Saved = dict[str, dict[str, Any]]
"""``{"changed": {key: {field: encoded value}}, "unsaved": {key: {field: reason}}}``. A key is ``name:Class``."""
FieldTest = Callable[[Node, Any], bool]
SavedFieldTest = Callable[[Node, Any, Any], bool]
_Changed = tuple[str, Node, Fields]  # A node's key, the node, and its changed fields.

_UNSAFE_FLAG = "a flag that may stand for what its helper has opened"
_INDICES = "composer_ft places"
"""An extra field of a long list or dict: each member's index in the baseline."""


def links_only(node: Node, name: Any) -> bool:
    """A ``FieldTest`` for the fields whose baseline leads to other objects, and not only to numbers or strings."""
    return _leads_to_an_object(node.baseline.get(name))


def capture(scope: Scope, encoder: Encoder, skip: Callable[[Node], bool] = lambda node: False) -> Saved:
    """Encode each node's changes, unless ``skip(node)``. The result shares memory with the live objects."""
    saved: Saved = {"changed": {}, "unsaved": {}}
    earlier_links = len(encoder.linked)
    waiting = list(scope)
    adopted: set[Node] = set()
    incomplete: set[Node] = set()
    while waiting:
        # Inner objects first, as an object's flags are saved only if the objects that it holds are complete.
        for owner_key, group in reversed(_changes_by_owner(waiting, skip).items()):
            _capture_object(owner_key, group, encoder, saved, incomplete)
        # An object that only a callback held at first, such as a transform for later epochs, may be in use now.
        in_use = _passive_nodes(encoder.linked[earlier_links:], adopted)
        waiting = [(node.path, node) for node in in_use if node not in scope]
    return saved


def restore(
    graph: Graph,
    scope: Scope,
    saved: Saved,
    decoder: Decoder,
    resets: FieldTest = every_field,
    applies: SavedFieldTest = every_field,
    keeps_equal_values: bool = True,
) -> list[str]:
    """Give the objects their saved fields, and undo the other changes that this process has made to them.

    ``resets(node, name)`` says whether a field that was not saved goes back to its baseline, and
    ``applies(node, name, encoded)`` whether a saved one is written. ``keeps_equal_values`` keeps a live value that
    equals the saved one, as an iterator may be using it. Return a description of each field that is not restored.
    """
    changed = {graph.own_path(key): values for key, values in saved["changed"].items()}
    # An older checkpoint does not name the class of every object.
    nodes = {f"{name}:" if f"{name}:" in changed else _key(name, node): node for name, node in scope}
    for key in changed.keys() - nodes.keys():  # Passive nodes are saved under their paths.
        node = graph.node_at(key.rpartition(":")[0])
        if node is not None and _key(node.path, node) == key:
            nodes[key] = node
    incomplete = {nodes[key] for key in map(graph.own_path, saved["unsaved"]) if key in nodes}

    problems = []
    for key, node in nodes.items():
        if node.value is None:
            continue
        updates = {}
        # An incomplete object is not reset: a cache that this process has filled must keep the fields that describe it.
        if resets is not no_field and _owner_of(node) not in incomplete:
            updates = _fields_to_reset(graph, node, resets)
        saved_fields = dict(changed.get(key, {}))
        indices = saved_fields.pop(_INDICES, ())
        if saved_fields:
            problems += _decode_fields(node, saved_fields, updates, decoder, applies, keeps_equal_values)
        if updates:
            fields.set_fields(node.value, updates)
        if indices:
            reuse_baseline_members(node.value, node.baseline_members(), indices)
    return problems


def unsaved_fields(saved: Saved) -> list[str]:
    """``Class.field (reason)`` for each field that had changed but could not be saved."""
    return [f"{key.rpartition(':')[2]}.{name} ({reason})" for key, name, reason in _unsaved(saved)]


def unsaved_structure(saved: Saved) -> dict[str, str]:
    """By key, why a change to a module's children, tensors or class could not be saved."""
    return {key: reason for key, name, reason in _unsaved(saved) if name in modules.STRUCTURE}


def _unsaved(saved: Saved) -> Iterator[tuple[str, Any, str]]:
    return ((key, name, reason) for key, reasons in saved["unsaved"].items() for name, reason in reasons.items())


def _key(name: str, node: Node) -> str:
    """The class is part of the key, so that after an edit no state is written into another kind of object."""
    return f"{name}:{node.kind}"


def _owner_of(node: Node) -> Node:
    return (None if node.owner is None else node.owner()) or node


def _changes_by_owner(nodes: list[tuple[str, Node]], skip: Callable[[Node], bool]) -> dict[str, list[_Changed]]:
    names = {node: name for name, node in nodes}
    groups = defaultdict(list)
    for name, node in nodes:
        if node.value is not None and not skip(node) and (changes := node.changes()):
            owner = _owner_of(node)
            groups[_key(names.get(owner, owner.path), owner)].append((_key(name, node), node, changes))
    return groups


def _capture_object(owner_key: str, group: list[_Changed], encoder: Encoder, saved: Saved, partial: set[Node]) -> None:
    """Add an object, its containers and its tensors to ``saved``. If anything is left out, add it to ``partial``."""
    owner = _owner_of(group[0][1])
    unsaved = {}
    encoded = []
    limit = max(node.policy.size_limit for _, node, _ in group if node.policy is not None)
    for key, node, changes in group:
        for name, value in changes.items():
            is_exempt = _is_always_saved(node, name)
            try:
                *entry, bytes_left = encoder.encode_field(node, name, value, math.inf if is_exempt else limit)
            except (Unsaveable, RuntimeError) as cause:  # Too deep, or changed by a thread meanwhile.
                unsaved[name if key == owner_key else node.path.rpartition(".")[2]] = str(cause)
            else:
                encoded.append((key, node, name, value, entry))
                limit = limit if is_exempt else bytes_left
    # If a helper is incomplete, a flag of its holder may say "opened" of something that a new process must open again.
    flags = [name for _, node, name, value, _ in encoded if node is owner and isinstance(value, bool)]
    unsafe_flags = dict.fromkeys(flags, _UNSAFE_FLAG) if flags and _holds_a_helper_in(partial, owner) else {}
    if unsaved or unsafe_flags:
        saved["unsaved"][owner_key] = {**unsaved, **unsafe_flags}
        partial.add(owner)
    for key, node, name, value, (saved_name, saved_value) in encoded:
        if not (node is owner and name in unsafe_flags) and (not unsaved or _is_safe_alone(node, name, value)):
            saved["changed"].setdefault(key, {})[saved_name] = saved_value
    for key, node, _ in group:
        if not unsaved and (members := node.baseline_members()) and (indices := baseline_indices(node.value, members)):
            saved["changed"][key][_INDICES] = indices


def _holds_a_helper_in(nodes: Collection[Node], holder: Node) -> bool:
    return any(part in nodes and not isinstance(part.value, torch.nn.Module) for part in holder.parts)


def _is_safe_alone(node: Node, name: Any, value: Any) -> bool:
    """Whether a field is saved although another field of its object cannot be."""
    assert node.policy is not None
    if _is_always_saved(node, name) or node.policy.saves_alone(name, value):
        return True
    if not (fields.is_tensor(value) or fields.is_array(value)) or node.policy is not policies.MODULE:
        return False
    # A module's tensor that has kept its shape is a running statistic. A cache would have begun empty, or grown.
    before = node if value is node.value else node.baseline.get(name)
    return isinstance(before, Node) and before.baseline_form is not None and before.baseline_form[0] == value.shape


def _is_always_saved(node: Node, name: Any) -> bool:
    """Whether a field is a module's class, child, parameter or buffer, or a generator's state."""
    if isinstance(node.value, torch.nn.Module):
        return modules.is_structure(node.value, name)
    is_a_member = isinstance(node.value, torch.Tensor) and any(f".{kind}." in node.path for kind in modules.MEMBERS[:2])
    return is_a_member or fields.is_generator(node.value)


def _passive_nodes(waiting: list[Node], seen: set[Node]) -> Iterator[Node]:
    """The passive nodes among ``waiting`` and their parts that are not ``seen`` yet. This changes both arguments."""
    while waiting:
        node = waiting.pop()
        if node.is_passive and node not in seen:
            seen.add(node)
            waiting.extend(node.parts)
            yield node


def _fields_to_reset(graph: Graph, node: Node, resets: FieldTest) -> Fields:
    """The baseline values of the fields that this process has changed."""
    if fields.is_generator(node.value) or isinstance(node.value, torch.nn.Parameter):
        return {}
    values = {}
    for name, value in node.changes().items():
        before = node.baseline.get(name)
        was_a_shared_container = isinstance(before, Node) and before.is_link_only and before.owner is not None
        if resets(node, name) and (was_a_shared_container or _can_undo(graph, node, value)):
            with contextlib.suppress(LookupError):
                values[name] = node.baseline_value(name)
    return values


def _can_undo(graph: Graph, node: Node, value: Any) -> bool:
    """False if the script has built ``value`` between fits, or if no checkpoint could hold it, like an open file."""
    if value is node.value:
        return True
    encoder = Encoder(graph, {})
    try:
        encoder.encode(value)
    except (Unsaveable, RuntimeError):
        return False
    return all(linked.fit <= node.fit or linked.is_passive for linked in encoder.linked)


def _decode_fields(
    node: Node, saved: Fields, updates: Fields, decoder: Decoder, applies: SavedFieldTest, keeps_equal: bool
) -> list[str]:
    """Add the saved fields to ``updates``, and return a description of each that cannot be decoded."""
    live = fields.fields_of(node.value)
    problems = []
    for saved_name, saved_value in saved.items():
        name = saved_name
        try:
            name = decoder.decode(saved_name)
            updates.pop(name, None)
            if not applies(node, name, saved_value):
                continue
            if isinstance(node.value, torch.Tensor | np.ndarray):
                if (content := _content_for(node.value, saved_value, decoder)) is not None:
                    updates[CONTENT] = content
                continue
            now = live.get(name, MISSING)
            is_shared = decoder.has_decoded(saved_value)
            value = decoder.decode(saved_value, now)
        except Unresolved as cause:
            problems.append(f"{node.kind}.{name} (this process lacks {cause})")
            continue
        if value is now or _is_a_stale_path(value, now):
            continue
        is_as_saved = keeps_equal and not is_shared and is_identical(value, now)
        if not (is_as_saved and (type(now) is tuple or decoder.keep(saved_value, now))):
            updates[name] = value
    # Reordering the keys would break an iteration over the dict, so it is done only if needed.
    if KEYS in updates and first_difference(updates[KEYS], live.get(KEYS)) is None:
        del updates[KEYS]
    return problems


def _is_a_stale_path(saved: Any, now: Any) -> bool:
    """Whether both are paths and only the present one exists, such as a scratch folder that a callback has made."""
    if not (isinstance(saved, str | Path) and isinstance(now, str | Path) and os.path.isabs(saved)):  # noqa: PTH117
        return False
    return os.path.lexists(now) and not os.path.lexists(saved)


def _content_for(live: Any, saved: Any, decoder: Decoder) -> Any:
    """What to fill a tensor or an array with, or None to leave it as it is."""
    if isinstance(saved, np.ndarray):
        return saved if saved.shape == live.shape and live.flags.writeable else None
    if isinstance(saved, torch.Tensor):
        return None if saved is live or not fields.is_tensor(live) else saved
    if saved[0] == VIEW:
        return decoder.decode(saved)
    # An EMPTY marker: the tensor gets its form now, and its values when the model's state_dict is loaded.
    return meta_tensor_of(saved) if torch.nn.parameter.is_lazy(live) or not has_form_of(live, saved) else None


def _leads_to_an_object(field: Any) -> bool:
    if type(field) is tuple:
        return any(map(_leads_to_an_object, field))
    if type(field) is not Node:
        return False
    is_plain_data = not field.is_link_only and fields.is_container(field.value)
    return not is_plain_data or any(map(_leads_to_an_object, field.baseline.values()))
