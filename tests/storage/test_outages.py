"""Storage that fails for a while, is slow, or is full."""

import errno
import os
import signal
import threading

import pytest
import torch
from composer.core import Callback

from composer_ft import CheckpointError, Preempted
from composer_ft.checkpoint.async_writer import AsyncWriter
from composer_ft.data import ResumableLoader
from composer_ft.storage import background, local, retry
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.object_store import upload
from composer_ft.storage.object_store.client import Client
from composer_ft.storage.object_store.config import Address
from tests import parts
from tests.curriculum import files
from tests.parts import At, Log, assert_same, crash
from tests.ranks import exit_codes, on_ranks


def script(folder, *callbacks, duration="8ba", **options):
    trainer = parts.trainer(folder, *callbacks, **options)
    trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration=duration)
    trainer.close()
    return parts.weights(trainer)


def fail(monkeypatch, owner, name, number, when, after=False):
    """Have a function raise ``OSError(number)`` if ``when()`` says so, before or ``after`` its work."""
    real = getattr(owner, name)

    def failing(*arguments, **options):
        if not when():
            return real(*arguments, **options)
        if after:
            real(*arguments, **options)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(owner, name, failing)


def twice():
    left = [True, True]
    return lambda: bool(left and left.pop())


@pytest.fixture(autouse=True)
def short_retries(monkeypatch):
    monkeypatch.setenv(retry.RETRY_VARIABLE, "10")


@pytest.mark.parametrize(
    ("owner", "name", "number", "after"),
    [
        (os, "fsync", errno.EIO, False),
        (LocalBackend, "create", errno.ESTALE, False),
        (LocalBackend, "publish", errno.EIO, False),
        (LocalBackend, "publish", errno.ESTALE, True),
    ],
)
def test_a_passing_error_costs_no_checkpoint(folder, monkeypatch, caplog, owner, name, number, after):
    script(folder, At(3, lambda: fail(monkeypatch, owner, name, number, twice(), after)))
    assert parts.saved_steps(folder) == [2, 4, 6, 8]
    assert files.command("verify", folder).exit_code == 0
    assert any("Trying again" in message for message in caplog.messages)


def test_each_rank_retries_its_own_shard(folder, monkeypatch):
    def on_each_rank():
        fail(monkeypatch, LocalBackend, "create", errno.EIO, twice())
        script(folder, **parts.fsdp2())

    on_ranks(2, on_each_rank)
    assert parts.saved_steps(folder) == [2, 4, 6, 8] and files.command("verify", folder).exit_code == 0


