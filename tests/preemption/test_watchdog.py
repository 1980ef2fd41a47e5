"""A run that stands still ends by itself, says where, and can be resumed."""

import ctypes
import json
import os
import signal
import threading
import time

import pytest
import torch
from composer.core import Callback
from composer.utils import dist

from composer_ft import ResumeError
from composer_ft.callbacks import Preemption
from composer_ft.data import ResumableLoader
from composer_ft.preemption import watchdog
from composer_ft.preemption.watchdog import Limits
from composer_ft.storage.commit import Commit
from composer_ft.testing.harness.job import Job
from tests import parts
from tests.curriculum import files
from tests.ranks import alive_in, exit_codes, wait_until


def for_ever():
    threading.Event().wait()


class Deadlocks(parts.Numbered):
    def __init__(self, is_stuck):
        super().__init__()
        Deadlocks.is_stuck = is_stuck

    def __getitem__(self, index):
        if index >= 12 and Deadlocks.is_stuck:
            for_ever()
        return super().__getitem__(index)


class Pauses(Callback):
    def __init__(self, event, batch=3, rank=0, pause=for_ever):
        self.place, self.pause = (event, batch, rank), pause

    def run_event(self, event, state, logger):
        if (event.value, int(state.timestamp.batch), dist.get_global_rank()) == self.place:
            self.pause()


def train(folder, *callbacks, data=None, workers=0, **options):
    evaluation = {"eval_dataloader": ResumableLoader(parts.Numbered(8), 4), "eval_interval": "3ba"}
    trainer = parts.trainer(folder, *callbacks, **{"hang_timeout": 1, **evaluation, **options})
    trainer.fit(train_dataloader=ResumableLoader(data or parts.Numbered(), 4, num_workers=workers), duration="5ba")
    return trainer


def status(folder):
    return json.loads(files.command("status", "--json", folder).output)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 0.1)


def test_a_loader_that_deadlocks_loses_its_workers_and_its_lock(folder):
    with Job(lambda rank: train(folder, data=Deadlocks(True), workers=1), 1, None, None) as job:
        assert job.wait(60) == [75]
        wait_until(lambda: not alive_in([job.group]), "the worker to end")
    found = status(folder)
    assert found["state"] == "stalled"
    assert "no progress for 1.0 s; rank 0 stood still after before_dataloader" in found["starts"][0]["reason"]
    stacks = next(folder.glob("attempts/*.rank0.txt")).read_text()
    assert 'Thread "MainThread"' in stacks and "_next_data" in stacks and 'Thread "composer_ft watchdog"' in stacks
    ends = (train(place, data=Deadlocks(False), workers=1, hang_timeout=None) for place in (folder, None))
    parts.assert_same(*map(parts.weights, ends))


@pytest.mark.parametrize("where", ["after_forward", "loader"])
def test_all_ranks_end_and_the_one_that_stood_still_is_named(folder, where):
    def script():
        data = Deadlocks(where == "loader" and dist.get_global_rank() == 1)
        train(folder, Pauses(where, rank=1), data=data, hang_timeout=2)

    assert exit_codes(2, script) == [75, 75]
    assert "; rank 1 stood still after" in status(folder)["starts"][0]["reason"]
    assert "for_ever" in next(folder.glob("attempts/*.rank1.txt")).read_text()


def test_an_evaluation_outside_a_fit_is_watched_but_the_scripts_own_code_is_not(folder):
    def script():
        trainer = train(folder, Pauses("eval_after_forward", batch=9))
        time.sleep(1.5)
        trainer.state.timestamp = trainer.state.timestamp.copy(batch=9)
        batches = iter(range(9))
        trainer.state.callbacks[1].pause = lambda: next(batches) and for_ever()
        trainer.eval()

    assert exit_codes(1, script) == [75]
    assert "stood still after eval_after_forward" in status(folder)["starts"][0]["reason"]


@pytest.mark.parametrize("in_background", [True, False])
def test_a_save_that_hangs_ends_the_run_though_the_steps_go_on(folder, monkeypatch, in_background):
    def script():
        trainer = parts.trainer(folder, hang_timeout=0.5, save_in_background=in_background)
        trainer.fit(train_dataloader=parts.loader(), duration="99999ep")

    monkeypatch.setattr("composer_ft.checkpoint.async_writer.AsyncWriter.thins_saves", True)
    monkeypatch.setattr(Commit, "_publish", lambda *given: for_ever())
    assert exit_codes(1, script) == [75]
    assert "no progress in a save" in status(folder)["starts"][0]["reason"]


