"""Build the component that a curriculum names, and turn a failure into an error with the file's line."""

import contextlib
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from composer.core import Algorithm, Callback
from composer.loggers import LoggerDestination
from composer.models import ComposerModel
from torch.optim import Optimizer

from composer_ft.curriculum.components import BadArgument, Context
from composer_ft.curriculum.config import names
from composer_ft.curriculum.config.schema import Component
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.errors import CurriculumError
from composer_ft.utils import tree
from composer_ft.utils.parsing import closest, training_time, unknown

_BASE_CLASSES: dict[str, type] = {
    "model": ComposerModel,
    "optimizer": Optimizer,
    "algorithm": Algorithm,
    "callback": Callback,
    "logger": LoggerDestination,
}
_REQUIREMENTS = {
    "sklearn": "scikit-learn",
    "transformers": "transformers",
    "datasets": "datasets",
    "peft": "peft",
    **dict.fromkeys(("pandas", "pyarrow"), "datasets"),
    "streaming": '"mosaicml-streaming<0.14"',
}
_OFFERED_TO_USERS = ("tokenizer", "max_seq_len")
_BOOLEANS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_NUMBER_TYPES = {"int", "float"}
_TEXT_TYPES = {"str", "Literal", "Path", "Any"}


def build(
    source: Source, keys: Keys, kind: str, component: Component, *leading: Any, context: Context | None = None
) -> Any:
    """Call what ``component`` names, with ``leading`` and then its own arguments. ``keys`` is its place in the file."""
    try:
        factory = _import(source, kind, component.name)
        parameters = list(inspect.signature(factory).parameters.values())[len(leading) :]
        built = factory(*leading, **_arguments(source, keys, component, parameters, context))
    except BadArgument as error:
        raise source.error((*keys, error.argument), str(error)) from None
    except CurriculumError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (wanted := _REQUIREMENTS.get(str(error.name).split(".")[0])):
            raise source.error(keys, f"{component.name} needs {error.name}: pip install {wanted}") from None
        if names.is_import_path(component.name):
            error.add_note(str(source.error(keys, f"while building {component.name}")))
            raise  # The user's own code, for which a traceback helps.
        cause = f"{error} {error.__cause__}" if kind == "dataset" and error.__cause__ else str(error)
        raise source.error(keys, f"cannot build {component.name}: {cause or type(error).__name__}") from None
    if not isinstance(built, expected := _BASE_CLASSES.get(kind, object)):
        raise source.error(keys, f"must build an instance of {expected.__name__}, not a {type(built).__name__}")
    return built


def takes_argument(source: Source, kind: str, component: Component, name: str) -> bool:
    """Whether a component of the user's takes an argument. One that cannot be imported is left for ``build``."""
    if not names.is_import_path(component.name):
        return False
    with contextlib.suppress(BadArgument):
        return name in inspect.signature(_import(source, kind, component.name)).parameters
    return False


def _import(source: Source, kind: str, name: str) -> Callable[..., Any]:
    module_name, _, attribute = str(names.import_path(kind, name)).rpartition(".")
    if not names.is_import_path(name):
        return getattr(importlib.import_module(module_name), attribute)
    if (beside_the_file := str(source.path.resolve().parent)) not in sys.path:
        sys.path.insert(0, beside_the_file)
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise BadArgument("name", f"cannot import {module_name}: {error}") from None
    if not callable(found := getattr(module, attribute, None)):
        public = (member for member in dir(module) if not member.startswith("_"))
        raise BadArgument("name", unknown(f"function or class of {module_name}", attribute, public))
    return found


