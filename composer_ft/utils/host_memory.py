"""How much host memory is left, and large blocks of it that go back to the system when they are dropped."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_MADV_WIPEONFORK = 18
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""By controller, for version 2 and version 1: the limit, the usage, and the prefix of the total counts."""


def available() -> int:
    """How many more bytes this process can use before the machine, or a container's or a job's limit, ends it."""
    return max(min([int(psutil.virtual_memory().available), *_left_in_cgroups()]), 0)


def _left_in_cgroups() -> Iterator[int]:
    """A limit may be on any level. Within a container, the levels above its own are not there."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controller, name in (line.split(":", 2) for line in lines):
        own = Path(name.lstrip("/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError, LookupError, ValueError):  # No such level or controller, or "max".
                yield _left_in(_CGROUPS / controller / level, *_CGROUP_FILES[controller])


def _left_in(folder: Path, limit: str, usage: str, prefix: str) -> int:
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    # The usage has the files' cache in it, which the system gives up first.
    cache = int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])
    return int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache


def block(size: int, for_children: bool) -> mmap.mmap:
    """Map ``size`` bytes, none of them resident yet. Unless ``for_children``, a forked process sees zeros there.

    Copy-on-write would otherwise make a loader's workers keep the old content each time that the block is refilled.
    """
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        wanted = (mmap.MADV_HUGEPAGE,) if for_children else (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK)
        for advice in wanted:
            with contextlib.suppress(OSError):
                memory.madvise(advice)
    return memory


def give_back_freed() -> None:
    """Return freed heap memory to the system. glibc keeps that of tensors up to 32 MB, and a block cannot use it."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)(0)
