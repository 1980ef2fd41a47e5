"""Stop the writes that the overlay cannot redirect: those of native code, of subprocesses, and uploads."""

import contextlib
import ctypes
import os
import re
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_CACHES = {
    "XDG_CACHE_HOME": ("huggingface", "torch", "composer_ft"),
    "HF_HOME": ("hub", "datasets", "modules", "xet"),
    "TORCH_HOME": ("hub",),
    "HF_HUB_CACHE": ("",),
    "HF_DATASETS_CACHE": ("",),
    "TORCHINDUCTOR_CACHE_DIR": ("",),
}
"""Only the libraries' own folders: on a cluster, the first three often name the disk that holds the results too."""
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
_WRITE_REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 0b1_1111_1111_0010, 1 << 13, 1 << 14
# Reading needs some of these methods too: for credentials, and for listings.
_UPLOAD = re.compile(rb"(?:PUT|PATCH|DELETE) (?!/latest/api/token)[^\s?]*|POST \S*?(?:upload|commit|lfs)")


class Upload(BaseException):
    """Not an ``Exception``, so that no client tries again."""


def caches(more: Iterable[str]) -> list[str]:
    """Folders of downloads and compiled kernels, which would be slow to fill again and hold no result."""
    roots = {"XDG_CACHE_HOME": "~/.cache"} | {name: os.environ[name] for name in _CACHES if os.environ.get(name)}
    named = [*(f"{root}/{folder}" for name, root in roots.items() for folder in _CACHES[name]), *more]
    folders = [Path(each).expanduser().absolute() for each in named if each]
    folders = [folder for folder in folders if not Path.cwd().is_relative_to(folder)]
    for folder in folders:
        with contextlib.suppress(OSError):  # The kernel's rules can only name what exists.
            folder.mkdir(parents=True, exist_ok=True)
    return list(map(str, folders))


def forbid_uploads() -> None:
    def audit(name: str, arguments: tuple[Any, ...]) -> None:
        if name == "http.client.send" and isinstance(arguments[1], bytes) and (found := _UPLOAD.match(arguments[1])):
            raise Upload(f"{found[0].decode(errors='replace')} to {arguments[0].host}")

    sys.addaudithook(audit)


def forbid_writes(but: Iterable[str]) -> bool:
    """Have Linux's Landlock refuse this process and its children any other write. False if it is not there."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*arguments: int | bytes | None) -> int:
        return int(libc.syscall(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))

    version = call(_CREATE_RULESET, None, 0, 1)
    if version < 2:  # The first forbids all moves between folders.
        return False
    access = _WRITE_REMOVE_AND_MAKE | _MOVE | (_TRUNCATE if version > 2 else 0)
    rules = call(_CREATE_RULESET, struct.pack("Q", access), 8, 0)
    for folder in but:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_PATH)
            call(_ADD_RULE, rules, 1, struct.pack("=Qi", access, descriptor), 0)
            os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_confined = call(_RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return is_confined
