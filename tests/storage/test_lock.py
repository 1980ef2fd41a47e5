"""One writer for a folder, with locks and without."""

import errno
import os

import pytest
from composer.core import Callback

from composer_ft import CheckpointError, Preempted
from composer_ft.checkpoint.store import Store
from composer_ft.data import ResumableLoader
from tests import parts
from tests.parts import Log
from tests.ranks import exit_codes, on_ranks


class At(Callback):
    def __init__(self, batch, action):
        self.batch, self.action, self.result = batch, action, None

    def batch_end(self, state, logger):
        if state.timestamp.batch == self.batch:
            self.result = self.action()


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

    reader, original = parts.trainer(folder), getattr(Store, step)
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

    monkeypatch.setattr("fcntl.lockf", unsupported)
    other = At(3, other_copy)
    with pytest.raises(CheckpointError, match="Another process has written"):
        fit(parts.trainer(folder, other, save_num_checkpoints_to_keep=1))
    assert parts.files_in(folder) == other.result
    assert parts.payloads(folder)[-1].name == "ep2-ba10-rank0.pt"
