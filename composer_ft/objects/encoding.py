"""Turn the values that objects hold into ordinary ones, which load without running code, and back.

An ordinary value (see ``torch_utils.ordinary``) is saved as it is. Any other becomes a *marker*: a tuple whose first
item is one of the tags below. Markers are part of the storage format.

    (LINK, name)                                  an object that the restarted script builds too
    (OBJECT, number, class marker, fields)        an object that training has created; equal numbers are one object
    (EMPTY, number, shape, dtype, is_cpu, is_parameter, strides)    a tensor whose values the model's state_dict has
    (VIEW, base, dtype, offset, shape, strides)   a tensor that shares the memory of the linked tensor ``base``
    (ON_DEVICE, tensor)                           a tensor that was not on the CPU
    (CLASS, module, name), (FUNCTION, name)       a class or a function that ``classes`` allows
    (ABSENT,)                                     a field that training has deleted
"""

import copy
import functools
import math
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from composer_ft.objects import classes, fields
from composer_ft.objects.fields import MISSING
from composer_ft.objects.graph import Graph, Node
from composer_ft.torch_utils import ordinary
from composer_ft.torch_utils.internals import modules
from composer_ft.utils import tree

LINK = "composer_ft link"
VIEW = "composer_ft view"
OBJECT = "composer_ft object"
EMPTY = "composer_ft empty"
ON_DEVICE = "composer_ft on device"
CLASS = "composer_ft class"
FUNCTION = "composer_ft function"
ABSENT = "composer_ft absent"
_TAGS = (LINK, VIEW, OBJECT, EMPTY, ON_DEVICE, CLASS, FUNCTION, ABSENT)
_SEQUENCES = (*ordinary.SEQUENCES, tuple, frozenset)

# What counts towards a policy's size limit. It is more than their size, as they also take time to save.
_ITEM_COST = 32
_CONTAINER_COST = 2048


class Unsaveable(Exception):
    """A value cannot go into a checkpoint. The message says what it is."""


class Unresolved(LookupError):
    """A saved value needs an object, a class or a function that this process does not have."""


