"""The configuration check sees every setting of an optimizer or a scheduler, and nothing that training moves."""

import argparse
import enum
import functools
import os
import time
from dataclasses import dataclass

import pytest
import timm.optim
import torch
import torch_optimizer
import transformers
from composer.algorithms import SAM
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, SequentialLR, StepLR

from composer_ft import SetupChangedError
from composer_ft.callbacks import FitTracker
from composer_ft.composer_adapter.fit_config.settings import optimizer_settings, scheduler_settings
from composer_ft.ledger.config_diff import compare
from tests import parts
from tests.parts import Log, crash
from tests.ranks import on_ranks

allowed = pytest.mark.filterwarnings("ignore:.*allowed changes")


class Mode(enum.Enum):
    MEAN = 1
    SUM = 2


@dataclass
class Shape:
    power: float


class Own(SGD):
    """Keeps ``setting`` in its groups and ``kept`` under another name, and counts in both places."""

    def __init__(self, parameters, lr, setting=None, kept=None):
        super().__init__(parameters, lr)
        self._hidden = kept
        self.calls = 0
        self.norms = []
        self.born = time.time()
        self.addresses = {id(parameter): 1 for parameter in self.param_groups[0]["params"]}
        self.log_file = f"/tmp/{os.urandom(4).hex()}"
        for group in self.param_groups:
            group.update(param_setting=setting, param_updates=0, steps=0, seen={"steps": 0})
            group["log_file"] = self.log_file
            group["param_ids"] = [id(parameter) for parameter in group["params"]]

    def step(self, closure=None):
        self.calls += 1
        self.norms.append(1.0)
        for group in self.param_groups:
            group["param_updates"] += 1
            group["steps"] += 1
            group["seen"]["steps"] += 1
        return super().step(closure)


class Several(SGD):
    def __init__(self, parameters, lr, kind=SGD, **settings):
        super().__init__(parameters, lr)
        self.parts = [{"inner": kind(self.param_groups[0]["params"], lr, **settings)}]


class Table(LRScheduler):
    def __init__(self, optimizer, table):
        self._values = table
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs


def script(folder, log, scheduler=lambda optimizer: None, fits=("6ba",), **options):
    trainer = parts.trainer(folder, log, **options)
    schedulers = scheduler(trainer.state.optimizers[0])
    for duration in fits:
        trainer.fit(train_dataloader=parts.loader(), duration=duration, schedulers=schedulers)
        schedulers = None
    return trainer


def with_groups(parameters, lr):
    first, *others = parameters
    return SGD([{"params": [first]}, {"params": others}], lr)


def own(name):
    return lambda value: {"optimizer": functools.partial(Own, **{name: value})}


def scheduled(build, optimizer=SGD):
    return lambda value: {"optimizer": optimizer, "scheduler": lambda optimizer: build(optimizer, value)}


def built(build):
    return lambda value: {"optimizer": lambda parameters, lr: build(parameters, lr, value)}


def shaped(step, shape):
    return 1 / (1 + step) ** shape.power


LONG = list(range(200))
OPTIMIZERS = {
    "param": (
        built(lambda p, lr, v: parts.adafactor(p, lr, relative_step=False, scale_parameter=v)),
        True,
        False,
    ),
    "dict": (own("setting"), {"a": 1}, {"a": 2}),
    "added key": (own("setting"), {"a": 1}, {"a": 1, "b": 1}),
    "dtype": (own("setting"), None, torch.bfloat16),
    "tensor": (own("setting"), torch.tensor([1.0, 2.0]), torch.tensor([1.0, 3.0])),
    "slash": (own("kept"), "1/sqrt", "1/n"),
    "enum": (own("kept"), Mode.MEAN, Mode.SUM),
    "callable": (own("kept"), torch.sign, torch.tanh),
    "object": (own("kept"), Shape(1), Shape(2)),
    "attribute": (built(lambda p, lr, v: Own(p, lr, kept=v)), 5, 3),
    "wrapped class": (built(lambda p, lr, v: timm.optim.Lookahead(v(p, lr))), Adam, torch.optim.AdamW),
    "in a list": (built(lambda p, lr, v: Several(p, lr, momentum=v)), 0.9, 0.5),
    "SAM": (lambda v: {"algorithms": [SAM()], "optimizer": functools.partial(Own, kept=v)}, "a", "b"),
}
SCHEDULERS = {
    "dict": (scheduled(Table), {"a": {"b": 1}}, {"a": {"b": 2}}),
    "set": (scheduled(Table), {"a", "b"}, {"a", "c"}),
    "long list": (scheduled(Table), LONG, [*LONG[:-1], 0]),
    "partial": (scheduled(lambda o, v: LambdaLR(o, functools.partial(shaped, shape=Shape(v)))), 1, 2),
    "transformers": (scheduled(lambda o, v: transformers.get_cosine_schedule_with_warmup(o, 1, 9, v)), 0.5, 1.5),
    "closure's dict": (scheduled(lambda o, v: LambdaLR(o, lambda step: v.get(step, 1))), {3: 0.5}, {3: 0.2}),
    "closure's string": (scheduled(lambda o, v: lambda state: 1 / len(v)), "ab", "abc"),
    "class attribute": (
        scheduled(lambda o, v: lambda state: v.floor),
        type("A", (), {"floor": 1}),
        type("A", (), {"floor": 0.5}),
    ),
    "second group": (scheduled(lambda o, v: LambdaLR(o, [lambda step: 1, lambda step: v]), with_groups), 1, 0.5),
    "one cycle": (scheduled(lambda o, v: OneCycleLR(o, 0.1, 20, pct_start=v)), 0.3, 0.5),
    "cyclic": (scheduled(lambda o, v: CyclicLR(o, 0.01, 0.1, step_size_up=v)), 2, 3),
    "nested": (scheduled(lambda o, v: SequentialLR(o, [StepLR(o, 1), Table(o, v)], [2])), {"a": 1}, {"a": 2}),
}


