"""Configurations that are known to trip a resume. Each is killed after every save and must end on the same bits."""

from functools import partial

import pytest
import torch
from composer.algorithms import EMA, SAM, GradientClipping, LayerFreezing
from composer.callbacks import EarlyStopper, ThresholdStopper
from composer.core import Callback, Evaluator, Precision
from composer.optim import CosineAnnealingScheduler, DecoupledAdamW, LinearScheduler
from torch import nn
from torch.optim import lr_scheduler

from composer_ft.schedulers import over_fit
from composer_ft.testing import Kill, KillTest
from tests import parts


class Counter(Callback):
    def __init__(self, event):
        self.event, self.count = event, 0

    def run_event(self, event, state, logger):
        self.count += event.value == self.event

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def on(event, action):
    return type("On", (Callback,), {event: lambda self, state, logger: action(state)})()


def every_unit(trainer):
    for first, duration in [(0, "1ep"), (100, "2ba"), (200, "10sp"), (300, "60tok")]:
        trainer().fit(
            train_dataloader=parts.loader(12, first), duration=duration, schedulers=over_fit(LinearScheduler())
        )


def reset_time_and_ratio(trainer):
    data = parts.loader(12)
    trainer().fit(train_dataloader=data, duration="8ba", schedulers=LinearScheduler(), scale_schedule_ratio=0.5)
    trainer().fit(reset_time=True)
    trainer().fit(duration="6ba", schedulers=CosineAnnealingScheduler(), scale_schedule_ratio=0.8)


def constructor_has_everything(trainer):
    trainer(train_dataloader=parts.loader(12), max_duration="3ep", schedulers=LinearScheduler(), seed=7).fit()


def same_loader_goes_on(trainer):
    data = parts.loader(20, augment=True)
    trainer().fit(train_dataloader=data, duration="3ba")
    trainer().fit(duration="1ba")
    trainer().fit(train_dataloader=torch.utils.data.DataLoader(data.dataset, 4, shuffle=True), duration="2ep")


def native_schedulers(trainer):
    optimizer = trainer().state.optimizers[0]
    one_cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
    trainer().fit(
        train_dataloader=parts.loader(8), duration="5ba", schedulers=one_cycle, step_schedulers_every_batch=True
    )
    twins = [lr_scheduler.StepLR(optimizer, 1, 0.9), lr_scheduler.StepLR(optimizer, 2, 0.5)]
    trainer().fit(train_dataloader=parts.loader(8), duration="3ep", schedulers=twins)


def surgery_between_fits(trainer):
    net = trainer().state.model.module
    net[0].requires_grad_(False)
    trainer().fit(train_dataloader=parts.loader(12), duration="1ep")
    net[0].requires_grad_(True)
    net[1].requires_grad_(False)
    net[-1] = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, parts.CLASSES))
    trainer().state.optimizers[0].add_param_group({"params": net[-1].parameters(), "lr": 0.01})
    trainer().fit(train_dataloader=parts.loader(12, 100), duration="1ep")
    net[1].requires_grad_(True)
    trainer().fit(duration="3ba", optimizers=DecoupledAdamW(net.parameters(), lr=0.02))


def unused_and_unoptimized_parameters(trainer):
    net = parts.model()
    net.unused = nn.Linear(1, 1)
    some = lambda parameters, lr: torch.optim.Adam(list(parameters)[1:], lr)  # noqa: E731
    clipping = GradientClipping("norm", 0.1)
    trainer(net=net, optimizer=some, algorithms=[clipping]).fit(train_dataloader=parts.loader(), duration="6ba")


def averaged_weights(trainer):
    trainer(algorithms=[EMA(half_life="2ba")], eval_dataloader=parts.loader(4), eval_interval="3ba")
    trainer().fit(train_dataloader=parts.loader(), duration="5ba")
    trainer().fit(duration="3ba")
    return trainer().state.algorithms[0].state_dict()["ema_model"], trainer().state.eval_metric_values


def layers_freeze_within_a_fit(trainer):
    trainer(algorithms=[LayerFreezing(0.1)]).fit(train_dataloader=parts.loader(8), duration="5ep")


def batch_norm_is_paused_at_an_epochs_start(trainer):
    net = parts.model()
    net.module[1] = nn.BatchNorm1d(5)
    pause = on("epoch_start", lambda state: net.module[1].train(int(state.timestamp.epoch) != 1))
    trainer(pause, net=net).fit(train_dataloader=parts.loader(12), duration="3ep")


def hooks_act_at_fit_start(trainer):
    def shake(state):
        nn.init.normal_(state.model.module[0].weight.data)
        state.optimizers[0].state.clear()
        state.optimizers[0].param_groups[0]["lr"] /= 2

    counters = Counter("fit_start"), Counter("batch_end"), Counter("eval_end")
    trainer(on("fit_start", shake), *counters, eval_dataloader=parts.loader(4), eval_interval="2ba")
    trainer().fit(train_dataloader=parts.loader(), duration="3ba")
    trainer().fit(duration="4ba")
    assert [counter.count for counter in counters] == [2, 7, 5]


def early_stopping(trainer):
    stopper = EarlyStopper("CrossEntropy", "held_out", comp="gt", patience="3ba")
    evaluator = Evaluator(label="held_out", dataloader=parts.loader(8), eval_interval="1ba")
    trainer(stopper, eval_dataloader=evaluator).fit(train_dataloader=parts.loader(12), duration="10ep")
    assert trainer().state.timestamp.batch < 15
    trainer().fit(train_dataloader=parts.loader(12, 100), duration="3ba")
    return stopper.best


