"""Record each tracked object's baseline, and find the fields that have changed since.

A trainer has one ``Graph``, with one ``Node`` for each object, however many others hold it. A ``Scope`` is the set of
nodes that is saved and restored together, such as the model's. All three refer to the objects weakly where Python
allows it, so that a finished fit's dataset can be freed.
"""

import contextlib
import functools
import io
import operator
import re
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from composer_ft.objects import fields
from composer_ft.objects.fields import CONTENT, MISSING, Fields
from composer_ft.objects.members import digest_of_members
from composer_ft.objects.walk import Policy, Visit, every_field, is_a_leaf, no_field
from composer_ft.torch_utils import ordinary
from composer_ft.torch_utils.equality import cheap_digest, first_difference
from composer_ft.torch_utils.internals.state import version_of

_MAX_UNSAMPLED_LENGTH = 4096
_OF_A_FIT = re.compile(r"(\d+)/(?!\d)")
"""How a path begins, unless it is a loader's, which has a second number."""
_SAMPLE_SIZE = 512


class Node:
    """One object and its baseline.

    Attributes:
        path: The name by which a checkpoint links to it.
        fit: The index of the fit that first used it.
        policy: None if it can be linked to, but its fields are not tracked.
        owner: For a container, a tensor or an array, a weak reference to the node of the object that holds it.
        parts: The nodes of what it holds, also through containers, as an ordered set.
        is_passive: Whether only a callback or an algorithm held it. It is then saved only while linked to.
        baseline: Its fields as first seen, with a node in place of each object that has one.
        baseline_form: For a tensor or an array that had values, its form as first seen.
    """

    def __init__(self, path: str, visit: Visit, owner: "Node | None", fit: int, is_passive: bool) -> None:
        value = visit.value
        self.path = path
        self.fit = fit
        self.kind = type(value).__name__
        self.policy = visit.policy
        self.owner = None if owner is None else weakref.ref(owner)
        self.parts: dict[Node, None] = {}
        self.is_passive = is_passive
        self.baseline: Fields = {}
        self.baseline_form: tuple[Any, ...] | None = None
        self._sample: Any = None  # Compared in place of a large tensor or a very long container.
        self._members_digest: int | None = None  # Of a container whose members have no nodes.
        self._ignored: set[Any] = set()
        self._is_ignored = False
        try:
            self._get: Any = weakref.ref(value)
        except TypeError:  # Such as a list or a dict.
            self._get = lambda: value

    @property
    def value(self) -> Any:
        """The object, or None once it is freed."""
        return self._get()

    @property
    def is_link_only(self) -> bool:
        """Whether its content is saved by other means, or not at all."""
        return self.policy is None or self.policy.tracks is no_field

    def revisit(self, policy: Policy) -> bool:
        """Note that an active walk has reached it again. Return whether it is now tracked more closely."""
        self.is_passive = False
        is_closer = self.policy is None or (self.policy.is_a_search and not policy.is_a_search)
        if is_closer:
            self.policy = policy
        return is_closer

    def record_baseline(self, graph: "Graph") -> None:
        """Call this once the objects that it holds have their nodes."""
        value = self.value
        try:
            if self.policy is None or fields.is_generator(value):
                return
            if isinstance(value, torch.Tensor | np.ndarray):
                self._record_tensor(value, self.policy)
            else:
                self._record_fields(value, self.policy, graph)
        except Exception:  # It cannot be read, which must not keep a run from starting.
            self._is_ignored = True

    def changes(self) -> Fields:
        """The present values of the fields that differ from the baseline. A generator's state always counts."""
        value = self.value
        if self.policy is None or value is None or self._is_ignored:
            return {}
        if fields.is_generator(value):
            return fields.fields_of(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            return {CONTENT: value} if self._has_tensor_changed(value, self.policy) else {}
        members_changed = self._members_digest is not None and self._members_digest != digest_of_members(value)
        if self._sample is not None and not members_changed and _is_unchanged(self._sample, _sample_of(value)):
            return {}
        now = _tracked_fields(value, self.policy)
        before = self.baseline
        changed = {name: field for name, field in now.items() if not _is_unchanged(before.get(name, MISSING), field)}
        if members_changed:
            changed = dict(now)
        if changed or len(now) != len(before):
            changed.update((name, MISSING) for name in before if name not in now)
        return {name: field for name, field in changed.items() if name not in self._ignored}

    def glance(self) -> Iterable[Any]:
        """What the object holds at first hand. A tensor or an array stands for itself."""
        value = self.value
        if self.is_link_only or self._is_ignored or isinstance(value, torch.nn.Parameter):
            return ()
        if isinstance(value, torch.Tensor | np.ndarray):
            return [value]
        if fields.is_generator(value):
            return [object()]  # Only a close look tells whether it has moved.
        if fields.is_container(value):
            return islice(fields.members_of(value), _MAX_UNSAMPLED_LENGTH)
        attributes = fields.attributes_of(value)
        for name in self._ignored:
            attributes.pop(name, None)
        return attributes.values()

    def ignore(self, names: Iterable[Any]) -> None:
        """Stop tracking these fields. A container or a tensor that has an owner is ignored as a whole."""
        self._ignored.update(names)
        self._is_ignored |= self.owner is not None

    def release(self) -> None:
        """Let go of the lists and dicts that the object held, once it is freed."""
        self.baseline = {}
        self.parts = {}

    def has_another_form(self) -> bool:
        """Whether a tensor's shape, dtype or strides differ from the baseline."""
        value = self.value
        return not (self._is_ignored or fields.has_no_values(value)) and self.baseline_form != fields.form_of(value)

    def baseline_members(self) -> list[Any]:
        """What a list or a dict held as first seen, if its members have no nodes. Otherwise empty."""
        if self._members_digest is None or not isinstance(self.value, list | dict):
            return []
        if isinstance(self.value, list):
            return list(self.baseline[CONTENT])
        return [member for name, member in self.baseline.items() if name is not fields.KEYS]

    def baseline_value(self, name: Any) -> Any:
        """A field as first seen. Raises ``LookupError`` if its object is freed, or was too large to copy."""
        return _without_nodes(self.baseline[name] if name == CONTENT else self.baseline.get(name, MISSING))

    def _record_fields(self, value: Any, policy: Policy, graph: "Graph") -> None:
        now = _tracked_fields(value, policy)
        self._is_ignored = policy.is_a_search and not now
        if fields.is_container(value) and not self.is_link_only and is_a_leaf(value, policy):
            self._members_digest = digest_of_members(value)
        if fields.is_container(value) and len(value) > _MAX_UNSAMPLED_LENGTH and not policy.enters_long_containers:
            self.baseline = now
            self._sample = _sample_of(value)
        else:
            self.baseline = {name: graph.with_nodes(field) for name, field in now.items()}

    def _record_tensor(self, tensor: Any, policy: Policy) -> None:
        self.baseline_form = None if fields.has_no_values(tensor) else fields.form_of(tensor)
        if self.baseline_form is None or policy.always_saves_tensors:
            return
        if tensor.nbytes <= policy.copy_limit and not isinstance(tensor, torch.nn.Parameter):
            self.baseline = {CONTENT: tensor.copy() if isinstance(tensor, np.ndarray) else tensor.detach().clone()}
        else:
            self._sample = _version_of(tensor), cheap_digest(tensor)

    def _has_tensor_changed(self, tensor: Any, policy: Policy) -> bool:
        if fields.has_no_values(tensor):
            return False
        if policy.always_saves_tensors or self.baseline_form != fields.form_of(tensor):
            return True
        if CONTENT in self.baseline:
            return first_difference(self.baseline[CONTENT], tensor) is not None
        version, digest = self._sample
        # Many optimizers update through .data, which the version does not count.
        is_trained = getattr(tensor, "requires_grad", False)
        return is_trained or version != _version_of(tensor) or digest != cheap_digest(tensor)


class Scope:
    """The nodes of one thing, such as the model, by the names under which they are saved."""

    def __init__(self) -> None:
        self._nodes: weakref.WeakValueDictionary[str, Node] = weakref.WeakValueDictionary()
        self._members: weakref.WeakSet[Node] = weakref.WeakSet()

    def __iter__(self) -> Iterator[tuple[str, Node]]:
        return iter(list(self._nodes.items()))

    def __contains__(self, node: Node) -> bool:
        return node in self._members

    def get(self, name: str) -> Node | None:
        return self._nodes.get(name)

    def iterators(self) -> list[str]:
        """``Class.attribute`` for each attribute whose baseline is an iterator. Its position cannot be saved."""
        return [
            f"{node.kind}.{name}"
            for _, node in self
            if node.owner is None
            for name, field in node.baseline.items()
            if type(field) is Node and isinstance(field.value, Iterator) and not isinstance(field.value, io.IOBase)
        ]

    def add(self, name: str, node: Node) -> None:
        """Add a node, unless it is here already under any name."""
        if node not in self._members:
            self._members.add(node)
            self._nodes[name] = node

    def extend(self, other: "Scope", prefix: str | None = None) -> None:
        """Add the nodes of ``other`` under ``prefix`` and their names there, or without a prefix under their paths."""
        for name, node in other:
            self.add(node.path if prefix is None else prefix + name, node)


class Graph:
    """The nodes of all objects that a trainer has seen. ``fit`` is the index of the fit that the script has reached."""

    def __init__(self) -> None:
        self.fit = 0
        self._trunks_fits = 0
        self._by_id: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
        self._by_path: weakref.WeakValueDictionary[str, Node] = weakref.WeakValueDictionary()
        # _living keeps a node for as long as its object lives. A list takes no weak reference, so its node is kept by
        # its holder's parts, or by _roots if it has no holder, such as a loader that is a list.
        self._living: dict[int, tuple[Node, Any]] = {}
        self._roots: dict[str, Node] = {}
        self._packages: set[str] = set()
        self._made_in_training: dict[int, Any] = {}

    def node_of(self, value: Any) -> Node | None:
        node = self._by_id.get(id(value))
        return node if node is not None and node.value is value else None

    def node_at(self, path: str) -> Node | None:
        return self._by_path.get(self.own_path(path))

    def own_path(self, saved: str) -> str:
        """A saved path as this script has it. A branch builds at once what its trunk's fits have built in turn."""
        match = _OF_A_FIT.match(saved) if self._trunks_fits else None
        return f"0/{saved[match.end() :]}" if match and int(match[1]) < self._trunks_fits else saved

    def begin_trunk(self, fits: int) -> None:
        self._trunks_fits = fits

    def tensors(self) -> list[torch.Tensor]:
        values = (node.value for node, _ in list(self._living.values()))
        return [value for value in values if isinstance(value, torch.Tensor)]

    def uses_package(self, package: str) -> bool:
        """Whether the class of a tracked object comes from this top-level package."""
        return package in self._packages

    def begin_fit(self, index: int) -> None:
        self.fit = index

    def exclude(self, values: Iterable[Any]) -> None:
        """Give no nodes to these objects, which training has created: a restart that skips their fit lacks them."""
        self._made_in_training = {id(value): value for value in values}

    def see(self, visits: Iterable[Visit], prefix: str, is_passive: bool = False) -> Scope:
        """Give a walk's new objects nodes, whose paths begin with ``prefix``. Return a scope of its tracked objects."""
        scope = Scope()
        new = []
        excluded = set()
        # By a visit's id, the nearest object at or above it that is not a container.
        holders: dict[int, Node | None] = {}
        for visit in visits:
            holder = holders[id(visit)] = holders.get(id(visit.parent))
            node = self.node_of(visit.value)
            is_below_excluded = visit.parent is not None and visit.parent.path in excluded
            if node is None and (is_below_excluded or id(visit.value) in self._made_in_training):
                excluded.add(visit.path)
                continue
            is_searched = visit.policy is not None and visit.policy.is_a_search
            if type(visit.value) is tuple or (is_searched and fields.is_data(visit.value)):
                continue
            if node is None:
                node = self._add(prefix, visit, holder, is_passive)
                new.append(node)
            elif not is_passive and visit.policy is not None and node.revisit(visit.policy):
                new.append(node)
            if node.owner is None or visit.parent is None:
                holders[id(visit)] = node
            if holder is None:
                self._roots[visit.path] = node
            else:
                holder.parts.setdefault(node)
            if visit.policy is not None:
                scope.add(visit.path, node)
        for node in new:
            node.record_baseline(self)
        return scope

    def with_nodes(self, field: Any) -> Any:
        """``field`` with a node in place of each object that has one."""
        if type(field) is not tuple:
            return field if type(field) in ordinary.IMMUTABLE else self.node_of(field) or field
        if len(field) > _SAMPLE_SIZE and set(map(type, field)) <= ordinary.IMMUTABLE:
            return field
        return tuple(map(self.with_nodes, field))

    def _add(self, prefix: str, visit: Visit, holder: Node | None, is_passive: bool) -> Node:
        value = visit.value
        node = Node(prefix + visit.path, visit, holder if fields.is_data(value) else None, self.fit, is_passive)
        self._by_id[id(value)] = self._by_path[node.path] = node
        with contextlib.suppress(TypeError):  # It takes no weak reference.
            self._living[id(value)] = node, weakref.ref(value, functools.partial(_forget, self._living, id(value)))
        if visit.policy is not None and not visit.policy.is_a_search and not is_passive:
            self._packages.add(fields.package_of(type(value)))
        return node


def _forget(living: dict[int, tuple[Node, Any]], key: int, reference: Any) -> None:
    node, _ = living.pop(key)
    node.release()


def _tracked_fields(value: Any, policy: Policy) -> Fields:
    now = fields.fields_of(value)
    if policy.tracks is every_field:
        return now
    return {name: field for name, field in now.items() if policy.tracks(name, field)}


def _is_unchanged(before: Any, now: Any) -> bool:
    """Objects are compared by identity only, as their own nodes report what has changed within them."""
    if before is now:
        return True
    kind = type(before)
    if kind is Node:
        return now is not None and before.value is now
    if kind is not type(now):
        return False
    if kind is tuple:
        return len(before) == len(now) and (all(map(operator.is_, before, now)) or all(map(_is_unchanged, before, now)))
    return kind in ordinary.IMMUTABLE and first_difference(before, now) is None


def _without_nodes(field: Any) -> Any:
    if type(field) is tuple:
        return tuple(map(_without_nodes, field))
    if type(field) is not Node:
        return field
    if field.value is None:
        raise LookupError(field.path)
    return field.value


def _sample_of(container: Any) -> tuple[Any, ...]:
    if isinstance(container, list):
        return len(container), *container[:: len(container) // _SAMPLE_SIZE + 1]
    return len(container), *islice(container.items() if isinstance(container, dict) else container, _SAMPLE_SIZE)


def _version_of(tensor: Any) -> int:
    return version_of(tensor) if fields.is_tensor(tensor) else 0
