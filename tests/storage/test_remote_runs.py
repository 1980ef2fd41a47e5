"""Whole runs in an object store, and in a mounted bucket. obstore runs in forks only, as it would not survive one."""

import signal
import warnings
from functools import partial

import pytest
import torch
from composer.core import Callback

from composer_ft import CheckpointError
from composer_ft.data import ResumableLoader
from composer_ft.storage.object_store import upload
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum import files
from tests.end_to_end.test_kill_sweeps import one_fit, three_fits
from tests.parts import Log, assert_same, crash
from tests.ranks import exit_codes, on_ranks


def script(folder, log, fits=1, net=None, **options):
    trainer = parts.trainer(folder, log, net=net and net(), **options)
    for first in range(fits):
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(first=first), 4), duration="6ba")
    return parts.weights(trainer)


def in_fork(function, *arguments, **options):
    return on_ranks(1, partial(function, *arguments, **options))[0]


def error_of(*arguments, **options):
    with pytest.raises(CheckpointError) as caught:
        script(*arguments, **options)
    return str(caught.value)


def in_bucket(bucket, function, **options):
    """For a ``KillTest``. Each of its runs gets a prefix, and nothing on a disk."""
    return lambda folder, probe: function(f"{bucket.url}/{folder.parent.name}", probe, **options)


def numbers(bucket):
    return [int(key[-11:-5]) for key in bucket.keys("") if "manifests/" in key]


@pytest.mark.parametrize(("function", "every"), [(one_fit, 2), pytest.param(three_fits, 5, marks=pytest.mark.slow)])
def test_killed_at_each_request_that_changes_the_bucket(tmp_path, bucket, full_sweep, function, every):
    test = KillTest(in_bucket(bucket, function, kind="ours"), tmp_path)
    within_saves = [kill for kill in test.points() if kill.at in ("file", "write")]
    assert test.sweep(test.points() if full_sweep else within_saves[::every]) > 6


@pytest.mark.slow
def test_shards_of_ranks_that_share_no_disk_survive_kills_and_a_flaky_store(tmp_path, bucket):
    for number, fault in enumerate((500, 503, "cut_request", "cut_response", "drop_answer")):
        bucket.proxy.inject(fault, times=None, rate=0.015, seed=number)
    sharded = in_bucket(bucket, lambda *given: bool(script(*given, fits=2, **parts.fsdp2())))
    kills = Kill("write", 4), Kill("file", 2, rank=1), Kill("after_forward", 5, signal.SIGTERM)
    KillTest(sharded, tmp_path, ranks=2).check(*kills)


def test_a_killed_upload_is_cleaned_up_and_retention_holds(tmp_path, bucket, monkeypatch):
    def large():
        net = parts.model()
        net.register_buffer("ballast", torch.ones(3 << 20))
        return net

    def killed_in_an_upload(folder, probe):
        open_uploads = len(bucket.uploads())
        script(folder, probe, net=large, save_num_checkpoints_to_keep=1, keep_fit_ends=False)
        (tmp_path / "seen").write_text(str(open_uploads))

    monkeypatch.setattr(upload, "SMALLEST_PART", 5 << 20)
    KillTest(in_bucket(bucket, killed_in_an_upload), tmp_path).check(Kill("write", 3))
    assert ((tmp_path / "seen").read_text(), bucket.uploads(), numbers(bucket)) == ("1", [], [3, 3])
    assert len([key for key in bucket.keys("") if "/0000" in key]) == 2 * 4


@pytest.mark.parametrize(("fits", "newest"), [(1, "000002"), (2, "000005")])
def test_a_restart_downloads_its_checkpoint_once(bucket, fits, newest):
    in_fork(crash, script, bucket.url, after=6 * fits - 1, fits=fits)
    (key,) = [key for key in bucket.keys("") if newest in key and key.endswith(".pt")]
    bucket.proxy.reset()
    assert_same(in_fork(script, bucket.url, Log(), fits=fits), script(None, Log(), fits=fits))
    assert bucket.proxy.downloaded(rf"{newest}-.*\.pt") == len(bucket.get(key))


