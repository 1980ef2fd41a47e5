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
_lstat, _mkdir, _open = os.lstat, os.mkdir, open


class Overlay:
    def __init__(self, root: Path, writable: Iterable[str]) -> None:
        self._root, self._writable = str(root), tuple(f"{each}/" for each in writable)
        self._hidden: tuple[str, ...] = ()
        """What the job has deleted or must not see: there, only the scratch counts."""

    def hide(self, folder: str) -> str:
        """Where in the scratch a folder or URL lies from now on."""
        if "://" in folder:
            return f"{self._root}/{folder.replace('://', '/').replace('..', '_')}"
        path = _absolute(Path(folder).expanduser())
        if f"{path}/".startswith(f"{self._root}/"):
            return path
        self._hidden += (f"{path}/",)
        return self._root + path

    def install(self) -> None:
        reads, writes = self._to_read, self._to_write
        for name in ("stat", "lstat", "listdir", "scandir", "access", "readlink", "chdir"):
            _redirect(os, name, reads)
        for name in ("remove", "unlink", "rmdir"):
            setattr(os, name, self._deleting(getattr(os, name)))
        for name in ("chmod", "utime", "truncate"):
            _redirect(os, name, self._to_change)
        for name in ("rename", "replace", "link"):
            _redirect(os, name, self._to_change if name == "link" else self._to_move, writes)
        _redirect(os, "symlink", None, writes)
        _redirect(os, "mkdir", self._to_make)
        shutil.rmtree = self._deleting(shutil.rmtree)  # type: ignore[assignment]
        os.open = self._opening_descriptors(os.open)
        builtins.open = io.open = self._opening_files(open)
        # These open their files in native code.
        _redirect(torch, "save", None, writes, keywords=("obj", "f"))
        _redirect(torch.jit, "save", None, writes, keywords=("m", "f"))
        _redirect(torch.jit.RecursiveScriptModule, "save", None, writes, keywords=("self", "f"))
        _redirect(safetensors.torch, "serialize_file", None, writes)
        _redirect(safetensors.torch, "safe_open", reads)

    def _twin(self, path: Any) -> str | None:
        """Its place in the scratch, or None if it is to be left as it is."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = f"{_absolute(path)}/"
        if whole.startswith(f"{self._root}/") or (whole.startswith(self._writable) and not self._is_hidden(path)):
            return None
        return self._root + whole[:-1]

    def _is_hidden(self, path: Any) -> bool:
        return f"{_absolute(path)}/".startswith(self._hidden)

    def _to_read(self, path: Any) -> Any:
        if (twin := self._twin(path)) is None:
            return path
        # A real folder's twin holds only what was written to it.
        return twin if self._is_hidden(path) or (_exists(twin) and not _exists(f"{_absolute(path)}/.")) else path

    def _to_write(self, path: Any) -> Any:
        if (twin := self._twin(path)) is None:
            return path
        for parent in reversed(Path(twin).parents):
            with contextlib.suppress(FileExistsError):
                _mkdir(parent)
        return twin

    def _to_change(self, path: Any) -> Any:
        source, twin = self._to_read(path), self._to_write(path)
        if twin is not path and source is path and _exists(path):
            if _exists(f"{_absolute(path)}/."):
                with contextlib.suppress(FileExistsError):
                    _mkdir(twin)
            else:
                with _open(path, "rb") as old, _open(twin, "wb") as new:
                    shutil.copyfileobj(old, new)
        return twin

    def _to_move(self, path: Any) -> Any:
        if (twin := self._to_change(path)) is not path:
            self._hidden += (f"{_absolute(path)}/",)
        return twin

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
            twin = None if kwargs.get("dir_fd") is not None else self._twin(path)
            if twin is not None and not self._is_hidden(path) and _exists(path):
                self._hidden += (f"{_absolute(path)}/",)
                if not _exists(twin):
                    return
            delete(twin or path, *args, **kwargs)

        return in_the_scratch

    def _opening_files(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            place = self._to_write if {*"wx"} & {*mode} else self._to_change if {*"a+"} & {*mode} else self._to_read
            return real(file if kwargs.get("opener") else place(file), mode, *args, **kwargs)

        return opened

    def _opening_descriptors(self, real: Callable[..., int]) -> Callable[..., int]:
        def opened(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
            place = self._to_write if flags & os.O_TRUNC else self._to_change if flags & _WRITES else self._to_read
            return real(path if kwargs.get("dir_fd") is not None else place(path), flags, *args, **kwargs)

        return opened


def _redirect(
    owner: Any, name: str, *places: Callable[[Any], Any] | None, keywords: tuple[str, ...] = ("path", "dst")
) -> None:
    """Pass the first arguments of a function through ``places``."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        moved = list(args)
        if not any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items()):
            for index, (place, keyword) in enumerate(zip(places, keywords, strict=False)):
                if place is not None and index < len(args):
                    moved[index] = place(args[index])
                elif place is not None and keyword in kwargs:
                    kwargs[keyword] = place(kwargs[keyword])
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
