"""With rank_invariant=True, each script ends on the same bits on any number of ranks, or is told why not."""

import functools
import random
import tempfile

import numpy as np
import pytest
import torch
from composer.algorithms import EMA, SAM, ColOut, GyroDropout, MixUp, SelectiveBackprop
from composer.callbacks import EarlyStopper
from composer.core import Callback, DataSpec, Evaluator
from composer.models import ComposerClassifier
from composer.utils import dist
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import (
    CatMetric,
    MeanSquaredError,
    Metric,
    NormalizedRootMeanSquaredError,
    PearsonCorrCoef,
    SpearmanCorrCoef,
)
from torchmetrics.wrappers import Running

from composer_ft import ResumeWarning
from composer_ft.algorithms import Freeze, SpikeGuard
from composer_ft.data import Mixture, ResumableLoader
from tests import language, parts
from tests.parts import warned
from tests.ranks import on_ranks

SCRIPTS = {}
IN_A_GLOBAL = random.Random(1)


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def fit(net=None, loader=None, *callbacks, duration="5ba", folder=None, **options):
    trainer = language.trainer(folder, *callbacks, net=net, **options)
    trainer.fit(train_dataloader=loader or language.loader(), duration=duration)
    return language.ending(trainer)


def points(length=34, size=14):
    return ResumableLoader(parts.Numbered(length, augment=True), size, shuffle=True)


class Pictures(parts.Numbered):
    def __getitem__(self, index):
        return torch.rand(2, 6, 6), index % parts.CLASSES


def picture_net():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, parts.CLASSES)
    return ComposerClassifier(nn.Sequential(*layers), num_classes=parts.CLASSES)


@script
def transformer(folder):
    return language.train(folder)


@script
def bf16(folder):
    return fit(language.Transformer().bfloat16())


@script
def tokens(folder):
    def count(batch):
        return {"total": batch["labels"].numel(), "loss_generating": int((batch["labels"] >= 0).sum())}

    data = DataSpec(language.loader(num_workers=1), get_num_tokens_in_batch=count)
    return fit(None, data, duration="400tok", accumulate_train_batch_on_tokens=True)


@script
def mixture_and_several_fits(folder):
    trainer = language.trainer(folder, algorithms=[EMA(half_life="2ba")])
    mixture = Mixture({"a": language.Texts(9), "b": language.Texts(30, ragged=False)}, {"a": 1, "b": 2})
    trainer.fit(train_dataloader=ResumableLoader(mixture, 10, collate_fn=language.padded), duration="3ba")
    trainer.fit(train_dataloader=language.loader(), duration="2ba", device_train_microbatch_size=5, reset_time=True)
    return language.ending(trainer)


@script
def a_new_head(folder):
    trainer = language.trainer(None)
    trainer.fit(train_dataloader=language.loader(), duration="1ba")
    net = trainer.state.model
    net.head = nn.Linear(language.WIDTH, language.WORDS)
    trainer.fit(duration="2ba", optimizers=torch.optim.SGD(net.parameters(), 0.1, 0.9))
    return language.ending(trainer)


