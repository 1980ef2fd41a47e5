"""A folder that can do as little as a bucket under mountpoint-s3.

A file is written once, from start to end. There is no rename, link, symlink, append, truncation or sync of a folder.
A lock is granted, but only this mount knows of it, so two mounts of one backing folder stand for two hosts.
The fixture ``mount`` (``from tests.mount import mount``) runs a test on a real FUSE mount where this user may
make one, and on patched ``os`` functions everywhere. The file system speaks to the kernel itself, without libfuse.
"""

import builtins
import contextlib
import ctypes
import errno
import io
import itertools
import os
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(params=["fuse", "patched"])
def mount(request, tmp_path):
    with (fuse_mount if request.param == "fuse" else patched_mount)(tmp_path / "mount") as folder:
        yield folder


@contextlib.contextmanager
def fuse_mount(folder, refusal=errno.EPERM, backing=None, rewrites=False):
    """The files really lie in ``backing``, by default beside it. With ``rewrites`` it is more like gcsfuse."""
    backing = backing or folder.with_name(f"{folder.name}-backing")
    folder.mkdir()
    backing.mkdir(exist_ok=True)
    command = [sys.executable, "-P", __file__, folder, backing, str(refusal), str(int(rewrites))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL) as server:
        try:
            if server.stdout.readline() != b"mounted\n":
                pytest.skip("This user cannot mount a FUSE file system.")
            yield folder
        finally:
            if server.poll() is None:
                ctypes.CDLL(None).umount2(bytes(folder), 2)  # MNT_DETACH
            server.kill()


@contextlib.contextmanager
def patched_mount(folder, refusal=errno.EPERM):
    """It holds for this process and its forks."""
    folder.mkdir()
    written = {}

    def is_inside(target):
        if isinstance(target, int):
            with contextlib.suppress(OSError):
                status = os.fstat(target)
                if stat.S_ISDIR(status.st_mode):
                    return any(path.stat().st_ino == status.st_ino for path in (folder, *folder.rglob("*/")))
                return written.get(target) == status.st_ino
            return False
        return isinstance(target, str | Path) and Path(target).absolute().is_relative_to(folder)

    def refuse(module, name, when, number=refusal):
        real = getattr(module, name)

        def patched(*args, **kwargs):
            if when(*args):
                raise OSError(number, os.strerror(number))
            return real(*args, **kwargs)

        patch.setattr(module, name, patched)

    def write_once(module, is_for_writing):
        real = module.open

        def patched(path, *args, **kwargs):
            is_guarded = not isinstance(path, int) and is_for_writing(*args, **kwargs) and is_inside(path)
            is_exclusive = "x" in kwargs.get("mode", str(args[:1])) or (module is os and args[0] & os.O_EXCL)
            if is_guarded and not is_exclusive and Path(path).exists():
                raise OSError(errno.EPERM, os.strerror(errno.EPERM))
            opened = real(path, *args, **kwargs)
            if is_guarded:
                descriptor = opened if module is os else opened.fileno()
                written[descriptor] = os.fstat(descriptor).st_ino
            return opened

        patch.setattr(module, "open", patched)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "link", "symlink"):
            refuse(os, name, lambda source, target, *_: is_inside(target))
        for name in ("truncate", "ftruncate"):
            if hasattr(os, name):
                refuse(os, name, lambda target, *_: is_inside(target))
        refuse(os, "pwrite", lambda file, _, offset: is_inside(file) and offset != os.fstat(file).st_size, errno.EINVAL)
        refuse(os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode) and is_inside(file), errno.EINVAL)
        write_once(os, lambda flags, *_, **__: flags & (os.O_WRONLY | os.O_RDWR))
        for module in (io, builtins):
            write_once(module, lambda mode="r", *_, **__: set(mode) & set("wax+"))
        yield folder


# From the kernel's include/uapi/linux/fuse.h, at version 7.26.
_REQUESTS = {1: "lookup", 3: "getattr", 4: "setattr", 9: "mkdir", 10: "unlink", 11: "rmdir", 14: "open", 15: "read"}
_REQUESTS |= {16: "write", 18: "release", 20: "fsync", 26: "init", 27: "opendir", 28: "readdir", 29: "releasedir"}
_REQUESTS |= {35: "create"} | dict.fromkeys((6, 12, 13, 30, 45), "refuse")  # Symlink, renames, link, folder sync.
_UNANSWERED = (2, 36, 42)
_BIG_WRITES = 1 << 5  # And no flag for locks, which the kernel then keeps by itself.
_DIRECT_IO = 1
_SETS_SIZE = 1 << 3


