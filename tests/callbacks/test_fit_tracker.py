import json

import pytest
from composer.core import Callback
from composer.optim import CosineAnnealingWithWarmupScheduler, LinearScheduler
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from composer_ft import ResumeError, SetupChangedError
from composer_ft.callbacks import FitTracker
from composer_ft.schedulers import over_fit
from tests import parts
from tests.parts import Crash, Log, crash

both = pytest.mark.parametrize("kind", parts.BOTH)


def ten_epochs(folder, log, kind, **options):
    trainer = parts.trainer(folder, log, kind=kind, save_interval="1ep", **options)
    trainer.fit(train_dataloader=parts.loader(8), duration="10ep", schedulers=CosineAnnealingWithWarmupScheduler("2ep"))
    return log.rates


@both
def test_ten_epochs_interrupted_after_three_are_ten_epochs(folder, kind):
    lost = crash(ten_epochs, folder, after=7, kind=kind)
    assert lost.rates[:6] + ten_epochs(folder, Log(), kind) == ten_epochs(None, Log(), "plain")


def test_composer_alone_trains_thirteen(folder):
    crash(ten_epochs, folder, after=7, kind="plain")
    assert len(ten_epochs(folder, Log(), "plain")) == 20


@both
def test_a_new_loader_starts_a_new_epoch_at_its_first_batch(kind):
    log, tracker = Log(), FitTracker()
    trainer = parts.trainer(None, log, tracker, kind=kind)
    for first, duration in [(0, "2ep"), (100, "7ba"), (200, "1ep")]:
        trainer.fit(train_dataloader=parts.loader(first=first, shuffle=False), duration=duration)
    assert (len(log.steps), log.batches[17]) == (22, [200, 201, 202, 203])
    assert [(int(record.elapsed.epoch), int(record.elapsed.batch)) for record in tracker.records] == [
        (2, 10),
        (1, 7),
        (1, 5),
    ]


@both
def test_a_fresh_loader_over_the_same_dataset_goes_on(kind):
    log, data = Log(), parts.loader(shuffle=False)
    trainer = parts.trainer(None, log, kind=kind)
    trainer.fit(train_dataloader=data, duration="2ba")
    trainer.fit(train_dataloader=type(data)(data.dataset, batch_size=4), duration="1ba")
    trainer.fit(train_dataloader=type(data)(data.dataset, batch_size=2), duration="1ba")
    assert log.batches[2:] == [[8, 9, 10, 11], [0, 1]]


@both
@pytest.mark.parametrize("guarded", [False, True])
def test_five_datasets_saved_only_at_their_ends_are_each_trained_once(folder, kind, guarded):
    def script(folder, log):
        tracker = FitTracker()
        trainer = parts.trainer(folder, log, tracker, kind=kind, save_interval="100ep")
        for number in range(1, 6):
            if not guarded or tracker.fit_count < number:
                trainer.fit(train_dataloader=parts.loader(8, 100 * number), duration="1ep")
        assert tracker.fit_count == 5

    logs = [crash(script, folder, after=3) for _ in range(4)]
    script(folder, last := Log())
    kept = [sorted(log.batches[0] + log.batches[1]) for log in (*logs, last)]
    assert kept == [list(range(100 * number, 100 * number + 8)) for number in range(1, 6)]
    assert len(last.steps) == 2


@both
@pytest.mark.parametrize("duration", ["2ep", "10ba", "7ba"])
def test_a_finished_run_restarts_without_an_error_or_a_write(folder, kind, duration):
    def script(log):
        parts.trainer(folder, log, kind=kind, train_dataloader=parts.loader(), max_duration=duration).fit()
        return log.steps

    assert script(Log())
    files = parts.files_in(folder)
    assert script(Log()) == script(Log()) == []
    assert parts.files_in(folder) == files


@both
@pytest.mark.parametrize("after", [3, 6, 7, 11])
def test_native_schedulers_go_on_at_the_reference_rate(folder, kind, after):
    def script(folder, log):
        trainer = parts.trainer(folder, log, kind=kind)
        optimizer = trainer.state.optimizers[0]
        trainer.fit(train_dataloader=parts.loader(), duration="5ba", schedulers=StepLR(optimizer, 1, 0.5))
        trainer.fit(duration="2ba")
        trainer.fit(
            duration="6ba", schedulers=OneCycleLR(optimizer, 0.1, total_steps=7), step_schedulers_every_batch=True
        )
        return log

    reference = script(None, Log())
    crash(script, folder, after=after)
    resumed = script(folder, Log())
    assert resumed.steps[0] >= after - 2
    assert resumed.rates == reference.rates[resumed.steps[0] :]