class Routed(language.Transformer):
    """One expert serves only some microbatches, one none, and one layer trains outside the optimizer."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(language.WORDS, language.WORDS) for _ in range(3))

    def forward(self, batch):
        return self.experts[int(batch["input_ids"][0, 0] % 7 == 0)](super().forward(batch))


@script
def unused_and_frozen(folder):
    def without_the_first(parameters, lr):
        return torch.optim.AdamW(list(parameters)[1:], lr)

    ending = fit(Routed(), algorithms=[Freeze({"block.linear1.*": "2ba"})], optimizer=without_the_first)
    assert not ending[1]["AdamW"]["state"]["experts.2.weight"]
    return ending


@script
def sparse_gradients(folder):
    net = language.Transformer().requires_grad_(False)
    net.words = nn.Embedding(language.WORDS, language.WIDTH, sparse=True)
    trainer = parts.trainer(
        None,
        net=net,
        optimizer=lambda _, lr: torch.optim.SparseAdam(net.words.parameters(), lr),
        rank_invariant=True,
        device_train_microbatch_size=2,
    )
    trainer.fit(train_dataloader=language.loader(), duration="2ba")
    return language.ending(trainer)


@script
def batch_norm_and_channels_last(folder):
    net = picture_net().to(memory_format=torch.channels_last)
    ending = fit(net, ResumableLoader(Pictures(34), 14), algorithms=[MixUp()])
    assert ending[0]["module.1.num_batches_tracked"] == 5
    return ending


@script
def algorithms_on_the_whole_batch(folder):
    algorithms = [ColOut(), SelectiveBackprop(start=0, end=1, keep=0.6, interrupt=0)]
    return fit(picture_net(), ResumableLoader(Pictures(28), 14), algorithms=algorithms, duration="3ba")


class Shuffles(Callback):
    def after_dataloader(self, state, logger):
        state.batch[0].add_(state.batch[0].mean(0) * torch.randn_like(state.batch[0]))


@script
def hooks_on_the_whole_batch(folder):
    def centred(batch):
        return batch[0] - batch[0].mean(0), batch[1]

    return fit(parts.model(), points(), Shuffles()), fit(parts.model(), DataSpec(points(), batch_transforms=centred))


class FollowsTheLoss(Callback):
    def batch_end(self, state, logger):
        seen = state.loss.item() + state.total_loss_dict["loss/train/total"] + torch.rand(()).item()
        state.optimizers[0].param_groups[0]["lr"] = seen / 1000


@script
def steered_by_the_loss(folder):
    return fit(None, None, FollowsTheLoss()), fit(algorithms=[SAM()], duration="2ba")


@script
def guarded(folder):
    guard = SpikeGuard(patience=2, rewind_interval=2)
    ending = fit(None, None, parts.Spoils({2, 5, 6}), algorithms=[guard], duration="8ba", folder=folder)
    decisions = guard.state_dict() | {"repr": None}
    assert "rewind" in str(decisions)
    return ending, decisions


class ManyScores(language.Transformer):
    def get_metrics(self, is_train=False):
        return super().get_metrics() | ({} if is_train else {"all": CatMetric(), "pearson": PearsonCorrCoef()})

    def update_metric(self, batch, outputs, metric):
        if isinstance(metric, PearsonCorrCoef):
            return metric.update(outputs[..., 0].flatten(), batch["input_ids"].flatten().float())
        return super().update_metric(batch, outputs + torch.rand(outputs.shape), metric)


@script
def steered_by_scores(folder):
    held_out = Evaluator(label="held_out", dataloader=language.loader(language.Texts(19), 8))
    stopper = EarlyStopper("loss", "held_out", min_delta=10, patience="2ba")
    trainer = language.trainer(folder, stopper, net=ManyScores(), eval_dataloader=held_out, eval_interval="1ba")
    trainer.fit(train_dataloader=language.loader(), duration="9ba")
    assert trainer.state.timestamp.batch < 9
    trainer.eval()
    assert (len(trainer.state.eval_metric_values["all"]), trainer.state.eval_timestamp.sample) == (10, 19)
    return language.ending(trainer)


@script
def a_short_last_batch_of_scores(folder):
    """Composer takes the last ranks' last samples for padding."""
    data = DataSpec(language.loader(language.Texts(9, ragged=False), 8), batch_transforms=dict)
    loaders = [Evaluator(label="edited", dataloader=data)]
    loaders.append(Evaluator(label="plain", dataloader=language.loader(language.Texts(10), 8)))
    return fit(ManyScores(), duration="1ba", eval_dataloader=loaders, device_train_microbatch_size=1)


class Jittered(parts.Numbered):
    """Two of its generators have to stay in step, and one has no seed."""

    def __init__(self):
        super().__init__(34)
        self.twins = [np.random.default_rng(1), np.random.default_rng(1)]
        self.others = [random.Random(), np.random.default_rng(2), np.random.RandomState(1)]

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        (noise,) = {generator.random() for generator in self.twins}
        return inputs + noise + sum(generator.random() for generator in self.others), target


