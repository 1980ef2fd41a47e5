import errno
import os
import shutil
import signal
import stat

import pytest

from composer_ft.storage import local
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.lock import Lock
from tests.mount import fuse_mount, patched_mount
from tests.ranks import exit_codes


def failing(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


def use_everything(folder):
    backend = LocalBackend(folder / "run")
    with backend.create("1/a/payload") as sink:
        sink.write(b"pay")
        sink.write(b"load")
    backend.publish("manifests/1", b"first")
    with pytest.raises(FileExistsError):
        backend.publish("manifests/1", b"second")
    for content in (b"the old", b"new"):
        (backend.root / "record.partial").write_bytes(b"what a kill left")
        backend.overwrite("record", content)
    backend.point("latest", "1/a/payload")
    assert (backend.names(), backend.names("manifests"), backend.unfinished()) == (
        ["1", "manifests", "record"],
        ["1"],
        [],
    )
    for name, content in {"1/a/payload": b"payload", "manifests/1": b"first", "record": b"new"}.items():
        with backend.read(name) as file:
            assert file.read() == content
    for name in ("1", "manifests/1", "record", "missing"):
        backend.delete(name)
    assert backend.names() == ["manifests"] and not backend.exists("manifests/1")


def test_a_mount_refuses_what_it_should_and_grants_a_lock_once(mount):
    path = mount / "a"
    other = mount / "b"
    with path.open("xb", buffering=0) as file:
        file.write(b"12")
        for refused in (
            lambda: path.rename(other),
            lambda: other.hardlink_to(path),
            lambda: other.symlink_to("a"),
            lambda: path.open("ab"),
            lambda: path.write_bytes(b"3"),
            lambda: os.ftruncate(file.fileno(), 1),
            lambda: os.pwrite(file.fileno(), b"3", 0),
        ):
            with pytest.raises(OSError):
                refused()
    assert path.read_bytes() == b"12"
    for is_new_file in (True, False):
        lock = Lock(mount)
        assert lock.acquire({}) and lock.is_held == is_new_file
        lock.release()


@pytest.mark.parametrize("refusal", ["EPERM", "ENOSYS", "ENOTSUP", "EINVAL", "EXDEV", "EIO"])
def test_files_work_however_a_mount_refuses(tmp_path, monkeypatch, refusal):
    monkeypatch.setattr(local, "_WRITE_BACK_EVERY", 1)
    with patched_mount(tmp_path / "mount", getattr(errno, refusal)) as folder:
        use_everything(folder)


@pytest.mark.parametrize("refusal", ["ENOSYS", "EIO"])
def test_files_work_on_a_real_mount(tmp_path, refusal):
    with fuse_mount(tmp_path / "mount", getattr(errno, refusal)) as folder:
        use_everything(folder)


def test_a_torn_publish_leaves_the_whole_file_beside_it(mount):
    def killed():
        real = os.write

        def write(descriptor, content):
            if (mount / "1").exists():
                real(descriptor, content[:2])
                os.kill(os.getpid(), signal.SIGKILL)
            return real(descriptor, content)

        os.write = write
        LocalBackend(mount).publish("1", b"whole")

    assert exit_codes(1, killed) == [-signal.SIGKILL]
    assert (mount / "1").read_bytes() == b"wh"
    assert [path.read_bytes() for path in mount.glob("1.*.partial")] == [b"whole"]


def test_a_failed_publish_leaves_nothing(tmp_path, monkeypatch):
    real = os.write
    with patched_mount(tmp_path / "mount") as folder:
        monkeypatch.setattr(
            os, "write", lambda *args: (failing(errno.ENOSPC) if (folder / "1").exists() else real)(*args)
        )
        with pytest.raises(OSError, match="No space"):
            LocalBackend(folder).publish("1", b"whole")
    assert list(folder.iterdir()) == []


def test_a_rename_that_fails_after_its_copy_has_published(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "rename", lambda *paths: (shutil.copy(*paths), failing(errno.EIO)()))
    LocalBackend(tmp_path).publish("1", b"whole")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"1": b"whole"}


def test_folders_may_vanish_with_their_last_file(tmp_path, monkeypatch):
    backend = LocalBackend(tmp_path)
    real = os.unlink
    backend.publish("a/1", b"1")
    backend.publish("b/c/1", b"1")

    def unlink(*args, **kwargs):
        real(*args, **kwargs)
        for folder in sorted(tmp_path.rglob("*"), reverse=True):
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()

    monkeypatch.setattr(os, "unlink", unlink)
    backend.delete("a/1")
    backend.delete("b")
    assert backend.names() == []


def test_a_disk_that_cannot_sync_a_folder_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode) and failing(errno.EIO)())
    with pytest.raises(OSError, match="Input/output"):
        LocalBackend(tmp_path).publish("1", b"whole")
