"""Digest the user's own code, without its comments and its layout."""

import ast
import contextlib
import functools
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from composer_ft.storage.manifest import checksum_of

_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_MOST_PARSED_FILES = 512


def digests_of(modules: Iterable[str]) -> list[str]:
    """Digest those of the modules that are the user's own, and all such that they import, also within functions."""
    digests: dict[str, str | None] = {}
    waiting = set(modules)
    while waiting:
        name = waiting.pop()
        digests[name] = None
        if (spec := _own_spec(name)) is not None and (parsed := _parsed(spec.origin)) is not None:
            digests[name], imports = parsed
            waiting |= set(_absolute(imports, spec.parent)) - digests.keys()
    return [digest for _, digest in sorted(digests.items()) if digest is not None]


class ImportedCode:
    """The user's modules that this process imports from now on, as they were then."""

    def __init__(self) -> None:
        self._known = set(sys.modules)
        self._digests: dict[str | None, object] = {}
        """By file."""

    def note_imports(self) -> None:
        new = sys.modules.keys() - self._known
        self._known |= new
        self._digests |= {spec.origin: _parsed(spec.origin) for spec in filter(None, map(_own_spec, new))}

    def was_edited(self) -> bool:
        return any(_parsed(file) != digest for file, digest in self._digests.items())


def _own_spec(name: str) -> ModuleSpec | None:
    """Finding a module imports its package, so that has to be the user's first."""
    top, _, _ = name.partition(".")
    if top in ("", "composer_ft") or (top != name and _own_spec(top) is None):
        return None
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        if (spec := importlib.util.find_spec(name)) is not None:
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
            return spec if any(not str(place).startswith(_LIBRARIES) for place in places) else None
    return None


def _absolute(names: Iterable[str], package: str | None) -> Iterator[str]:
    for name in names:
        with contextlib.suppress(ImportError):
            yield importlib.util.resolve_name(name, package)


def _parsed(file: str | None) -> tuple[str, frozenset[str]] | None:
    """A file's digest, and the names that may be modules which it imports."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return None if file is None else _parse(Path(file).read_bytes())
    return None


@functools.lru_cache(_MOST_PARSED_FILES)
def _parse(content: bytes) -> tuple[str, frozenset[str]]:
    code = ast.parse(content)
    names = set()
    for node in ast.walk(code):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            dots = "." * node.level
            within = f"{dots}{node.module}." if node.module else dots
            names |= {dots + (node.module or ""), *(within + alias.name for alias in node.names)}
    return checksum_of(ast.unparse(code)), frozenset(names)
