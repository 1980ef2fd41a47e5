"""What a restart refuses, warns of, and accepts."""

import pytest
import torch
from composer.algorithms import GradientClipping
from composer.optim import CosineAnnealingScheduler, DecoupledAdamW, LinearScheduler
from torch.optim.lr_scheduler import StepLR

from composer_ft import ResumeWarning, SetupChangedError
from composer_ft.schedulers import over_fit, over_run
from tests import parts
from tests.parts import Log, crash

allowed = pytest.mark.filterwarnings("ignore:.*allowed changes")


def script(folder, log, data=None, duration="2ep", scheduler=None, name=None, freeze=False, **options):
    trainer = parts.trainer(folder, log, **options)
    trainer.state.model.module[0].requires_grad_(not freeze)
    trainer.fit(train_dataloader=data or parts.loader(), duration=duration, schedulers=scheduler, name=name)
    return trainer


def rates_of(folder, **options):
    log = Log()
    script(folder, log, **options)
    return log.rates


CHANGES = [
    ("duration", {"duration": "3ep"}),
    ("seed", {"seed": 2}),
    ("lr", {"lr": 0.01}),
    ("optimizer", {"optimizer": lambda parameters, lr: torch.optim.AdamW(parameters, lr, betas=(0.5, 0.9))}),
    ("optimizer", {"optimizer": torch.optim.RMSprop}),
    ("scheduler", {"scheduler": LinearScheduler()}),
    ("batch_size", {"data": parts.loader(batch_size=2)}),
    ("data", {"data": parts.loader(24)}),
    ("data", {"data": parts.loader(first=100)}),
    ("data", {"data": parts.loader(shuffle=False)}),
    ("name", {"name": "other"}),
    ("trainable", {"freeze": True}),
    ("algorithms", {"algorithms": [GradientClipping("norm", 1.0)]}),
    ("total_duration", {"total_duration": "9ba"}),
]


@pytest.mark.parametrize(("key", "change"), CHANGES)
@pytest.mark.filterwarnings("ignore::composer_ft.ResumeWarning")
@pytest.mark.quick
def test_a_change_is_refused_before_any_update_then_accepted_and_remembered(folder, key, change):
    crash(script, folder, after=3)
    files, log = parts.files_in(folder), Log()
    with pytest.raises(SetupChangedError, match=rf'(?s)saved .* now .*allow_changes=\["{key}"\]'):
        script(folder, log, **change)
    assert (log.steps, parts.files_in(folder)) == ([], files)

    accepted = crash(script, folder, after=1, allow_changes=[key], **change)
    script(folder, log, **change)
    assert (log.steps[0], log.batches[0], log.rates[0]) == (2, accepted.batches[0], accepted.rates[0])


def test_a_change_that_is_only_bitwise_warns(folder):
    crash(script, folder, after=3)
    with pytest.warns(ResumeWarning, match=r"microbatch size +saved 4 +now 2"):
        assert script(folder, Log(), device_train_microbatch_size=2).state.timestamp.batch == 10


def test_another_model_is_refused(folder):
    crash(script, folder, after=3)
    with pytest.raises(SetupChangedError, match="of another shape"), pytest.warns(ResumeWarning):
        script(folder, Log(), net=parts.model(hidden=6), allow_changes=["trainable"])


@allowed
@pytest.mark.parametrize("wrap", [over_fit, lambda scheduler: scheduler])
def test_a_finished_fit_made_longer_follows_the_longer_curve_at_once(folder, wrap):
    longer = {"duration": "15ba", "scheduler": wrap(CosineAnnealingScheduler())}
    script(folder, Log(), duration="10ba", scheduler=wrap(CosineAnnealingScheduler()))
    with pytest.raises(SetupChangedError, match=r"saved 10ba +now 15ba"):
        script(folder, Log(), **longer)
    first = crash(script, folder, after=3, allow_changes=["duration"], **longer)
    assert first.rates[:2] + rates_of(folder, **longer) == rates_of(None, **longer)[10:]


@allowed
def test_a_fit_made_shorter_than_it_has_come_ends_at_once(folder):
    crash(script, folder, after=9)
    assert rates_of(folder, duration="1ep", allow_changes=["duration"]) == []
    assert rates_of(folder, duration="1ep") == []


