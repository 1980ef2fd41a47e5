"""Read a curriculum file with its overrides, and remember where each value came from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from composer_ft.errors import CurriculumError

Keys = tuple[str | int, ...]

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
"""With aliases expanded."""
MAX_DEPTH = 32


@dataclass
class Source:
    path: Path
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Keys, str] = field(default_factory=dict)
    """The line or the override behind each value."""

    @property
    def folder(self) -> Path:
        """What the file's input paths are relative to."""
        return self.path.absolute().parent

    def place(self, keys: Keys) -> str:
        keys = self._as_typed(keys)
        known = (keys[:length] for length in range(len(keys), 0, -1) if keys[:length] in self.places)
        return ": ".join(filter(None, [self.places.get(next(known, ()), str(self.path)), ".".join(map(str, keys))]))

    def error(self, keys: Keys, cause: str) -> CurriculumError:
        return CurriculumError(f"{self.place(keys)}: {cause}")

    def _as_typed(self, keys: Keys) -> Keys:
        """Parts that the file gives by name are numbered once they are checked. This finds the names again."""
        value: Any = self.values
        typed: list[str | int] = []
        for key in keys:
            if isinstance(value, dict) and isinstance(key, int) and key not in value and key < len(value):
                key = list(value)[key]
            typed.append(key)
            is_inside = key in (
                range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
            )
            value = value[key] if is_inside else None
        return tuple(typed)


def read(path: Path, overrides: Sequence[str] = ()) -> Source:
    source = Source(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise source.error((), f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise source.error((), f"is larger than the limit of {MAX_BYTES:,} bytes")
    values = _parse(content, str(path), source.places)
    if not isinstance(values, dict):
        raise source.error((), "must hold keys with values, such as run_name, model, datasets and stages")
    for override in overrides:
        _override(source, values, override)
    try:
        source.values = OmegaConf.to_container(OmegaConf.create(values), resolve=True)  # type: ignore[assignment]
    except OmegaConfBaseException as error:
        keys = tuple(_as_key(part) for part in re.findall(r"[^.\[\]]+", error.full_key or ""))
        raise source.error(keys, str(error).splitlines()[0]) from None
    return source


def _parse(content: bytes | str, name: str, places: dict[Keys, str]) -> Any:
    def parser() -> YAML:
        yaml = YAML(typ="safe", pure=True)  # The safe loader builds no objects from tags.
        yaml.constructor.yaml_constructors = {
            **yaml.constructor.yaml_constructors,
            "tag:yaml.org,2002:timestamp": lambda constructor, node: node.value,  # A run may be named for its date.
        }
        return yaml

    try:
        if (root := parser().compose(content)) is not None:
            _note_places(root, name, places)
        return _unshared(parser().load(content))
    except MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = "a tab cannot indent YAML: use spaces" if "'\\t'" in str(error.problem) else error.problem
        if str(error.problem).startswith("found undefined alias") or error.context == "while scanning an alias":
            cause = f"{cause}. A value that begins with * needs quotes"
        if error.context == "while parsing a flow mapping" and "'{'" in str(error.problem):
            cause = f"{cause}. Between braces, a value with ${{...}} needs quotes"
        if isinstance(content, bytes) and ":\N{NO-BREAK SPACE}".encode() in content:
            cause = f"{cause}. The file has a no-break space after a colon, where YAML needs a plain one"
        raise CurriculumError(f"{name}{line}: {cause}") from None
    except RecursionError:
        raise CurriculumError(f"{name}: is nested more than {MAX_DEPTH} levels deep") from None
    except CurriculumError:
        raise
    except (YAMLError, ValueError) as error:
        raise CurriculumError(f"{name}: is not YAML in UTF-8 or UTF-16: {str(error).splitlines()[0]}") from None


def _note_places(root: Node, name: str, places: dict[Keys, str]) -> None:
    """Note each value's line. This expands the aliases, so it is also where too many of them are refused."""
    waiting: list[tuple[Keys, Node]] = [((), root)]
    for keys, node in waiting:
        if len(waiting) > MAX_VALUES:
            raise CurriculumError(f"{name}: has more than {MAX_VALUES:,} values, with its aliases expanded")
        if len(keys) > MAX_DEPTH:
            raise RecursionError
        children: list[tuple[str | int, Node, Node]] = []
        if isinstance(node, MappingNode):
            children = [(str(key.value), key, child) for key, child in node.value]
        elif isinstance(node, SequenceNode):
            children = [(index, child, child) for index, child in enumerate(node.value)]
        for key, marked, child in children:
            places[(*keys, key)] = f"{name}:{marked.start_mark.line + 1}"
            waiting.append(((*keys, key), child))


def _unshared(value: Any) -> Any:
    """Copy what aliases share, so that an override changes one place only."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _override(source: Source, values: dict[str, Any], override: str) -> None:
    place = f"override {override!r}"
    dotted, is_pair, text = override.partition("=")
    keys = tuple(_as_key(part) for part in dotted.strip().split("."))
    if not is_pair or "" in keys:
        raise CurriculumError(f"{place}: write it as key=value, such as stages.0.duration=2ep")
    holder: Any = values
    for depth, key in enumerate(keys):
        above = ".".join(map(str, keys[:depth]))
        if isinstance(holder, list) and not (isinstance(key, int) and key < len(holder)):
            raise CurriculumError(f"{place}: {above} is a list of {len(holder)}, numbered from 0")
        if not isinstance(holder, dict | list):
            raise CurriculumError(f"{place}: {above} is a single value and has no keys")
        container: Any = holder
        if depth == len(keys) - 1:
            container[key] = _parse(text, place, {})
        elif isinstance(holder, dict) and holder.get(key) is None:
            container[key] = {}
            source.places[keys[: depth + 1]] = place
        holder = container[key]
    source.places = {each: line for each, line in source.places.items() if each[: len(keys)] != keys} | {keys: place}


def _as_key(part: str) -> str | int:
    return int(part) if part.isascii() and part.isdigit() else part
