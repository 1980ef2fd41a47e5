"""Decide which classes and functions a checkpoint may name, so that loading one runs no code.

An object that training has created, such as an added layer, does not exist after a restart. It is rebuilt as a blank
instance that gets its saved attributes. None of its methods is called, and nothing is imported.
"""

import functools
from typing import Any

import torch

from composer_ft.objects import fields
from composer_ft.objects.graph import Graph
from composer_ft.torch_utils import ordinary
from composer_ft.torch_utils.internals import modules
from composer_ft.utils.introspection import is_standard

_REBUILDABLE_IN_TORCH = (
    "torch.nn.",
    "torch.ao.",
    "torch.optim.",
    "torch.utils.data.",
    "torch.distributions.",
    "torch.quasirandom",
)
_HEAP_TYPE = 1 << 9  # CPython's Py_TPFLAGS_HEAPTYPE.
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE.


def can_rebuild(kind: type, graph: Graph) -> bool:
    """Whether a checkpoint may name this class: its attributes are its whole state, and the script uses its library."""
    if kind in ordinary.NAMESPACES:
        return True
    # Composer's algorithms add their layers and transforms again by themselves, unless the script has dropped them.
    if hasattr(kind, "__del__") or not is_pure_python(kind) or fields.package_of(kind) == "composer":
        return False
    if issubclass(kind, (torch.nn.Module, *modules.TORCH_HOOK_CLASSES)):
        return not kind.__module__.startswith(("torch.jit", "torch.fx", "torch._dynamo", "torch.distributed"))
    package = fields.package_of(kind)
    if package == "torch":
        return kind.__module__.startswith(_REBUILDABLE_IN_TORCH)
    return fields.is_user_defined(kind) or (graph.uses_package(package) and not is_standard(package))


def class_named(module: str, name: str, graph: Graph) -> type | None:
    found = _local_class(module, name) if "<locals>" in name else ordinary.find_by_name(module, name)
    return found if isinstance(found, type) and can_rebuild(found, graph) else None


def blank(kind: type) -> Any:
    """An instance on which the class's own constructor has not run."""
    if kind in ordinary.NAMESPACES:
        return kind()
    value: Any = object.__new__(kind)
    if isinstance(value, torch.nn.Module):
        torch.nn.Module.__init__(value)
    return value


def name_of_function(function: Any) -> str | None:
    return next((name for name, known in allowed_functions().items() if known is function), None)


@functools.cache
def allowed_functions() -> dict[str, Any]:
    """The functions that a checkpoint may name. They only compute on tensors; others could be made to run code."""
    functional = vars(torch.nn.functional).items()
    found = {
        f"torch.nn.functional.{name}": function
        for name, function in functional
        if name.islower() and name[0] != "_" and callable(function)
        if str(getattr(function, "__module__", "")) in ("torch", "torch._C._nn", torch.nn.functional.__name__)
    }
    found.update({f"torch.{name}": getattr(torch, name) for name in ("relu", "sigmoid", "tanh")})
    found.update({function.__name__: function for function in modules.TORCH_HOOK_FUNCTIONS})
    return found


@fields.cached_by_class
def is_pure_python(kind: type) -> bool:
    """Whether an object of this class has no state beside its attributes."""
    bases = kind.__mro__[:-1]
    has_no_c_base = all(base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE_TYPE for base in bases)
    return bool(bases) and has_no_c_base and not any("__new__" in vars(base) for base in bases)


def _local_class(module: str, name: str) -> type | None:
    """Find a class that is defined within a function. If the function has run several times, find the newest."""
    known: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        waiting += [kind for kind in subclasses if id(kind) not in known]
        known.update((id(kind), kind) for kind in subclasses)
    matches = [kind for kind in known.values() if kind.__qualname__ == name and kind.__module__ == module]
    return matches[-1] if matches else None
