"""A drill passes a sound job, and names the cause in one with a planted fault."""

import itertools
import os
import shutil
import time

import composer
import numpy as np
import pytest
import torch
from composer.algorithms import EMA, MixUp
from composer.callbacks import SpeedMonitor
from composer.core import Algorithm, Callback, Event
from composer.models import ComposerClassifier
from composer.optim import CosineAnnealingScheduler
from torch import nn
from torch.utils.data import DataLoader

from composer_ft.schedulers import over_fit
from composer_ft.testing import drill
from composer_ft.testing.drilling.failure import CannotBeDrilled, NotDeterministic, ResumesWrongly
from tests import parts


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*callbacks, loader=None, folder="run", schedulers=None, **options):
    trainer = parts.trainer(folder, *callbacks, **options)
    trainer.fit(train_dataloader=loader or parts.loader(400), duration="100ep", schedulers=schedulers)


def with_layer(layer):
    torch.manual_seed(0)
    return ComposerClassifier(nn.Sequential(nn.Linear(parts.FEATURES, parts.CLASSES), layer), parts.CLASSES)


class Harmless(Callback):
    """A timer, a cache, scratch values and a count that is saved."""

    def __init__(self):
        self.began, self.seconds, self.table, self.count = time.time(), [], None, 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def batch_end(self, state, logger):
        self.seconds.append(time.time() - self.began)
        self.table = torch.arange(3) if self.table is None else self.table
        self.count += 1

    def eval_start(self, state, logger):
        self.outputs = []

    def eval_batch_end(self, state, logger):
        self.outputs.append(state.outputs)


class Patience(Callback):
    """It would act long after the drill's last step."""

    waited = 0

    def batch_end(self, state, logger):
        self.waited += 1
        if self.waited == 1000:
            state.stop_training()


class Tally(SpeedMonitor):
    """Its count lies beside a timer, in a subclass of a monitor."""

    def __init__(self):
        super().__init__()
        self.notes = {"steps": 0, "began": time.time()}

    def batch_end(self, state, logger):
        super().batch_end(state, logger)
        self.notes["steps"] += 1


class Best(Callback):
    def __init__(self):
        self.best = 0

    def batch_end(self, state, logger):
        self.best = max(self.best, int(state.timestamp.batch))


class Ramp(Algorithm):
    def __init__(self):
        self.scale = 1.0

    def match(self, event, state):
        return event is Event.AFTER_LOSS

    def apply(self, event, state, logger):
        self.scale *= 0.9
        state.loss *= self.scale


class Warms(nn.Module):
    def __init__(self):
        super().__init__()
        self._calls = itertools.count(1)

    def forward(self, inputs):
        return inputs * next(self._calls)


class Drifting(parts.Numbered):
    def __getitem__(self, index):
        self.reads = getattr(self, "reads", 0) + 1
        features, label = super().__getitem__(index)
        return features + self.reads, label


class Unseeded(parts.Numbered):
    def __getitem__(self, index):
        return super().__getitem__(np.random.default_rng().integers(len(self)))


def warms_its_moments(parameters, lr):
    optimizer, calls = torch.optim.AdamW(parameters, lr), itertools.count(1)

    def add_to_a_moment(*_):
        next(iter(optimizer.state.values()))["exp_avg_sq"] += next(calls)

    optimizer.register_step_post_hook(add_to_a_moment)
    return optimizer


def draws_once():
    calls = itertools.count()

    class DrawsOnce(Callback):
        def batch_start(self, state, logger):
            if not next(calls):
                torch.rand(1)

    return DrawsOnce()


def counts_for_the_rate():
    calls = itertools.count(1)

    class Decay(Callback):
        def before_dataloader(self, state, logger):
            state.optimizers[0].param_groups[0]["lr"] = 1 / next(calls)

    return Decay()


def clears_its_folder():
    shutil.rmtree("run", ignore_errors=True)
    train()


def unseeded_model():
    train(net=ComposerClassifier(nn.Linear(parts.FEATURES, parts.CLASSES), parts.CLASSES))


def composers_trainer():
    composer.Trainer(model=parts.model(), train_dataloader=parts.loader(), max_duration="1ep").fit()


def test_a_sound_job_passes_and_leaves_nothing(tmp_path):
    def job():
        algorithms = [EMA(half_life="2ba"), MixUp(interpolate_loss=True)]
        options = {"algorithms": algorithms, "eval_dataloader": parts.loader(4000), "eval_interval": "1000ba"}
        trainer = parts.trainer("run", Harmless(), SpeedMonitor(), net=parts.model(norm=nn.BatchNorm1d), **options)
        for first, duration in ((0, "100ep"), (400, "5000ba")):
            loader, cosine = parts.loader(400, first, augment=True), over_fit(CosineAnnealingScheduler())
            trainer.fit(train_dataloader=loader, duration=duration, schedulers=cosine)

    assert drill(job, scratch=tmp_path).startswith("Passed: after 10 restarts, 12 steps in 2 fits")
    assert not list(tmp_path.iterdir())