@both
def test_a_fit_that_was_stopped_early_is_finished(folder, kind):
    class StopsAtThree(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 3:
                state.stop_training()

    def script(log):
        tracker = FitTracker()
        parts.trainer(folder, log, StopsAtThree(), tracker, kind=kind).fit(
            train_dataloader=parts.loader(), duration="9ep"
        )
        assert tracker.records[0].stopped_early
        return log.steps

    assert (script(Log()), script(Log())) == ([0, 1, 2], [])


@both
def test_the_tracker_shows_the_current_fit(folder, kind):
    tracker, seen = FitTracker(), []

    class Reader(Callback):
        def batch_end(self, state, logger):
            seen.append((tracker.fit_count, int(tracker.elapsed.batch), str(tracker.remaining)))

    trainer = parts.trainer(folder, Reader(), tracker, kind=kind)
    assert (tracker.fit_count, tracker.elapsed.batch, tracker.remaining) == (0, 0, None)
    trainer.fit(train_dataloader=parts.loader(), duration="2ba")
    trainer.fit(duration="6sp")
    assert seen == [(0, 1, "1ba"), (0, 2, "0ba"), (1, 1, "2sp"), (1, 2, "0sp")]

    elapsed = json.loads(tracker.state_dict()["ledger"])["records"][1]["elapsed"]
    assert (elapsed["epoch"], elapsed["batch"], elapsed["sample"], elapsed["token"]) == (0, 2, 8, 56)
    assert elapsed["total_wct"] > 0
    copy = FitTracker()
    copy.load_state_dict(tracker.state_dict())
    assert (copy.records, copy.fit_count) == (tracker.records, 0)


@pytest.mark.parametrize("again", [{"duration": "6ba"}, {}])
def test_on_composers_trainer_a_fit_called_again_after_an_error_goes_on(again):
    log, scheduler = Log(crash_at=3), over_fit(LinearScheduler())
    trainer = parts.trainer(None, log, kind="stock")
    with pytest.raises(Crash):
        trainer.fit(train_dataloader=parts.loader(), duration="6ba", schedulers=scheduler)
    trainer.fit(schedulers=scheduler, **again)
    assert log.rates == [0.1 * (1 - max(step - 1, 0) / 6) for step in range(6)]


def test_on_composers_trainer_a_change_is_refused_and_the_way_out_is_named(folder):
    crash(ten_epochs, folder, after=7, kind="stock")
    with pytest.raises(SetupChangedError, match=r'composer_ft.Trainer and pass allow_changes=\["lr"\]'):
        ten_epochs(folder, Log(), "stock", lr=0.01)


def test_on_composers_trainer_load_path_begins_a_new_run(tmp_path):
    ten_epochs(tmp_path / "old", Log(), "stock")
    assert len(ten_epochs(tmp_path / "new", Log(), "stock", load_path=str(tmp_path / "old" / "latest-rank0.pt"))) == 20


def test_a_tracker_added_to_a_running_job_needs_its_length(folder):
    crash(ten_epochs, folder, after=7, kind="plain")
    with pytest.raises(ResumeError, match="max_duration="):
        ten_epochs(folder, Log(), "stock")
    assert ten_epochs(folder, Log(), "stock", max_duration="10ep") == ten_epochs(None, Log(), "plain")[6:]


@both
def test_a_fit_stopped_at_the_end_of_an_epoch_whose_last_batch_was_saved_is_finished(folder, kind):
    class StopsAfterAnEpoch(Callback):
        def epoch_end(self, state, logger):
            state.stop_training()

    def script(log):
        trainer = parts.trainer(folder, log, StopsAfterAnEpoch(), kind=kind)
        trainer.fit(train_dataloader=parts.loader(8), duration="9ep")
        trainer.close()
        return log.steps

    assert script(Log()) == [0, 1]
    StopsAfterAnEpoch.epoch_end = Callback.epoch_end
    assert script(Log()) == []
