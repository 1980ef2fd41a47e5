"""One writer for a folder, with locks and without."""

import contextlib
import errno
import multiprocessing
import os
import shutil
import time

import pytest

from composer_ft import CheckpointError, Preempted, ResumeWarning
from composer_ft.data import ResumableLoader
from composer_ft.storage import background
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.store import Store
from composer_ft.testing.harness.job import Job
from tests import parts
from tests.curriculum.files import command
from tests.mount import fuse_mount
from tests.parts import At, Log
from tests.ranks import exit_codes, on_ranks


def fit(trainer):
    trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="2ep")
    return trainer


def test_a_second_copy_trains_nothing_and_names_the_holder(folder, notices):
    def second_copy():
        log = Log()
        with pytest.raises(Preempted) as stop:
            fit(parts.trainer(folder, log))
        return stop.value.code, log.steps, notices()[-1]

    copy = At(3, lambda: on_ranks(1, second_copy)[0])
    fit(parts.trainer(folder, copy))
    code, steps, message = copy.result
    assert (code, steps) == (75, [])
    assert f"in use by process {os.getpid()} on {os.uname().nodename}" in message


def test_a_second_copy_is_not_told_that_it_has_left_out_a_fit(folder):
    def second_copy():
        trainer = parts.trainer(folder)
        with pytest.raises(Preempted):
            fit(trainer)
        trainer.close()

    copy = At(3, lambda: on_ranks(1, lambda: parts.warned(second_copy))[0])
    fit(parts.trainer(folder, copy, save_interval="1ba", save_in_background=False))
    assert copy.result == (None, [])


def test_all_ranks_of_a_second_copy_exit_75(folder):
    copy = At(3, lambda: exit_codes(2, lambda: fit(parts.trainer(folder))))
    fit(parts.trainer(folder, copy))
    assert copy.result == [75, 75]


def test_a_live_run_can_be_read_and_a_reader_keeps_nobody_out(folder):
    def read():
        reader = parts.trainer(folder)
        reader.load_latest()
        return int(reader.state.timestamp.batch)

    reads = At(3, lambda: on_ranks(1, read))
    with pytest.raises(parts.Crash):
        fit(parts.trainer(folder, reads, Log(crash_at=5)))
    reader = parts.trainer(folder)
    reader.load_latest()
    assert (reads.result, exit_codes(1, lambda: fit(parts.trainer(folder)))) == ([2], [0])


@pytest.mark.parametrize(("step", "batch"), [("manifest", 10), ("verify", 2)])
def test_a_reader_is_not_stopped_by_a_writer_that_prunes_what_it_reads(folder, monkeypatch, step, batch):
    def and_be_overtaken(*arguments):
        result = original(*arguments)
        monkeypatch.undo()
        fit(parts.trainer(folder, save_num_checkpoints_to_keep=1))
        return result

    reader = parts.trainer(folder)
    original = getattr(Store, step)
    with pytest.raises(parts.Crash):
        fit(parts.trainer(folder, Log(crash_at=3)))
    monkeypatch.setattr(Store, step, and_be_overtaken)
    reader.load_latest()
    assert reader.state.timestamp.batch == batch


def test_an_older_trainer_in_the_process_neither_blocks_nor_frees_the_lock(folder):
    older = parts.trainer(folder)
    newer = parts.trainer(folder)
    older.close()
    assert exit_codes(1, lambda: fit(parts.trainer(folder))) == [75]
    fit(newer).close()
    assert exit_codes(1, lambda: fit(parts.trainer(folder))) == [0]


def test_a_trainer_that_has_let_go_does_not_write_over_later_work(folder):
    stale = parts.trainer(folder, Log(crash_at=3))
    with pytest.raises(parts.Crash):
        fit(stale)
    assert exit_codes(1, lambda: fit(parts.trainer(folder))) == [0]
    with pytest.raises(Preempted, match="has saved to"):
        fit(stale)