class Encoder:
    """Encodes the values of one checkpoint, so that what they share stays shared.

    The objects in ``graph`` and ``named`` become links. ``weights`` has the ids of the tensors whose values are saved
    with the model. A value that needs no marker is returned as it is, and not as a copy.
    """

    _marks_device = True

    def __init__(self, graph: Graph, named: Mapping[str, Any], weights: Collection[int] = ()) -> None:
        self.made: list[Any] = []
        """The objects that it has encoded by value, because they have no node."""
        self.linked: list[Node] = []
        """The nodes that it has written links to."""
        self._bytes_left = math.inf
        self._graph = graph
        self._named = named
        self._names = {id(value): name for name, value in named.items()}
        self._weights = weights
        self._done: dict[int, Any] = {}
        self._in_progress: set[int] = set()

    def encode(self, value: Any) -> Any:
        """Return ``value`` as an ordinary value, or raise ``Unsaveable``."""
        if type(value) in ordinary.IMMUTABLE:
            return value
        if value is MISSING:
            return (ABSENT,)
        if (link := self._link_to(value)) is not None:
            return link
        if id(value) in self._done:
            return self._done[id(value)]
        if id(value) in self._in_progress:
            raise Unsaveable(f"a {type(value).__name__} that holds itself")
        self.made.append(value)
        self._in_progress.add(id(value))
        try:
            encoded = self._done[id(value)] = self._by_value(value)
        finally:
            self._in_progress.discard(id(value))
        return encoded

    def encode_field(self, node: Node, name: Any, value: Any, limit: float) -> tuple[Any, Any, float]:
        """Encode a changed field within ``limit`` bytes. Return its name, its value, and the bytes that are left."""
        self._bytes_left = limit
        # encode() would turn a tensor's own content into a link to itself.
        is_own_content = value is node.value and isinstance(value, torch.Tensor | np.ndarray)
        try:
            return self.encode(name), self._content(value) if is_own_content else self.encode(value), self._bytes_left
        finally:
            self._bytes_left = math.inf

    def _link_to(self, value: Any) -> tuple[str, str] | None:
        if (name := self._names.get(id(value))) is not None:
            return LINK, name
        if (node := self._graph.node_of(value)) is None:
            return None
        self.linked.append(node)
        return LINK, node.path

    def _content(self, tensor: torch.Tensor | np.ndarray) -> Any:
        if isinstance(tensor, np.ndarray):
            self._spend(tensor.nbytes)
            return tensor
        if id(tensor) in self._weights:
            return self._empty(tensor)
        self._spend(_cost_of(tensor))
        return tensor if type(tensor) is not torch.nn.Parameter and not tensor.requires_grad else tensor.detach()

    def _by_value(self, value: Any) -> Any:
        kind = type(value)
        if fields.is_tensor(value):
            return self._tensor(value)
        if fields.is_array(value):
            return self._content(value)
        if ordinary.is_immutable(value) or (kind in ordinary.GENERATORS and fields.is_generator(value)):
            return value
        if kind in ordinary.MAPPINGS:
            return self._mapping(value)
        if kind in _SEQUENCES or (ordinary.is_named_tuple(kind) and ordinary.is_found_by_name(kind)):
            items = self._items(value)
            return value if items is None else _container_like(value, items)
        if isinstance(value, type) and classes.can_rebuild(value, self._graph):
            return CLASS, value.__module__, value.__qualname__
        if (name := classes.name_of_function(value)) is not None:
            return FUNCTION, name
        if classes.can_rebuild(kind, self._graph):
            return self._object(value)
        raise Unsaveable(f"the function {value.__name__}" if kind is types.FunctionType else f"a {kind.__name__}")

    def _items(self, items: Collection[Any]) -> list[Any] | None:
        """The encoded items, or None if none of them needs a marker."""
        self._spend(_ITEM_COST * len(items))
        if set(map(type, items)) <= ordinary.IMMUTABLE:
            return None
        self._spend(_CONTAINER_COST)
        encoded = [self.encode(item) for item in items]
        return None if all(new is old for new, old in zip(encoded, items, strict=True)) else encoded

    def _mapping(self, mapping: dict[Any, Any]) -> Any:
        keys = self._items(mapping.keys())
        values = self._items(mapping.values())
        factory = getattr(mapping, "default_factory", None)
        if factory is not None and factory not in ordinary.CLASSES:
            raise Unsaveable("a defaultdict with a function of its own")
        if keys is None and values is None:
            return mapping
        return _container_like(mapping, zip(keys or mapping.keys(), values or mapping.values(), strict=True))

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if id(tensor) in self._weights:
            return self._empty(tensor)
        if (base := self._bases.get(address_of(tensor))) is not None:
            return view_marker(self._link_to(base), tensor)
        self._spend(_cost_of(tensor))
        tensor = tensor if tensor.grad_fn is None else tensor.detach()
        return tensor if tensor.is_cpu or isinstance(tensor, DTensor) or not self._marks_device else (ON_DEVICE, tensor)

    def _empty(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if isinstance(tensor, DTensor):
            raise Unsaveable("a sharded tensor that was made in training")
        shape, dtype, strides = fields.form_of(tensor)
        return EMPTY, len(self.made), shape, dtype, tensor.is_cpu, isinstance(tensor, torch.nn.Parameter), strides

    def _object(self, value: Any) -> tuple[Any, ...]:
        number = len(self.made)
        is_module = isinstance(value, torch.nn.Module)
        if is_module and modules.has_other_hooks(value):
            raise Unsaveable(f"a {type(value).__name__} with a forward hook")
        self._spend(_CONTAINER_COST)
        held = fields.fields_of(value)
        encoded = {}
        for name, field in held.items():
            try:
                encoded[name] = self.encode(field)
            except Unsaveable:
                # A layer's metadata, such as its qconfig, may be dropped: code that reads it gets an AttributeError.
                if not is_module or callable(field) or name in modules.STRUCTURE or hasattr(type(value), name):
                    raise
        kind = held[modules.CLASS][0] if is_module else type(value)
        return OBJECT, number, (CLASS, kind.__module__, kind.__qualname__), encoded

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise Unsaveable("more data than is saved of one object")

    @functools.cached_property
    def _bases(self) -> dict[int, torch.Tensor]:
        """The tensors that are saved as links, by the address of their memory."""
        known = (*self._graph.tensors(), *self._named.values())
        bases = {address_of(value): value for value in known if isinstance(value, torch.Tensor)}
        bases.pop(0, None)
        return bases


class StateEncoder(Encoder):
    """Encodes an optimizer's state, which has to be saved whatever it holds.

    What has no encoding is left to pickle, and the restricted unpickler decides whether it loads.
    """

    _marks_device = False  # A tensor follows its parameter's device.

    def encode(self, value: Any) -> Any:
        # A fast path: there is an entry for each parameter, most need no marker, and training waits meanwhile.
        is_plain = type(value) is dict and id(value) not in self._names and self._graph.node_of(value) is None
        return value if is_plain and self._needs_no_marker(value) else super().encode(value)

    def _by_value(self, value: Any) -> Any:
        try:
            return super()._by_value(value)
        except Unsaveable:
            return value

    def _needs_no_marker(self, entry: dict[Any, Any]) -> bool:
        bases = self._bases
        for key, value in entry.items():
            if type(key) is not str:
                return False
            if type(value) is torch.Tensor:
                if value.requires_grad or (bases and address_of(value) in bases):
                    return False
            elif type(value) not in ordinary.IMMUTABLE:
                return False
        return True


class PayloadEncoder(StateEncoder):
    """Encodes a ``state_dict`` that Composer may read too, with markers only for what it could not load anyway."""

    def _link_to(self, value: Any) -> tuple[str, str] | None:
        return None if fields.is_data(value) or isinstance(value, ordinary.GENERATORS) else super()._link_to(value)

    @functools.cached_property
    def _bases(self) -> dict[int, torch.Tensor]:
        return {}


class Decoder:
    """Decodes the values of one checkpoint, so that what they shared is shared again.

    ``graph`` and ``named`` resolve links, and ``ON_DEVICE`` tensors go to ``device``. The results share no memory with
    the encoded values, unless ``copies_tensors`` is false.
    """

    def __init__(
        self, graph: Graph, named: Mapping[str, Any], device: torch.device, copies_tensors: bool = True
    ) -> None:
        self._graph = graph
        self._named = named
        self._device = device
        self._copies_tensors = copies_tensors
        self._done: dict[Any, Any] = {}
        self._kept: list[Any] = []  # Keeps the ids in _done from being used again.
        self._reused: set[int] = set()
        self._storages: dict[tuple[int, torch.device], torch.UntypedStorage] = {}

    def decode(self, saved: Any, live: Any = MISSING) -> Any:
        """Rebuild a value, or raise ``Unresolved``. ``live``, the value it replaces, is reused if its class fits."""
        if type(saved) in ordinary.IMMUTABLE:
            return saved
        tag = saved[0] if is_marker(saved) else None
        key = (OBJECT, saved[1]) if tag in (OBJECT, EMPTY) else id(saved)
        if key not in self._done:
            self._done[key] = self._by_value(saved, live) if tag is None else self._from_marker(saved, live)
            self._kept.append(saved)
        return self._done[key]

    def keep(self, saved: Any, live: Any) -> bool:
        """Use ``live``, which is equal, as the decoded value of ``saved``. False if it is in use for another."""
        if is_free := self._claim(live, type(live)):
            self._done[id(saved)] = live
        return is_free

    def has_decoded(self, saved: Any) -> bool:
        return id(saved) in self._done

    def place(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy or move a saved tensor to ``device``. Tensors that shared their memory still do."""
        if id(tensor) in self._done:
            return self._done[id(tensor)]
        placed = tensor
        if isinstance(tensor, DTensor):
            placed = tensor.clone() if self._copies_tensors else tensor
        elif self._copies_tensors or tensor.device != device:
            placed = self._copy(tensor, device)
        self._done[id(tensor)] = placed
        self._kept.append(tensor)
        return placed

    def _copy(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        source = tensor.detach()
        if not address_of(source) or source.is_quantized:
            copied = source.to(device, copy=True)
        else:
            key = address_of(source), device
            if key not in self._storages:
                whole = torch.empty(0, dtype=torch.uint8, device=source.device).set_(source.untyped_storage())
                self._storages[key] = whole.to(device, copy=True).untyped_storage()
            copied = torch.empty(0, dtype=source.dtype, device=device)
            copied.set_(self._storages[key], source.storage_offset(), source.shape, source.stride())
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(copied, tensor.requires_grad)
        return copied.requires_grad_(tensor.requires_grad)

    def _by_value(self, saved: Any, live: Any) -> Any:
        if isinstance(saved, torch.Tensor):
            return self.place(saved, saved.device)
        if isinstance(saved, dict):
            old = live if isinstance(live, dict) else {}
            keys = [self.decode(key) for key in saved]
            values = [self.decode(item, old.get(key, MISSING)) for key, item in zip(keys, saved.values(), strict=True)]
            return _container_like(saved, zip(keys, values, strict=True))
        if isinstance(saved, _SEQUENCES):
            if set(map(type, saved)) <= ordinary.IMMUTABLE:
                return copy.copy(saved)
            old_items = iter(live if isinstance(live, list | tuple | deque) else ())
            return _container_like(saved, [self.decode(item, next(old_items, MISSING)) for item in saved])
        if isinstance(saved, ordinary.GENERATORS) and self._claim(live, type(saved)):
            fields.set_fields(live, fields.fields_of(saved))
            return live
        return copy.deepcopy(saved)

    def _from_marker(self, saved: tuple[Any, ...], live: Any) -> Any:
        tag, *parts = saved
        if tag == LINK and parts[0] in self._named:
            return self._named[parts[0]]
        if tag == LINK:
            node = self._graph.node_at(parts[0])
            return _require(None if node is None else node.value, f"the object {parts[0].rpartition('/')[2]}")
        if tag == VIEW:
            base = self.decode(parts[0])
            return torch.empty(0, dtype=parts[1], device=base.device).set_(base.untyped_storage(), *parts[2:])
        if tag == ON_DEVICE:
            return self.place(parts[0], self._device)
        if tag == CLASS:
            return _require(classes.class_named(parts[0], parts[1], self._graph), f"the class {parts[1]}")
        if tag == FUNCTION:
            return _require(classes.allowed_functions().get(parts[0]), f"the function {parts[0]}")
        if tag == EMPTY:
            return self._empty(saved, live)
        return self._object(self.decode(parts[1]), parts[2], live) if tag == OBJECT else MISSING

    def _empty(self, saved: tuple[Any, ...], live: Any) -> torch.Tensor:
        is_cpu, is_parameter = saved[4:6]
        kind = torch.nn.Parameter if is_parameter else torch.Tensor
        if self._claim(live, kind) and has_form_of(live, saved):
            return live
        empty = torch.zeros_like(meta_tensor_of(saved), device="cpu" if is_cpu else self._device)
        return torch.nn.Parameter(empty, empty.dtype.is_floating_point) if is_parameter else empty

    def _object(self, kind: type, saved: dict[str, Any], live: Any) -> Any:
        target = live if self._claim(live, kind) else classes.blank(kind)
        old = fields.fields_of(target)
        fields.set_fields(target, {name: self.decode(field, old.get(name, MISSING)) for name, field in saved.items()})
        return target

    def _claim(self, live: Any, kind: type) -> bool:
        """Take ``live`` for reuse, at most once. A callback that has created it may have kept a reference to it."""
        if type(live) is not kind or id(live) in self._reused or self._graph.node_of(live) is not None:
            return False
        self._reused.add(id(live))
        return True


def is_marker(value: Any) -> bool:
    return type(value) is tuple and bool(value) and type(value[0]) is str and value[0] in _TAGS


def with_other_links(saved: Any, rename: Callable[[str], str]) -> Any:
    """A copy of an encoded value in which each link's name has gone through ``rename``."""
    return tree.rewritten(saved, lambda part: (LINK, rename(part[1])) if is_marker(part) and part[0] == LINK else part)


def meta_tensor_of(marker: tuple[Any, ...]) -> torch.Tensor:
    """The tensor that an ``EMPTY`` marker describes, on the meta device."""
    _, _, shape, dtype, _, _, strides = marker
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def has_form_of(tensor: torch.Tensor, marker: tuple[Any, ...]) -> bool:
    """Whether the tensor matches an ``EMPTY`` marker. A shard has no strides to compare."""
    shape, dtype, strides = fields.form_of(tensor)
    return (shape, dtype) == tuple(marker[2:4]) and strides in (None, marker[6])


def address_of(tensor: torch.Tensor) -> int:
    """The address of the tensor's storage, or 0 if it has no plain one."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return 0
    return tensor.untyped_storage().data_ptr()


def view_marker(base: Any, tensor: torch.Tensor) -> tuple[Any, ...]:
    return VIEW, base, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _cost_of(tensor: torch.Tensor) -> int:
    """The bytes that a tensor counts for. A view is saved with its whole storage."""
    own = tensor.untyped_storage().nbytes() if address_of(tensor) else tensor.numel() * tensor.element_size()
    return own + _CONTAINER_COST


def _container_like(container: Any, items: Iterable[Any]) -> Any:
    kind: Callable[..., Any] = type(container)
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, items)
    if isinstance(container, deque):
        return deque(items, container.maxlen)
    if isinstance(container, dict):
        return kind(dict(items))
    return tuple.__new__(type(container), items) if isinstance(container, tuple) else kind(items)


def _require(value: Any, what: str) -> Any:
    if value is None:
        raise Unresolved(what)
    return value
