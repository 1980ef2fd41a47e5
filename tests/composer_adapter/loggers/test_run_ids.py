"""A folder keeps its logs on a busy store and at another path, and its copy gets logs of its own."""

import json
import shutil
import signal

import pytest
from composer.loggers import FileLogger

from composer_ft.composer_adapter.loggers import small_files
from composer_ft.composer_adapter.loggers.copies import Relation, relation, whereabouts
from composer_ft.storage.registry import backend_for
from tests import parts
from tests.composer_adapter.loggers.backends import ALL, KILLED, LOSS, Kill, Place, one_fit

SIX = list(range(6))


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(small_files, "_PAUSES", (0.01, 0.01))


@pytest.mark.parametrize(("refusals", "warns"), [(3, []), (8, ["Cannot write .*loggers.ids"])])
def test_a_store_that_refuses_a_second_write_to_a_name(tmp_path, bucket, refusals, warns):
    place = Place(tmp_path, ("file", "mlflow"))
    bucket.proxy.inject(429, "PUT", "loggers.ids", after=1, times=refusals)
    assert place.start(Kill(3), folder=bucket.url, warns=warns) == KILLED
    if warns:  # A save has made up for it.
        assert place.mlflow_runs()[0].info.run_id.encode() in bucket.get("attempts/loggers.ids")
    else:
        assert place.start(folder=bucket.url) == 0
        assert place.steps("mlflow") == [SIX]


def test_a_copy_leaves_the_originals_logs_alone(tmp_path):
    place = Place(tmp_path)
    assert place.start(Kill(3)) == KILLED
    shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
    assert place.start() == 0
    log = (tmp_path / "test/logs-rank0.txt").read_bytes()
    given = {"file": {"overwrite": True}, "mlflow": {"resume": True}}
    assert place.start(parts.Sends(signal.SIGTERM, "batch_end", 2), folder="copy", given=given) == 75
    assert place.start(folder="copy", given=given) == 0
    assert (tmp_path / "test/logs-rank0.txt").read_bytes() == log
    for kind in ALL:
        assert place.steps(kind) == [SIX, SIX[2:]], kind


def crash(folder, log, after=3):
    def script(stop):
        trainer = parts.trainer(folder, stop, loggers=FileLogger(str(log), capture_stdout=False, capture_stderr=False))
        try:
            one_fit(trainer)
        finally:
            trainer.close()

    parts.crash(script, after=after)


def losses(log):
    return [line.split("=")[1][0] for line in log.read_text().splitlines() if LOSS in line and "[metric]" in line]


@pytest.mark.parametrize("how", ["renamed", "older release"])
def test_the_same_folder_continues_its_log(tmp_path, how):
    log = tmp_path / "log.txt"
    crash(tmp_path / "a", log)
    (tmp_path / "a").rename(tmp_path / "b")
    if how == "older release":
        entries = {"File 1, rank 0": {"place": str(log), "number": 1}}
        (tmp_path / "b/attempts/loggers.ids").write_text(json.dumps(entries))
    crash(tmp_path / "b", log)
    assert losses(log) == list("01234")


def test_a_log_within_the_folder_is_copied_with_it(tmp_path):
    crash(tmp_path / "a", tmp_path / "a/log.txt")
    before = (tmp_path / "a/log.txt").read_bytes()
    for name in "bc":
        shutil.copytree(tmp_path / "a", tmp_path / name, symlinks=True)
    crash(tmp_path / "b", tmp_path / "b/log.txt")
    crash(tmp_path / "c", tmp_path / "a/log.txt")  # Only the save_folder was edited.
    assert losses(tmp_path / "b/log.txt") == list("01234")
    assert (tmp_path / "a/log.txt").read_bytes() == before


def test_what_can_be_told_of_a_folder_at_another_path(tmp_path):
    def found(name, **changes):
        return relation(saved | changes, backend_for(tmp_path / name), "new", lambda other: other.exists("ids"))

    (tmp_path / "a").mkdir()
    (tmp_path / "a/ids").touch()
    saved = whereabouts(backend_for(tmp_path / "a"))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "link").symlink_to("a")
    elsewhere = str(tmp_path / "unmounted/a")
    assert found("link") is Relation.SAME
    assert found("a", location=elsewhere) is Relation.SAME
    assert found("b") is Relation.COPY
    assert found("b", inode=(tmp_path / "b").stat().st_ino) is Relation.COPY  # A snapshot of the volume.
    assert found("b", location=elsewhere) is Relation.UNKNOWN
    assert found("b", location="unknown://bucket/a") is Relation.UNKNOWN
    (tmp_path / "a").rename(tmp_path / "c")
    assert (found("b"), found("c")) == (Relation.UNKNOWN, Relation.SAME)
    shutil.rmtree(tmp_path / "c")
    assert found("b") is Relation.SAME


def test_copies_and_moves_in_a_bucket(tmp_path, bucket):
    def copy(old, new):
        for key in bucket.keys(f"{old}/"):
            bucket.put(new + key.removeprefix(old), bucket.get(key))

    place = Place(tmp_path, ("file",))
    assert place.start(Kill(3), folder=f"{bucket.url}/a") == KILLED
    copy("a", "b")
    assert place.start(folder=f"{bucket.url}/b") == 0
    copy("a", "c")
    for key in bucket.keys("a/"):
        bucket.delete(key)
    assert place.start(folder=f"{bucket.url}/c") == 0
    assert place.steps("file") == [SIX, SIX[2:]]
