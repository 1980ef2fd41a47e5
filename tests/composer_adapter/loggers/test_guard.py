"""A logger's failure neither ends a run nor changes what it trains."""

import contextlib
import os
import pickle
import random
import resource
import signal
import time

import mlflow
import pytest
import wandb
from composer.core import Callback
from composer.loggers import LoggerDestination
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from composer_ft.composer_adapter.loggers import guard
from composer_ft.data import ResumableLoader
from composer_ft.errors import ResumeWarning
from tests import parts
from tests.composer_adapter.loggers import servers
from tests.composer_adapter.loggers.backends import LOSS, Place, one_fit

SIX = list(range(6))


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(guard, "_FIRST_PAUSE", 0)


class Flaky(LoggerDestination):
    """Raises ``error`` in the methods and events that are named, the first ``times`` times each."""

    def __init__(self, *failing, error=ConnectionError, times=10**6, seconds=0):
        self.left = dict.fromkeys(failing, times)
        self.error = error
        self.seconds = seconds
        self.steps = []
        self.hyperparameters = {}

    def attempt(self, name):
        if self.left.get(name):
            self.left[name] -= 1
            time.sleep(self.seconds)
            raise self.error("no answer")

    def run_event(self, event, state, logger):
        if event.value == "init":
            random.random()
        self.attempt(event.value)

    def log_metrics(self, metrics, step=None):
        if LOSS in metrics:
            self.attempt("log_metrics")
            self.steps.append(step)

    def log_hyperparameters(self, hyperparameters):
        self.attempt("log_hyperparameters")
        self.hyperparameters.update(hyperparameters)

    def state_dict(self):
        self.attempt("state_dict")
        return {}

    def load_state_dict(self, state):
        self.attempt("load_state_dict")

    def close(self, state, logger):
        self.attempt("close")

    def post_close(self):
        self.attempt("post_close")


def train(folder, loggers, *callbacks):
    with contextlib.closing(parts.trainer(folder, *callbacks, loggers=loggers)) as trainer:
        trainer.logger.log_hyperparameters({"answer": 42})
        one_fit(trainer)
    return parts.weights(trainer)


def test_each_kind_of_failure_warns_once_and_changes_nothing(folder):
    methods = ["log_metrics", "log_hyperparameters", "state_dict", "load_state_dict", "close", "post_close"]
    parts.crash(train, folder, Flaky(), after=3)
    flaky = Flaky("batch_start", "epoch_end", *methods)
    sound = Flaky()
    with pytest.warns(ResumeWarning) as seen:
        weights = train(folder, [flaky, sound])
    assert sorted(str(item.message).split()[3] for item in seen if item.category is ResumeWarning) == sorted(
        ["batch_start", *methods]
    )
    assert sound.steps == SIX[2:]
    parts.assert_same(weights, train(None, []))
    assert vars(flaky).keys() == vars(Flaky()).keys()


@pytest.mark.parametrize(("failing", "steps"), [("init", SIX[2:]), ("log_metrics", SIX[3:])])
def test_a_logger_is_tried_again(folder, failing, steps):
    flaky = Flaky(failing, times=3)
    with pytest.warns(ResumeWarning, match=f"Flaky failed in {failing} with ConnectionError: no answer"):
        weights = train(folder, flaky)
    assert (flaky.steps, flaky.hyperparameters["answer"]) == (steps, 42)
    parts.assert_same(weights, train(None, []))


def test_a_call_that_is_slow_to_fail_is_left_out_for_a_while(folder, monkeypatch):
    monkeypatch.setattr(guard, "_SLOW_SECONDS", 0.005)
    monkeypatch.setattr(guard, "_PAUSE_FACTOR", 10**4)
    flaky = Flaky("log_metrics", times=6, seconds=0.01)
    with pytest.warns(ResumeWarning):
        train(folder, flaky)
    assert flaky.left == {"log_metrics": 5}


def test_a_mistake_raises_only_before_the_first_checkpoint(folder):
    with pytest.raises(ValueError, match="no answer"):
        train(folder, Flaky("init", error=ValueError))
    parts.crash(train, folder, Flaky(), after=3)
    with pytest.warns(ResumeWarning, match="failed in init"):
        train(folder, Flaky("init", error=ValueError))


