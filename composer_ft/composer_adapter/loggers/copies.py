"""Tell a copy of a run's folder, which needs logs of its own, from the same folder at another path."""

import contextlib
import enum
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from composer_ft.errors import CheckpointError
from composer_ft.storage.backend import Backend
from composer_ft.storage.registry import backend_for


class Relation(enum.Enum):
    """What a folder is to the one that the logs were begun for."""

    SAME = enum.auto()
    COPY = enum.auto()
    UNKNOWN = enum.auto()


def whereabouts(backend: Backend) -> dict[str, Any]:
    """Describe where a folder is. A rename and a second mount keep its inode, and a copy gets another."""
    if backend.root is None:
        return {"location": backend.location}
    root = backend.root.resolve()
    return {"location": str(root), "inode": _inode(root), "parent_inode": _inode(root.parent)}


def relation(saved: dict[str, Any], backend: Backend, new_file: str, holds_run: Callable[[Backend], bool]) -> Relation:
    """Compare a folder with its ``saved`` whereabouts.

    Args:
        saved: What ``whereabouts`` gave in an earlier attempt.
        backend: The folder as it is now.
        new_file: A file that this attempt has written, and that no copy can have.
        holds_run: Whether another folder still has the same logs.
    """
    now = whereabouts(backend)
    location = str(saved.get("location"))
    if location == now["location"]:
        return Relation.SAME
    scheme, is_url, _ = location.partition("://")
    if is_url and not backend.location.startswith(f"{scheme}://"):
        return Relation.UNKNOWN  # This job may have neither the client nor the credentials to look there.
    keeps_inode = now.get("inode") is not None and now["inode"] == saved.get("inode")
    with contextlib.suppress(OSError, ValueError, TypeError, CheckpointError):
        earlier = backend_for(location)
        if earlier.exists(new_file) or _is_one_folder(earlier.root, backend.root):
            return Relation.SAME
        if holds_run(earlier):  # Before the inode, which the snapshot of a volume keeps.
            return Relation.COPY
        if is_url or keeps_inode or _is_gone(Path(location), saved):
            return Relation.SAME
    return Relation.SAME if keeps_inode else Relation.UNKNOWN


def _is_one_folder(one: Path | None, other: Path | None) -> bool:
    return one is not None and other is not None and one.exists() and one.samefile(other)


def _is_gone(folder: Path, saved: dict[str, Any]) -> bool:
    """Whether the folder was deleted, as by a move to another disk. It may also be renamed, or out of sight."""
    parent = _inode(folder.parent)
    if parent is None or parent != saved.get("parent_inode"):
        return False
    with os.scandir(folder.parent) as entries:
        return all(entry.inode() != saved.get("inode") for entry in entries)


def _inode(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        return path.stat().st_ino
    return None
