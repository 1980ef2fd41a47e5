import json
import math
import signal

import pytest
import torch
from composer.algorithms import EMA, SAM, GradientClipping
from composer.callbacks import NaNMonitor
from composer.core import Callback
from composer.optim import CosineAnnealingScheduler

from composer_ft import DivergedError, Preempted, ResumeWarning
from composer_ft.algorithms import SkipBatches, SpikeGuard
from composer_ft.data import ResumableLoader
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum import files
from tests.parts import Log, Spoils, assert_same

QUICK = {"patience": 3, "rewind_interval": 10}


def train(folder, *callbacks, guard=None, others=(), duration="40ba", **options):
    algorithms = [*([] if guard is None else [SpikeGuard(**guard)]), GradientClipping("value", 0.5), *others]
    options = {"save_interval": "7ba", "save_num_checkpoints_to_keep": 1, "lr": 0.01, **options}
    options.setdefault("net", parts.model(hidden=6, norm=torch.nn.BatchNorm1d))
    trainer = parts.trainer(folder, *callbacks, algorithms=algorithms, **options)
    data = ResumableLoader(parts.Numbered(64, augment=True), 8, shuffle=True)
    trainer.fit(train_dataloader=data, duration=duration, schedulers=CosineAnnealingScheduler())
    return parts.weights(trainer)


def skipping(*stretches):
    return [SkipBatches(first - 1, last) for first, last in stretches]


def decisions(folder):
    found = json.loads(files.command("status", "--json", folder).output)["decisions"]
    return [(decision["action"], decision["first_step"], decision["last_step"]) for decision in found]


class Damages(Callback):
    """Ruins the weights if step ``step`` is learnt from, though that step's own loss and gradient look normal."""

    def __init__(self, step, value):
        self.step, self.value = step, value

    def batch_end(self, state, logger):
        last = list(state.model.parameters())[-1]
        if state.timestamp.batch == self.step and last.grad is not None:
            last.data[0] = self.value


@pytest.mark.quick
def test_a_healthy_run_is_unchanged(folder):
    assert_same(train(folder, guard={}, duration="60ba"), train(None, duration="60ba"))
    assert decisions(folder) == []


def test_bad_steps_are_skipped_and_each_decision_shows(folder, tmp_path, notices):
    def spoilt():
        return Spoils({4}), Spoils({20, 21}, 1e3)

    guarded = train(folder, *spoilt(), NaNMonitor(), guard={})
    assert_same(guarded, train(None, *spoilt(), others=skipping((4, 4), (20, 21))))
    assert decisions(folder) == [("skip", 4, 4), ("skip", 20, 21)]
    assert "SpikeGuard skips step 4: the loss is nan." in notices()
    files.command("report", folder, tmp_path / "report.html")
    for text in (files.command("status", folder).output, (tmp_path / "report.html").read_text()):
        assert "20 to 21" in text and "the loss is nan" in text


@pytest.mark.parametrize(("value", "interval"), [(1e4, "7ba"), (math.nan, "1ba"), (math.nan, "100ba")])
def test_a_rewind_undoes_damage_whenever_the_saves_come(folder, value, interval):
    guarded = train(folder, Damages(21, value), log := Log(), guard=QUICK, save_interval=interval)
    assert_same(guarded, train(None, others=skipping((19, 24))))
    assert log.steps == [*range(24), *range(10, 40)]
    assert decisions(folder) == [("skip", 22, 24), ("rewind", 19, 24)]
    assert json.loads(files.command("status", "--json", folder).output)["steps_redone"] == 14


def test_each_further_rewind_reaches_further_and_the_last_gives_up(tmp_path):
    train(tmp_path / "passes", Spoils(range(25, 38)), guard=QUICK | {"rewind_interval": 20})
    assert [made for made in decisions(tmp_path / "passes") if made[0] == "rewind"] == [
        ("rewind", 22, 27),
        ("rewind", 16, 33),
    ]
    for _ in range(2):
        with pytest.raises(DivergedError, match="gives up at step 33, after 1 rewinds"):
            train(tmp_path / "fails", Spoils(range(25, 38)), guard=QUICK | {"max_rewinds": 1})


def guarded_script(folder, probe, **options):
    evaluation = {"eval_dataloader": ResumableLoader(parts.Numbered(8), 4), "eval_interval": "10ba"}
    spoilt = Spoils({5}), Spoils(range(22, 27), 1e3, ranks=[0])
    train(folder, probe, *spoilt, guard=QUICK, duration="32ba", **evaluation, **options)
    return decisions(folder)


@pytest.mark.quick
def test_a_guarded_run_is_exact_under_kills(tmp_path, full_sweep):
    def script(folder, probe):
        return guarded_script(folder, probe, others=[EMA("2ba", update_interval="1ba")])

    test = KillTest(script, tmp_path)
    assert ("rewind", 19, 24) in test.reference.returned
    kills = Kill("eval_start", 1, signal.SIGTERM), Kill("batch_end", 14), Kill("after_load", 3)
    test.check(*kills, Kill("batch_end", 3, signal.SIGTERM), Kill("batch_end", 12))
    if full_sweep:
        test.sweep()


@pytest.mark.slow
def test_sharded_ranks_decide_together(tmp_path):
    def script(folder, probe):
        return guarded_script(folder, probe, **parts.fsdp2())

    test = KillTest(script, tmp_path, ranks=2)
    assert ("rewind", 19, 24) in test.check(Kill("batch_end", 26, rank=1)).returned


class Halves(Callback):
    def fit_start(self, state, logger):
        state.model.module[0].register_forward_hook(lambda module, inputs, outputs: outputs / 2)


class Edits(Callback):
    def __init__(self, edit):
        self.edit = edit

    def batch_end(self, state, logger):
        if state.timestamp.batch == 15:
            self.edit(state)


