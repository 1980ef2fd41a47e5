"""The trainer as scripts use it. A crash stands in for a kill where the moment does not matter."""

import gc
import inspect
import subprocess
import sys

import composer
import pytest
import torch
from composer.callbacks import CheckpointSaver
from composer.core import Callback
from composer.loggers import InMemoryLogger
from composer.optim import LinearScheduler
from torch.optim.lr_scheduler import StepLR

from composer_ft import CheckpointError, ResumeError, ResumeWarning, SetupChangedError, StaleWeightsError, Trainer
from composer_ft.callbacks import FitTracker
from composer_ft.schedulers import over_fit
from tests import parts
from tests.parts import Crash, Log, assert_same, crash, weights


def two_fits(folder, log, between=lambda trainer: None, **options):
    trainer = parts.trainer(folder, log, **options)
    trainer.fit(train_dataloader=parts.loader(), duration="1ep")
    between(trainer)
    trainer.fit(train_dataloader=parts.loader(first=100), duration="1ep")
    return trainer


def test_importing_the_package_or_asking_for_help_loads_no_torch():
    code = "import sys, composer_ft.cli, composer_ft.ledger.resume_plan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_an_uninterrupted_fit_gives_the_same_bits_as_composer(folder):
    ends = []
    for kind, place in [("ours", folder), ("plain", None)]:
        trainer = parts.trainer(place, kind=kind)
        trainer.fit(train_dataloader=parts.loader(augment=True), duration="3ep", schedulers=LinearScheduler())
        ends.append(weights(trainer))
    assert_same(*ends)


def test_every_stock_argument_is_taken_under_its_name(folder):
    defaults = {name: each.default for name, each in inspect.signature(composer.Trainer).parameters.items()}
    given = {"model": parts.model(), "save_folder": str(folder), "progress_bar": False}
    with pytest.warns(UserWarning, match="No optimizer"):
        trainer = Trainer(**{**defaults, **given})
    defaults = {name: each.default for name, each in inspect.signature(composer.Trainer.fit).parameters.items()}
    del defaults["self"]
    trainer.fit(**{**defaults, "train_dataloader": parts.loader(), "duration": 1})
    assert trainer.state.timestamp.batch == 5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"save_weights_only": True}, "whole state"),
        ({"save_ignore_keys": ["state/model/*"]}, "whole state"),
        ({"save_filename": "a.tar.gz"}, "plain .pt"),
        ({"save_filename": "../a.pt"}, "inside the save_folder"),
        ({"save_num_checkpoints_to_keep": 0}, "nothing to resume"),
        ({"keep_every": 5}, "needs save_num_checkpoints_to_keep"),
        ({"keep_best": 2, "save_num_checkpoints_to_keep": 1}, "needs a best_metric"),
        ({"save_interval": "0s"}, "longer than 0"),
        ({"save_folder": "runs/{rank}"}, "same folder"),
        ({"save_folder": None}, "needs a save_folder"),
        ({"run_name": None}, "run_name"),
        ({"callbacks": [CheckpointSaver(weights_only=True)], "save_folder": None}, "whole state"),
        ({"callbacks": [FitTracker(), FitTracker()]}, "one FitTracker"),
        ({"callbacks": [FitTracker("2ep")], "total_duration": "3ep"}, "2ep for its FitTracker"),
        ({"allow_changes": ["durration"]}, "Did you mean 'duration'"),
        ({"total_duration": "0.5dur"}, "positive number"),
    ],
)
def test_an_argument_that_cannot_work_is_refused_with_a_reason(folder, options, reason):
    with pytest.raises(ValueError, match=reason):
        parts.trainer(folder, **options)
    assert not parts.files_in(folder)


def test_a_finished_run_trains_and_writes_nothing_but_has_its_weights(folder):
    final, files = weights(two_fits(folder, Log())), parts.files_in(folder)
    for _ in range(3):
        log = Log()
        assert_same(weights(two_fits(folder, log)), final)
        assert log.steps == []
    assert parts.files_in(folder) == files


def test_a_restart_says_in_one_line_what_it_skips_and_where_it_resumes(folder, notices):
    crash(two_fits, folder, after=9)
    two_fits(folder, Log())
    assert [line for line in notices() if line.startswith("Restart")] == [
        f"Restart of {folder}: skipping finished fit 1; resuming fit 2 at batch 8, with 1ep to go."
    ]


def test_a_restart_does_not_promise_to_skip_the_last_fit_which_the_script_may_extend(folder, notices):
    two_fits(folder, Log())
    two_fits(folder, Log())
    (line,) = [line for line in notices() if line.startswith("Restart")]
    assert "skipping finished fit 1; fit 2 is finished, and anything further starts at batch" in line


