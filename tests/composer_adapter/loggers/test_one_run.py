"""After kills and restarts each backend holds one run, with one value for each step."""

import os
import signal
import threading
from pathlib import Path

import mlflow
import pytest
from composer.loggers import InMemoryLogger

from composer_ft.attempts.rewind import rewind
from composer_ft.composer_adapter.loggers import file as file_backend
from composer_ft.composer_adapter.loggers import mlflow as mlflow_backend
from composer_ft.data import ResumableLoader
from composer_ft.storage.registry import backend_for
from tests import parts
from tests.composer_adapter.loggers.backends import ACCURACY, ALL, FIT, KILLED, LOSS, Kill, Place, one_fit
from tests.curriculum import files

SIX = list(range(6))
FITS = list(enumerate([1, 1, 1, 2, 2, 2]))


def assert_one_run(place, steps=SIX):
    assert {kind: place.steps(kind) for kind in place.kinds} == {kind: [steps] for kind in place.kinds}


def test_save_at_100_and_kill_at_150(tmp_path):
    def script(trainer):
        trainer.state.train_metrics = None  # They would take most of the time.
        data = {"train_dataloader": parts.loader(400), "eval_dataloader": parts.loader(4)}
        trainer.fit(**data, duration="152ba", eval_interval="50ba")

    straight = InMemoryLogger()
    script(parts.trainer(None, loggers=straight))
    place = Place(tmp_path)
    assert place.start(Kill(150), script=script, save_interval="100ba") == KILLED
    assert place.start(script=script, save_interval="100ba") == 0

    for kind in ALL:
        (run,) = place.runs(kind)
        for key in (LOSS, ACCURACY):
            steps, values = zip(*run[key], strict=True)
            assert list(steps) == [int(moment.batch) for moment, _ in straight.data[key]], (kind, key)
            assert values == pytest.approx([float(value) for _, value in straight.data[key]], abs=1e-4)
        assert [step for step, value in run["composer_ft/goodput"] if 0 < value < 1] == list(range(1, 152))
    assert (tmp_path / "test/logs-rank0.txt").read_text().count(f"[undone][batch=149]: {LOSS}") == 1


def test_kills_in_two_fits_and_a_finished_run_that_is_run_again(tmp_path):
    def script(trainer):
        for first in (0, 100):
            trainer.fit(train_dataloader=parts.loader(first=first), duration="3ba")
            trainer.eval(parts.loader(4))

    place = Place(tmp_path)
    # Before any checkpoint; before the second fit's first; and right after one.
    for kill in (Kill(2), Kill(4), Kill(4, "before_dataloader")):
        assert place.start(kill, script=script) == KILLED
    assert place.start(script=script) == 0
    assert_one_run(place)
    for kind in ALL:
        (run,) = place.runs(kind)
        assert [step for step, _ in run[ACCURACY]] == [3, 6], kind
        assert run[FIT] == FITS

    before = {kind: place.runs(kind) for kind in ALL}, place.mlflow_runs()[0].info
    assert place.start(script=script) == 0
    assert ({kind: place.runs(kind) for kind in ALL}, place.mlflow_runs()[0].info) == before
    assert before[1].status == "FINISHED"


def test_the_status_says_how_the_last_attempt_ended(tmp_path):
    place = Place(tmp_path, ("mlflow", "wandb"))

    def statuses():
        records = place.wandb_starts()[-1][1]
        (code,) = (record.exit.exit_code for record in records if record.HasField("exit"))
        return place.mlflow_runs()[0].info.status, code, any(record.HasField("preempting") for record in records)

    assert place.start(parts.Sends(signal.SIGTERM, "batch_end", 3)) == 75
    assert statuses() == ("KILLED", 75, True)
    assert place.start(script=lambda trainer: trainer.load_latest()) == 0
    assert statuses()[0] == "KILLED"
    assert place.start(parts.Log(crash_at=2)) == 1
    assert statuses() == ("FAILED", 1, False)
    assert place.start() == 0
    assert statuses() == ("FINISHED", 0, False)
    assert_one_run(place)


