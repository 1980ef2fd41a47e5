"""The stop file and the time limit."""

import datetime
import time

import pytest
from composer.core import Callback

from composer_ft import Preempted
from composer_ft.callbacks import Preemption
from composer_ft.preemption.deadline import Deadline, parse_limit
from tests import parts
from tests.parts import Log
from tests.ranks import on_ranks


class Slow(Callback):
    def batch_start(self, state, logger):
        time.sleep(0.03)


def stop_of(folder, *callbacks, duration="40ba", **options):
    """Why the run stopped, and the steps that it trained."""
    log = Log()
    try:
        trainer = parts.trainer(folder, log, Slow(), *callbacks, save_interval="1000ba", **options)
        trainer.fit(train_dataloader=parts.loader(), duration=duration)
    except Preempted as stop:
        return stop.reason, log.steps
    return None, log.steps


@pytest.mark.parametrize("kind", parts.BOTH)
def test_a_stop_file_stops_the_run_once(folder, kind):
    class Asks(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 2:
                (folder / "STOP").touch()

    reason, first = stop_of(folder, Asks(), kind=kind)
    assert (reason, (folder / "STOP").exists()) == ("the stop file", False)
    assert stop_of(folder, kind=kind) == (None, list(range(len(first), 40)))


def test_allocations_shorter_than_the_save_interval_still_finish(folder):
    steps = []
    while len(steps) < 4:
        reason, more = stop_of(folder, Preemption(time_limit=0.001), duration="4ba")
        assert (reason, len(more)) == ("the time limit", 1)
        steps += more
    assert (steps, stop_of(folder, duration="4ba")) == ([0, 1, 2, 3], (None, []))


def test_the_end_of_a_slurm_job_is_a_time_limit(folder, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 2))
    ((reason, steps),) = on_ranks(1, lambda: stop_of(folder, duration="500ba"))
    assert reason == "the time limit"
    assert parts.payloads(folder)[-1].name.endswith(f"ba{len(steps)}-rank0.pt")


@pytest.mark.parametrize(("step", "save", "stops_at"), [(10, 0, 970), (10, 100, 770), (200, 50, 600)])
def test_the_limit_leaves_room_for_the_measured_step_and_save(step, save, stops_at):
    now = [1.0]
    deadline = Deadline(start=1, end=1001, clock=lambda: now[0])
    deadline.begin_step()
    while True:
        now[0] += step
        if deadline.is_near(save):
            break
    assert now[0] - 1 == stops_at


@pytest.mark.parametrize("limit", [5400, 5400.0, "90m", "1h30m", "1 h 30 min", "1.5H", datetime.timedelta(hours=1.5)])
def test_a_limit_as_people_write_it(limit):
    assert parse_limit(limit) == 5400


@pytest.mark.parametrize(
    "options",
    [
        *({"time_limit": limit} for limit in (0, -1, True, "90", "1:30", "2ep", float("nan"))),
        {"signals": ["SIGKILL"]},
        {"spot_notices": "oracle"},
        {"metadata_url": "http://127.0.0.1:1"},
        {"spot_notices": "aws", "metadata_url": "127.0.0.1:1"},
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        Preemption(**options)


@pytest.mark.parametrize("kind", parts.BOTH)
def test_it_needs_a_save_folder(kind):
    with pytest.raises(ValueError, match="save_folder"):
        parts.trainer(None, Preemption(), kind=kind)