def test_loggers_hear_nothing_while_replaying(folder):
    crash(two_fits, folder, after=9, between=lambda trainer: trainer.eval(parts.loader(4)))

    class Listener(InMemoryLogger):
        evaluations = 0

        def eval_start(self, state, logger):
            self.evaluations += 1

    def between(trainer):
        assert trainer.replaying
        trainer.eval(parts.loader(4))
        trainer.logger.log_metrics({"mine": 1})

    listener = Listener()
    trainer = two_fits(folder, Log(), between, loggers=listener)
    assert (listener.evaluations, trainer.replaying) == (0, False)
    assert not [name for name in listener.data if "eval" in name or name == "mine"]
    assert len(listener.data["loss/train/total"]) == 2
    trainer.eval(parts.loader(4))
    assert listener.evaluations == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda trainer: trainer.eval(parts.loader(4)),
        lambda trainer: trainer.predict(parts.loader(4)),
        lambda trainer: trainer.save_checkpoint("never.pt"),
        lambda trainer: trainer.export_for_inference("torchscript", "never.pt"),
    ],
)
def test_untrained_or_stale_weights_are_never_used_in_silence(folder, use):
    two_fits(folder, Log())
    with pytest.raises(StaleWeightsError, match=r"load_latest\(\)"):
        use(parts.trainer(folder))
    with pytest.raises(StaleWeightsError, match="keep_fit_ends"):
        two_fits(folder, Log(), use, keep_fit_ends=False)
    with pytest.warns(ResumeWarning, match="without reaching fit 2"):
        gc.collect()
        trainer = parts.trainer(folder)
        trainer.fit(train_dataloader=parts.loader(), duration="1ep")
        trainer.close()


def test_load_latest_serves_a_script_that_only_evaluates(folder):
    with pytest.raises(CheckpointError, match="no checkpoint"):
        parts.trainer(folder).load_latest()
    final = weights(two_fits(folder, Log()))
    trainer = parts.trainer(folder, optimizer=torch.optim.SGD, autoresume=True)
    trainer.load_latest()
    trainer.eval(parts.loader(4))
    assert_same(weights(trainer), final)
    assert (trainer.state.timestamp.batch, trainer.replaying) == (10, False)
    with pytest.raises(ResumeError, match="cannot follow load_latest"):
        trainer.fit(train_dataloader=parts.loader(), duration="1ep")


def test_load_latest_after_an_error_leaves_the_failed_fit_open(folder):
    tracker = FitTracker()
    trainer = parts.trainer(folder, tracker, Log(crash_at=3), save_interval="1ba")
    with pytest.raises(Crash):
        trainer.fit(train_dataloader=parts.loader(), duration="1ep")
    trainer.load_latest()
    assert tracker.elapsed.batch == trainer.state.timestamp.batch > 0


def test_a_baseline_evaluation_and_save_before_the_first_fit_replay_and_change_nothing(folder, tmp_path):
    def script(folder, log, saves=True):
        trainer = parts.trainer(folder, log)
        trainer.eval(parts.loader(4))
        if saves:
            trainer.save_checkpoint(str(tmp_path / "untrained.pt"))
        trainer.fit(train_dataloader=parts.loader(), duration="1ep")
        return weights(trainer)

    crash(script, folder, after=3)
    assert_same(script(folder, Log()), script(None, Log(), saves=False))


@pytest.mark.parametrize("crash_at", [1, 3, 5, 6, 9, 10])
@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.filterwarnings("ignore:There is no checkpoint of fit")
def test_a_fit_called_again_after_an_error_goes_on(folder, crash_at, saves):
    def script(folder, log):
        trainer = parts.trainer(folder, log)
        for first in (0, 100):
            for _ in range(2):
                try:
                    trainer.fit(
                        train_dataloader=parts.loader(first=first, augment=True),
                        duration="5ba",
                        schedulers=over_fit(LinearScheduler()),
                        optimizers=torch.optim.Adam(trainer.state.model.parameters(), lr=0.05),
                    )
                    break
                except Crash:
                    pass
        return weights(trainer), trainer.state.timestamp.batch, trainer.state.timestamp.epoch

    assert_same(script(folder if saves else None, Log(crash_at)), script(None, Log()))


def test_going_on_from_memory_is_declared_and_survives_an_error_in_an_evaluation():
    class FailsOnce(Callback):
        failed = False

        def eval_batch_start(self, state, logger):
            if not self.failed:
                self.failed = True
                raise Crash

    log = Log()
    trainer = parts.trainer(None, log, FailsOnce(), eval_dataloader=parts.loader(4, first=500), eval_interval="2ba")
    with pytest.raises(Crash):
        trainer.fit(train_dataloader=parts.loader(), duration="1ep")
    with pytest.raises(SetupChangedError), pytest.warns(ResumeWarning, match="state in memory"):
        trainer.fit(duration="2ep")
    trainer.fit()
    assert sorted(log.samples) == list(range(20))


def test_a_mistake_before_the_first_step_can_be_corrected(folder):
    trainer = parts.trainer(folder)
    with pytest.raises(NotImplementedError, match="batch size"):
        trainer.fit(train_dataloader=parts.loader(collate_fn=len), duration="1ep")
    trainer.fit(train_dataloader=parts.loader(), duration="3ba")
    assert trainer.state.timestamp.batch == 3


