"""Start a script with loggers in a process of its own, and read back what each backend holds."""

import json
import multiprocessing
import os
import re
import signal
import warnings
from collections import defaultdict

import psutil
import torch.utils.tensorboard  # noqa: F401  Once, and not in each fork.
import wandb
from composer.core import Callback
from composer.loggers import FileLogger, MLFlowLogger, TensorboardLogger, WandBLogger
from mlflow import MlflowClient
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from composer_ft.composer_adapter.loggers.wandb_offline import wandb_records
from composer_ft.errors import ResumeWarning
from composer_ft.storage import background
from tests import parts
from tests.ranks import exit_codes

ALL = ("file", "tensorboard", "mlflow", "wandb")
LOSS, ACCURACY, FIT = "loss/train/total", "metrics/eval/MulticlassAccuracy", "composer_ft/fit"
KILLED = -signal.SIGKILL
_EVERY_VALUE_THAT_IS_READ = {
    "log_duplicated_metric_every_n_steps": 0,
    "log_system_metrics": False,
    "ignore_metrics": ["time/*", "trainer/*", "metrics/train/*"],
}


class Kill(Callback):
    """As a machine goes: with W&B's own process, and whatever that has not written yet."""

    def __init__(self, batch, event="batch_end"):
        self.moment = event, batch

    def run_event(self, event, state, logger):
        if (event.value, int(state.timestamp.batch)) == self.moment:
            background.wait_for_all()
            for process in psutil.Process().children(recursive=True):
                process.kill()
            os.kill(os.getpid(), signal.SIGKILL)


def one_fit(trainer):
    trainer.fit(train_dataloader=parts.loader(), duration="6ba")


class Place:
    """A working directory, in which each logger has its default place."""

    def __init__(self, path, kinds=ALL):
        self.path, self.kinds = path, kinds
        path.mkdir(exist_ok=True)
        self.store = (path / "mlruns").as_uri()
        MlflowClient(self.store).search_experiments()  # It imports much at its first use, which no fork need repeat.

    def start(self, *callbacks, script=one_fit, folder="run", given=None, ranks=1, before=None, warns=(), **options):
        """The exit code. ``given`` has arguments for the loggers. ``warns`` has a pattern for each expected warning."""
        seen = multiprocessing.get_context("fork").SimpleQueue()  # No file, as the job's disk may be full.

        def job():
            if warns:
                warnings.simplefilter("always", ResumeWarning)
                warnings.showwarning = lambda text, kind, *rest: kind is ResumeWarning and seen.put(str(text))
            if before is not None:
                before()
            own = {"mlflow": {"tracking_uri": self.store, **_EVERY_VALUE_THAT_IS_READ}}
            kinds = zip(ALL, (FileLogger, TensorboardLogger, MLFlowLogger, WandBLogger), strict=True)
            loggers = [
                kind(**own.get(name, {}), **(given or {}).get(name, {})) for name, kind in kinds if name in self.kinds
            ]
            trainer = parts.trainer(folder, *callbacks, loggers=loggers, **options)
            try:
                script(trainer)
            finally:
                trainer.close()

        code = self.run(job, ranks)
        texts = []
        while not seen.empty():
            texts.append(seen.get())
        seen.close()
        assert all(any(re.search(pattern, text) for text in texts) for pattern in warns), texts
        assert all(any(re.search(pattern, text) for pattern in warns) for text in texts), texts
        return code

    def run(self, job, ranks=1):
        def in_here():
            os.chdir(self.path)
            os.environ.update({f"WANDB_{name}DIR": str(self.path) for name in ("", "CACHE_", "CONFIG_", "DATA_")})
            try:
                job()
            finally:
                wandb.teardown()

        (code,) = set(exit_codes(ranks, in_here))
        return code

    def runs(self, kind):
        """For each run, oldest first: each key's steps and values."""
        return getattr(self, f"_{kind}")()

    def steps(self, kind, key=LOSS):
        return [[step for step, _ in run[key]] for run in self.runs(kind)]

    def mlflow_runs(self):
        client = MlflowClient(self.store)
        experiment = client.get_experiment_by_name("my-mlflow-experiment").experiment_id
        return client.search_runs([experiment], order_by=["start_time"])

    def wandb_starts(self):
        paths = sorted(self.path.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
        return [(path.stem.removeprefix("run-"), list(wandb_records(path))) for path in paths]

    def _file(self):
        paths = sorted(self.path.glob("test/logs-rank0*"), key=lambda path: (len(path.name), path))
        found = (re.findall(r"^\[metric\]\[batch=(\d+)\]: (\S+): (\S+) $", path.read_text(), re.M) for path in paths)
        return [_by_key((key, int(step), float(value)) for step, key, value in lines) for lines in found]

    def _tensorboard(self):
        runs = []
        for folder in sorted(self.path.glob("tensorboard_logs/*")):
            old = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()
            runs.append(_by_key((key, e.step, e.value) for key in old.Tags()["scalars"] for e in old.Scalars(key)))
            new = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
            assert [item.step for item in new.Tensors(LOSS)] == [step for step, _ in runs[-1][LOSS]]
        return runs

    def _mlflow(self):
        history = MlflowClient(self.store).get_metric_history
        runs = ([item for key in r.data.metrics for item in history(r.info.run_id, key)] for r in self.mlflow_runs())
        return [_by_key(sorted((item.key, item.step, item.value) for item in run)) for run in runs]

    def _wandb(self):
        runs = defaultdict(list)
        for run_id, records in self.wandb_starts():
            rows = (record.history for record in records if record.HasField("history"))
            runs[run_id] += [
                (item.key or item.nested_key[0], row.step.num, json.loads(item.value_json))
                for row in rows
                for item in row.item
            ]
        return [_by_key(values) for values in runs.values()]


def _by_key(values):
    run = defaultdict(list)
    for key, step, value in values:
        run[key].append((step, value))
    return run