def test_without_a_save_folder_errors_are_raised_as_in_composer():
    with pytest.raises(ConnectionError):
        train(None, Flaky("log_metrics"))


def test_a_guarded_logger_can_be_pickled_and_can_save_its_dict(folder):
    class Plain(LoggerDestination):
        def state_dict(self):
            return vars(self)

    sound = Flaky()
    plain = Plain()
    with contextlib.closing(parts.trainer(folder, loggers=[sound, plain])) as trainer:
        one_fit(trainer)
        assert pickle.loads(pickle.dumps(sound)).steps == SIX
        assert plain.state_dict() == {}


def test_a_disk_that_is_full_for_a_while(tmp_path):
    class Full(Callback):
        """No file can grow during batch 2."""

        def after_dataloader(self, state, logger):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
            resource.setrlimit(resource.RLIMIT_FSIZE, (0 if state.timestamp.batch == 2 else most, most))

        def batch_end(self, state, logger):
            if state.timestamp.batch == 3:
                with contextlib.suppress(OSError):
                    logger.destinations[1].writer.flush()  # Or its thread might write only afterwards.

    place = Place(tmp_path, ("file", "tensorboard"))
    warns = ["FileLogger failed in write", "TensorboardLogger failed in"]
    assert place.start(Full(), save_interval="6ba", warns=warns) == 0
    for kind in place.kinds:
        (steps,) = place.steps(kind)
        assert set(steps) >= {0, 4, 5}, kind


def test_what_mlflow_refuses_costs_no_other_value(tmp_path):
    many = {f"many/{number}": number for number in range(1100)}

    class Odd(Callback):
        def fit_start(self, state, logger):
            logger.log_hyperparameters({"a?": 1, "long": "x" * 7000, **dict(list(many.items())[:110])})
            logger.log_metrics(many)

        def batch_end(self, state, logger):
            logger.log_metrics({"top@1": 1, "k" * 251: 1, "text": "words", "time/ignored?": 1, "fine": 1})

    place = Place(tmp_path, ("mlflow",))
    assert place.start(Odd(), warns=[r"take 'a\?'", "take 'top@1'", "take 'kkk", "take 'text'"]) == 0
    (run,) = place.mlflow_runs()
    assert len(MlflowClient(place.store).get_metric_history(run.info.run_id, "fine")) == 6
    assert {LOSS, *many} <= set(run.data.metrics)
    assert {"long", "many/109"} <= set(run.data.params)


def test_the_retries_of_mlflows_client_leave_the_rng_alone(tmp_path):
    class Remote(LoggerDestination):
        def fit_end(self, state, logger):
            before = random.getstate()
            with pytest.raises(MlflowException):
                MlflowClient(servers.serve(lambda path, body: (503, {}))).get_run("0" * 32)
            assert random.getstate() == before

    def job():
        retries = {"MAX_RETRIES": "2", "BACKOFF_FACTOR": "0", "BACKOFF_JITTER": "0.001"}
        os.environ.update({f"MLFLOW_HTTP_REQUEST_{name}": value for name, value in retries.items()})
        train("run", Remote())

    assert Place(tmp_path, ()).run(job) == 0


def test_no_rank_is_left_waiting_when_rank_0_cannot_open_its_loggers(tmp_path, monkeypatch):
    def down_at_first(owner, name):
        plain = getattr(owner, name)
        failures = [ConnectionError("down")] * 2

        def call(*arguments, **options):
            if failures:
                raise failures.pop()
            return plain(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    def script(trainer):
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="6ba")

    down_at_first(wandb, "init")
    down_at_first(mlflow, "start_run")
    monkeypatch.setattr(guard, "_SLOW_SECONDS", 60)
    place = Place(tmp_path, ("mlflow", "wandb"))
    warns = ["MLFlowLogger failed in init", "WandBLogger failed in init"]
    assert place.start(parts.Sends(signal.SIGTERM, "batch_end", 3), script=script, ranks=2, warns=warns) == 75
    assert place.start(script=script, ranks=2, warns=warns) == 0
    for kind in place.kinds:
        assert place.steps(kind) == [[1, 2, 4, 5]], kind