def test_an_old_run_is_replaced_only_on_request(folder):
    two_fits(folder, Log())
    files = parts.files_in(folder)
    with pytest.raises(ResumeError, match="autoresume=True"):
        two_fits(folder, Log(), autoresume=False)
    assert parts.files_in(folder) == files

    crash(two_fits, folder, after=3, autoresume=False, save_overwrite=True)
    assert len(parts.payloads(folder)) == 1
    log = Log()
    two_fits(folder, log, save_overwrite=True)
    assert log.steps[0] == 2


def test_names_intervals_and_requests_work_as_in_composer(tmp_path):
    class AsksAtThree(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 3:
                trainer.save_checkpoint_to_save_folder()

    trainer = parts.trainer(
        tmp_path / "{run_name}",
        AsksAtThree(),
        save_filename="steps/{batch}-of-{run_name}.pt",
        save_latest_filename="newest.pt",
        save_interval=lambda state, event: event.value == "epoch_checkpoint",
    )
    trainer.fit(train_dataloader=parts.loader(), duration="7ba")
    assert [path.split("/steps/")[1] for path in trainer.saved_checkpoints] == [f"{n}-of-test.pt" for n in (3, 5, 7)]
    assert str((tmp_path / "test" / "newest.pt").resolve()) == trainer.saved_checkpoints[-1]


@pytest.mark.parametrize("weights_only", [True, False])
def test_load_path_begins_a_new_run_that_then_resumes_by_itself(tmp_path, weights_only):
    source = two_fits(tmp_path / "source", Log()).saved_checkpoints[-1]

    def script(folder, log):
        trainer = parts.trainer(folder, log, load_path=source, load_weights_only=weights_only)
        trainer.fit(train_dataloader=parts.loader(first=300), duration="2ep")
        return weights(trainer)

    log = Log()
    reference = script(tmp_path / "reference", log)
    assert log.steps == [step + (0 if weights_only else 10) for step in range(10)]
    crash(script, tmp_path / "run", after=5)
    assert_same(script(tmp_path / "run", Log()), reference)
    (tmp_path / "source").rename(tmp_path / "gone")
    with pytest.warns(ResumeWarning, match="is gone"):
        assert_same(script(tmp_path / "run", Log()), reference)


def test_a_full_load_path_compares_keys(tmp_path):
    source = two_fits(tmp_path / "source", Log()).saved_checkpoints[-1]
    net = parts.model()
    net.register_buffer("extra", torch.zeros(1))
    with pytest.raises(SetupChangedError, match="not in the checkpoint: extra"):
        parts.trainer(None, net=net, load_path=source)


def test_a_new_optimizer_takes_over_composer_schedulers_but_not_native_ones():
    log = Log()
    trainer = parts.trainer(None, log, schedulers=over_fit(LinearScheduler()))
    trainer.fit(train_dataloader=parts.loader(), duration="2ba")
    sgd = torch.optim.SGD(trainer.state.model.parameters(), lr=1.0)
    trainer.fit(duration="4ba", optimizers=sgd)
    assert log.rates == [0.1, 0.1, 1.0, 1.0, 0.75, 0.5]
    trainer.fit(duration="1ba", schedulers=StepLR(sgd, 1))
    with pytest.raises(ValueError, match="bound to another optimizer"):
        trainer.fit(duration="1ba", optimizers=torch.optim.SGD(trainer.state.model.parameters(), lr=1.0))


def test_a_dropped_trainer_is_closed_at_once_as_in_composer(folder):
    log = Log()
    gc.disable()
    try:
        two_fits(folder, log)
        two_fits(folder, log)  # Composer refuses a callback that is still open.
    finally:
        gc.enable()
    assert len(log.steps) == 10


def test_an_optimizer_that_comes_back_without_fit_ends_is_declared(folder):
    trainer = parts.trainer(folder, keep_fit_ends=False, train_dataloader=parts.loader())
    first = trainer.state.optimizers[0]
    trainer.fit(duration="1ba")
    trainer.fit(duration="1ba", optimizers=torch.optim.SGD(trainer.state.model.parameters()))
    with pytest.warns(ResumeWarning, match="sat out a fit"):
        trainer.fit(duration="1ba", optimizers=first)


def test_another_load_path_on_a_restart_is_pointed_out(folder, tmp_path):
    first, *_, last = two_fits(tmp_path / "source", Log()).saved_checkpoints
    two_fits(folder, Log(), load_path=first, load_weights_only=True)
    with pytest.warns(ResumeWarning, match="only begins a new run"):
        two_fits(folder, Log(), load_path=last, load_weights_only=True)


def test_a_duration_that_can_never_pass_is_an_error():
    without_tokens = torch.utils.data.DataLoader([(torch.zeros(4), 0)] * 2, batch_size=2)
    for duration, cause in [("5tok", "had none"), ("2iter", "no length")]:
        with pytest.raises(ValueError, match=cause):
            parts.trainer(None).fit(train_dataloader=without_tokens, duration=duration)
