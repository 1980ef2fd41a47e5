"""Environments that hold only some of the installed packages."""

import csv
import importlib.metadata
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CORE = list(map(Requirement, PROJECT["dependencies"]))


def needs_of(requirement):
    extras = [{"extra": extra} for extra in ("", *requirement.extras)]
    needs = map(Requirement, importlib.metadata.requires(requirement.name) or ())
    return [each for each in needs if each.marker is None or any(map(each.marker.evaluate, extras))]


def link_installed(requirements, folder):
    """Fill ``folder`` as pip would, with links to the packages that are installed here."""
    waiting, seen = list(requirements), set()
    while waiting:
        requirement = waiting.pop()
        if (key := (canonicalize_name(requirement.name), *requirement.extras)) in seen:
            continue
        seen.add(key)
        waiting += needs_of(requirement)
        installed = importlib.metadata.distribution(requirement.name)
        for top in {row[0].split("/")[0] for row in csv.reader(installed.read_text("RECORD").splitlines())}:
            if not (folder / top).exists():
                (folder / top).symlink_to(installed.locate_file(top))


def lean_python(folder, *extras):
    """A Python with the package's requirements and ``extras``. Composer imports twice as fast without the others."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    more = [Requirement(line) for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    link_installed([*CORE, *more], site)
    (site / "checkout.pth").write_text(str(ROOT))
    return folder / "bin" / "python"