@allowed
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_edit_to_an_optimizer_is_refused(folder, name):
    options, saved, edited = OPTIMIZERS[name]
    crash(script, folder, after=3, **options(saved))
    with pytest.raises(SetupChangedError, match=r'allow_changes=\["optimizer"\]'):
        script(folder, Log(), **options(edited))
    assert crash(script, folder, after=1, **options(saved)).steps == [2]


@allowed
@pytest.mark.parametrize("name", SCHEDULERS)
def test_an_edit_to_a_scheduler_is_refused_until_allowed_and_then_gives_its_lrs(folder, name):
    options, saved, edited = SCHEDULERS[name]
    crash(script, folder, after=3, **options(saved))
    assert crash(script, folder, after=1, **options(saved)).steps == [2]
    with pytest.raises(SetupChangedError, match=r'allow_changes=\["scheduler"\]'):
        script(folder, Log(), **options(edited))
    resumed = script(folder, log := Log(), allow_changes=["scheduler"], **options(edited))
    straight = script(None, reference := Log(), **options(edited))
    assert log.rates == reference.rates[2:]
    assert resumed.state.optimizers[0].param_groups[-1]["lr"] == straight.state.optimizers[0].param_groups[-1]["lr"]


@allowed
@pytest.mark.parametrize("fits", [("6ba",), ("2ba", "4ba")])
@pytest.mark.parametrize(
    ("saved", "edited"),
    [(True, False), ({"a": 1}, {"b": 2}), (None, torch.bfloat16), ({"a": 1}, 3), (torch.ones(2), torch.zeros(2))],
)
def test_an_allowed_setting_takes_effect_and_the_counters_continue(folder, saved, edited, fits):
    crash(script, folder, after=3, fits=fits, **own("setting")(saved))
    crash(script, folder, after=3, fits=fits, allow_changes=["optimizer"], **own("setting")(edited))
    group = script(folder, Log(), fits=fits, **own("setting")(edited)).state.optimizers[0].param_groups[0]
    parts.assert_same(group["param_setting"], edited)
    assert (group["param_updates"], group["steps"], group["seen"]) == (6, 6, {"steps": 6})


@allowed
def test_an_allowed_lr_leaves_the_counters_in_the_groups_alone(folder):
    crash(script, folder, after=3, optimizer=Own)
    group = script(folder, Log(), optimizer=Own, lr=0.5, allow_changes=["lr"]).state.optimizers[0].param_groups[0]
    assert (group["lr"], group["steps"], group["param_updates"]) == (0.5, 6, 6)


@allowed
def test_an_attribute_that_copies_the_lr_changes_with_it(folder):
    copying = {"optimizer": lambda parameters, lr: Own(parameters, lr, kept=lr)}
    crash(script, folder, after=3, **copying)
    assert crash(script, folder, after=1, lr=0.5, allow_changes=["lr"], **copying).rates == [0.5]


@allowed
@pytest.mark.filterwarnings("ignore:.*fresh state")
def test_another_wrapped_optimizer_starts_with_a_fresh_state(folder):
    wrapping = built(lambda parameters, lr, kind: timm.optim.Lookahead(kind(parameters, lr)))
    crash(script, folder, after=3, **wrapping(torch.optim.RMSprop))
    trainer = script(folder, Log(), allow_changes=["optimizer"], **wrapping(Adam))
    assert {int(state["step"]) for state in trainer.state.optimizers[0].state_dict()["state"].values()} == {4}


def counting(optimizer):
    notes = {"calls": 0, "factor": 0.5}
    arguments = argparse.Namespace(floor=0.1, started=os.urandom(4).hex())

    def factor(step):
        notes["calls"] += 1
        return max(notes["factor"] ** step, arguments.floor)

    return LambdaLR(optimizer, factor)


