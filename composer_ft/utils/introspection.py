"""Inspect code without running it: where a module comes from, and what a function reads."""

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any


def is_from_a_library(module_name: str | None) -> bool:
    """Whether a module is installed code, whose constants and globals an upgrade may change."""
    name = module_name or ""
    folders = PurePath(getattr(sys.modules.get(name), "__file__", None) or "").parts
    return is_standard(name) or "site-packages" in folders or "dist-packages" in folders


def is_standard(module_name: str) -> bool:
    """Whether a module belongs to Python itself."""
    return module_name.partition(".")[0] in sys.stdlib_module_names


def variables_of(function: types.FunctionType) -> dict[str, Any]:
    """The defaults and outer variables of a function, and its globals unless it is a library's."""
    code = function.__code__
    variables: dict[str, Any] = {}
    if not is_from_a_library(function.__module__):
        variables |= {name: function.__globals__[name] for name in _global_names(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            variables[name] = cell.cell_contents
    positional = code.co_varnames[: code.co_argcount]
    variables.update(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    return variables | (function.__kwdefaults__ or {})


def constants_of(function: types.FunctionType) -> list[Any]:
    """The numbers and single words in a function's code. Sentences are docstrings or messages."""
    constants = _flatten(tuple(code.co_consts for code in _with_nested_code(function.__code__)))
    return [
        constant
        for constant in constants
        if isinstance(constant, int | float)
        or (isinstance(constant, str) and " " not in constant and constant != function.__doc__)
    ]


def names_in(value: Any) -> frozenset[str]:
    """The attributes and keys that a function, or the methods of an object, can ask for by name."""
    if isinstance(value, types.FunctionType):
        return _names(value.__code__)
    members = (member for kind in type(value).__mro__ for name, member in vars(kind).items() if name[:2] != "__")
    methods = [getattr(member, "fget", member) for member in (*members, type(value).__call__)]
    return frozenset().union(*(_names(method.__code__) for method in methods if isinstance(method, types.FunctionType)))


def _flatten(constants: Any) -> Iterator[Any]:
    ordered = sorted(constants, key=repr) if isinstance(constants, frozenset) else constants
    for constant in ordered:
        if isinstance(constant, tuple | frozenset):
            yield from _flatten(constant)
        else:
            yield constant


def _with_nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested_code(constant)


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> frozenset[str]:
    words = _flatten(tuple((part.co_names, part.co_consts) for part in _with_nested_code(code)))
    return frozenset(word for word in words if isinstance(word, str))


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> list[str]:
    # co_names also lists attributes, and one of those can have the name of a global.
    instructions = (instruction for part in _with_nested_code(code) for instruction in dis.get_instructions(part))
    return sorted({instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"})