class _FileSystem:
    def __init__(self, backing, refusal, rewrites):
        self.rewrites = rewrites
        self.paths = {1: backing}
        self.refusal = refusal
        self.nodes = {}
        self.listings = {}
        self.synced = set()
        self.numbers = itertools.count(2)

    def serve(self, device):
        while True:
            request = os.read(device, 2 << 20)
            _, opcode, unique, node = struct.unpack_from("IIQQ", request)
            if opcode in _UNANSWERED:
                continue
            try:
                if opcode not in _REQUESTS:
                    raise OSError(errno.ENOSYS, "")
                answer = getattr(self, _REQUESTS[opcode])(self.paths.get(node), request[40:]) or b""
                error = 0
            except OSError as failure:
                answer = b""
                error = -failure.errno
            with contextlib.suppress(FileNotFoundError):  # The caller was killed.
                os.write(device, struct.pack("IiQ", 16 + len(answer), error, unique) + answer)

    def refuse(self, path, body):
        raise OSError(self.refusal, "")

    def init(self, path, body):
        return struct.pack("4I2H2I36x", 7, 26, 0, _BIG_WRITES, 8, 8, 1 << 20, 1)

    def lookup(self, path, body):
        child = _child(path, body)
        attributes = _attributes(child)
        node = self.nodes.setdefault(child, next(self.numbers))
        self.paths[node] = child
        return struct.pack("Q32x", node) + attributes

    def getattr(self, path, body):
        return bytes(16) + _attributes(path)

    def setattr(self, path, body):
        if struct.unpack_from("I", body)[0] & _SETS_SIZE:
            self.refuse(path, body)
        return self.getattr(path, body)

    def mkdir(self, path, body):
        _child(path, body[8:]).mkdir()
        return self.lookup(path, body[8:])

    def unlink(self, path, body):
        _child(path, body).unlink()
        self.nodes.pop(_child(path, body), None)

    def rmdir(self, path, body):
        _child(path, body).rmdir()
        self.nodes.pop(_child(path, body), None)

    def create(self, path, body):
        handle = os.open(_child(path, body[16:]), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        return self.lookup(path, body[16:]) + struct.pack("QI4x", handle, _DIRECT_IO)

    def open(self, path, body):
        if struct.unpack_from("I", body)[0] & (os.O_WRONLY | os.O_RDWR):
            if not self.rewrites:
                raise OSError(errno.EPERM, "")
            return struct.pack("QI4x", os.open(path, os.O_RDWR), _DIRECT_IO)
        return struct.pack("Q8x", os.open(path, os.O_RDONLY))

    def read(self, path, body):
        handle, offset, size = struct.unpack_from("QQI", body)
        return os.pread(handle, size, offset)

    def write(self, path, body):
        handle, offset = struct.unpack_from("QQ", body)
        if self.rewrites:
            return struct.pack("I4x", os.pwrite(handle, body[40:], offset))
        if handle in self.synced or offset != os.fstat(handle).st_size:  # A sync completes the upload.
            raise OSError(errno.EINVAL, "")
        return struct.pack("I4x", os.write(handle, body[40:]))

    def fsync(self, path, body):
        self.synced.add(struct.unpack_from("Q", body)[0])

    def release(self, path, body):
        os.close(handle := struct.unpack_from("Q", body)[0])
        self.synced.discard(handle)

    def opendir(self, path, body):
        self.listings[handle := next(self.numbers)] = [os.fsencode(child.name) for child in path.iterdir()]
        return struct.pack("Q8x", handle)

    def readdir(self, path, body):
        handle, offset, size = struct.unpack_from("QQI", body)
        answer = b""
        for following, name in enumerate(self.listings[handle][offset:], offset + 1):
            entry = struct.pack("QQII", following, following, len(name), 0) + name + bytes(-len(name) % 8)
            if len(answer) + len(entry) > size:
                break
            answer += entry
        return answer

    def releasedir(self, path, body):
        del self.listings[struct.unpack_from("Q", body)[0]]


def _child(path, body):
    return path / os.fsdecode(body.partition(b"\0")[0])


def _attributes(path):
    found = path.stat()
    numbers = found.st_ino, found.st_size, found.st_blocks, *[int(found.st_mtime)] * 3
    return struct.pack("6Q12x4I12x", *numbers, found.st_mode, 1, found.st_uid, found.st_gid)


def _serve(folder, backing, refusal, rewrites):
    with contextlib.suppress(OSError):  # No device, or it has been unmounted.
        device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}".encode()
        if ctypes.CDLL(None).mount(b"bucket", os.fsencode(folder), b"fuse", ctypes.c_ulong(0), options) == 0:
            print("mounted", flush=True)
            _FileSystem(Path(backing), int(refusal), int(rewrites)).serve(device)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
