"""Digest the user's own code, without its comments and its layout. Nothing here imports any of it."""

import ast
import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from composer_ft.curriculum.scoring import installed
from composer_ft.storage.manifest import checksum_of

_MOST_PARSED_FILES = 512

_Parsed = tuple[str, frozenset[str]]
"""A file's digest, and the names that may be modules which it imports."""


class CodeEditedError(Exception):
    """The user's code is no longer what this process has imported, so only a new one can score it."""


class ImportedCode:
    """Notes each of the user's modules at the moment of its import, until ``close``."""

    def __init__(self) -> None:
        self._files: dict[str | None, _Parsed | None] = {}
        self._names: list[str] = []
        self.of_the_model: set[str] = set()
        """The modules that building the model has imported, in whatever way."""
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        """Python asks this before each import, and goes on to its own finders."""
        if (spec := _own_spec_within(name, path)) is not None:
            self._names.append(name)
            self._files[spec.origin] = _parsed(spec.origin)

    @contextlib.contextmanager
    def building_the_model(self) -> Iterator[None]:
        before = len(self._names)
        yield
        self.of_the_model.update(name for name in self._names[before:] if name in sys.modules)

    def require_unedited(self) -> None:
        """A file that is gone is no edit: libraries generate modules in temporary folders."""
        if any(_parsed(file) != parsed and Path(file or "").is_file() for file, parsed in self._files.items()):
            raise CodeEditedError


def digests_of(component: str, modules: Iterable[str]) -> list[str]:
    """Digest the user's own code behind a component, and all such that it imports, also within functions.

    ``component`` is its name in the file, and ``modules`` are others that it is known to use.
    """
    named = component.rpartition(".")[0]
    digests: dict[str, str | None] = {}
    waiting = {named, *modules}
    while waiting:
        name = waiting.pop()
        digests[name] = None
        if (spec := _own_spec(name)) is not None and (parsed := _parsed(spec.origin)) is not None:
            digests[name], imports = parsed
            waiting |= {spec.parent or "", *_absolute(imports, spec.parent)} - digests.keys()
    of_files = [digest for _, digest in sorted(digests.items()) if digest is not None]
    return [*of_files, *_installed_digests(map(installed.top_of, digests), installed.top_of(named))]


def _own_spec(name: str) -> ModuleSpec | None:
    """``importlib.util.find_spec`` would import the module's package, or even a module that is taken for one."""
    if (spec := getattr(sys.modules.get(name), "__spec__", None)) is not None:
        return spec if _is_own(name, _places_of(spec)) else None
    if not (package := name.rpartition(".")[0]):
        return _own_spec_within(name, None) if name else None
    path = getattr(_own_spec(package), "submodule_search_locations", None)
    return _own_spec_within(name, list(path)) if path else None


def _own_spec_within(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    if path is not None and not _is_own(name, path):
        return None
    spec = _found(name, path)
    return spec if spec is not None and _is_own(name, _places_of(spec)) else None


def _found(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """An editable install may bring a finder of its own, which Python asks after the one for ``sys.path``."""
    finders = sys.meta_path[sys.meta_path.index(PathFinder) :]
    try:
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
    except KeyError:  # It has found a folder without __init__.py, whose spec needs its package to be imported.
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [str(Path(folder, name.rpartition(".")[2])) for folder in path or ()]
        return spec


def _places_of(spec: ModuleSpec) -> list[str]:
    folders = [str(folder) for folder in spec.submodule_search_locations or ()]
    return folders or ([str(spec.origin)] if spec.has_location else [])


def _is_own(name: str, places: Iterable[str]) -> bool:
    return installed.top_of(name) != installed.OURS and not all(map(installed.is_library, places))


def _installed_digests(tops: Iterable[str], named: str) -> list[str]:
    """An installed package is the user's if the file names it, or if it did not come from an index.

    Its imports are not followed, as it may be a whole library from a repository. So where one is used, all count.
    """
    used: set[installed.Distribution] = set()
    for top in set(tops) - {"", installed.OURS}:
        spec = getattr(sys.modules.get(top), "__spec__", None) or _found(top, None)
        places = [] if spec is None else _places_of(spec)
        for place in places:
            used |= {found for found in installed.distributions_at(place) if found.is_the_users or top == named}
    return sorted(distribution.digest for distribution in used | installed.all_of_the_users()) if used else []


def _absolute(names: Iterable[str], package: str | None) -> Iterator[str]:
    for name in names:
        with contextlib.suppress(ImportError):
            yield importlib.util.resolve_name(name, package)


def _parsed(file: str | None) -> _Parsed | None:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return None if file is None else _parse(Path(file).read_bytes())
    return None


@functools.lru_cache(_MOST_PARSED_FILES)
def _parse(content: bytes) -> _Parsed:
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
