"""Large blocks of host memory that go back to the system when they are dropped."""

import contextlib
import ctypes
import mmap
import sys

_MADV_WIPEONFORK = 18


def block(size: int, for_children: bool) -> mmap.mmap:
    """``size`` bytes, none of them resident yet. Unless ``for_children``, a forked process sees zeros.

    A loader's workers would otherwise keep the old content alive each time that the block is filled again.
    """
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        for advice in (mmap.MADV_HUGEPAGE,) if for_children else (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
    return memory


def give_back_freed() -> None:
    """glibc keeps what tensors of up to 32 MB have freed, where a block cannot use it."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)(0)