@allowed
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, DecoupledAdamW])
@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: None,
        lambda optimizer: over_run(LinearScheduler()),
        lambda optimizer: StepLR(optimizer, 1, 0.5),
    ],
)
@pytest.mark.parametrize("keep_fit_ends", [True, False])
def test_an_lr_cut_tenfold_in_a_later_fit_holds_from_the_first_step(folder, optimizer, scheduler, keep_fit_ends):
    def two_fits(folder, log, **options):
        options |= {"optimizer": optimizer, "total_duration": "15ba", "keep_fit_ends": keep_fit_ends}
        trainer = parts.trainer(folder, log, **options)
        schedulers = scheduler(trainer.state.optimizers[0])
        trainer.fit(train_dataloader=parts.loader(), duration="1ep", schedulers=schedulers)
        trainer.fit(train_dataloader=parts.loader(first=100), duration="2ep")
        return log.rates

    crash(two_fits, folder, after=9)
    first = crash(two_fits, folder, after=3, lr=0.01, allow_changes=["lr"])
    assert first.rates[:2] + two_fits(folder, Log(), lr=0.01) == two_fits(None, Log(), lr=0.01)[8:]


def test_an_edited_number_in_a_scheduler_function_is_a_change(folder):
    crash(script, folder, after=3, scheduler=lambda state: 0.5)
    with pytest.raises(SetupChangedError, match=r"<lambda> numbers +saved 0.5 +now 0.25"):
        script(folder, Log(), scheduler=lambda state: 0.25)


@allowed
@pytest.mark.filterwarnings("ignore:.*differ bitwise")
def test_allowed_data_begins_at_its_first_sample_and_a_batch_size_at_the_same_sample(tmp_path):
    def first_batch(folder, key, **data):
        crash(script, folder, after=3, data=parts.loader(shuffle=False))
        return crash(script, folder, after=1, data=parts.loader(shuffle=False, **data), allow_changes=[key]).batches[0]

    assert first_batch(tmp_path / "data", "data", first=100) == [100, 101, 102, 103]
    assert first_batch(tmp_path / "size", "batch_size", batch_size=2) == [8, 9]


def several(folder, log, fits, **options):
    trainer = parts.trainer(folder, log, **options)
    for first, duration in fits:
        trainer.fit(train_dataloader=parts.loader(first=first), duration=duration)


A, B, C, D = (0, "3ba"), (100, "3ba"), (200, "3ba"), (300, "3ba")


@pytest.mark.parametrize("kind", parts.BOTH)
@pytest.mark.parametrize(
    "fits", [[D, A, B, C], [A, C], [B, A, C], [C]], ids=["inserted", "removed", "swapped", "hidden"]
)
def test_fits_that_no_longer_match_their_records_are_refused(folder, kind, fits):
    crash(several, folder, after=9, fits=[A, B, C], kind=kind)
    log = Log()
    with pytest.raises(SetupChangedError, match="insert, remove, reorder"):
        several(folder, log, fits, kind=kind)
    assert log.steps == []


@pytest.mark.parametrize("kind", parts.BOTH)
def test_appending_a_fit_is_always_allowed(folder, kind):
    several(folder, Log(), [A, B], kind=kind)
    log = Log()
    several(folder, log, [A, B, C], kind=kind)
    assert log.steps == [6, 7, 8]


def test_the_length_of_a_fit_that_others_build_on_cannot_change(folder):
    several(folder, Log(), [A, B])
    with pytest.raises(SetupChangedError, match="append a fit"):
        several(folder, Log(), [(0, "4ba"), B], allow_changes=["duration"])


def test_how_often_schedulers_step_and_what_a_function_closes_over_are_part_of_the_configuration(folder):
    def stepped(log, every_batch=True, milestones=(3, 6)):
        milestones = list(milestones)
        parts.trainer(folder, log).fit(
            train_dataloader=parts.loader(),
            duration="2ep",
            schedulers=lambda state: 0.5 ** len(list(filter(state.timestamp.batch.__ge__, milestones))),
            step_schedulers_every_batch=every_batch,
        )

    crash(stepped, after=3)
    for change in ({"every_batch": False}, {"milestones": (3, 7)}):
        with pytest.raises(SetupChangedError, match="scheduler"):
            stepped(Log(), **change)