@pytest.mark.parametrize(("fault", "path"), [(500, ""), (403, ""), (500, "manifests/"), ("cut_response", r"\.pt")])
def test_a_store_that_cannot_be_read_is_neither_a_fresh_run_nor_damage(bucket, monkeypatch, fault, path):
    in_fork(crash, script, bucket.url, after=5)
    monkeypatch.setenv("COMPOSER_FT_RETRY_SECONDS", "0.3")
    bucket.proxy.inject(fault, method="GET", path=path, times=None)
    assert "Cannot read the run in s3://" in in_fork(error_of, bucket.url, Log())
    assert numbers(bucket) == [1, 2]


def test_a_missing_bucket_and_one_that_is_read_only_fail_before_the_first_step(bucket):
    assert "NoSuchBucket" in in_fork(error_of, "s3://no-such-bucket/run", Log(crash_at=1))
    bucket.proxy.inject(403, method="PUT", times=None)
    assert "Cannot write to s3://" in in_fork(error_of, bucket.url, Log(crash_at=1))


def test_of_two_writers_the_one_that_loses_a_commit_stops(bucket):
    class Rival(Callback):
        def batch_start(self, state, logger):
            if state.timestamp.batch == 0:
                self.winner = parts.trainer(bucket.url)
                self.winner.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="6ba")

    assert "Another process has written checkpoint 1" in in_fork(error_of, bucket.url, Rival())
    assert_same(in_fork(script, bucket.url, Log()), script(None, Log()))


def test_a_stop_object_stops_the_run(bucket):
    class Asks(Callback):
        def batch_end(self, state, logger):
            bucket.put("STOP", b"")

    def endless():
        parts.trainer(bucket.url, Asks(), save_interval="1h").fit(train_dataloader=parts.loader(), duration="9999ep")

    assert (exit_codes(1, endless), numbers(bucket), bucket.keys("STOP")) == ([75], [1], [])


def test_composers_own_checkpoints_in_a_bucket_are_taken_over(folder, bucket):
    def resumed():
        with warnings.catch_warnings(action="ignore"):
            script(bucket.url, log := Log())
        return log.steps

    crash(script, folder, after=5, kind="stock")
    for path in folder.glob("ep*.pt"):
        bucket.put(path.name, path.read_bytes())
    assert in_fork(resumed) == [4, 5]


def test_a_curriculum_runs_and_exports_from_a_bucket(tmp_path, bucket):
    export = {"safetensors": f"{bucket.url}/out/w.safetensors"}
    file = files.write(tmp_path, files.stage("a", "5ba"), save_folder=bucket.url, save_interval="auto", export=export)
    assert in_fork(lambda: (files.logged(file).steps, files.logged(file).steps)) == ([0, 1, 2, 3, 4], [])
    assert in_fork(lambda: files.command("export", bucket.url, tmp_path / "w.safetensors").exit_code) == 0
    assert bucket.get("out/w.safetensors") == (tmp_path / "w.safetensors").read_bytes()
    assert not (tmp_path / "run").exists()
    refused = files.command("run", file, "export.safetensors=oci://bucket/w.safetensors")
    assert refused.exit_code == 1 and "export.safetensors" in refused.output and "at oci://" in refused.output


def test_a_mounted_bucket_holds_a_run(mount):
    options = {"save_num_checkpoints_to_keep": 1, "keep_fit_ends": False}
    crash(script, mount / "run", after=5, **options)
    assert_same(script(mount / "run", log := Log(), **options), script(None, Log()))
    assert (log.steps, [path.name for path in mount.glob("run/manifests/*")]) == ([4, 5], ["000003.json"])
    assert parts.records(mount / "run")[0]["status"] == "failed"


@pytest.mark.parametrize("length", [0, 100])
def test_a_manifest_that_a_kill_has_torn_in_a_mount_is_read_from_its_whole_copy(folder, length):
    crash(script, folder, after=3)
    manifest = folder / "manifests/000001.json"
    whole = manifest.read_bytes()
    manifest.with_name("000001.json.0a0a0a0a.partial").write_bytes(whole)
    manifest.with_name("000001.json.00000000.partial").write_bytes(whole[:150])
    manifest.write_bytes(whole[:length])
    for _ in range(2):
        assert crash(script, folder, after=1).steps == [2]