class Late(parts.Numbered):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(1)
        inputs, target = super().__getitem__(index)
        return inputs + self.generator.random(), target


class NoisyCollate:
    generator = None

    def __call__(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        inputs, targets = torch.utils.data.default_collate(samples)
        return inputs + torch.rand(inputs.shape, generator=self.generator), targets


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, inputs):
        return inputs + torch.rand(inputs.shape, generator=self.generator) * IN_A_GLOBAL.random()


class Scales(Callback):
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def before_forward(self, state, logger):
        state.batch[0].mul_(self.generator.uniform(0.5, 1.5))

    def state_dict(self):
        return self.generator.bit_generator.state


@script
def generators_of_their_own(folder):
    net = ending_in(Noise())
    torch.nn.utils.weight_norm(net.module[0])
    mixture = Mixture({"a": Jittered(), "b": Late(9)}, {"a": 9, "b": 1})
    loader = ResumableLoader(mixture, 14, collate_fn=NoisyCollate(), num_workers=int(dist.get_world_size() == 1))
    held_out = ResumableLoader(Jittered(), 14, collate_fn=NoisyCollate())
    return fit(net, loader, Scales(), eval_dataloader=held_out, eval_interval="2ba", folder=folder)


@functools.cache
def results_on(ranks):
    """All scripts in one launch, as a launch takes longer than a script."""
    with tempfile.TemporaryDirectory() as runs:
        return on_ranks(ranks, lambda: {name: warned(SCRIPTS[name], f"{runs}/{name}") for name in SCRIPTS}, 240)


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)])
def test_every_script_ends_on_the_bits_of_one_rank(ranks):
    (alone,) = results_on(1)
    assert {name: told for name, (_, told) in alone.items() if told} == {}
    for of_rank in results_on(ranks):
        assert {name: told for name, (_, told) in of_rank.items() if told} == {}
        assert [found for name in SCRIPTS if (found := parts.first_difference(alone[name], of_rank[name], name))] == []


@pytest.mark.quick
def test_a_transformer_ends_on_equal_bits_on_one_to_four_ranks():
    endings = [ending for ranks in (1, 2, 3, 4) for ending in on_ranks(ranks, lambda: language.train(None))]
    for ending in endings[1:]:
        parts.assert_same(endings[0], ending)


def test_it_trains_what_composer_trains_within_rounding():
    def train(**options):
        net = parts.model()
        net.module[2] = net.module[3] = nn.Identity()
        trainer = parts.trainer(None, net=net, optimizer=torch.optim.SGD, device_train_microbatch_size=3, **options)
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(34), 14), duration="2ep")
        return language.ending(trainer)

    (usual,) = on_ranks(1, train)
    invariant = on_ranks(2, lambda: train(rank_invariant=True))[0]
    for place in (0, 2, 3, 4):
        torch.testing.assert_close(invariant[place], usual[place])


class ForOneProcess(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0))

    def update(self, predictions, targets):
        self.total = self.total / 2 + (predictions - targets).sum()

    def compute(self):
        return self.total


class Regresses(ComposerClassifier):
    def get_metrics(self, is_train=False):
        metrics = ForOneProcess(), NormalizedRootMeanSquaredError(), Running(MeanSquaredError(), 2), SpearmanCorrCoef()
        return {type(metric).__name__: metric for metric in metrics}

    def update_metric(self, batch, outputs, metric):
        (metric if len(outputs) % 2 else metric.update)(outputs[:, 0], batch[0][:, 0])