def test_without_locks_the_copy_that_loses_a_commit_stops_and_deletes_nothing(folder, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    def other_copy():
        exit_codes(1, lambda: fit(parts.trainer(folder, save_num_checkpoints_to_keep=1)))
        return parts.files_in(folder)

    monkeypatch.setattr("fcntl.fcntl", unsupported)
    other = At(3, other_copy)
    with pytest.raises(CheckpointError, match="Another process has written"):
        fit(parts.trainer(folder, other, save_num_checkpoints_to_keep=1))
    assert parts.files_in(folder) == other.result
    assert parts.payloads(folder)[-1].name == "ep2-ba10-rank0.pt"


def test_code_that_opens_the_lock_file_does_not_free_the_lock(folder, tmp_path):
    copies = At(3, lambda: (background.wait_for_all(), shutil.copytree(folder, tmp_path / "backup", symlinks=True)))
    second = At(4, lambda: exit_codes(1, lambda: fit(parts.trainer(folder, Log(crash_at=1)))))
    fit(parts.trainer(folder, copies, second))
    assert second.result == [75]


def test_a_child_that_outlives_a_killed_run_does_not_keep_the_lock(folder):
    def killed():
        parts.trainer(folder)
        if os.fork() == 0:
            has_forked.set()
            time.sleep(60)
        has_forked.wait()
        os._exit(0)

    has_forked = multiprocessing.Event()
    with Job(lambda rank: killed(), 1, None, None) as job:
        assert job.wait(60) == [0]
        assert exit_codes(1, lambda: fit(parts.trainer(folder))) == [0]


def test_of_two_hosts_that_each_get_the_lock_one_trains_on_and_a_good_checkpoint_stays(tmp_path, monkeypatch):
    def publish_once_both_have_written(backend, name, content):
        if name.endswith("000002.json"):
            both.wait(30)
        return publish(backend, name, content)

    def host(number):
        trainer = parts.trainer(mounts[number] / "run", save_num_checkpoints_to_keep=1, keep_fit_ends=False)
        both.wait(30)
        time.sleep(number / 5)  # Only the second host begins its save with the other's files in the folder.
        fit(trainer)

    both = multiprocessing.Barrier(2)
    publish = LocalBackend.publish
    backing = tmp_path / "backing"
    with pytest.raises(parts.Crash):
        fit(parts.trainer(backing / "run", Log(crash_at=3), save_num_checkpoints_to_keep=1, keep_fit_ends=False))
    monkeypatch.setattr(LocalBackend, "publish", publish_once_both_have_written)
    with contextlib.ExitStack() as stack:
        mounts = [stack.enter_context(fuse_mount(tmp_path / name, backing=backing, rewrites=True)) for name in "ab"]
        jobs = [stack.enter_context(Job(lambda rank, n=n: host(n), 1, None, None)) for n in (0, 1)]
        assert sorted(job.wait(60) for job in jobs) == [[0], [75]]
    restarted = fit(parts.trainer(backing / "run", log := Log(), keep_fit_ends=False))
    assert log.steps == []
    parts.assert_same(parts.weights(restarted), parts.weights(fit(parts.trainer(None))))


def test_a_backup_whose_manifests_were_copied_last_resumes(folder, tmp_path):
    def copy_the_files():
        background.wait_for_all()
        shutil.copytree(folder, backup, symlinks=True, ignore=shutil.ignore_patterns("manifests"))

    backup = tmp_path / "backup"
    options = {"save_num_checkpoints_to_keep": 2, "keep_fit_ends": False}
    expected = parts.weights(fit(parts.trainer(folder, At(5, copy_the_files), **options)))
    shutil.copytree(folder / "manifests", backup / "manifests")
    before = parts.files_in(folder)
    assert "A restart resumes from checkpoint 2." in command("verify", backup).output
    for crash_at in (1, None):  # The first restart commits nothing, so it must not delete what it has resumed from.
        with pytest.warns(ResumeWarning, match="Falling back to checkpoint 2 "), contextlib.suppress(parts.Crash):
            resumed = fit(parts.trainer(backup, log := Log(crash_at), **options))
        assert log.steps[0] == 4
    parts.assert_same(parts.weights(resumed), expected)
    assert parts.files_in(folder) == before
