import pytest
from composer import optim
from torch.optim.lr_scheduler import StepLR

from composer_ft import ResumeError, ResumeWarning, SetupChangedError
from composer_ft.schedulers import WarmupStableDecayScheduler, over_fit, over_run
from tests import parts
from tests.parts import Log, crash

SCHEDULERS = [
    optim.StepScheduler("2ba"),
    optim.MultiStepScheduler(["0.3dur", "1ep"]),
    optim.ConstantScheduler(0.5, "0.5dur"),
    optim.LinearScheduler(),
    optim.ExponentialScheduler(0.5),
    optim.CosineAnnealingScheduler(),
    optim.CosineAnnealingWarmRestartsScheduler("3ba", t_mult=2),
    optim.PolynomialScheduler(2),
    optim.MultiStepWithWarmupScheduler("2ba", ["0.6dur"]),
    optim.ConstantWithWarmupScheduler("3ba"),
    optim.LinearWithWarmupScheduler("0.2dur"),
    optim.CosineAnnealingWithWarmupScheduler("1ep"),
    optim.PolynomialWithWarmupScheduler("2ba"),
    WarmupStableDecayScheduler("2ba", "0.5dur"),
    lambda state: 1 - float(state.get_elapsed_duration()),
    lambda state, ssr: ssr / (1 + int(state.timestamp.sample)),
]


def fits(folder, log, plan, **options):
    trainer = parts.trainer(folder, log, **options)
    for number, (duration, scheduler, *length) in enumerate(plan):
        trainer.fit(train_dataloader=parts.loader(*length, first=number), duration=duration, schedulers=scheduler)
    return log.rates


def in_composer(duration, scheduler):
    return fits(None, Log(), [(duration, scheduler)], kind="plain")


def with_a_restart(folder, plan, after, **options):
    lost = crash(fits, folder, after=after, plan=plan, **options)
    options.pop("total_duration", None)
    log = Log()
    fits(folder, log, plan, **options)
    assert log.steps[0] >= after - 2
    return lost.rates[: log.steps[0]] + log.rates


def test_all_of_composers_schedulers_are_covered():
    theirs = {name for name in optim.__all__ if name.endswith("Scheduler")} - {"ComposerScheduler"}
    assert len(theirs) == 13
    assert theirs <= {type(scheduler).__name__ for scheduler in SCHEDULERS}


@pytest.mark.parametrize("kind", parts.BOTH)
@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=lambda scheduler: type(scheduler).__name__)
class TestEveryScheduler:
    def test_over_fit_gives_a_later_fit_the_curve_of_a_first_one(self, folder, kind, scheduler):
        rates = with_a_restart(folder, [("3ba", None), ("2ep", over_fit(scheduler))], after=9, kind=kind)
        assert rates[3:] == in_composer("2ep", scheduler)

    def test_over_run_gives_three_fits_the_curve_of_one(self, folder, kind, scheduler):
        plan = [("1ep", over_run(scheduler)), ("3ba", over_run(scheduler)), ("16sp", None)]
        rates = with_a_restart(folder, plan, after=7, kind=kind, total_duration="12ba")
        assert rates == in_composer("12ba", scheduler)


@pytest.mark.parametrize("kind", parts.BOTH)
def test_over_fit_in_the_constructor_starts_anew_in_each_fit(folder, kind):
    rates = with_a_restart(folder, [("4ba", None)] * 2, 7, kind=kind, schedulers=over_fit(optim.LinearScheduler()))
    assert rates == in_composer("4ba", optim.LinearScheduler()) * 2


def test_over_fit_spans_just_the_rest_of_an_epoch_that_it_resumes_in():
    log = Log()
    trainer = parts.trainer(None, log)
    trainer.fit(train_dataloader=parts.loader(), duration="2ba")
    trainer.fit(duration="2ep", schedulers=over_fit(optim.LinearScheduler()))
    assert log.rates[2:] == in_composer("8ba", optim.LinearScheduler())


def test_a_run_in_epochs_has_one_curve_over_loaders_of_other_lengths():
    scheduler = over_run(optim.LinearScheduler())
    rates = fits(None, Log(), [("1ep", scheduler, 16), ("1ep", scheduler, 8)], total_duration="2ep", lr=8.0)
    assert rates == [8, 8, 7, 6, 5, 4]


@pytest.mark.parametrize("kind", parts.BOTH)
@pytest.mark.parametrize(("total", "steps"), [("7ba", 7), ("2ep", 10), ("30sp", 8), ("200tok", 8)])
def test_the_total_is_a_budget_in_any_unit(folder, kind, total, steps):
    plan = [("1ep", None), ("3ep", None), ("2ba", None)]
    with pytest.warns(ResumeWarning, match="total_duration"):
        assert len(with_a_restart(folder, plan, after=7, kind=kind, total_duration=total)) == steps
        assert fits(folder, Log(), plan, kind=kind) == []


@pytest.mark.filterwarnings("ignore::composer_ft.ResumeWarning")
@pytest.mark.parametrize(("total", "larger"), [("7ba", "17ba"), ("28sp", "68sp")])
def test_a_larger_budget_reopens_the_fit_that_it_had_cut(folder, total, larger):
    plan = [("1ep", None), ("2ep", None), ("9ba", None)]
    fits(folder, Log(), plan, total_duration=total)
    log = Log()
    fits(folder, log, plan, total_duration=larger, allow_changes=["total_duration"])
    assert log.steps == list(range(7, 17))


@pytest.mark.parametrize("kind", parts.BOTH)
def test_another_total_is_refused(folder, kind):
    fits(folder, Log(), [("2ba", None)], kind=kind, total_duration="9ba")
    with pytest.raises(SetupChangedError, match=r"saved 9ba +now 8ba"):
        parts.trainer(folder, kind=kind, total_duration="8ba")


@pytest.mark.parametrize(
    ("kind", "fix"), [("ours", "total_duration"), ("stock", "total_duration"), ("plain", "FitTracker")]
)
def test_over_run_refuses_without_a_horizon(kind, fix):
    log = Log()
    with pytest.raises(ResumeError, match=fix):
        fits(None, log, [("1ep", over_run(optim.LinearScheduler()))], kind=kind)
    assert log.steps == []


def test_only_a_composer_scheduler_can_be_wrapped():
    native = StepLR(parts.trainer(None).state.optimizers[0], 1)
    for wrong in (native, optim.LinearScheduler, over_run(optim.LinearScheduler()), 0.5):
        with pytest.raises(TypeError, match="over_fit takes"):
            over_fit(wrong)


@pytest.mark.parametrize(
    ("options", "decay"),
    [
        ({}, [0.75, 0.5, 0.25]),
        ({"alpha_f": 0.5}, [0.875, 0.75, 0.625]),
        ({"shape": "sqrt"}, [0.5, 1 - 0.5**0.5, 1 - 0.75**0.5]),
        ({"shape": "cosine"}, [(1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2]),
    ],
)
def test_warmup_stable_decay(options, decay):
    scheduler = WarmupStableDecayScheduler("2ba", "4ba", t_max="8ba", **options)
    assert fits(None, Log(), [("10ba", scheduler)], lr=1.0)[1:9] == pytest.approx([0, 0.5, 1, 1, 1, *decay])


def test_warmup_stable_decay_refuses_phases_that_overlap():
    with pytest.raises(ValueError, match="do not fit"):
        fits(None, Log(), [("10ba", WarmupStableDecayScheduler("8ba", "0.5dur"))])