def metrics_are_read_at_an_epochs_end(trainer):
    seen = ThresholdStopper("MulticlassAccuracy", "train", threshold=2)
    trainer(seen, save_metrics=True, eval_dataloader=parts.loader(4), eval_interval="2ba")
    trainer().fit(train_dataloader=parts.loader(8), duration="3ep")
    state = trainer().state
    return state.train_metric_values, state.eval_metrics["eval"]["CrossEntropy"].compute()


def loss_scaling(trainer):
    state = trainer().state
    # Composer offers fp16 on GPUs only, but the scaler itself runs anywhere.
    state.precision, state.scaler = Precision.AMP_FP16, torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
    trainer().fit(train_dataloader=parts.loader(), duration="7ba")
    assert state.scaler.get_scale() == 16.0


def iterations(trainer):
    trainer().state._iteration_length = "2ep"  # noqa: SLF001
    trainer().fit(train_dataloader=parts.loader(8), duration="2iter")


def fit_ends_are_dropped(trainer):
    shuffler = torch.Generator().manual_seed(3)
    one, other = parts.loader(8, generator=shuffler), parts.loader(12, 100)
    halve = on("epoch_end", lambda state: state.optimizers[0].param_groups[0].update(weight_decay=0.5))
    decay = lr_scheduler.ExponentialLR(trainer(halve, keep_fit_ends=False).state.optimizers[0], 0.5)
    for data, schedulers in [(one, decay), (other, []), (one, decay)]:
        trainer().fit(train_dataloader=data, duration="2ep", schedulers=schedulers)


def sharpness_aware_steps(trainer):
    trainer(algorithms=[SAM(interval=3)]).fit(train_dataloader=parts.loader(), duration="4ba")
    trainer().fit(duration="4ba")
    return float(trainer().state.loss)


def modules_hold_numbers_and_generators(trainer):
    net = parts.model()
    net.noise = torch.Generator().manual_seed(0)
    net.module.register_forward_pre_hook(lambda _, inputs: inputs[0] + torch.rand(1, generator=net.noise))
    schedule = on("epoch_start", lambda state: setattr(net.module[3], "p", 0.2 * int(state.timestamp.epoch)))
    trainer(schedule, net=net).fit(train_dataloader=parts.loader(12), duration="3ep")


def the_last_checkpoint_is_read_between_fits(trainer):
    seen = []
    for first in (0, 100, 200):
        seen.append([path.rsplit("/")[-1] for path in trainer().saved_checkpoints[-1:]])
        trainer().fit(train_dataloader=parts.loader(12, first), duration="1ep")
    return seen


def as_script(scenario, folder, probe):
    built = []

    def trainer(*callbacks, **options):
        """The script's one trainer. The first call builds it."""
        if not built:
            built.append(parts.trainer(folder, probe, *callbacks, **options))
        return built[0]

    return scenario(trainer)


@pytest.mark.parametrize(
    "scenario",
    [
        every_unit,
        reset_time_and_ratio,
        constructor_has_everything,
        same_loader_goes_on,
        native_schedulers,
        surgery_between_fits,
        unused_and_unoptimized_parameters,
        averaged_weights,
        layers_freeze_within_a_fit,
        batch_norm_is_paused_at_an_epochs_start,
        hooks_act_at_fit_start,
        early_stopping,
        metrics_are_read_at_an_epochs_end,
        loss_scaling,
        iterations,
        fit_ends_are_dropped,
        sharpness_aware_steps,
        modules_hold_numbers_and_generators,
        the_last_checkpoint_is_read_between_fits,
    ],
)
def test_resumes_exactly_from_every_checkpoint(tmp_path, scenario):
    test = KillTest(partial(as_script, scenario), tmp_path)
    assert test.sweep(parts.after_each_save(test)) >= 3


def test_a_drawn_seed_is_kept(tmp_path):
    def script(folder, log):
        trainer = parts.trainer(folder, log, seed=None)
        drawn = torch.rand(1)
        trainer.fit(train_dataloader=parts.loader(), duration="1ep")
        return trainer.state.rank_zero_seed, drawn

    assert parts.first_difference(script(tmp_path / "one", parts.Log()), script(tmp_path / "other", parts.Log()))
    parts.assert_same(script(tmp_path / "one", parts.Log()), script(tmp_path / "one", parts.Log()))


def test_how_often_a_run_saves_never_changes_what_it_learns(tmp_path):
    ends = []
    for folder, interval in [(None, "1ep"), (tmp_path / "a", "1ba"), (tmp_path / "b", "1ep"), (tmp_path / "c", "9sp")]:
        trainer = parts.trainer(folder, save_interval=interval, algorithms=[EMA(half_life="2ba")])
        trainer.fit(train_dataloader=parts.loader(augment=True), duration="2ep")
        ends.append(parts.weights(trainer))
    parts.assert_same(ends[1:], ends[:-1])


def test_a_kill_in_an_evaluation_repeats_it_whole_and_none_runs_twice(tmp_path):
    def script(folder, probe):
        trainer = parts.trainer(
            folder, probe, save_interval="10ba", eval_dataloader=parts.loader(), eval_interval="10ba"
        )
        trainer.fit(train_dataloader=parts.loader(), duration="6ep")

    events = KillTest(script, tmp_path).check(Kill("batch_end", 21), Kill("eval_batch_end", 3)).events
    assert [event for event in events if "eval_end" in event] == [f"eval_end at batch {n}" for n in (10, 20, 30)]
