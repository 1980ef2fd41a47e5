"""When to save by the wall clock, and what to keep."""

import contextlib
import datetime
import json
import signal
import time
import warnings

import pytest
import torch
from composer.core import Callback
from composer.utils import dist
from torchmetrics import Metric, MetricCollection

from composer_ft.checkpoint import save_timer
from composer_ft.checkpoint.save_timer import SaveTimer, best_interval
from composer_ft.data import ResumableLoader
from composer_ft.storage import background
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.parts import Sends
from tests.ranks import exit_codes, on_ranks


def manifests(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("manifests/*.json"))]


def batches(folder):
    return [each["ledger"]["records"][-1]["now"]["batch"] for each in manifests(folder)]


class Clock(Callback):
    """The wall clock of the saves. A step takes a minute, and on other ranks more."""

    now = 0.0

    def __init__(self, monkeypatch):
        monkeypatch.setattr(save_timer.SaveTimer.__init__, "__defaults__", (self,))

    def __call__(self):
        return self.now

    def batch_end(self, state, logger):
        self.now += 60 * (1 + dist.get_global_rank())
        background.wait_for_all()


@pytest.mark.parametrize(("interval", "ranks"), [("3 min", 1), (datetime.timedelta(minutes=3), 1), ("180sec", 2)])
def test_all_ranks_save_by_the_first_ones_clock(folder, monkeypatch, interval, ranks):
    def script():
        trainer = parts.trainer(folder, Clock(monkeypatch), save_interval=interval)
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="10ba")

    on_ranks(ranks, script)
    assert batches(folder) == [3, 6, 9, 10]


@pytest.mark.parametrize(("cost", "between_failures"), [(0.1, 600), (5, 3600), (60, 1800), (300, 600)])
def test_the_best_interval_wastes_the_least(cost, between_failures):
    def time_for_a_second_of_work(interval):
        """With failures at random instants."""
        return between_failures * torch.expm1((interval + cost) / between_failures) / interval

    least = time_for_a_second_of_work(torch.logspace(-1, 5, 5000, dtype=torch.float64)).min()
    found = time_for_a_second_of_work(torch.tensor(best_interval(cost, between_failures), dtype=torch.float64))
    assert found - 1 < (least - 1) * 1.001


def test_a_saves_cost_is_its_pause_and_the_slowing_of_the_steps_beside_it():
    now = [0.0]
    timer = SaveTimer(None, lambda: now[0])

    def step(seconds):
        now[0] += seconds
        return timer.is_due_after_step()

    timer.learn(seconds=9000, failures=2, save_cost=None)
    assert not any(map(step, [1, 1, 30, 1]))
    timer.save_began(blocked=2)
    assert not any(map(step, [400, 1.5]))
    timer.save_ended()
    assert timer.interval == best_interval(2 + 399.5, (9000 + now[0]) / 3)


def test_auto_learns_from_kills_but_not_from_stops_with_notice(folder, monkeypatch):
    def script(*callbacks):
        trainer = parts.trainer(folder, *callbacks, save_interval="auto")
        trainer.fit(train_dataloader=parts.loader(), duration="12ba")

    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        exit_codes(1, lambda number=number: script(Sends(number, "batch_end", 2)))
    learnt = []
    monkeypatch.setattr(SaveTimer, "learn", lambda self, *values: learnt.extend(values))
    script()
    seconds, failures, cost, stops = learnt
    assert (failures, stops) == (2, 1) and 0 < cost < seconds


def test_auto_saves_within_a_fit_and_changes_no_bit(tmp_path):
    class Slow(Callback):
        def batch_end(self, state, logger):
            time.sleep(0.1)

    def script(folder, *callbacks, **options):
        trainer = parts.trainer(folder, *callbacks, **options)
        trainer.fit(train_dataloader=parts.loader(), duration="12ba")
        return parts.weights(trainer)

    parts.assert_same(script(tmp_path, Slow(), save_interval="auto"), script(None))
    assert len(batches(tmp_path)) > 1


class Scripted(Metric):
    """Scores the weights of each batch as the test says."""

    SCORES = (0, 5, 1, float("nan"), 7, 2, 9, 1, 8, 8, 8, 8, 8)
    batch = 0

    def update(self, *_):
        pass

    def compute(self):
        return torch.tensor(float(self.SCORES[Scripted.batch]))


class TellsTheBatch(Callback):
    def eval_start(self, state, logger):
        Scripted.batch = int(state.timestamp.batch)


def scored(folder, *callbacks, **options):
    net = parts.model()
    net.val_metrics = MetricCollection({"Score": Scripted()})
    options = {"save_num_checkpoints_to_keep": 1, "keep_fit_ends": False, "save_interval": "100ba", **options}
    trainer = parts.trainer(folder, TellsTheBatch(), *callbacks, net=net, **options)
    trainer.fit(train_dataloader=parts.loader(), duration="12ba", eval_dataloader=parts.loader(4), eval_interval="1ba")
    return [(each["number"], each["scores"]) for each in manifests(folder)]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep_best": 2, "best_metric": "eval/Score", "best_mode": "min"}, [2, 7, 12]),
        ({"keep_best": 2, "best_metric": "eval/Score", "best_mode": "max"}, [6, 8, 12]),
        ({"keep_every": 5, "save_interval": "1ba"}, [5, 10, 12]),
    ],
)
def test_what_is_kept_holds_across_kills(tmp_path, options, kept):
    kills = Kill("batch_start", 4), Kill("eval_end", 2), Kill("write", 4), Kill("file", 14)
    outcome = KillTest(lambda folder, probe: scored(folder, probe, **options), tmp_path).check(*kills)
    assert outcome.returned == [(number, {"eval/Score": Scripted.SCORES[number]}) for number in kept]


def test_a_metric_that_does_not_exist_is_refused_before_the_first_step(folder):
    with pytest.raises(ValueError, match="Did you mean 'eval/Score'"):
        scored(folder, log := parts.Log(), keep_best=1, best_metric="eval/score", best_mode="min")
    assert log.steps == []


BEST = {"keep_best": 2, "best_metric": "eval/Score", "best_mode": "min"}


@pytest.mark.parametrize("slip", [{"best_metric": "eval/Scroe"}, {"best_metric": "evil/Score"}])
def test_a_slip_in_the_metric_at_a_restart_deletes_none_of_the_best(folder, slip):
    with pytest.raises(parts.Crash):
        scored(folder, parts.Log(crash_at=10), **BEST)
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        scored(folder, **BEST | slip)
    assert [number for number, _ in scored(folder, **BEST)][:2] == [2, 7]


def test_a_stop_after_the_last_evaluation_keeps_its_score(tmp_path):
    test = KillTest(lambda folder, probe: [scores for _, scores in scored(folder, probe, **BEST)], tmp_path)
    assert test.check(Kill("eval_end", 12, signal.SIGTERM)).returned[-1] == {"eval/Score": 8}
