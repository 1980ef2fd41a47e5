"""An unpickler for ``torch.load`` that makes tensors and ordinary Python values, and runs no other code.

torch's ``weights_only`` unpickler cannot fill a deque or a defaultdict, whatever is registered with it. This one allows
torch's safe globals, the user's additions to them, and the ``ordinary`` values. It extends pickle's Python
implementation, because the C one has no hooks to check what a pickle calls or assigns to.
"""

import _compat_pickle
import enum
import functools
import io
import pickle
import types
import weakref
import zoneinfo
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch import _weights_only_unpickler

from composer_ft.torch_utils import ordinary

_Base: Any = pickle._Unpickler
_REFUSED_OPCODES = (pickle.INST, pickle.OBJ, pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.NEWOBJ_EX)


class _RecordClass:
    """Stands in for a dataclass or a named tuple, so that the pickle cannot have its constructor called."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


def _safe_getattr(owner: Any, name: str) -> Any:
    """Stands in for ``getattr``, through which time zones pickle, and enums in some versions of Python."""
    if owner is zoneinfo.ZoneInfo and name == "_unpickle":
        return _time_zone
    if isinstance(owner, type) and issubclass(owner, enum.Enum):
        return owner[name]
    raise pickle.UnpicklingError(f"it holds a method or an attribute, {name}.")


def _time_zone(key: str, is_cached: bool) -> zoneinfo.ZoneInfo:
    return zoneinfo.ZoneInfo(key)


@functools.lru_cache(maxsize=1)
def _allow_list(
    classes: frozenset[type], of_the_user: tuple[tuple[str, Any], ...]
) -> tuple[dict[str, Any], frozenset[int]]:
    """What a pickle may name, and the ids of what it may call. It is cached, as each save checks dozens of values."""
    allowed = {
        **_weights_only_unpickler._get_allowed_globals(),
        **{f"{item.__module__}.{item.__qualname__}": item for item in (*classes, *ordinary.FUNCTIONS)},
        "builtins.getattr": _safe_getattr,
        **dict(of_the_user),
    }
    return allowed, frozenset([id(_time_zone), *map(id, allowed.values())])


class _Unpickler(_Base):
    dispatch: dict[int, Callable[[Any], None]] = {}  # noqa: RUF012

    def __init__(self, file: BinaryIO, **options: Any) -> None:
        super().__init__(file, **options)
        of_the_user = tuple(_weights_only_unpickler._get_user_allowed_globals().items())
        self._allowed, trusted_ids = _allow_list(frozenset(ordinary.CLASSES), of_the_user)
        self._trusted_ids = set(trusted_ids)
        self._record_classes: weakref.WeakSet[_RecordClass] = weakref.WeakSet()

    def load(self) -> Any:
        try:
            value = super().load()
        except (TypeError, AttributeError, ValueError, LookupError) as error:
            raise pickle.UnpicklingError(f"it holds something that cannot be made in a safe way ({error}).") from error
        self.memo.clear()
        for left_over in self._record_classes:
            raise pickle.UnpicklingError(f"it holds the class {left_over.kind.__qualname__} itself.")
        return value

    def find_class(self, module: str, name: str) -> Any:
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        module = _compat_pickle.IMPORT_MAPPING.get(module, module)
        if f"{module}.{name}" in self._allowed:
            return self._allowed[f"{module}.{name}"]
        found = ordinary.find_by_name(module, name)
        # Calling an enum that has no members would define a new class.
        if isinstance(found, type) and issubclass(found, enum.Enum) and found.__members__:
            self._trusted_ids.add(id(found))
            return found
        if isinstance(found, type) and ordinary.is_record(found):
            stand_in = _RecordClass(found)
            self._record_classes.add(stand_in)
            return stand_in
        raise pickle.UnpicklingError(f"it holds a {module}.{name}.")

    def load_reduce(self) -> None:
        self._require_trusted(self.stack[-2])
        super().load_reduce()

    def load_newobj(self) -> None:
        kind, arguments = self.stack[-2:]
        if not isinstance(kind, _RecordClass):
            self._require_trusted(kind)
            super().load_newobj()
        elif issubclass(kind.kind, tuple):
            self.stack[-2:] = [tuple.__new__(kind.kind, arguments)]
        else:
            self.stack[-2:] = [object.__new__(kind.kind)]

    def load_build(self) -> None:
        kind = type(self.stack[-2])
        is_allowed = id(kind) in self._trusted_ids and not issubclass(kind, enum.Enum | type)
        if not (is_allowed or ordinary.is_record(kind)):
            raise pickle.UnpicklingError(f"it sets attributes of a {kind.__qualname__}.")
        super().load_build()

    def _require_trusted(self, function: Any) -> None:
        if id(function) not in self._trusted_ids:
            name = function.kind.__qualname__ if isinstance(function, _RecordClass) else type(function).__qualname__
            raise pickle.UnpicklingError(f"it calls a {name}.")


def _refuse(unpickler: _Unpickler) -> None:
    raise pickle.UnpicklingError("it holds an instruction that torch.save never writes.")


def _add_items(load: Callable[[Any], None], index: int | None, unpickler: _Unpickler) -> None:
    """Run an opcode that adds items, but only on a trusted container: it calls the container's methods."""
    target = unpickler.metastack[-1][-1] if index is None else unpickler.stack[index]
    if not (isinstance(target, list | dict | set | deque) and id(type(target)) in unpickler._trusted_ids):
        raise pickle.UnpicklingError(f"it adds items to a {type(target).__qualname__}.")
    load(unpickler)


# Where on the stack an opcode finds the container that it adds to. None is just below the last mark.
_TARGETS = {
    pickle.APPEND: -2,
    pickle.SETITEM: -3,
    pickle.APPENDS: None,
    pickle.SETITEMS: None,
    pickle.ADDITEMS: None,
}
_Unpickler.dispatch = {
    **_Base.dispatch,
    **{code[0]: _refuse for code in _REFUSED_OPCODES},
    **{code[0]: functools.partial(_add_items, _Base.dispatch[code[0]], index) for code, index in _TARGETS.items()},
    pickle.REDUCE[0]: _Unpickler.load_reduce,
    pickle.NEWOBJ[0]: _Unpickler.load_newobj,
    pickle.BUILD[0]: _Unpickler.load_build,
}


def restricted_load(file: BinaryIO) -> Any:
    """Like ``torch.load`` onto the CPU, but raises ``pickle.UnpicklingError`` rather than run code from the file."""
    if not torch.serialization._is_zipfile(file):
        return torch.load(file, map_location="cpu", weights_only=True)
    # torch.load would hand a TorchScript archive to torch.jit.load, which runs its code.
    with torch.serialization._open_zipfile_reader(file) as archive:
        return torch.serialization._load(archive, "cpu", types.SimpleNamespace(Unpickler=_Unpickler), encoding="utf-8")


class _WithoutTensors(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A generator's state is a tensor, and it would refuse the stand-in.
        return (OrderedDict, ()) if isinstance(value, torch.Tensor | torch.Generator) else NotImplemented


def try_restricted_load(value: Any) -> None:
    """Raise what ``restricted_load`` would raise for ``value``, without copying any tensor."""
    buffer = io.BytesIO()
    _WithoutTensors(buffer, protocol=torch.serialization.DEFAULT_PROTOCOL).dump(value)
    buffer.seek(0)
    _Unpickler(buffer, encoding="utf-8").load()