def test_a_fit_that_is_called_again_after_an_error(tmp_path):
    def script(trainer):
        with pytest.raises(parts.Crash):
            one_fit(trainer)
        one_fit(trainer)

    place = Place(tmp_path)
    assert place.start(parts.Log(crash_at=4), script=script) == 0
    assert_one_run(place)


def test_a_new_run_leaves_the_old_logs_alone(tmp_path):
    place = Place(tmp_path)
    assert place.start() == 0
    rewind(backend_for(tmp_path / "run"), backend_for(tmp_path / "rewound"), 1)
    assert place.start(folder="rewound", given={"mlflow": {"resume": True}}) == 0
    assert place.start(folder="loaded", load_path=str(parts.payloads(tmp_path / "run")[0]), load_weights_only=True) == 0
    assert place.start(autoresume=False, save_overwrite=True) == 0
    for kind in ALL:
        assert place.steps(kind) == [SIX, SIX[2:], SIX, SIX], kind


def test_an_id_that_the_user_gives_wins(tmp_path, monkeypatch):
    place = Place(tmp_path, ("mlflow", "wandb"))
    assert place.start(Kill(3)) == KILLED
    own = mlflow.MlflowClient(place.store).create_run(place.mlflow_runs()[0].info.experiment_id)
    monkeypatch.setenv("MLFLOW_RUN_ID", own.info.run_id)
    assert place.start(given={"wandb": {"init_kwargs": {"id": "mine"}}}) == 0
    assert place.steps("mlflow")[1:] == place.steps("wandb")[-1:] == [SIX[2:]]
    assert place.wandb_starts()[-1][0] == "mine"


def test_a_deleted_mlflow_run_does_not_stop_a_restart(tmp_path):
    place = Place(tmp_path, ("mlflow",))
    assert place.start(Kill(3)) == KILLED
    mlflow.MlflowClient(place.store).delete_run(place.mlflow_runs()[0].info.run_id)
    assert place.start() == 0
    assert_one_run(place, SIX[2:])


@pytest.mark.parametrize("is_long", [False, True])
def test_mlflow_gets_no_value_and_no_parameter_twice(tmp_path, monkeypatch, is_long):
    def script(trainer):
        trainer.logger.log_hyperparameters({"pid": os.getpid()})
        one_fit(trainer)

    if is_long:
        monkeypatch.setattr(mlflow_backend, "_MOST_VALUES_TO_READ", 0)
    place, given = Place(tmp_path, ("mlflow",)), {"mlflow": {"synchronous": True, "rename_metrics": {LOSS: "loss"}}}
    assert place.start(Kill(2), script=script, given=given) == KILLED
    assert place.start(Kill(5), script=script, given=given, save_interval="3ba") == KILLED
    assert place.start(script=script, given=given) == 0
    assert place.steps("mlflow", "loss") == [SIX]


def test_a_value_after_the_last_fit_reaches_mlflow_though_nothing_closes_the_trainer(tmp_path):
    def script(trainer):
        one_fit(trainer)
        trainer.logger.log_metrics({"mine": 1})
        os._exit(0)

    place = Place(tmp_path, ("mlflow",))
    assert place.start(script=script) == 0
    assert place.steps("mlflow", "mine") == [[6]]


def test_a_disabled_wandb_does_not_stop_a_restart(tmp_path):
    place, given = Place(tmp_path, ("wandb",)), {"wandb": {"init_kwargs": {"mode": "disabled"}}}
    assert place.start(Kill(3), given=given) == KILLED
    assert place.start(given=given) == 0