class HalvesOnce(Halves):
    is_done = False

    def fit_start(self, state, logger):
        if not self.is_done:
            super().fit_start(state, logger)
        self.is_done = True


class HalvesFrom15(Halves):
    def fit_start(self, state, logger):
        if state.timestamp.batch > 15:
            super().fit_start(state, logger)

    def batch_start(self, state, logger):
        if state.timestamp.batch == 15:
            super().fit_start(state, logger)


class WeighsByTheClock(Callback):
    def fit_start(self, state, logger):
        self.weight = 1 / (1 + int(state.timestamp.batch) // 12)

    def batch_end(self, state, logger):
        if state.timestamp.batch.value % 12 == 0:
            self.fit_start(state, logger)

    def after_loss(self, state, logger):
        state.loss = state.loss * self.weight


def freezes():
    return Edits(lambda state: state.model.module[0].requires_grad_(False))


@pytest.mark.parametrize("hook", [Halves, HalvesOnce, HalvesFrom15, WeighsByTheClock, freezes])
def test_a_rewind_leaves_what_callbacks_do_as_a_restart_would(tmp_path, hook):
    def guarded(name, *callbacks):
        return train(tmp_path / name, hook(), Spoils({22, 23, 24}), *callbacks, guard=QUICK, duration="26ba")

    reference = train(None, hook(), others=skipping((19, 24)), duration="26ba")
    assert_same(guarded("whole"), reference)
    with pytest.raises(parts.Crash):
        guarded("restarted", Log(crash_at=19))
    assert_same(guarded("restarted"), reference)


def test_a_hook_that_does_not_come_back_after_a_rewind_is_pointed_out(folder):
    once = HalvesOnce()
    with pytest.warns(ResumeWarning, match="other torch hooks at step 24"):
        train(folder, Edits(lambda state: once.fit_start(state, None)), Spoils({22, 23, 24}), guard=QUICK)


def test_weights_that_go_bad_in_the_first_step_leave_nothing_to_go_back_to(folder):
    class Poisons(Callback):
        def batch_end(self, state, logger):
            state.model.module[0].weight.data.fill_(float("nan"))

    with pytest.raises(DivergedError, match="after step 1,"):
        train(folder, Poisons(), guard=QUICK)


def test_a_stop_commits_the_rewind_first(folder):
    with pytest.raises(Preempted):
        train(folder, Spoils({22, 23, 24}), parts.Sends(signal.SIGTERM, "batch_end", 24), guard=QUICK)
    assert ("rewind", 19, 24) in decisions(folder)


def test_a_copy_by_the_rewind_command_can_go_back_also_past_a_damaged_point(folder, tmp_path):
    def spoilt():
        return Spoils({12, 25, 26, 27})

    with pytest.raises(parts.Crash):
        train(folder, spoilt(), Log(crash_at=23), guard=QUICK)
    newest = max(folder.glob("manifests/*")).stem
    files.command("rewind", folder, tmp_path / "new", "--checkpoint", int(newest))
    next(tmp_path.glob("new/0*/*-ba20-*.pt")).write_bytes(b"")
    resumed = train(tmp_path / "new", spoilt(), guard=QUICK)
    assert_same(resumed, train(None, spoilt(), others=skipping((12, 12), (22, 27))))
    assert sorted(decisions(tmp_path / "new")) == [("rewind", 22, 27), ("skip", 12, 12), ("skip", 25, 27)]


def test_skips_that_keep_coming_are_pointed_out(folder):
    with pytest.warns(ResumeWarning, match="rare and harder source"):
        train(folder, Spoils(range(13, 40, 2), 1e3), guard={})


def test_a_step_that_the_scaler_skips_is_neither_a_decision_nor_a_divergence(folder, monkeypatch):
    def script(folder, **options):
        monkeypatch.setattr("composer.trainer.trainer._validate_precision", lambda *given: None)
        monkeypatch.setattr("composer.trainer.trainer.get_precision_context", lambda *given, **_: torch.enable_grad())
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        monkeypatch.setattr("composer.trainer.trainer.GradScaler", lambda: scaler)
        monkeypatch.setattr("composer.trainer.trainer.Trainer._use_closures", lambda self: False)
        weights = train(folder, Spoils(range(99), 8.0), precision="amp_fp16", duration="12ba", **options)
        assert scaler.get_scale() < 2.0**127
        return weights

    assert_same(script(folder, guard=QUICK, save_interval="1ba"), script(None))
    assert decisions(folder) == []


def test_from_a_curriculum_across_stages(tmp_path):
    stages = files.stage("a", "20ba"), files.stage("b", "25ba")
    file = files.write(tmp_path, *stages, algorithms={"spike_guard": QUICK}, save_num_checkpoints_to_keep=1)
    files.train(file, Spoils({3, 34, 35, 36}))
    assert decisions(tmp_path / "run") == [("skip", 3, 3), ("skip", 34, 36), ("rewind", 31, 36)]
    assert files.logged(file).steps == []


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        (lambda folder: SpikeGuard(patience=0), ValueError, "patience takes"),
        (lambda folder: SpikeGuard(threshold="8"), ValueError, "threshold takes"),
        (lambda folder: train(folder, guard={}, others=[SAM()]), ValueError, "SAM or L-BFGS"),
        (lambda folder: train(folder, guard={}, kind="stock"), ValueError, "needs composer_ft.Trainer"),
        (lambda folder: train(None, Spoils(range(5, 9)), guard=QUICK), DivergedError, "needs a save_folder"),
    ],
)
def test_what_it_cannot_do_is_refused(folder, script, error, message):
    with pytest.raises(error, match=message):
        script(folder)
