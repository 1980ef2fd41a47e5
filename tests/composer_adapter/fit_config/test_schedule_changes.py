"""A restart that moves the schedule shows the learning rate before and after, and one that does not is quiet."""

import warnings

import pytest
import torch
from composer.optim import ConstantScheduler, CosineAnnealingScheduler, LinearScheduler
from torch.optim.lr_scheduler import StepLR

from composer_ft import ResumeWarning
from composer_ft.errors import CurriculumError
from composer_ft.schedulers import WarmupStableDecayScheduler, over_fit, over_run
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum.files import command, logged, stage, write
from tests.parts import Log, crash


def script(folder, log, scheduler=None, fits=("10ba",), data=None, every_batch=None, **options):
    trainer = parts.trainer(folder, log, **options)
    if isinstance(scheduler, float):
        scheduler = StepLR(trainer.state.optimizers[0], 1, scheduler)
    given = {"schedulers": scheduler, "step_schedulers_every_batch": every_batch if scheduler else None}
    for duration in fits:
        trainer.fit(train_dataloader=parts.loader(**data or {}), duration=duration, **given)
        given = {}


def warned(run, *args, **options):
    """The warnings that speak of the learning rate."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResumeWarning)
        run(*args, **options)
    return [str(warning.message) for warning in caught if "the learning rate" in str(warning.message)]


COSINE = {"scheduler": CosineAnnealingScheduler()}
BY_EPOCHS = {**COSINE, "fits": ["3ep"]}
MOVES = {
    "duration": (COSINE, {"fits": ["20ba"]}),
    "total_duration": (
        {"scheduler": over_run(LinearScheduler()), "total_duration": "10ba"},
        {"total_duration": "20ba"},
    ),
    "lr": ({}, {"lr": 0.03}),
    "scheduler": ({"scheduler": 0.5, "every_batch": True}, {"scheduler": 0.9}),
    "data": (BY_EPOCHS, {"data": {"length": 40}}),
    "batch_size": (BY_EPOCHS, {"data": {"batch_size": 2}}),
}


@pytest.mark.parametrize("key", MOVES)
def test_a_moved_lr_is_shown(folder, key):
    saved, edit = MOVES[key]
    before = crash(script, folder, after=5, **saved).rates[4]
    (message,) = warned(script, folder, log := Log(), allow_changes=[key], **saved | edit)
    assert before != log.rates[0]
    assert f"At batch 4 the learning rate goes from {before:.3g} to {log.rates[0]:.3g}." in message


@pytest.mark.parametrize(
    ("key", "saved", "edit"),
    [
        ("duration", {"scheduler": WarmupStableDecayScheduler("0ba", "3ba")}, {"fits": ["20ba"]}),
        ("scheduler", {"scheduler": ConstantScheduler()}, {"scheduler": WarmupStableDecayScheduler("0ba", "3ba")}),
        ("data", {"scheduler": 0.5}, {"data": {"length": 40}}),
    ],
)
def test_the_same_lr_on_another_curve_is_shown(folder, key, saved, edit):
    crash(script, folder, after=5, **saved)
    (message,) = warned(script, folder, Log(), allow_changes=[key], **saved | edit)
    assert "from 0.1 to 0.1, and follows another curve" in message


@pytest.mark.parametrize(
    ("key", "saved", "edit"),
    [
        ("duration", {}, {"fits": ["20ba"]}),
        ("duration", {"scheduler": LinearScheduler(t_max="30ba")}, {"fits": ["20ba"]}),
        ("duration", {"scheduler": 0.5, "every_batch": True}, {"fits": ["20ba"]}),
        (
            "total_duration",
            {"scheduler": over_fit(LinearScheduler()), "total_duration": "10ba"},
            {"total_duration": "20ba"},
        ),
        ("batch_size", COSINE, {"data": {"batch_size": 2}}),
        ("seed", COSINE, {"seed": 2}),
        ("duration", {"scheduler": LinearScheduler(t_max="30ba"), "every_batch": False}, {"fits": ["20ba"]}),
    ],
)
def test_nothing_is_shown_when_nothing_moves(folder, key, saved, edit):
    crash(script, folder, after=9, **saved)
    script(None, straight := Log(), **saved)
    assert warned(script, folder, log := Log(), allow_changes=[key], **saved | edit) == []
    assert log.rates[:2] == straight.rates[8:]


def test_a_scheduler_that_steps_with_the_epochs_gets_the_lr_of_the_epochs_start(folder):
    options = {"scheduler": LinearScheduler(), "every_batch": False}
    crash(script, folder, after=9, fits=["3ep"], **options)
    (message,) = warned(script, folder, log := Log(), fits=["4ep"], allow_changes=["duration"], **options)
    script(None, straight := Log(), fits=["4ep"], **options)
    assert log.rates == straight.rates[8:]
    assert "from 0.0667 to 0.075" in message


def test_a_reopened_fit_shows_the_lr_that_it_had_ended_on(folder):
    script(folder, Log(), LinearScheduler())
    (message,) = warned(script, folder, Log(), LinearScheduler(), ["20ba"], allow_changes=["duration"])
    assert "from 0.01 to 0.055" in message


@pytest.mark.parametrize("keep_fit_ends", [True, False])
def test_a_change_to_a_finished_fit_shows_where_the_next_begins(folder, keep_fit_ends):
    script(folder, Log(), fits=["2ba", "2ba"], keep_fit_ends=keep_fit_ends)
    options = {"fits": ["2ba"] * 4, "lr": 0.5, "keep_fit_ends": keep_fit_ends}
    (message,) = warned(script, folder, Log(), allow_changes=["lr"], **options)
    assert "from 0.1 to 0.5 at the start of fit 3" in message


def test_an_edited_curriculum_shows_the_lr_only_where_it_moves(tmp_path):
    logged(write(tmp_path, stage("a", "2ba", lr=0.2), stage("b", "4ba")), crash_at=5)
    file = write(tmp_path, stage("a", "2ba", lr=0.3), stage("b", "4ba", lr=0.4))
    (message,) = warned(logged, file, "allow_changes=lr")
    assert "from 0.1 to 0.4" in message
    file = write(tmp_path, stage("a", "2ba", lr=0.3), stage("b", "4ba", lr=0.5), stage("c", "2ba"))
    assert warned(logged, file, "allow_changes=lr") == []


class NoRate(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure=None):
        loss = closure() if closure else None
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad, alpha=0.01)
        return loss


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "first"),
    [
        (lambda parameters, lr: parts.adafactor(parameters, lr=None), None, None),
        (lambda parameters, lr: NoRate(parameters), None, None),
        (lambda parameters, lr: torch.optim.Adam(parameters, torch.tensor(0.25)), over_fit(LinearScheduler()), 0.25),
    ],
    ids=["None", "no key", "tensor"],
)
def test_any_kind_of_lr_resumes_exactly(tmp_path, optimizer, scheduler, first):
    def train(folder, probe):
        script(folder, probe, scheduler, ["3ba", "4ba"], optimizer=optimizer)

    assert KillTest(train, tmp_path).check(Kill("batch_end", 3), Kill("batch_end", 3)).rates[0] == [first]


def test_a_curriculum_takes_an_optimizer_that_chooses_its_lr(tmp_path):
    keys = {"optimizer": {"name": "tests.parts.adafactor"}}
    file = write(tmp_path, stage("a", "2ba"), stage("b", "4ba"), **keys)
    assert command("plan", file).exit_code == 0
    logged(file, crash_at=5)
    assert logged(file).rates == [None, None]
    (other := tmp_path / "other").mkdir()
    with pytest.raises(CurriculumError, match="no learning rate to scale"):
        logged(write(other, stage("a", "2ba"), scheduler={"name": "linear_decay"}, **keys))
