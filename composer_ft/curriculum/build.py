"""Build the parts that a curriculum names."""

import difflib
import importlib
import inspect
import re
import sys
import typing
from collections.abc import Callable
from typing import Any

from composer_ft import tree
from composer_ft.curriculum import names
from composer_ft.curriculum.parts import BadArgument, Context
from composer_ft.curriculum.schema import Part
from composer_ft.curriculum.source import Keys, Source
from composer_ft.errors import CurriculumError
from composer_ft.spelling import training_time, unknown

_INSTALL = {
    "sklearn": "scikit-learn",
    "transformers": '"transformers<4.54"',
    "datasets": '"datasets<5"',
    "peft": '"peft<0.17"',
    "streaming": '"mosaicml-streaming<0.14"',
}
_TRUTH = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_NUMBER_KINDS = {int, float, type(None), "int", "float", "Optional", "None", "|"}
_TEXT_ARGUMENTS = ("path", "paths", "data_files", "local", "remote", "pretrained", "prompts", "labels", "classes")


def build(source: Source, keys: Keys, kind: str, part: Part, *leading: Any, context: Context | None = None) -> Any:
    """Call what ``part`` names with ``leading`` and the part's own arguments. ``keys`` is its place in the file."""
    is_users = names.is_import_path(part.name)
    try:
        factory = _factory(source, keys, kind, part.name)
        parameters = dict(list(inspect.signature(factory).parameters.items())[len(leading) :])
        # These come from the rest of the file, for whatever asks for them.
        offered = {"tokenizer": context.tokenizer, "max_seq_len": context.max_seq_len} if context else {}
        offered = {name: value for name, value in offered.items() if value} if is_users else {"context": context}
        given = {name: value for name, value in offered.items() if name in parameters}
        given |= _checked(source, keys, part, parameters, set(given), is_users)
        return factory(*leading, **given)
    except BadArgument as error:
        raise source.error((*keys, error.argument), str(error)) from None
    except CurriculumError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and (wanted := _INSTALL.get(str(error.name).split(".")[0])):
            raise source.error(keys, f"{part.name} needs {error.name}: pip install {wanted}") from None
        if is_users:
            error.add_note(str(source.error(keys, f"while building {part.name}")))
            raise  # The user's own code, for which a traceback helps.
        cause = f"{error} {error.__cause__}" if kind == "dataset" and error.__cause__ else str(error)
        raise source.error(keys, f"cannot build {part.name}: {cause or type(error).__name__}") from None


def _checked(
    source: Source, keys: Keys, part: Part, parameters: dict[str, inspect.Parameter], offered: set[str], is_users: bool
) -> dict[str, Any]:
    arguments = part.arguments
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in arguments:
        if (name not in named and not takes_any) or (name == "context" and not is_users):
            raise source.error((*keys, name), unknown(f"argument of {part.name}", name, named.keys() - {"context"}))
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments and name not in offered:
            if near := difflib.get_close_matches(name, arguments.keys() - named.keys(), n=1):
                raise source.error((*keys, near[0]), unknown(f"argument of {part.name}", near[0], [name]))
            raise source.error(keys, f"{part.name} needs the argument {name}")
    return (
        arguments if is_users else {name: _as_meant(name, value, named.get(name)) for name, value in arguments.items()}
    )


def _as_meant(name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    """Composer's parts know neither ``10 ep`` nor ``1e3`` for a count, and would take ``no`` for true."""
    kind = None if parameter is None else parameter.annotation
    kinds = {
        kind,
        *typing.get_args(kind),
        *(kind.replace("[", " ").replace("]", " ").split() if isinstance(kind, str) else ()),
    }
    if isinstance(value, str) and kinds & {bool, "bool"} and not kinds & {str, "str"}:
        if value.lower() not in _TRUTH:
            raise BadArgument(name, f"must be true or false, not {value!r}")
        return _TRUTH[value.lower()]
    if isinstance(value, float) and value.is_integer() and kinds & {int, "int"} and not kinds & {float, "float"}:
        return int(value)
    if isinstance(value, str) and kinds & {int, "int", float, "float"} and kinds <= _NUMBER_KINDS | {kind}:
        try:
            return int(value) if value.strip().isdigit() else float(value)
        except ValueError:
            raise BadArgument(name, f"must be a number, such as 0.1, not {value!r}") from None
    if isinstance(value, str) and value.startswith("(") and "tuple" in str(kind).lower():
        raise BadArgument(name, f"must be a list. Did you mean [{value.strip('()')}]?")
    if name in _TEXT_ARGUMENTS:
        return value
    return tree.mapped(value, _as_composers_time)


def _as_composers_time(path: tree.Path, value: Any) -> Any:
    is_foreign = isinstance(value, str) and not re.fullmatch(r"[\d.e]+(ep|ba|sp|tok|dur)", value)
    return (training_time(value) or value) if is_foreign else value


def _factory(source: Source, keys: Keys, kind: str, name: str) -> Callable[..., Any]:
    module_name, _, attribute = str(names.import_path(kind, name)).rpartition(".")
    if not names.is_import_path(name):
        factory: Callable[..., Any] = getattr(importlib.import_module(module_name), attribute)
        return factory
    if (beside_the_file := str(source.path.resolve().parent)) not in sys.path:
        sys.path.insert(0, beside_the_file)
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise source.error((*keys, "name"), f"cannot import {module_name}: {error}") from None
    if not callable(found := getattr(module, attribute, None)):
        public = (each for each in dir(module) if not each.startswith("_"))
        raise source.error((*keys, "name"), unknown(f"function or class of {module_name}", attribute, public))
    return found
