"""State that loaders hold outside any ``state_dict``: generators, a sampler's order, a transform's settings."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from composer_ft.data import legacy_state
from composer_ft.objects import changes, fields, policies
from composer_ft.objects.encoding import Decoder, Encoder, with_other_links
from composer_ft.objects.graph import Graph, Node, Scope
from composer_ft.objects.walk import Visit, walk

_OBJECTS = "objects"
_EPOCHS = "epochs"


class ImplicitState:
    """Saves and restores what training changes in some loaders and in their samplers, datasets and transforms."""

    def __init__(self, graph: Graph, device: torch.device, scope: Scope | None = None) -> None:
        self._graph = graph
        self._device = device
        """Where tensors are restored that were not on the host."""
        self._scope = scope or Scope()
        self._streams: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The streams whose epoch is a property, as in some libraries. Their ``state_dict`` does not restore it."""
        self._parts = [node.value for _, node in self._scope]
        """Keeps one loader's objects alive: opening its epoch again needs those that training has replaced since."""
        self._watched: weakref.WeakSet[Node] = weakref.WeakSet()
        self._unbuilt_objects: dict[str, Any] = {}
        self._unbuilt_epochs: dict[str, int] = {}

    def add(self, loader: Any, prefix: str, stops: Collection[int] = ()) -> "ImplicitState":
        """Track ``loader`` under ``prefix``. Return what it alone holds, by paths that begin at the loader."""
        visits = list(visit_parts(loader, stops))
        own = ImplicitState(self._graph, self._device, self._graph.see(visits, prefix))
        self._scope.extend(own._scope, prefix)
        for visit in visits:
            if isinstance(visit.value, IterableDataset) and _epoch_property(visit.value):
                own._streams[visit.path] = visit.value
                if not any(visit.value is known for known in self._streams.values()):
                    self._streams[prefix + visit.path] = visit.value
        return own

    def get_state(self, encoder: Encoder | None = None) -> dict[str, Any]:
        """The state to save. It shares tensors and containers with the live objects."""
        epochs = {name: getattr(stream, _epoch_property(stream)) for name, stream in self._streams.items()}
        objects = changes.capture(self._scope, encoder or Encoder(self._graph, {}))
        objects["changed"] = self._unbuilt_objects | objects["changed"]
        return {_OBJECTS: objects, _EPOCHS: self._unbuilt_epochs | epochs}

    def iterators(self) -> list[str]:
        return self._scope.iterators()

    def copy_of_state(self) -> dict[str, Any]:
        return copy.deepcopy(self.get_state())

    def set_state(self, state: Mapping[str, Any]) -> list[str]:
        """Restore ``state``, and return what could not be restored."""
        if _OBJECTS in state:
            saved = state[_OBJECTS]
            epochs = state[_EPOCHS]
            resets = changes.every_field
        else:
            saved = legacy_state.converted(self._scope, state)
            epochs = state
            resets = legacy_state.is_known_unchanged
        for name, stream in self._streams.items():
            _set_epoch(stream, epochs.get(name))
        return changes.restore(self._graph, self._scope, saved, Decoder(self._graph, {}, self._device), resets)

    def unbuilt(self, state: Mapping[str, Any], prefix: str | tuple[str, ...]) -> dict[str, Any]:
        """The saved objects under ``prefix`` that this process has not built."""
        saved = state[_OBJECTS]["changed"] if _OBJECTS in state else legacy_state.without_classes(state)
        under_prefix = [key for key in saved if key.startswith(prefix)]
        return {key: saved[key] for key in under_prefix if self._scope.get(key.rpartition(":")[0]) is None}

    def keep_unbuilt(self, state: Mapping[str, Any], prefix: str | tuple[str, ...]) -> None:
        """Carry the state of those objects into later checkpoints, for a process that does build them."""
        self._unbuilt_objects = self.unbuilt(state, prefix)
        self._unbuilt_epochs = {
            name: epoch
            for name, epoch in state.get(_EPOCHS, state).items()
            if name.startswith(prefix) and name not in self._streams and isinstance(epoch, int)
        }

    def take_up(self, prefix: str, new_prefix: str) -> None:
        """Give the objects under ``new_prefix`` the state that is carried for unbuilt ones under ``prefix``."""

        def rename(path: str) -> str:
            return new_prefix + path.removeprefix(prefix) if path.startswith(prefix) else path

        if any(path.startswith(prefix) for path in (*self._unbuilt_objects, *self._unbuilt_epochs)):
            state = self.get_state()
            self.set_state(renamed(with_other_links(state, rename), rename))
            for unbuilt in (self._unbuilt_objects, self._unbuilt_epochs):
                for path in [path for path in unbuilt if path.startswith(prefix)]:
                    del unbuilt[path]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo what the block does to the objects."""
        before = self.copy_of_state()
        try:
            yield
        finally:
            self.set_state(before)

    def watch_first_read(self, batches: Iterator[Any], source: "ImplicitState") -> Iterator[Any]:
        """Yield the ``batches`` of ``source``, and learn from the first which of a dataset's attributes are not state.

        A map-style dataset's sample depends on its index alone. So what reading changes is a cache, an open file or a
        count, and belongs to the process. The exception is data that the first read makes, which may be random.
        """
        datasets = [node for _, node in source._scope if node not in self._watched and _is_a_dataset(node)]
        if not datasets:
            return batches
        self._watched.update(datasets)

        def watched() -> Iterator[Any]:
            before = {part: _changes_and_lengths(part) for dataset in datasets for part in _with_parts(dataset)}
            first = list(islice(batches, 1))
            for dataset in datasets:
                _ignore_what_reading_changed(dataset, before)
            del before
            while first:
                yield first.pop()
            yield from batches

        return watched()


def renamed(state: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """``state``, with its objects under other paths. One that moves replaces one that was there."""

    def of(entries: dict[str, Any]) -> dict[str, Any]:
        staying_first = sorted(entries, key=lambda path: rename(path) != path)
        return {rename(path): entries[path] for path in staying_first}

    if _OBJECTS not in state:
        return of(state)
    return {_OBJECTS: {kind: of(entries) for kind, entries in state[_OBJECTS].items()}, _EPOCHS: of(state[_EPOCHS])}


def unsaved_fields(state: Mapping[str, Any]) -> list[str]:
    return changes.unsaved_fields(state[_OBJECTS]) if _OBJECTS in state else []


def visit_parts(loader: Any, stops: Collection[int] = ()) -> Iterator[Visit]:
    """The objects that a loader is made of, nearest first."""
    return walk(loader, "loader", policies.DATA, policies.DataRules(stops))


def generators_in(loader: Any) -> dict[str, Any]:
    return {visit.path: visit.value for visit in visit_parts(loader) if fields.is_generator(visit.value)}


def _epoch_property(stream: Any) -> str:
    if isinstance(getattr(type(stream), "epoch", None), property) and hasattr(stream, "set_epoch"):
        return "epoch"
    return "next_epoch" if getattr(getattr(type(stream), "next_epoch", None), "fset", None) else ""


def _set_epoch(stream: Any, epoch: Any) -> None:
    name = _epoch_property(stream)
    if not isinstance(epoch, int | np.integer) or epoch == getattr(stream, name):
        return
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    else:
        setattr(stream, name, epoch)


def _is_a_dataset(node: Node) -> bool:
    return node.policy is policies.DATA and node.owner is None and policies.is_map_style(node.value)


def _with_parts(dataset: Node) -> list[Node]:
    return [dataset, *(part for part in dataset.parts if part.owner is not None and part.owner() is dataset)]


def _changes_and_lengths(node: Node) -> dict[Any, Any]:
    """Its changed fields with their lengths, which show whether they change again in place."""
    found = node.changes()
    if node.owner is not None:
        return {fields.CONTENT: (bool(found), len(node.value) if fields.is_container(node.value) else None)}
    return {name: (value, len(value) if fields.is_container(value) else None) for name, value in found.items()}


def _ignore_what_reading_changed(dataset: Node, before: dict[Node, dict[Any, Any]]) -> None:
    was = before[dataset]
    now = _changes_and_lengths(dataset)
    changed = [
        name for name in now if name not in was or now[name][0] is not was[name][0] or now[name][1] != was[name][1]
    ]
    if any(_was_empty(dataset, name) and _is_data(now[name][0]) for name in changed if name not in was):
        return
    dataset.ignore(changed)
    for part in _with_parts(dataset)[1:]:
        if part in before and _changes_and_lengths(part) != before[part]:
            part.ignore(())


def _was_empty(dataset: Node, name: Any) -> bool:
    first = dataset.baseline.get(name)
    value = first.value if isinstance(first, Node) else first
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _is_data(value: Any) -> bool:
    return fields.is_tensor(value) or fields.is_array(value) or isinstance(value, list | tuple | dict)
