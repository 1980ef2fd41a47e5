"""Tell installed packages from the user's files, by what their installer has noted beside them."""

import contextlib
import csv
import functools
import importlib.metadata
import site
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

_SITES = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass
class Package:
    """What is installed in ``folder`` under one name. Several distributions can share a namespace."""

    folder: Path
    is_from_an_index: bool = True
    """Unlike one that was installed from a folder, a file or a repository."""
    hashes: dict[str, str] = field(default_factory=dict)
    """Those of its Python files, as the installer had noted them before this process imported any."""

    @functools.cached_property
    def digest(self) -> str:
        """It is worked out once, as the process keeps the code that it has imported."""
        digest = xxhash.xxh3_128(repr(sorted(self.hashes.items())))
        for name in sorted(self.hashes):
            with contextlib.suppress(OSError):
                digest.update((self.folder / name).read_bytes())
        return digest.hexdigest()


def is_library(place: str) -> bool:
    is_standard = place.startswith(_STANDARD_LIBRARY) and not place.startswith(_SITES)
    return is_standard or package_at(place) is not None


def package_at(place: str) -> Package | None:
    """The package that a file or a folder belongs to, wherever it was installed."""
    path = Path(place)
    found = (_packages_in(part.parent).get(_top_of(part.name)) for part in (path, *path.parents))
    return next(filter(None, found), None)


@functools.cache
def _packages_in(folder: Path) -> dict[str, Package]:
    """By the names under which they are imported."""
    packages: dict[str, Package] = {}
    for distribution in importlib.metadata.distributions(path=[str(folder)]):
        rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
        files = {row[0]: "".join(row[1:]) for row in rows if row}
        # Debian lists no files. Elsewhere such notes are those that a build leaves in a project's own folder.
        if not files and str(folder) in _SITES:
            files = dict.fromkeys((distribution.read_text("top_level.txt") or "").split(), "")
        is_from_an_index = distribution.read_text("direct_url.json") is None
        for name, noted in files.items():
            if top := _top_of(name):
                package = packages.setdefault(top, Package(folder))
                package.is_from_an_index &= is_from_an_index
                if name.endswith(".py"):
                    package.hashes[name] = noted
    return packages


def _top_of(name: str) -> str:
    return name.partition("/")[0].partition(".")[0]