def _arguments(
    source: Source, keys: Keys, component: Component, parameters: list[inspect.Parameter], context: Context | None
) -> dict[str, Any]:
    """Check the component's arguments against the parameters, and add those that come from the rest of the file."""
    given = component.arguments
    is_built_in = not names.is_import_path(component.name)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    offered = {"context": context} if is_built_in else {n: getattr(context, n, None) for n in _OFFERED_TO_USERS}
    offered = {name: value for name, value in offered.items() if value and name in named}
    for name in given:
        if (name not in named and not takes_any) or (name == "context" and is_built_in):
            raise BadArgument(name, unknown(f"argument of {component.name}", name, named.keys() - {"context"}))
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in given and name not in offered:
            if typo := closest(name, given.keys() - named.keys()):
                raise BadArgument(typo, unknown(f"argument of {component.name}", typo, [name]))
            raise source.error(keys, f"{component.name} needs the argument {name}")
    if is_built_in:
        given = {name: _coerce(name, value, named.get(name)) for name, value in given.items()}
    return offered | given


def as_numbers(value: Any) -> Any:
    """Turn each text that spells a number into that number, also within lists. All else stays as it is.

    Example:
        >>> as_numbers(["0.9", "8", "auto"])
        [0.9, 8, 'auto']
    """
    return tree.mapped(value, lambda path, leaf: _as_number(leaf))


def _as_number(value: Any) -> Any:
    if isinstance(value, str):
        for convert in (int, float):
            with contextlib.suppress(ValueError):
                return convert(value)
    return value


def _coerce(name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    """Convert a value to its parameter's type. Composer knows neither ``10 ep`` nor ``1e3``, and ``no`` is true."""
    if parameter is None:
        return value  # It is passed on to a library, and nothing says what it means there.
    types = _type_names(parameter)
    if isinstance(value, str) and value.startswith("(") and "tuple" in types:
        raise BadArgument(name, f"must be a list. Did you mean [{value.strip('()')}]?")
    if "Mapping" in types and "str" in types and not isinstance(value, dict):
        return value  # The map's keys, without their values.
    value = tree.mapped(value, lambda path, leaf: _coerce_leaf(name, leaf, types))
    return tree.mapped(value, _respell_time) if _takes_a_time(parameter, types) else value


def _coerce_leaf(name: str, value: Any, types: set[str]) -> Any:
    may_be_text = bool(types & _TEXT_TYPES) and "Time" not in types  # A time has a unit, so a bare number is none.
    if not types or (types & _NUMBER_TYPES and not may_be_text):
        value = _as_number(value)
    if isinstance(value, str) and "\0" in value and re.search("file|folder|path|dir", name):
        raise BadArgument(name, f"{value!r:.60} holds a NUL character, which no path can")
    if isinstance(value, float) and value.is_integer() and "int" in types and "float" not in types:
        return int(value)
    if not isinstance(value, str) or types & _TEXT_TYPES:
        return value
    if "bool" in types:
        if value.lower() not in _BOOLEANS:
            raise BadArgument(name, f"must be true or false, not {value!r}")
        return _BOOLEANS[value.lower()]
    if types & _NUMBER_TYPES:
        raise BadArgument(name, f"must be a number, such as 0.1, not {value!r}")
    return value


def _type_names(parameter: inspect.Parameter) -> set[str]:
    """The names of the types that a value or its items may have. Without an annotation, the default's are taken."""
    if parameter.annotation is parameter.empty:
        defaults = parameter.default if isinstance(parameter.default, tuple | list) else [parameter.default]
        return {type(default).__name__ for default in defaults if default not in (None, parameter.empty)}
    # As text, since many of Composer's annotations cannot be evaluated.
    without_keys = re.sub(r"(dict|Mapping)\[str,", r"\1[", str(parameter.annotation))
    return set(re.findall(r"\w+", without_keys))


def _takes_a_time(parameter: inspect.Parameter, types: set[str]) -> bool:
    """Composer annotates some times as plain text. Those have a time as their default, or are named as intervals."""
    has_a_time_as_default = isinstance(parameter.default, str) and training_time(parameter.default) is not None
    return "Time" in types or has_a_time_as_default or parameter.name.endswith("interval")


def _respell_time(path: tree.Path, value: Any) -> Any:
    is_foreign = isinstance(value, str) and not re.fullmatch(r"[\d.e]+(ep|ba|sp|tok|dur)", value)
    return (training_time(value) or value) if is_foreign else value
