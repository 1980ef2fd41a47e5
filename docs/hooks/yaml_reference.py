"""A MkDocs hook that fills in the YAML reference from the source.

``<!-- keys: Stage -->`` becomes the keys of that class in the curriculum's schema, and ``<!-- components: model -->``
the built-in components of that kind.
"""

import functools
import json
import re
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import griffe

from composer_ft.curriculum.config import names, schema

ROOT = Path(__file__).parents[2]


def on_page_markdown(markdown: str, **_: Any) -> str:
    writers = {"keys": keys, "components": components}
    return re.sub(r"<!-- (keys|components): (\w+) -->", lambda match: writers[match[1]](match[2]), markdown)


def keys(section: str) -> str:
    rows = []
    for key, field in getattr(schema, section).model_fields.items():
        default = "required" if field.is_required() else _as_yaml(field.default)
        meaning = _with_code_marked(field.description or "")
        rows.append((f"`{key}`", default, meaning + _choices(field.annotation)))
    return _table(("Key", "Default", "Meaning"), rows)


def components(kind: str) -> str:
    """Our own builder functions get a section each. Classes have their own documentation, and are only listed."""
    paths = names.KNOWN[kind]
    if kind in ("model", "dataset"):
        return "\n\n".join(_builder(name, path) for name, path in paths.items())
    return _table(("Name", "Class"), [(f"`{name}`", _class(path)) for name, path in sorted(paths.items())])


def _builder(name: str, path: str) -> str:
    function = _source()[path.removeprefix("composer_ft.")]
    sections = function.docstring.parse("google", warnings=False)
    text = [section.value for section in sections if section.kind is griffe.DocstringSectionKind.text]
    # Builders in one module share arguments, which only the first of them documents.
    meanings = {}
    for documented in (*function.module.functions.values(), function):
        meanings |= _meanings(documented)
    rows = []
    for argument in function.parameters:
        meaning = "" if argument.name == "context" else meanings[argument.name]
        if argument.kind is griffe.ParameterKind.var_keyword:
            rows.append(("others", "", meaning))
        elif argument.name != "context":
            rows.append((f"`{argument.name}`", _default_of(argument, function.module), meaning))
    return "\n\n".join([f"#### `{name}`", *text, _table(("Argument", "Default", "Meaning"), rows)])


def _meanings(function: griffe.Function) -> dict[str, str]:
    sections = function.docstring.parse("google", warnings=False) if function.docstring else []
    listed = (section.value for section in sections if section.kind is griffe.DocstringSectionKind.parameters)
    return {argument.name.lstrip("*"): argument.description for arguments in listed for argument in arguments}


@functools.cache
def _source() -> Any:
    """Read without importing, as a component's library may not be installed."""
    return griffe.load("composer_ft", search_paths=[ROOT], allow_inspection=False)


def _default_of(argument: griffe.Parameter, module: griffe.Module) -> str:
    if argument.required:
        return "required"
    source = str(argument.default)
    if source in module.attributes:
        source = str(module[source].value)
    return _as_yaml(eval(source, {"_Default": str}))


def _choices(annotation: Any) -> str:
    for option in get_args(annotation) if get_origin(annotation) is Union else [annotation]:
        if get_origin(option) is Literal:
            return f" One of {', '.join(map(_as_yaml, get_args(option)))}."
    return ""


def _class(path: str) -> str:
    return f"[`{path}`][]" if path.startswith("composer_ft.") else f"`{path}`"


def _as_yaml(value: Any) -> str:
    if value is None or value == []:
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value, default=list)}`"


def _with_code_marked(text: str) -> str:
    """The descriptions are plain text, as editors show them too."""
    return re.sub(r"\$?\{\S.*?\}+|\[.*?\]|http://\S+\w|[$~][\w/.]+\w|\b\w+_[\w/]+", r"`\g<0>`", text)


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cell.replace(chr(10), ' ') for cell in line)} |" for line in lines)
