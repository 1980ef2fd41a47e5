"""Send the files that a job writes into the scratch, where it also finds them again."""

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# The originals, from before the patches.
_lstat = os.lstat
_mkdir = os.mkdir
_open = open
_os_open = os.open


class Overlay:
    """Patches the file functions of this process, so that ``root`` takes every write outside ``writable``."""

    def __init__(self, root: Path, writable: Iterable[str]) -> None:
        self._root = str(root)
        self._writable = tuple(f"{folder}/" for folder in writable)
        self._hidden: tuple[str, ...] = ()
        """What the job has deleted or must not see: there, only the scratch counts."""

    def hide(self, folder: str) -> str:
        """Hide a real folder or URL from the job, and return its replacement in the scratch."""
        if "://" in folder:
            return f"{self._root}/{folder.replace('://', '/').replace('..', '_')}"
        path = _absolute(Path(folder).expanduser())
        if f"{path}/".startswith(f"{self._root}/"):
            return path
        self._hidden += (f"{path}/",)
        return self._root + path

    def install(self) -> None:
        """Patch the functions for good. Each ``_to_...`` method maps a path for one kind of access."""
        for name in ("stat", "lstat", "listdir", "scandir", "access", "readlink", "chdir"):
            _redirect(os, name, self._to_read)
        for name in ("remove", "unlink", "rmdir"):
            setattr(os, name, self._deleting(getattr(os, name)))
        for name in ("chmod", "utime", "truncate"):
            _redirect(os, name, self._to_change)
        for name in ("rename", "replace", "link"):
            _redirect(os, name, self._to_change if name == "link" else self._to_move, self._to_write)
        _redirect(os, "symlink", None, self._to_write)
        _redirect(os, "mkdir", self._to_make)
        shutil.rmtree = self._deleting(shutil.rmtree)  # type: ignore[assignment]
        os.open = self._open_descriptor
        builtins.open = io.open = self._open_file
        # These open their files in native code.
        _redirect(torch, "save", None, self._to_write, keywords=("obj", "f"))
        _redirect(torch.jit, "save", None, self._to_write, keywords=("m", "f"))
        _redirect(torch.jit.RecursiveScriptModule, "save", None, self._to_write, keywords=("self", "f"))
        _redirect(safetensors.torch, "serialize_file", None, self._to_write)
        _redirect(safetensors.torch, "safe_open", self._to_read)

    def _scratch_path(self, path: Any) -> str | None:
        """Map a path to its copy in the scratch, or to None if it needs no redirecting."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = f"{_absolute(path)}/"
        if whole.startswith(f"{self._root}/") or (whole.startswith(self._writable) and not self._is_hidden(path)):
            return None
        return self._root + whole[:-1]

    def _is_hidden(self, path: Any) -> bool:
        return f"{_absolute(path)}/".startswith(self._hidden)

    def _to_read(self, path: Any) -> Any:
        if (copy := self._scratch_path(path)) is None:
            return path
        # A real folder's copy holds only what was written to it.
        return copy if self._is_hidden(path) or (_exists(copy) and not _exists(f"{_absolute(path)}/.")) else path

    def _to_write(self, path: Any) -> Any:
        if (copy := self._scratch_path(path)) is None:
            return path
        for parent in reversed(Path(copy).parents):
            with contextlib.suppress(FileExistsError):
                _mkdir(parent)
        return copy

    def _to_change(self, path: Any) -> Any:
        """Copy a real file into the scratch before the job changes it."""
        source = self._to_read(path)
        copy = self._to_write(path)
        if copy is not path and source is path and _exists(path):
            if _exists(f"{_absolute(path)}/."):
                with contextlib.suppress(FileExistsError):
                    _mkdir(copy)
            else:
                with _open(path, "rb") as old, _open(copy, "wb") as new:
                    shutil.copyfileobj(old, new)
        return copy

    def _to_move(self, path: Any) -> Any:
        if (copy := self._to_change(path)) is not path:
            self._hidden += (f"{_absolute(path)}/",)
        return copy

    def _to_make(self, path: Any) -> Any:
        if _exists(self._to_read(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return self._to_write(path)

    def _deleting(self, delete: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(delete)
        def in_the_scratch(path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is not None:  # From within rmtree.
                with contextlib.suppress(OSError):
                    path = Path(f"/proc/self/fd/{kwargs['dir_fd']}").readlink() / path
                    del kwargs["dir_fd"]
            copy = None if kwargs.get("dir_fd") is not None else self._scratch_path(path)
            if copy is not None and not self._is_hidden(path) and _exists(path):
                self._hidden += (f"{_absolute(path)}/",)
                if not _exists(copy):
                    return
            delete(copy or path, *args, **kwargs)

        return in_the_scratch

    def _to_open(self, path: Any, replaces: bool, changes: bool) -> Any:
        if replaces:
            return self._to_write(path)
        return self._to_change(path) if changes else self._to_read(path)

    def _open_file(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("opener"):
            file = self._to_open(file, replaces="w" in mode or "x" in mode, changes="a" in mode or "+" in mode)
        return _open(file, mode, *args, **kwargs)

    def _open_descriptor(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if kwargs.get("dir_fd") is None:
            path = self._to_open(path, replaces=bool(flags & os.O_TRUNC), changes=bool(flags & _WRITES))
        return _os_open(path, flags, *args, **kwargs)


def _redirect(
    owner: Any, name: str, *mappers: Callable[[Any], Any] | None, keywords: tuple[str, ...] = ("path", "dst")
) -> None:
    """Pass the first arguments of a function through ``mappers``."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        moved = list(args)
        if not any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items()):
            for index, (mapper, keyword) in enumerate(zip(mappers, keywords, strict=False)):
                if mapper is not None and index < len(args):
                    moved[index] = mapper(args[index])
                elif mapper is not None and keyword in kwargs:
                    kwargs[keyword] = mapper(kwargs[keyword])
        return real(*moved, **kwargs)

    setattr(owner, name, redirected)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (resolve() would call the patched functions)


def _exists(path: Any) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True
