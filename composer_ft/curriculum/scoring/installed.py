"""Tell installed packages from the user's files, by what their installer has noted beside them."""

import contextlib
import csv
import functools
import importlib.metadata
import json
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import xxhash

OURS = "composer_ft"
_SITES = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(eq=False)
class Distribution:
    """All that one install has put into ``folder``, which may be several packages and modules."""

    folder: Path
    hashes: dict[str, str]
    """Those of its files, as the installer had noted them before this process imported any."""
    is_the_users: bool
    """Whether it is a copy of a folder, a file or a repository, and did not come from an index."""

    @functools.cached_property
    def digest(self) -> str:
        """It is worked out once, as the process keeps the code that it has imported."""
        digest = xxhash.xxh3_128(repr(sorted(self.hashes.items())))
        for name in sorted(name for name in self.hashes if name.endswith(".py")):
            with contextlib.suppress(OSError):
                digest.update((self.folder / name).read_bytes())
        return digest.hexdigest()


def is_library(place: str) -> bool:
    is_standard = place.startswith(_STANDARD_LIBRARY) and not place.startswith(_SITES)
    return is_standard or bool(distributions_at(place))


def distributions_at(place: str) -> list[Distribution]:
    """Those that a file or a folder belongs to, wherever they were installed. Several can share a namespace."""
    path = Path(place)
    found = (_distributions_in(part.parent).get(top_of(part.name)) for part in (path, *path.parents))
    return next(filter(None, found), [])


def all_of_the_users() -> set[Distribution]:
    lists = (found for entry in sys.path for found in _distributions_in(Path(entry).absolute()).values())
    return {distribution for found in lists for distribution in found if distribution.is_the_users}


@functools.cache
def _distributions_in(folder: Path) -> dict[str, list[Distribution]]:
    """By the names under which they are imported."""
    by_name: dict[str, list[Distribution]] = {}
    for notes in importlib.metadata.distributions(path=[str(folder)]):
        hashes = _files_of(notes, is_in_a_site=str(folder) in _SITES)
        names = set(map(top_of, hashes))
        distribution = Distribution(folder, hashes, OURS not in names and _is_a_copy_of_the_users(notes))
        for name in names:
            by_name.setdefault(name, []).append(distribution)
    return by_name


def _files_of(notes: importlib.metadata.Distribution, is_in_a_site: bool) -> dict[str, str]:
    """Without the notes themselves, commands and bytecode, which differ from one install to the next."""
    rows = csv.reader((notes.read_text("RECORD") or "").splitlines())
    files = {row[0]: "".join(row[1:]) for row in rows if row}
    # Debian lists no files. Elsewhere such notes are those that a build leaves in a project's own folder.
    if not files and is_in_a_site:
        files = dict.fromkeys((notes.read_text("top_level.txt") or "").split(), "")
    return {name: noted for name, noted in files.items() if top_of(name).isidentifier() and not name.endswith(".pyc")}


def _is_a_copy_of_the_users(notes: importlib.metadata.Distribution) -> bool:
    """An editable install is no copy. A conda package names the folder that its maintainers have built it in."""
    origin = json.loads(notes.read_text("direct_url.json") or "{}")
    is_condas = (notes.read_text("INSTALLER") or "").strip() == "conda"
    return bool(origin) and not origin.get("dir_info", {}).get("editable") and not is_condas


def top_of(name: str) -> str:
    """The name under which a module, or an installed file, is first imported."""
    return name.partition("/")[0].partition(".")[0]