def test_an_mlflow_server_that_hangs_holds_up_no_save(tmp_path, monkeypatch):
    answers, flush = threading.Event(), mlflow.flush_async_logging
    monkeypatch.setattr(mlflow_backend, "_SECONDS_TO_FLUSH", 0)
    monkeypatch.setattr(mlflow, "flush_async_logging", lambda: answers.wait() and flush())

    def script(trainer):
        one_fit(trainer)
        answers.set()

    place = Place(tmp_path, ("mlflow",))
    assert place.start(script=script) == 0
    assert_one_run(place)


def test_a_file_keeps_what_was_printed_beside_a_progress_bar(tmp_path, monkeypatch):
    def script(trainer):
        print("a start", flush=True)
        one_fit(trainer)

    monkeypatch.setattr(file_backend, "_CHUNK", 50)
    place, options = Place(tmp_path, ("file",)), {"script": script, "progress_bar": True, "save_interval": "1ep"}
    assert place.start(Kill(3), **options) == KILLED
    assert place.start(Kill(5, "batch_start"), given={"file": {"buffer_size": 1 << 20}}, **options) == KILLED
    assert place.start(**options) == 0
    assert_one_run(place)
    # The end of the first epoch has logged it too.
    assert place.steps("file", "metrics/train/MulticlassAccuracy") == [[*SIX, 5]]
    assert (tmp_path / "test/logs-rank0.txt").read_text().count("a start") == 3


def test_a_file_that_cannot_be_appended_to_continues_in_another(tmp_path, monkeypatch):
    def open_once(path, mode="r", *arguments, **options):
        if path.suffix == ".txt" and path.exists() and mode.startswith("a"):
            raise PermissionError
        return plain_open(path, mode, *arguments, **options)

    place, plain_open = Place(tmp_path, ("file",)), Path.open
    monkeypatch.setattr(Path, "open", open_once)
    assert place.start(Kill(3)) == KILLED
    assert place.start() == 0
    assert place.steps("file") == [SIX[:3], SIX[2:]]


def test_a_script_that_only_evaluates_purges_nothing(tmp_path):
    def evaluate(trainer):
        trainer.load_latest()
        trainer.eval(parts.loader(4))

    place = Place(tmp_path, ("file", "tensorboard"))
    assert place.start(Kill(5, "before_dataloader"), save_interval="3ba") == KILLED
    before = {kind: place.steps(kind) for kind in place.kinds}
    assert place.start(script=evaluate) == 0
    assert {kind: place.steps(kind) for kind in place.kinds} == before
    assert before["file"] == [SIX[:5]]
    assert place.steps("file", ACCURACY) == [[3]]


def test_two_ranks(tmp_path):
    def script(trainer):
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="6ba")

    place = Place(tmp_path)
    assert place.start(parts.Sends(signal.SIGTERM, "batch_end", 3), script=script, ranks=2) == 75
    assert place.start(script=script, ranks=2) == 0
    assert_one_run(place)
    assert (tmp_path / "test/logs-rank1.txt").read_text().count(LOSS) == 6


def test_a_run_in_a_bucket(tmp_path, bucket):
    place = Place(tmp_path, ("wandb",))
    assert place.start(Kill(3), folder=bucket.url) == KILLED
    assert place.start(folder=bucket.url) == 0
    assert_one_run(place)


def test_the_loggers_of_a_curriculum(tmp_path):
    place = Place(tmp_path)
    loggers = {"file": {}, "tensorboard": {}, "wandb": {}, "mlflow": {"tracking_uri": place.store}}
    file = files.write(tmp_path, files.stage("a", "3ba"), files.stage("b", "3ba"), loggers=loggers)
    assert place.run(lambda: files.train(file, Kill(5))) == KILLED
    assert place.run(lambda: files.train(file)) == 0
    assert_one_run(place)
    assert place.runs("file")[0][FIT] == FITS


def test_a_run_that_records_no_metrics_has_no_callback_for_them(folder):
    def callbacks(**options):
        return {type(callback).__name__ for callback in parts.trainer(folder, **options).state.callbacks}

    assert "Logs" in callbacks(loggers=InMemoryLogger()) - callbacks(log_to_console=True)