def test_training_goes_on_through_an_outage_and_the_saves_are_thinned(folder, monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(AsyncWriter, "thins_saves", True)
    monkeypatch.setattr("composer_ft.checkpoint.async_writer._SLOW_SECONDS", 0.01)
    fail(monkeypatch, LocalBackend, "publish", errno.EIO, lambda: not is_over.is_set())
    ends = At(15, lambda: (is_over.set(), background.wait_for_all()))
    assert_same(script(folder, ends, duration="16ba"), script(None, duration="16ba"))
    assert parts.saved_steps(folder) == [2, 15, 16]


@pytest.mark.parametrize(("duration", "ranks"), [("8ba", 2), ("9999999ba", 1)])
def test_past_the_limit_the_run_exits_with_75(folder, monkeypatch, capfd, duration, ranks):
    monkeypatch.setenv(retry.RETRY_VARIABLE, "0.1")
    monkeypatch.setattr(AsyncWriter, "thins_saves", True)
    monkeypatch.setattr("logging.root.handlers", [])
    begins = At(3, lambda: (background.wait_for_all(), fail(monkeypatch, os, "fsync", errno.EIO, lambda: True)))
    assert exit_codes(ranks, lambda: script(folder, begins, duration=duration)) == [75] * ranks
    assert "Input/output error. Checkpoint 1 is intact." in capfd.readouterr().err
    assert parts.saved_steps(folder) == [2] and parts.records(folder)[0]["restartable"]


@pytest.mark.parametrize(("number", "code"), [(errno.ESTALE, 75), (errno.EACCES, 1)])
def test_only_what_a_person_must_fix_exits_with_1(tmp_path, monkeypatch, number, code):
    file = files.write(tmp_path, files.stage("a", "4ba"))
    files.logged(file, crash_at=3)
    fail(monkeypatch, LocalBackend, "read", number, lambda: True)
    assert exit_codes(1, lambda: os._exit(files.command("run", file).exit_code)) == [code]
    with pytest.raises(CheckpointError, match="Cannot read the run") as caught:
        script(tmp_path / "run")
    assert isinstance(caught.value, Preempted) == (code == 75)


def test_a_request_timeout_on_a_part_costs_no_checkpoint(bucket, monkeypatch):
    def large():
        net = parts.model()
        net.register_buffer("ballast", torch.ones(3 << 20))
        script(bucket.url, net=net, duration="2ba")

    monkeypatch.setattr(upload, "SMALLEST_PART", 5 << 20)
    bucket.proxy.inject(400, method="PUT", path="partNumber=2", code="RequestTimeout")
    assert exit_codes(1, large) == [0]
    assert [entry.fault for entry in bucket.proxy.requests("PUT", "partNumber=2")] == [400, None]


def test_an_outage_that_outlasts_a_requests_retries_costs_no_checkpoint(bucket, monkeypatch):
    def outage():
        bucket.proxy.inject(503, times=None)
        threading.Timer(1.5, bucket.proxy.heal).start()

    monkeypatch.setenv(retry.RETRY_VARIABLE, "1")
    monkeypatch.setattr(retry, "_LEAST_IDLE_WAIT", 5)
    assert exit_codes(1, lambda: script(bucket.url, At(3, outage), duration="4ba")) == [0]
    assert len(bucket.keys("manifests/")) == 2


def test_credentials_that_have_worked_are_asked_for_again(monkeypatch):
    def refresh_fails_twice():
        if fails():
            raise type("UnauthenticatedError", (Exception,), {})("The credential provider raised an error")
        return "answer"

    client = Client(Address("s3://bucket/run"))
    fails = twice()
    with pytest.raises(OSError, match="access denied") as caught:
        client.call("name", refresh_fails_twice)
    assert not retry.may_pass(caught.value)
    client.call("name", lambda: None)
    fails = twice()
    assert client.call("name", refresh_fails_twice) == "answer"


def test_a_replacement_that_the_old_copy_overtakes_asks_for_a_restart(bucket):
    def both():
        replacement = parts.trainer(bucket.url, At(1, old_copy))
        replacement.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="8ba")

    def old_copy():
        with pytest.raises(Preempted):
            script(bucket.url, parts.Sends(signal.SIGTERM, "batch_end", 1))

    assert exit_codes(1, both) == [75]
    assert_same(on_ranks(1, lambda: script(bucket.url))[0], script(None))


def test_a_slow_store_holds_up_no_step(bucket, monkeypatch):
    class Waits(Callback):
        """Ends the fit once it has seen fifty steps pass during a single look for the stop file."""

        steps = 0

        def batch_end(self, state, logger):
            is_looking = any(thread.name == "composer_ft stop file" for thread in threading.enumerate())
            self.steps = self.steps + 1 if is_looking else 0
            if self.steps == 50:
                os._exit(0)

    monkeypatch.setattr(AsyncWriter, "thins_saves", True)
    bucket.proxy.inject("delay", path="/STOP|/0000", times=None, seconds=20)
    assert exit_codes(1, lambda: script(bucket.url, Waits(), duration="9999999ba")) == [0]


def test_the_last_record_gets_through_a_store_that_takes_one_write_a_second(bucket):
    def run():
        trainer = parts.trainer(bucket.url)
        trainer.fit(train_dataloader=parts.loader(), duration="1ba")
        background.wait_for_all()
        bucket.proxy.inject(429, method="PUT", path=r"attempts/.*\.json", times=2)
        trainer.close()
        return files.command("status", bucket.url).output

    assert "Finished at step 1" in on_ranks(1, run)[0]


def limit_the_disk(monkeypatch, folder, checkpoints):
    def is_full():
        return len(list(folder.glob("0*/*.pt"))) > checkpoints

    fail(monkeypatch, local._EagerWriter, "write", errno.ENOSPC, is_full)  # noqa: SLF001


def test_a_full_disk_is_got_out_of_by_keeping_fewer(folder, monkeypatch):
    limit_the_disk(monkeypatch, folder, 3)
    with pytest.raises(CheckpointError, match="composer-ft prune") as caught:
        script(folder, duration="12ba")
    assert not isinstance(caught.value, Preempted) and parts.saved_steps(folder) == [2, 4, 6]
    resumed = script(folder, duration="12ba", save_num_checkpoints_to_keep=1)
    assert_same(resumed, script(None, duration="12ba"))


def test_what_a_kill_has_left_makes_room_on_a_full_disk(folder, monkeypatch):
    crash(script, folder, after=3, save_num_checkpoints_to_keep=1)
    (folder / "000002-0a0a0a0a").mkdir()
    (folder / "000002-0a0a0a0a/torn.pt").touch()
    limit_the_disk(monkeypatch, folder, 2)
    script(folder, log := Log(), save_num_checkpoints_to_keep=1)
    assert log.steps[0] == 2
