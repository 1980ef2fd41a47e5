"""Resolve ``${...}`` within limits. A few lines that each repeat the one before can fill the memory."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from composer_ft.utils.patching import replaced

Keys = tuple[str | int, ...]
"""The path to a value in the file, such as ``("stages", 0, "duration")``."""

MAX_VALUES = 100_000
"""With aliases and interpolations expanded, as are the next two."""
MAX_CHARACTERS = 10_000_000
MAX_DEPTH = 32

_CYCLE = "its ${...} leads back to itself"
_TOO_MANY = f"the file has more than {MAX_VALUES:,} values, with its ${{...}} expanded"
_TOO_LONG = f"the file has more than {MAX_CHARACTERS:,} characters of text, with its ${{...}} expanded"


class Unresolvable(ValueError):
    """A value that cannot be resolved, with its place."""

    def __init__(self, keys: Keys, cause: str) -> None:
        super().__init__(cause)
        self.keys = keys


@dataclass
class _Size:
    values: int = 0
    characters: int = 0

    def add(self, characters: int) -> str | None:
        """Count one more value, and say which limit is exceeded, if any."""
        self.values += 1
        self.characters += characters
        if self.values > MAX_VALUES:
            return _TOO_MANY
        return _TOO_LONG if self.characters > MAX_CHARACTERS else None


def resolve(values: dict[str, Any]) -> Any:
    """Return ``values`` with each ``${...}`` replaced, or raise ``Unresolvable``."""
    try:
        config = OmegaConf.create(values)
        with _resolving_each_once(), _limiting_substitutions():
            _check_size(config)
            return OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        keys = tuple(as_key(key) for key in re.findall(r"[^.\[\]]+", error.full_key or ""))
        raise Unresolvable(keys, _cause(error)) from None


def as_key(key: str) -> str | int:
    """Read one part of a dotted path, in which digits are an index."""
    return int(key) if key.isascii() and key.isdigit() else key


def _cause(error: OmegaConfBaseException) -> str:
    cause = str(error).splitlines()[0]
    if "Recursive interpolation" in cause or "Interpolation to parent node" in cause:
        return _CYCLE
    return "its ${...} leads through too many others" if "RecursionError" in cause else cause


def _check_size(config: DictConfig) -> None:
    """Count the values without making them. OmegaConf has no limit, and does not notice a cycle of lists."""
    size = _Size()
    children: dict[int, list[tuple[Any, Any]]] = {}

    def visit(value: Any, keys: Keys, parents: tuple[int, ...]) -> None:
        if problem := size.add(len(value) if isinstance(value, str | bytes) else 0):
            raise Unresolvable(keys, problem)
        if not isinstance(value, DictConfig | ListConfig | dict | list):
            return
        if id(value) in parents:
            raise Unresolvable(keys, _CYCLE)
        if len(keys) > MAX_DEPTH:
            raise Unresolvable(keys, f"is nested more than {MAX_DEPTH} levels deep")
        if id(value) not in children:
            children[id(value)] = _children_of(value)
        for key, child in children[id(value)]:
            visit(child, (*keys, key), (*parents, id(value)))

    visit(config, (), ())


def _children_of(holder: Any) -> list[tuple[Any, Any]]:
    keys = list(holder) if isinstance(holder, DictConfig | dict) else range(len(holder))
    is_config = isinstance(holder, Container)
    # OmegaConf refuses to give out its mark for a missing value, which is plain text here.
    return [(key, "???" if is_config and OmegaConf.is_missing(holder, key) else holder[key]) for key in keys]


@contextlib.contextmanager
def _resolving_each_once() -> Iterator[None]:
    """OmegaConf resolves a value anew for each reference to it, which takes exponential time in a chain."""
    original = Container.resolve_parse_tree
    results: dict[tuple[int, str], tuple[Any, Any]] = {}

    def remembered(self: Container, parse_tree: Any, node: Any, *more: Any, **options: Any) -> Any:
        key = id(node), parse_tree.getText()
        if key not in results:
            # The node is kept, so that no other gets its id.
            results[key] = node, original(self, parse_tree, node, *more, **options)
        return results[key][1]

    with replaced(Container, "resolve_parse_tree", remembered):
        yield


@contextlib.contextmanager
def _limiting_substitutions() -> Iterator[None]:
    """Count what each ``${...}`` stands for, before it is joined into a text that is too long to hold."""
    original = GrammarVisitor.visitInterpolation
    size = _Size()

    def counted(self: GrammarVisitor, context: Any) -> Any:
        result = original(self, context)
        if problem := size.add(len(str(result))):
            raise InterpolationResolutionError(problem)
        return result

    with replaced(GrammarVisitor, "visitInterpolation", counted):
        yield
