"""The promise itself: SIGKILL at every moment of a run, and many times within one."""

import copy
import random
from functools import partial

import pytest
import torch
from composer.optim import CosineAnnealingWithWarmupScheduler, LinearScheduler
from torch.optim.lr_scheduler import StepLR

from composer_ft.schedulers import over_fit, over_run
from composer_ft.testing import Kill, KillTest
from tests import parts

SHARES = 2
"""Each sweep is split, so that the test runner can spread it over the cores."""


def one_fit(folder, probe, kind):
    trainer = parts.trainer(folder, probe, kind=kind, save_num_checkpoints_to_keep=2, device_train_microbatch_size=3)
    trainer.fit(
        train_dataloader=parts.loader(10, augment=True),
        duration="2ep",
        schedulers=CosineAnnealingWithWarmupScheduler("2ba"),
        eval_dataloader=parts.loader(4),
        eval_interval="3ba",
    )
    return float(trainer.state.eval_metric_values.get("CrossEntropy", 0))


def three_fits(folder, probe, kind):
    trainer = parts.trainer(folder, probe, kind=kind, total_duration="9ba")
    trainer.fit(train_dataloader=parts.loader(12), duration="1ep", schedulers=over_fit(LinearScheduler(alpha_f=0.5)))
    teacher = copy.deepcopy(trainer.state.model.state_dict())
    trainer.eval(parts.loader(4))
    trainer.fit(
        train_dataloader=parts.loader(12, first=100, augment=True),
        duration="4ba",
        schedulers=StepLR(trainer.state.optimizers[0], step_size=1, gamma=0.9),
        step_schedulers_every_batch=True,
    )
    trainer.fit(train_dataloader=parts.loader(8, first=200), duration="8sp", schedulers=over_run(LinearScheduler()))
    return teacher, torch.rand(1)


def kill_test(script, kind, scratch):
    if kind == "ours":
        return KillTest(partial(script, kind=kind), scratch)
    return KillTest(partial(script, kind=kind), scratch, compare=["steps", "rates"])


def points_of(test, kind):
    # Composer's own saver does not survive a kill while it writes, and no callback can change that.
    return [kill for kill in test.points() if kind == "ours" or kill.at not in ("file", "write")]


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("kind", parts.BOTH)
@pytest.mark.parametrize(("script", "steps"), [(one_fit, 6), (three_fits, 9)])
def test_killed_at_every_moment(tmp_path, full_sweep, script, steps, kind, share):
    test = kill_test(script, kind, tmp_path)
    assert test.reference.steps == steps
    # An odd stride, as the points within a save alternate between two kinds.
    stride = 1 if full_sweep else 7 if script is one_fit else 11
    assert test.sweep(points_of(test, kind)[::stride][share::SHARES]) > 5


@pytest.mark.parametrize("kind", [pytest.param("ours", marks=pytest.mark.quick), "stock"])
@pytest.mark.parametrize("script", [one_fit, three_fits])
def test_killed_again_and_again(tmp_path, script, kind):
    choose = random.Random(0)
    without_progress = ["init", "after_load", "fit_start", "before_dataloader", "after_backward", "batch_end"]
    kills = [Kill(choose.choice(without_progress)) for _ in range(4)]
    kills += [Kill("after_backward", 3), Kill("fit_start"), Kill("batch_end"), Kill("batch_start", 3)]
    if kind == "ours":
        kills += [Kill("write", 1), Kill("write", 2), Kill("write", 3), Kill("file", 4)]
    kill_test(script, kind, tmp_path).check(*kills, Kill("exit"), Kill("exit"))


@pytest.mark.parametrize("kind", parts.BOTH)
@pytest.mark.parametrize(
    ("interval", "kill", "restarts"), [("1ba", Kill("batch_start", 2), 11), ("1ep", Kill("epoch_start", 2), 3)]
)
def test_restarted_after_every_batch_or_epoch(tmp_path, kind, interval, kill, restarts):
    def script(folder, probe, kind):
        trainer = parts.trainer(folder, probe, kind=kind, save_interval=interval)
        trainer.fit(train_dataloader=parts.loader(10), duration="4ep", schedulers=LinearScheduler())
        return {name: value for name, value in trainer.state.timestamp.state_dict().items() if "wct" not in name}

    compare = {} if kind == "ours" else {"compare": ["steps", "rates", "returned"]}
    outcome = KillTest(partial(script, kind=kind), tmp_path, **compare).check(*[kill] * restarts)
    assert (outcome.steps, outcome.returned["epoch"], outcome.returned["sample"]) == (12, 4, 40)
