"""Programs, commands and YAML files written for a release keep working.

``api.json`` lists what the release offers. After a release, add to it with ``python -m tests.released.test_api``.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from composer_ft.cli import main
from composer_ft.curriculum.config.names import KNOWN

RELEASED = Path(__file__).with_name("api.json")
MODULES = ("", ".errors", ".algorithms", ".callbacks", ".data", ".schedulers", ".testing", ".trainer")
pytestmark = pytest.mark.quick


def parameters(function):
    """Each parameter's default, and its place if it can be passed by position."""
    described = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described[parameter.kind.description] = "optional"
            continue
        default = "required" if parameter.default is parameter.empty else f"default {parameter.default!r}"
        described[parameter.name] = default if parameter.kind is parameter.KEYWORD_ONLY else f"{default}, no. {place}"
    return described


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("composer_ft")


def members(name, kind):
    api = {f"{name} bases": {base.__name__: "base" for base in kind.__mro__[1:] if is_public_base(base)}}
    if dataclasses.is_dataclass(kind):
        api[f"{name} fields"] = {field.name: "field" for field in dataclasses.fields(kind) if field.name[0] != "_"}
    for member, value in vars(kind).items():
        if member == "__init__" or not member.startswith("_"):
            function = getattr(value, "__func__", value)
            api[f"{name}.{member}"] = parameters(function) if inspect.isfunction(function) else {}
    return api


def is_public_base(base):
    return not is_ours(base) or base.__module__ == "composer_ft.errors"


def python_api():
    api = {}
    for module in (importlib.import_module(f"composer_ft{suffix}") for suffix in MODULES):
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            api[path] = parameters(value) if inspect.isfunction(value) else {}
            if inspect.isclass(value):
                api[f"{value.__module__}.{name}"] = {}  # Programs also import it from where it is defined.
                api |= members(name, value)
    return api


def commands():
    api = {}
    for name, command in main.commands.items():
        api[f"composer-ft {name}"] = {
            flag: "required" if parameter.required else "optional"
            for place, parameter in enumerate(command.params)
            for flag in (parameter.opts if isinstance(parameter, click.Option) else [f"argument {place}"])
        }
    return api


def keys_of(section):
    required = section.get("required", ())
    return {key: "required" if key in required else "optional" for key in section.get("properties", ())}


def yaml_keys():
    schema = json.loads(CliRunner().invoke(main, ["schema"]).output)
    api = {"YAML": keys_of(schema)}
    api |= {f"YAML {name}": keys_of(schema["$defs"][name]) for name in ("Stage", "EarlyStop", "Export")}
    for kind, paths in KNOWN.items():
        for name, path in paths.items():
            api[f"YAML {kind} {name}"] = {}
            if path.startswith("composer_ft.curriculum."):
                arguments = inspect.signature(pkgutil.resolve_name(path)).parameters.values()
                api[f"YAML {kind} {name}"] = {
                    argument.name: "required" if argument.default is argument.empty else f"default {argument.default!r}"
                    for argument in arguments
                    if argument.name != "context"  # The builder gives it, and no file can.
                }
    return api


def present_api():
    return python_api() | commands() | yaml_keys()


def breaks(released, present):
    """What would stop a program that was written for ``released``."""
    found = []
    for name, before in released.items():
        if name not in present:
            found.append(f"{name} is gone")
            continue
        now = present[name]
        changed = (key for key, was in before.items() if now.get(key) != was and not (was == "required" and key in now))
        found += [f"{name}: {key} was {before[key]}, is {now.get(key)}" for key in changed]
        found += [f"{name}: {key} is new and required" for key in now.keys() - before if "required" in now[key]]
    return found


def test_all_that_is_released_is_still_there():
    assert breaks(json.loads(RELEASED.read_text()), present_api()) == []


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ({"f": {"a": "required, no. 0", "b": "default 1"}}, []),
        ({}, ["f is gone"]),
        ({"f": {"a": "required, no. 1"}}, ["f: a was required, no. 0, is required, no. 1"]),
        ({"f": {"a": "required, no. 0", "b": "required"}}, ["f: b is new and required"]),
    ],
)
def test_only_an_optional_addition_is_no_break(now, expected):
    assert breaks({"f": {"a": "required, no. 0"}}, now) == expected


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(present_api().items()))
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