def test_metrics_of_any_kind_give_the_scores_of_a_single_process():
    def scores(**options):
        net = Regresses(parts.model().module, num_classes=parts.CLASSES)
        trainer = parts.trainer(None, net=net, device_train_microbatch_size=4, **options)
        data = ResumableLoader(parts.Numbered(21), 12)
        trainer.eval(Evaluator(label="held_out", dataloader=data, device_eval_microbatch_size=4))
        found = dict(trainer.state.eval_metric_values)
        trainer.fit(train_dataloader=data, duration="1ba")
        assert trainer.state.train_metric_values.keys() == found.keys()
        return found

    parts.assert_same(on_ranks(3, lambda: scores(rank_invariant=True)), on_ranks(1, scores) * 3)


def test_microbatches_and_steps_draw_other_numbers():
    drawn = []

    class Draws(Callback):
        def before_forward(self, state, logger):
            drawn.append(torch.rand(()).item())

    fit(None, None, Draws(), duration="2ba")
    assert len(set(drawn)) == 14
    assert drawn[8] == 0.07486468553543091  # A begun run has to go on with the numbers that it would have drawn.


class EditsLate(Callback):
    def batch_start(self, state, logger):
        state.batch[0].numpy()[:] *= 2


class EditsAfterTheSplit(Callback):
    def before_train_batch(self, state, logger):
        if dist.get_global_rank():
            state.batch[0].mul_(2)


class Centres(nn.Module):
    """It begins only in the third step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("mean", torch.tensor(0.0), persistent=False)

    def forward(self, inputs):
        self.steps += 1
        if self.steps == 3:
            self.mean += inputs.detach().mean()
        return inputs - self.mean


def ending_in(layer):
    net = parts.model()
    net.module.append(layer)
    return net


class Counts(Callback):
    passes = 0

    def after_backward(self, state, logger):
        self.passes += 1

    def state_dict(self):
        return {"passes": self.passes}


class Warms(language.Transformer):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return super().forward(batch) * min(self.calls / 20, 1)


class Gathers(language.Transformer):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) / sum(dist.all_gather(outputs.detach().std()))


def usual_loader():
    data = parts.Numbered(16)
    return DataLoader(data, 4, sampler=dist.get_sampler(data))


CAUSES = {
    "its loader splits the batches": lambda: fit(parts.model(), usual_loader()),
    "the scores of eval": lambda: fit(parts.model(), points(), eval_dataloader=usual_loader()),
    "FSDP": lambda: fit(parts.model(), points(), **parts.fsdp2()),
    "a hook changes the batch": lambda: fit(parts.model(), points(), EditsLate()),
    "too late": lambda: fit(parts.model(), points(), EditsAfterTheSplit()),
    "Centres.mean": lambda: fit(ending_in(Centres()), points()),
    "lazy layers": lambda: fit(ending_in(nn.LazyLinear(parts.CLASSES)), points()),
    "GyroDropout": lambda: fit(
        parts.model(), points(28), algorithms=[GyroDropout(0.5, 2, 2)], max_duration="3ep", duration=None
    ),
    "the state of Counts": lambda: fit(None, None, Counts()),
    "Warms.calls": lambda: fit(Warms()),
    "uses a collective": lambda: fit(Gathers()),
}


def test_what_cannot_be_invariant_trains_and_is_named_once():
    first, second = on_ranks(2, lambda: {cause: warned(train) for cause, train in CAUSES.items()})
    for cause, (ending, told) in first.items():
        assert [cause in message for message in told] == [True], told
        if cause != "FSDP":
            parts.assert_same(ending[0], second[cause][0][0])


@pytest.mark.parametrize("size", [None, "auto", 0.5])
def test_it_needs_a_microbatch_size(size):
    with pytest.raises(ValueError, match="needs a whole number as device_train_microbatch_size"):
        fit(device_train_microbatch_size=size)


def test_switching_it_on_in_a_begun_run_warns(folder):
    parts.crash(lambda log: fit(parts.model(), points(), log, folder=folder, rank_invariant=False), after=3)
    with pytest.warns(ResumeWarning, match="rank_invariant +saved False +now True"):
        fit(parts.model(), points(), parts.Log(), folder=folder)
