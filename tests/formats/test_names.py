"""Names that are part of the storage format. Renaming one breaks saved runs, often silently. Add, but never rename."""

import ast
import dataclasses
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from composer.core import Callback
from composer.loggers import FileLogger, TensorboardLogger
from composer.models import ComposerClassifier
from torch.utils.data import Dataset

import composer_ft
from composer_ft import Trainer
from composer_ft.cli import main
from composer_ft.composer_adapter.loggers.logs import _BACKENDS
from composer_ft.data import Mixture, ResumableLoader, position  # noqa: F401  It imports every cursor.
from composer_ft.data.cursors.base import Cursor
from composer_ft.data.implicit_state import ImplicitState
from composer_ft.ledger.config_diff import Change
from composer_ft.ledger.records import Branch, FitRecord, Ledger
from composer_ft.ledger.time import Span, Stamp
from composer_ft.objects.graph import Graph
from composer_ft.spikes.outliers import Recent
from composer_ft.spikes.policy import History
from composer_ft.storage.branching import StartFrom
from composer_ft.storage.manifest import FileEntry, Manifest
from composer_ft.storage.retention import Retention
from tests.ranks import exit_codes

FIELDS = {
    FitRecord: "name start run_start now last_step target stop_at horizon epoch_length finished stopped_early "
    "checkpoint setup accepted_setup accepted_changes groups_at_start groups scheduler_steps",
    Ledger: "records total_duration seed origin load_path calls_before_fit has_budget first_checkpoint resumed_from "
    "archived branch inherited",
    Branch: "run checkpoint step stage is_within_a_fit weights_only asked model",
    StartFrom: "run stage step checkpoint weights_only",
    Stamp: "iteration epoch batch sample token epoch_in_iteration token_in_iteration batch_in_epoch sample_in_epoch "
    "token_in_epoch total_wct iteration_wct epoch_wct batch_wct",
    Span: "value unit",
    Change: "key label saved now",
    Manifest: "number files ledger abandoned scores retention nonfinite rewind_points decisions",
    FileEntry: "role path size xxh3_128",
    Retention: "last every best metric mode",
    History: "fit rewind_points passed_over rewinds level decisions",
    Recent: "losses norms first_loss first_norm",
}
CLASSES = {
    "hooks": "FitTracker Preemption Logs StageStopper StageProgress Freeze ResetOptimizer SkipBatches SpikeGuard",
    "a curriculum's hooks": "DPO TrainedTemplate",
    "loaders": "ResumableLoader Mixture",
    "schedulers": "WarmupStableDecayScheduler",
    "a curriculum's components": "Model PackedText Images _Rows _Stream _Source _Sample _Packer ForLanguage ForClasses",
    "its later datasets": "Sequences Pairs _Classified _ShardsByIndex",
}


@pytest.mark.quick
@pytest.mark.parametrize("kind", FIELDS)
def test_the_fields_of_saved_records(kind):
    assert set(FIELDS[kind].split()) <= {field.name for field in dataclasses.fields(kind)}


@pytest.mark.quick
def test_the_classes_whose_names_are_saved():
    trees = (ast.parse(path.read_text()) for path in Path(composer_ft.__file__).parent.rglob("*.py"))
    defined = {node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}
    assert set(" ".join(CLASSES.values()).split()) <= defined
    assert {"File", "Tensorboard", "MLflow", "WandB"} <= set(_BACKENDS.values())


@pytest.mark.quick
def test_the_kinds_of_cursor():
    def kinds(cursor):
        return {vars(cursor).get("kind")}.union(*map(kinds, cursor.__subclasses__()))

    assert {"seek", "mixture", "delegate", "streaming", "replay", "iterator", "finished"} <= kinds(Cursor)


@pytest.mark.quick
def test_a_ledger_is_read_back_with_its_types():
    stamp = Stamp(batch=3)
    span = Span(5, "ba")
    ledger = Ledger([FitRecord("a", stamp, stamp, stamp, stamp, span, span, horizon=span)], span, origin=stamp)
    assert Ledger.from_json(ledger.to_json()) == ledger


class Levelled(Dataset):
    def __init__(self):
        self.level = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(2) * self.level, index % 2


@pytest.mark.quick
def test_the_path_of_a_resumable_loaders_epoch():
    loader = ResumableLoader(Levelled(), 2)
    state = ImplicitState(Graph(), torch.device("cpu")).add(loader, "0/1/")
    loader.load_state_dict({"epoch": 3, "sample": 0})
    assert state.get_state()["objects"]["changed"] == {"loader._layout:_Layout": {"epoch": 3}}


SOURCE = Levelled()


class StopInEvaluation(Callback):
    def batch_end(self, state, logger):
        SOURCE.level += 1

    def eval_batch_end(self, state, logger):
        os.kill(os.getpid(), signal.SIGTERM)


def script(folder):
    from composer.algorithms import GyroDropout

    model = ComposerClassifier(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout()), num_classes=2)
    Trainer(
        model=model,
        optimizers=torch.optim.Adam(model.parameters()),
        algorithms=[GyroDropout(sigma=2, tau=1)],
        callbacks=[StopInEvaluation(), StopInEvaluation()],
        loggers=[FileLogger(str(folder.parent / "log.txt")), TensorboardLogger(str(folder.parent / "events"))],
        train_dataloader=ResumableLoader(Mixture({"only": SOURCE}, {"only": 1}), 2),
        eval_dataloader=ResumableLoader(Levelled(), 2),
        eval_interval="2ba",
        max_duration="4ba",
        run_name="pinned",
        save_folder=folder,
        autoresume=True,
        progress_bar=False,
    ).fit()


def paths(value, prefix=""):
    """The dotted path of each key. Lists add nothing to it."""
    if isinstance(value, list | tuple):
        return set().union(*(paths(item, prefix) for item in value))
    if not isinstance(value, dict):
        return set()
    return set().union(*({f"{prefix}{key}"} | paths(item, f"{prefix}{key}.") for key, item in value.items()))


def keys_of_a_run(folder):
    assert exit_codes(1, lambda: script(folder)) == [75]
    (resume_state,) = folder.glob("0*/resume.state")
    (attempt,) = folder.glob("attempts/*.json")
    files = {
        "resume.state": torch.load(resume_state, weights_only=False),
        "manifest": json.loads((folder / "manifests/000001.json").read_text()),
        "attempt": json.loads(attempt.read_text()),
        "loggers.ids": json.loads(next(folder.rglob("loggers.ids")).read_text()),
        "status --json": json.loads(CliRunner().invoke(main, ["status", "--json", str(folder)]).output),
    }
    return {f"{name}: {path}" for name, content in files.items() for path in paths(content)}


def test_the_keys_and_attribute_paths_of_a_saved_run(folder):
    pinned = Path(__file__).with_name("keys.txt").read_text().splitlines()
    assert set(pinned) <= keys_of_a_run(folder)
