"""A new kind of storage takes a subclass of ``Backend`` and an entry in the registry, and nothing else."""

import contextlib
import io
from pathlib import Path

import pytest

from composer_ft import CheckpointError, ResumeWarning
from composer_ft.storage import registry
from composer_ft.storage.backend import Backend
from tests.curriculum.files import command
from tests.parts import Log, assert_same, crash
from tests.storage.test_store import script


class MemoryBackend(Backend):
    def __init__(self, url, objects):
        self.location = url
        self._objects = objects

    def names(self, folder=""):
        prefix = f"{self.location}/{folder}".rstrip("/") + "/"
        return sorted({key.removeprefix(prefix).split("/")[0] for key in list(self._objects) if key.startswith(prefix)})

    def exists(self, name):
        return f"{self.location}/{name}" in self._objects

    def read(self, name):
        if not self.exists(name):
            raise FileNotFoundError(name)
        return io.BytesIO(self._objects[f"{self.location}/{name}"])

    @contextlib.contextmanager
    def create(self, name, size=0):
        yield (file := io.BytesIO())
        self.overwrite(name, file.getvalue())

    def publish(self, name, content):
        if self.exists(name):
            raise FileExistsError(name)
        self.overwrite(name, content)

    def overwrite(self, name, content):
        self._objects[f"{self.location}/{name}"] = content

    def delete(self, name):
        for key in list(self._objects):
            if f"{key}/".startswith(f"{self.location}/{name}/"):
                del self._objects[key]

    def check_writable(self):
        pass


def test_a_backend_that_lacks_a_method_cannot_be_made():
    methods = {name: method for name, method in vars(MemoryBackend).items() if name[0] != "_" and name != "publish"}
    with pytest.raises(TypeError, match=r"abstract method '?publish"):
        type("Incomplete", (Backend,), methods)()


def test_a_registered_backend_holds_a_run(monkeypatch):
    objects = {}
    monkeypatch.setitem(registry.SCHEMES, "memory", lambda url: MemoryBackend(url, objects))
    crash(script, "memory://run", after=5)
    log = Log()
    assert_same(script("memory://run", log, save_num_checkpoints_to_keep=1), script(None, Log()))
    assert log.steps[0] == 4
    assert "Finished at step 10" in command("status", "memory://run").output


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("ftp://b/run", "at ftp://. Use s3://, gs://, az:// or a folder"),
        ("dbfs:/Volumes/run", "at dbfs:/. Use s3://"),
        (Path("s3://bucket/run"), "a Path drops the second slash"),
        ("S3://bucket/run", "exactly s3://"),
    ],
)
def test_a_url_that_is_not_served_is_never_taken_for_a_folder(tmp_path, monkeypatch, place, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        script(place, Log())
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_an_older_release_began_under_such_a_name_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crash(script, "./dbfs:/run", after=5)
    with pytest.warns(ResumeWarning, match="lies in the local folder"):
        script("dbfs:/run", log := Log())
    assert log.steps[0] == 4