@pytest.mark.parametrize("options", [{"keep_fit_ends": False}, {"keep_fit_ends": True}, {"kind": "stock"}])
def test_what_training_moves_is_no_change_in_any_fit(folder, options):
    options = {"optimizer": Own, "scheduler": counting, "fits": ("2ba", "4ba", "4ba"), **options}
    steps = [crash(script, folder, after=3, **options).steps[0] for _ in range(4)]
    assert steps == [0, 2, 4, 6]


def test_a_retry_in_the_same_process_is_no_change(folder):
    trainer = parts.trainer(folder, log := Log(crash_at=3), optimizer=Own)
    data = parts.loader()
    with pytest.raises(parts.Crash):
        trainer.fit(train_dataloader=data, duration="6ba", schedulers=counting(trainer.state.optimizers[0]))
    trainer.fit(train_dataloader=data, duration="6ba")
    assert log.steps == [0, 1, 2, 2, 3, 4, 5]


def test_a_setting_that_the_script_assigns_between_fits_is_seen(folder):
    def two_fits(log, kept):
        trainer = script(folder, log, fits=["2ba"], optimizer=Own)
        trainer.state.optimizers[0].limit = kept
        trainer.fit(duration="4ba")

    crash(two_fits, after=5, kept=1)
    with pytest.raises(SetupChangedError, match=r"fit 2(?s:.*)Own.limit \(attribute\) +saved 1 +now 2"):
        two_fits(Log(), kept=2)


def test_composers_trainer_sees_an_edit_that_its_load_overwrites(folder):
    def train(log, gamma):
        net = parts.model()
        optimizer = SGD(net.parameters(), 0.1)
        options = {"net": net, "optimizers": optimizer, "schedulers": StepLR(optimizer, 1, gamma)}
        parts.trainer(folder, log, FitTracker(), kind="stock", **options).fit(
            train_dataloader=parts.loader(), duration="6ba"
        )

    crash(train, after=3, gamma=0.5)
    with pytest.raises(SetupChangedError, match=r"gamma +saved 0.5 +now 0.2"):
        train(Log(), gamma=0.2)


@pytest.mark.parametrize("optimizer", [timm.optim.Lamb, torch_optimizer.RAdam, Own])
def test_composers_trainer_gets_back_the_statistics_in_the_groups(folder, optimizer):
    options = {"kind": "stock", "optimizer": optimizer, "fits": ("2ba", "4ba")}
    crash(script, folder, after=5, **options)
    groups = [script(place, Log(), **options).state.optimizers[0].param_groups[0] for place in (folder, None)]
    resumed, straight = ([group.get(key) for key in ("step", "buffer", "seen", "param_updates")] for group in groups)
    parts.assert_same(resumed, straight)


def changes(before, after):
    return [(change.label, change.saved, change.now) for change in compare({"x": before}, {"x": after})]


def test_wrappers_are_seen_through_at_any_depth():
    def settings(k=5, kind=Adam):
        inner = torch_optimizer.Lookahead(kind(parts.model().parameters()), k=k)
        return optimizer_settings(timm.optim.Lookahead(inner))

    assert ("Lookahead._base_optimizer.k", "5", "3") in changes(settings(), settings(k=3))
    assert ("wrapped optimizers", "Lookahead, Adam", "Lookahead, SGD") in changes(settings(), settings(kind=SGD))


def test_zeros_class_is_a_setting_and_its_number_of_ranks_is_not():
    def settings():
        optimizers = (ZeroRedundancyOptimizer(parts.model().parameters(), kind, lr=0.1) for kind in (Adam, SGD))
        return [optimizer_settings(optimizer) for optimizer in optimizers]

    (adam, sgd), on_three = on_ranks(2, settings)[0], on_ranks(3, settings)[0]
    assert changes(adam, on_three[0]) == []
    assert ("wrapped optimizers", "Adam", "SGD") in changes(adam, sgd)


def test_an_attribute_computed_from_the_ranks_changes_with_them():
    saved = {"world_size": {"world size": 2}, "optimizer": {"Own.share (attribute)": "3", "Own.k": "1"}}
    now = {"world_size": {"world size": 3}, "optimizer": {"Own.share (attribute)": "2", "Own.k": "2"}}
    assert [change.key for change in compare(saved, now)] == ["world_size", "world_size", "optimizer"]


def test_the_order_of_a_set_or_a_dict_is_no_change():
    optimizer = SGD(parts.model().parameters(), 0.1)
    one = set(range(0, 24, 8))
    other = set(range(16, -8, -8))
    assert list(one) != list(other)
    first = scheduler_settings(Table(optimizer, [one, {"a": 1, "b": 2}]))
    assert first == scheduler_settings(Table(optimizer, [other, {"b": 2, "a": 1}]))


def test_a_value_that_cannot_be_read_hides_no_other():
    class Unreadable(dict):
        def items(self):
            raise RuntimeError

    loop = []
    loop.append(loop)
    optimizer = Own(parts.model().parameters(), 0.1, setting=7, kept=Unreadable())
    optimizer.loop = loop
    assert optimizer_settings(optimizer)["param_setting"] == "7"
