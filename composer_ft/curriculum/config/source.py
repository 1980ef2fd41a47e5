"""Read a curriculum file with its overrides, and remember where each value came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from composer_ft.curriculum.config.interpolation import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    MAX_VALUES,
    Keys,
    Unresolvable,
    as_key,
    resolve,
)
from composer_ft.errors import CurriculumError
from composer_ft.utils import tree

MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Source:
    """A curriculum file's values before validation, with the place of each, for error messages."""

    path: Path
    values: Any
    places: dict[Keys, str]
    """The line or the override behind each value."""

    def place(self, keys: Keys) -> str:
        """Say where a value is, such as ``run.yaml:12: stages.0.duration``. A missing one has its parent's line."""
        keys = self._as_typed(keys)
        prefixes = (keys[:length] for length in range(len(keys), 0, -1))
        line = next((self.places[prefix] for prefix in prefixes if prefix in self.places), str(self.path))
        return f"{line}: {'.'.join(map(str, keys))}" if keys else line

    def error(self, keys: Keys, cause: str) -> CurriculumError:
        return CurriculumError(f"{self.place(keys)}: {cause}")

    def _as_typed(self, keys: Keys) -> Keys:
        """Turn numbers back into names. Validation numbers the components that the file gives by name."""
        value = self.values
        typed: list[str | int] = []
        for key in keys:
            if isinstance(value, dict) and isinstance(key, int) and key not in value and key < len(value):
                key = list(value)[key]
            typed.append(key)
            children = dict(enumerate(value)) if isinstance(value, list) else value
            value = children.get(key) if isinstance(children, dict) else None
        return tuple(typed)


def read(path: Path, overrides: Sequence[str] = ()) -> Source:
    """Parse the file, apply the ``key=value`` overrides, and resolve ``${...}``."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CurriculumError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise CurriculumError(f"{path}: is larger than the limit of {MAX_BYTES:,} bytes")
    values, places = _parse(content, str(path))
    if not isinstance(values, dict):
        raise CurriculumError(f"{path}: must hold keys with values, such as run_name, model, datasets and stages")
    for override in overrides:
        places = _override(values, places, override)
    try:
        return Source(path, resolve(values), places)
    except Unresolvable as error:
        keys = error.keys
        while keys and keys not in places:  # The rest lies in what the interpolation stands for.
            keys = keys[:-1]
        raise Source(path, {}, places).error(keys, str(error)) from None


def _parse(content: bytes | str, name: str) -> tuple[Any, dict[Keys, str]]:
    """Parse YAML into its values and their lines. An error says how to mend the usual slips."""

    def parser() -> YAML:
        yaml = YAML(typ="safe", pure=True)  # The safe loader builds no objects from tags.
        yaml.constructor.yaml_constructors = {
            **yaml.constructor.yaml_constructors,
            "tag:yaml.org,2002:timestamp": lambda constructor, node: node.value,  # A run may be named for its date.
        }
        return yaml

    try:
        places = _lines_of(parser().compose(content), name)
        # Copy what aliases share, so that an override changes one place only.
        return tree.mapped(parser().load(content), lambda path, leaf: leaf), places
    except MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = "a tab cannot indent YAML: use spaces" if "'\\t'" in str(error.problem) else error.problem
        if str(error.problem).startswith("found undefined alias") or error.context == "while scanning an alias":
            cause = f"{cause}. A value that begins with * needs quotes"
        if error.context == "while parsing a flow mapping" and "'{'" in str(error.problem):
            cause = f"{cause}. Between braces, a value with ${{...}} needs quotes"
        if "'`'" in str(error.problem):
            cause = f"{cause}. Remove Markdown's ``` lines, or put a value that begins with ` in quotes"
        if isinstance(content, bytes) and ":\N{NO-BREAK SPACE}".encode() in content:
            cause = f"{cause}. The file has a no-break space after a colon, where YAML needs a plain one"
        raise CurriculumError(f"{name}{line}: {cause}") from None
    except RecursionError:
        raise CurriculumError(f"{name}: is nested more than {MAX_DEPTH} levels deep") from None
    except CurriculumError:
        raise
    except (YAMLError, ValueError, KeyError) as error:
        raise CurriculumError(f"{name}: is not YAML in UTF-8 or UTF-16: {str(error).splitlines()[0]}") from None


def _lines_of(root: Node, name: str) -> dict[Keys, str]:
    """Find each value's line. This expands the aliases, so it is also where too many of them are refused."""
    places: dict[Keys, str] = {}
    waiting: list[tuple[Keys, Node]] = [((), root)]
    characters = 0
    for keys, node in waiting:
        place = places.get(keys[:1], name)  # A deeper line may be the anchor's, and not the alias's.
        characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if len(waiting) > MAX_VALUES:
            raise CurriculumError(f"{place}: has more than {MAX_VALUES:,} values, with its aliases expanded")
        if characters > MAX_CHARACTERS:
            raise CurriculumError(f"{place}: has more than {MAX_CHARACTERS:,} characters, with its aliases expanded")
        if len(keys) > MAX_DEPTH:
            raise RecursionError
        children: list[tuple[str | int, Node, Node]] = []
        if isinstance(node, MappingNode):
            children = [(_key_text(key, name), key, child) for key, child in node.value]
        elif isinstance(node, SequenceNode):
            children = [(index, child, child) for index, child in enumerate(node.value)]
        for key, marked, child in children:
            places[(*keys, key)] = f"{name}:{marked.start_mark.line + 1}"
            waiting.append(((*keys, key), child))
    return places


def _key_text(key: Node, name: str) -> str:
    if not isinstance(key, ScalarNode):
        cause = "a key cannot be a list or a map. A value that begins with {{ needs quotes"
        raise CurriculumError(f"{name}:{key.start_mark.line + 1}: {cause}")
    return str(key.value)


def _override(values: dict[str, Any], places: dict[Keys, str], override: str) -> dict[Keys, str]:
    """Apply one ``key=value`` to ``values``, and return the new places."""
    place = f"override {override!r}"
    dotted, is_pair, text = override.partition("=")
    keys = tuple(as_key(key) for key in dotted.strip().split("."))
    if not is_pair or "" in keys:
        raise CurriculumError(f"{place}: write it as key=value, such as stages.0.duration=2ep")
    if len(keys) > MAX_DEPTH:
        raise CurriculumError(f"{place}: is nested more than {MAX_DEPTH} levels deep")
    places = {inner: line for inner, line in places.items() if inner[: len(keys)] != keys} | {keys: place}
    holder: Any = values
    for depth, key in enumerate(keys):
        above = ".".join(map(str, keys[:depth]))
        if isinstance(holder, list) and not (isinstance(key, int) and key < len(holder)):
            raise CurriculumError(f"{place}: {above} is a list of {len(holder)}, numbered from 0")
        if not isinstance(holder, dict | list):
            raise CurriculumError(f"{place}: {above} is a single value and has no keys")
        container: Any = holder
        if depth == len(keys) - 1:
            container[key] = _parse(text, place)[0]
        elif isinstance(holder, dict) and holder.get(key) is None:
            container[key] = {}
            places[keys[: depth + 1]] = place
        holder = container[key]
    return places
