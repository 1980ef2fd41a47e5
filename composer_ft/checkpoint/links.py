"""Symlinks that show each kept checkpoint where Composer would have written it: ``save_folder/<save_filename>``.

They are for other programs. Nothing here trusts them, and a file system without symlinks does without.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterable
from glob import escape
from pathlib import Path

from composer_ft.checkpoint.extras import EXTRAS, Place
from composer_ft.storage.backend import PARTIAL, Backend
from composer_ft.utils.logging import log_info

_TARGET = re.compile(rf"(?:\.\./)*((?:{EXTRAS}/([^/]+)/)?(\d{{6,}})-[0-9a-f]{{8}}(?:/(.+))?)")

Link = tuple[str, str]
"""A name and its target, both within the ``save_folder``."""


class Links:
    """Keeps the links of one folder in step with its checkpoints, at a cost that does not grow with their number."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._root = backend.root or Path()  # A bucket has none, and the catalog adds no link there.
        self._has_symlinks = True
        self.needs_repair = True
        self._has_met_a_file = False
        self._names: dict[Place, str] = {}
        self._targets: dict[str, dict[Place, str]] = {}
        """By name, all checkpoints that have it. The newest gets the link."""

    def repair(self, kept: Collection[Place], names: Iterable[str], link_of: Callable[[Place], Link | None]) -> None:
        """Remove the links that a kill has left, and make those that it has prevented. A process does this once.

        Args:
            kept: The checkpoints that are to have a link.
            names: The templates that the links' names follow.
            link_of: Reads the link of a checkpoint that has none.
        """
        self.needs_repair = False
        patterns = [as_glob(name) for name in names]
        for path in {path for pattern in ("*", *patterns) for path in self._root.glob(pattern)}:
            if (match := _match(path)) is None:
                continue
            name = path.relative_to(self._root).as_posix()
            place = Place.of_extra(match[2]) if match[2] else Place(int(match[3]))
            if place not in kept or name.endswith(PARTIAL) or not path.exists():
                _unlink(path)
            elif place is not None and not match[2] and _is_its_name(name, match[4], patterns):
                self._note(place, name, match[1])
        for place in sorted(kept, reverse=True):
            if self._has_symlinks and place not in self._names and (link := link_of(place)) is not None:
                self.add(place, *link)

    def add(self, place: Place, name: str, target: str) -> None:
        """Link ``name`` to a checkpoint, unless a newer checkpoint or a real file has that name."""
        if not self._has_symlinks:
            return
        if self._names.get(place, name) != name:
            self.remove(place)
        self._note(place, name, target)
        self._point(name)
        path = self._root / name
        if not os.path.lexists(path):
            self._has_symlinks = False
        elif not path.is_symlink() and not self._has_met_a_file:
            self._has_met_a_file = True
            log_info(f"{path} was not written by this run, and stays. This run's checkpoint of that name is {target}.")

    def remove(self, place: Place) -> None:
        """Remove a checkpoint's link, or pass it to an older one of that name. Call it before deleting the files."""
        if (name := self._names.pop(place, None)) is None:
            return
        del self._targets[name][place]
        if self._targets[name]:
            self._point(name)
        else:
            del self._targets[name]
            remove_if_link(self._root / name)

    def _note(self, place: Place, name: str, target: str) -> None:
        self._names[place] = name
        targets = self._targets.setdefault(name, {})
        is_in_order = not targets or next(reversed(targets)) <= place
        targets[place] = target
        if not is_in_order:
            self._targets[name] = dict(sorted(targets.items()))

    def _point(self, name: str) -> None:
        self._backend.point(name, next(reversed(self._targets[name].values())))


def is_link(path: Path) -> bool:
    """Whether ``path`` is a symlink to a checkpoint of this package."""
    return _match(path) is not None


def is_link_to_an_extra(path: Path) -> bool:
    return (match := _match(path)) is not None and match[2] is not None


def remove_if_link(path: Path) -> None:
    """Remove ``path`` if it is one of our links, so that writing to it does not overwrite the checkpoint behind it."""
    if is_link(path):
        _unlink(path)


def as_glob(filename: str) -> str:
    """Turn a template such as ``ep{epoch}.pt`` into a glob pattern for the names that it gives."""
    return re.sub(r"(\{[^}]*\})+", "*", escape(filename.lstrip("/")))


def _is_its_name(name: str, within_the_checkpoint: str | None, patterns: list[str]) -> bool:
    """Tell a checkpoint's own link from an alias such as ``latest-rank0.pt``. A folder of shards goes by pattern."""
    if within_the_checkpoint is not None:
        return name == within_the_checkpoint
    return fnmatch.fnmatch(name, patterns[-1])


def _match(path: Path) -> re.Match[str] | None:
    try:
        return _TARGET.fullmatch(str(path.readlink()))
    except OSError:
        return None


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):  # A script that only replays may have no right to write.
        path.unlink()
