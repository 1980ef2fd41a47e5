"""Our algorithms, and Composer's on our clocks, from Python."""

import pytest
import torch
from composer.algorithms import EMA, SWA, GradientClipping
from composer.core import Callback

from composer_ft import SetupChangedError
from composer_ft.algorithms import Freeze, ResetOptimizer, SkipBatches
from composer_ft.data import ResumableLoader
from composer_ft.schedulers import over_fit, over_run
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.ranks import on_ranks


class Watch(Callback):
    """Notes ``look(state)`` after each step."""

    def __init__(self, look):
        self.look, self.seen = look, []

    def batch_end(self, state, logger):
        self.seen.append(self.look(state))


def train(algorithms, *callbacks, folder=None, durations=("4ba", "4ba"), **options):
    trainer = parts.trainer(folder, *callbacks, algorithms=algorithms, total_duration="8ba", **options)
    for number, duration in enumerate(durations):
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(16, 100 * number), 4), duration=duration)
    return trainer


def layers_with_gradients(state):
    return "".join(
        name.split(".")[-2]
        for name, item in state.model.named_parameters()
        if "weight" in name and item.grad is not None
    )


@pytest.mark.parametrize("duration", ["4ba", "1ep", "16sp"])
@pytest.mark.parametrize(
    ("clock", "expected"),
    [(over_fit, ["4", "14", "14", "014"] * 2), (over_run, ["4", "4", "14", "14", "14", "14", "014", "014"])],
)
def test_layers_thaw_in_turn(clock, expected, duration):
    watch = Watch(layers_with_gradients)
    trainer = train(
        clock(Freeze({"*.4.*": "0ba", "*.1.*": "0.25dur", "*": "0.75dur"})), watch, durations=[duration] * 2
    )
    assert watch.seen == expected
    assert all(item.requires_grad for item in trainer.state.model.parameters())


def test_a_parameter_thaws_only_once_no_freeze_wants_it():
    watch = Watch(layers_with_gradients)
    train([Freeze({"*.0.*": "1ba", "*.1.*": "1ba"}), Freeze({"*.0.*": "2ba"})], watch, durations=["3ba"])
    assert watch.seen == ["4", "14", "014"]


@pytest.mark.parametrize(("now", "layers"), [([], "014"), ([Freeze("*.1.*")], "04")])
def test_what_a_removed_freeze_had_frozen_trains_again(folder, now, layers):
    with pytest.raises(parts.Crash):
        train([Freeze("*.0.*"), Freeze("*.1.*")], parts.Log(crash_at=3), folder=folder)
    with pytest.warns(UserWarning, match="allowed changes"):
        train(now, watch := Watch(layers_with_gradients), folder=folder, allow_changes=["algorithms"])
    assert watch.seen == [layers] * 6


def test_what_the_model_freezes_stays_frozen_and_what_we_freeze_is_bitwise_unchanged():
    net = parts.model()
    net.module[1].requires_grad_(False)
    before = {name: item.clone() for name, item in net.state_dict().items()}
    after = parts.weights(train(Freeze({"*.1.*": "1ba", "*.0.*": None}), net=net))
    assert [name for name in before if not torch.equal(before[name], after[name])] == [
        "module.4.weight",
        "module.4.bias",
    ]


@pytest.mark.parametrize(
    ("pattern", "cause"), [("*.wieght", r"Did you mean '\*.weight"), ("*", "no parameter to train")]
)
def test_a_pattern_that_cannot_be_meant_is_refused(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        train(Freeze(pattern))


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (ResetOptimizer, [1, 2, 3, 4, 1, 2, 3, 4]),
        (lambda: ResetOptimizer(at=["1ba", "6ba"]), [1, 1, 2, 3, 4, 5, 1, 2]),
        (lambda: over_fit(ResetOptimizer(at="0.5dur")), [1, 2, 1, 2, 3, 4, 1, 2]),
    ],
)
def test_the_optimizer_starts_afresh(make, steps, optimizer):
    watch = Watch(lambda state: int(next(iter(state.optimizers[0].state.values()))["step"]))
    train(make(), watch, optimizer=optimizer)
    assert watch.seen == steps


def test_skipped_batches_change_nothing_but_the_clock():
    def everything(state):
        moments = [item["exp_avg"].clone() for item in state.optimizers[0].state.values()]
        return [item.clone() for item in state.model.state_dict().values()], moments

    watch, log, plain = Watch(everything), parts.Log(), parts.Log()
    algorithms = [GradientClipping("value", 0.1), SkipBatches("2ba", "5ba")]
    train(algorithms, watch, log, net=parts.model(norm=torch.nn.BatchNorm1d))
    train([], plain)
    unchanged = [parts.first_difference(watch.seen[n - 1], watch.seen[n]) is None for n in range(1, 8)]
    assert (unchanged, log.batches) == ([False, True, True, True, False, False, False], plain.batches)


@pytest.mark.parametrize("arguments", [("5ba", "2ba"), ("1ep", "9ba"), ("10m", "20m"), ("0.5dur", "2dur"), ("soon", 4)])
def test_a_stretch_that_cannot_be_is_refused(arguments):
    with pytest.raises(ValueError, match=r"start|end"):
        SkipBatches(*arguments)


@pytest.mark.filterwarnings("ignore:SWA has known issues")
@pytest.mark.parametrize(("clock", "started_at"), [(over_fit, 2), (over_run, 4)])
def test_half_the_duration_means_one_thing_to_composers_algorithms(clock, started_at):
    ema, swa = clock(EMA("2ba", ema_start="0.5dur")), clock(SWA("0.5dur", "0.99dur", "1ba"))
    watch = Watch(lambda state: (ema.ema_started, swa.swa_started))
    train([ema, swa], watch)
    assert watch.seen == [(step >= started_at,) * 2 for step in range(1, 9)]


def test_another_clock_or_pattern_is_a_change(folder):
    train(over_fit(Freeze("*.0.*")), folder=folder)
    for other in (over_run(Freeze("*.0.*")), over_fit(Freeze("*.1.*"))):
        with pytest.raises(SetupChangedError, match="algorithms"):
            train(other, folder=folder)


def all_of_them():
    freeze = over_fit(Freeze({"*.1.*": "0.5dur", "*.0.*": "0.75dur"}))
    return [freeze, over_run(ResetOptimizer("0.6dur")), SkipBatches(5, 6), over_run(EMA("2ba", ema_start="0.4dur"))]


def test_they_resume_exactly_from_every_step(tmp_path):
    def script(folder, probe):
        trainer = train(all_of_them(), probe, folder=folder, save_interval="1ba")
        return {type(item).__name__: {**item.state_dict(), "repr": None} for item in trainer.state.algorithms}

    KillTest(script, tmp_path).check(*[Kill("batch_end", 2)] * 7)


@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_learn_what_one_does(sharded):
    def script():
        net = parts.model()
        del net.module[2:4]  # Their random numbers belong to a rank.
        return parts.weights(
            train(all_of_them()[:3], net=net, lr=0.01, **(parts.fsdp2() if sharded else {})), whole=True
        )

    torch.testing.assert_close(on_ranks(2, script)[1], on_ranks(1, script)[0])  # The ranks add in another order.
