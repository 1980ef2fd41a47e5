"""Keep a drilled job from changing anything real.

The overlay redirects what Python writes. Landlock refuses the writes of native code and subprocesses, and an audit
hook stops uploads. Nothing here is undone: it lasts as long as the forked process.
"""

import contextlib
import ctypes
import multiprocessing
import os
import re
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from composer_ft.testing.drilling.overlay import Overlay
from composer_ft.testing.harness.recorder import Recorder, kill_launch

_CACHES = {
    "XDG_CACHE_HOME": ("huggingface", "torch", "composer_ft"),
    "HF_HOME": ("hub", "datasets", "modules", "xet"),
    "TORCH_HOME": ("hub",),
    "HF_HUB_CACHE": ("",),
    "HF_DATASETS_CACHE": ("",),
    "TORCHINDUCTOR_CACHE_DIR": ("",),
}
"""Only the libraries' own folders: on a cluster, the first three often name the disk that holds the results too."""
# Linux's numbers for Landlock's system calls, for a prctl option, and for access rights.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_NO_NEW_PRIVILEGES = 38
_WRITE_REMOVE_AND_MAKE = 0b1_1111_1111_0010
_MOVE = 1 << 13
_TRUNCATE = 1 << 14
# Reading needs some of these methods too: for credentials, and for listings.
_UPLOAD = re.compile(rb"(?:PUT|PATCH|DELETE) (?!/latest/api/token)[^\s?]*|POST \S*?(?:upload|commit|lfs)")


class Upload(BaseException):
    """Ends the job at an upload. It is not an ``Exception``, so that no client tries again."""


def confine(folder: Path, temporary: str, caches: Iterable[str], recorder: Recorder) -> Overlay:
    """Let this process write only to ``folder``, ``temporary`` and caches, and end its launch if the drill dies."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    files = folder / "files"
    files.mkdir(exist_ok=True)
    for name in ("SLURM_JOB_END_TIME", "MOSAICML_PLATFORM"):
        os.environ.pop(name, None)
    os.environ.update(COMPOSER_FT_DRILL="1", WANDB_MODE="disabled", TMPDIR=temporary)
    os.environ.update(MLFLOW_TRACKING_URI=(files / "mlruns").as_uri(), TRITON_CACHE_DIR=f"{temporary}/triton")
    tempfile.tempdir = temporary
    sys.dont_write_bytecode = True
    writable = [str(folder), temporary, "/dev", "/proc", *_cache_folders(caches)]
    recorder.write("confined", _forbid_writes(but=writable))
    sys.addaudithook(_refuse_upload)
    overlay = Overlay(files, writable)
    overlay.install()
    return overlay


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()  # It knows the id from before the fork.
    while parent is not None and os.getppid() == parent.pid:
        time.sleep(0.5)
    kill_launch()


def _cache_folders(more: Iterable[str]) -> list[str]:
    """List the folders of downloads and compiled kernels, which would be slow to fill again and hold no result."""
    roots = {"XDG_CACHE_HOME": "~/.cache"} | {name: os.environ[name] for name in _CACHES if os.environ.get(name)}
    named = [*(f"{root}/{folder}" for name, root in roots.items() for folder in _CACHES[name]), *more]
    folders = [Path(name).expanduser().absolute() for name in named if name]
    folders = [folder for folder in folders if not Path.cwd().is_relative_to(folder)]
    for folder in folders:
        with contextlib.suppress(OSError):  # The kernel's rules can only name what exists.
            folder.mkdir(parents=True, exist_ok=True)
    return list(map(str, folders))


def _refuse_upload(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "http.client.send" and isinstance(arguments[1], bytes) and (found := _UPLOAD.match(arguments[1])):
        raise Upload(f"{found[0].decode(errors='replace')} to {arguments[0].host}")


def _forbid_writes(but: Iterable[str]) -> bool:
    """Have Linux's Landlock refuse this process and its children any other write. False if it is not there."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*arguments: int | bytes | None) -> int:
        return int(libc.syscall(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)))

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