WRONG = {
    "callback": (lambda: train(Patience()), r"step 2 of fit 1, the callback state Patience.waited was not restored"),
    "best so far": (lambda: train(Best()), "Best.best was not restored: 0 instead of 1"),
    "algorithm": (lambda: train(algorithms=Ramp()), r"Ramp.scale was not restored: 1.0 instead of 0.9.\nIts effect"),
    "module": (lambda: train(net=with_layer(Warms())), "module state Warms._calls"),
    "data": (lambda: train(loader=DataLoader(Drifting(), 4)), "In step 2 of fit 1, the data differs"),
    "rng": (lambda: train(draws_once()), r"In step 2 of fit 1, the RNG differs \(torch\)"),
    "rate": (lambda: train(counts_for_the_rate()), r"step 2 of fit 1, the learning rate differs .*1.0 instead of 0.5"),
    "optimizer": (lambda: train(optimizer=warms_its_moments), "step 2 of fit 1, the optimizer's state differs"),
    "new folder": (lambda: train(folder=f"run-{os.getpid()}"), "Keep save_folder the same"),
    "cleared folder": (clears_its_folder, "began again before step 1 .*\n.*Do not clear"),
    "composers trainer": (composers_trainer, "from composer_ft import Trainer"),
    "no folder": (lambda: train(folder=None), "has no save_folder"),
    "no autoresume": (lambda: train(autoresume=False), "has no autoresume"),
}
NOT_DETERMINISTIC = {
    "model": (unseeded_model, r"before step 1 of fit 1, the weights differ(.|\n)*before building the model"),
    "data": (lambda: train(loader=DataLoader(Unseeded(400), 4)), "in step 1 of fit 1, the data differs"),
}
UNDRILLABLE = {
    "error": (lambda: 1 / 0, r"Without any kill, it failed with exit code 1(.|\n)*ZeroDivisionError"),
    "no fit": (lambda: parts.trainer("run"), r"never calls fit\(\)"),
}
FAULTS = {ResumesWrongly: WRONG, NotDeterministic: NOT_DETERMINISTIC, CannotBeDrilled: UNDRILLABLE}
EXIT_CODES = {ResumesWrongly: 1, NotDeterministic: 3, CannotBeDrilled: 4}


@pytest.mark.parametrize(
    ("kind", "job", "finding"),
    [
        pytest.param(kind, *case, id=f"{kind.__name__}-{name}")
        for kind, cases in FAULTS.items()
        for name, case in cases.items()
    ],
)
def test_a_fault_is_named_and_its_runs_are_kept(tmp_path, kind, job, finding):
    with pytest.raises(kind, match=finding) as caught:
        drill(job, steps=3, scratch=tmp_path)
    assert EXIT_CODES[kind] == caught.value.EXIT_CODE
    (kept,) = tmp_path.iterdir()
    assert str(kept) in str(caught.value) and (kept / "straight/launch-1.log").exists()


def test_a_fault_of_one_rank_is_found_past_what_is_ignored(tmp_path):
    def job():
        rank = int(os.environ["RANK"])
        dataset = (Drifting if rank else parts.Numbered)(40)
        sampler = torch.utils.data.DistributedSampler(dataset, 2, rank)
        train(Best(), loader=DataLoader(dataset, 4, sampler=sampler))

    with pytest.raises(AssertionError, match="On rank 1: In step 2 of fit 1, the data differs"):
        drill(job, steps=3, nproc=2, ignore=["Best"], scratch=tmp_path)


def test_neither_a_timer_nor_a_built_in_base_hides_a_forgotten_count(tmp_path):
    with pytest.raises(AssertionError, match=r"Tally\.notes\.steps was not restored"):
        drill(lambda: train(Tally()), scratch=tmp_path, steps=3)


def test_a_rank_may_have_ended_before_the_last_kill(tmp_path):
    def job():
        trainer = parts.trainer("run")
        dataset = parts.Numbered(400)
        loader = DataLoader(dataset, 4, sampler=composer.utils.dist.get_sampler(dataset))
        if os.environ["RANK"] == "0":
            # The drill asks this between the fit's end and its last snapshot.
            type(trainer).replaying = property(lambda self: self.state.timestamp.batch >= 3 and bool(time.sleep(0.5)))
        trainer.fit(train_dataloader=loader, duration="100ep")

    assert drill(job, steps=3, nproc=2, scratch=tmp_path).startswith("Passed")