def test_a_hang_that_holds_pythons_lock_ends_too(folder, monkeypatch, capfd):
    def block_for_good():
        time.sleep(0.3)  # For the watchdog to see that the start-up is over.
        mutex = ctypes.create_string_buffer(64)
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    monkeypatch.setattr(watchdog, "_BACKSTOP_MARGIN", 0)
    assert exit_codes(1, lambda: train(folder, Pauses("after_forward", pause=block_for_good))) == [75]
    assert "in block_for_good" in capfd.readouterr().err


def test_a_slow_start_up_is_no_hang(folder):
    slow = Pauses("after_forward", batch=0, pause=lambda: time.sleep(2.5))
    assert exit_codes(1, lambda: train(folder, slow, hang_timeout="2s")) == [0]
    assert Limits.of(600, 0, is_starting=True).hang == 6000


def test_nor_is_a_replay_of_the_data(folder, monkeypatch):
    class Slow(torch.utils.data.IterableDataset):
        pause = 0

        def __iter__(self):
            for index in range(40):
                time.sleep(Slow.pause if index < 30 else 0)
                yield parts.Numbered(40)[index]

    def script(*callbacks):
        trainer = parts.trainer(folder, *callbacks, hang_timeout=2, save_interval="30ba")
        trainer.fit(train_dataloader=torch.utils.data.DataLoader(Slow(), 1), duration="32ba")

    monkeypatch.setattr(watchdog, "start_up_limit", lambda seconds: seconds)
    assert exit_codes(1, lambda: script(parts.Sends(signal.SIGTERM, "batch_end", 30))) == [75]
    Slow.pause = 0.1
    assert exit_codes(1, script) == [0]


@pytest.mark.parametrize("request_", ["SIGTERM", "the time limit", "the stop file"])
def test_a_stop_that_reaches_no_safe_point_ends_the_run_without_a_hang_timeout(folder, monkeypatch, request_):
    def ask_and_hang():
        if request_ == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        elif request_ == "the stop file":
            (folder / "STOP").touch()
        else:
            monkeypatch.setattr("composer_ft.preemption.deadline.Deadline.has_passed", lambda deadline: True)
        for_ever()

    monkeypatch.setattr(watchdog, "_LEAST_WAIT_FOR_A_SAFE_POINT", 0.3)
    callbacks = Pauses("after_forward", pause=ask_and_hang), Preemption(time_limit="1h")
    assert exit_codes(1, lambda: train(folder, *callbacks, hang_timeout=None)) == [75]
    assert f"with a stop asked for by {request_}" in status(folder)["starts"][0]["reason"]
    assert not (folder / "STOP").exists()


def test_status_shows_a_live_run_as_stalled_until_it_moves_again(folder, monkeypatch):
    def wait_for(state):
        wait_until(lambda: status(folder)["state"] == state, state)
        seen.append(files.command("status", folder).output)

    seen = []
    monkeypatch.setattr(watchdog, "_LEAST_STALL", 0.3)
    pauses = Pauses("batch_start", 3, pause=lambda: wait_for("stalled")), parts.At(4, lambda: wait_for("running"))
    train(folder, *pauses, hang_timeout=None)
    assert "Stalled at step 3" in seen[0] and "has stood still" in seen[0] and "left" not in seen[0]


def test_restarts_that_save_nothing_are_capped_and_a_person_can_try_again(folder):
    def script():
        train(folder, parts.Sends(signal.SIGKILL, "batch_end", 1), hang_timeout=None, max_attempts_without_progress=2)

    assert [exit_codes(1, script) for _ in range(2)] == [[-signal.SIGKILL]] * 2
    with pytest.raises(ResumeError, match=r"last 2 attempts .* saved nothing.* ended as killed"):
        script()
    train(folder, hang_timeout=None, max_attempts_without_progress=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hang_timeout": "10ba"}, "hang_timeout takes seconds"),
        ({"hang_timeout": 0}, "hang_timeout takes seconds"),
        ({"max_attempts_without_progress": 0}, "whole number"),
        ({"save_folder": None, "autoresume": False}, "hang_timeout=1 needs a save_folder"),
    ],
)
def test_mistakes(folder, options, message):
    with pytest.raises(ValueError, match=message):
        train(folder, **options)
