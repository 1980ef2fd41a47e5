"""``composer-ft eval`` gives the scores that the run has logged, keeps them, and leaves a live run alone."""

import errno
import importlib.util
import json
import logging
import math
import os
import shutil
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch
from composer.core import Algorithm, Event
from composer.models import ComposerClassifier
from torch import nn

from composer_ft import ResumeWarning
from composer_ft.attempts.scores import read_scores
from composer_ft.cli import main
from composer_ft.curriculum.scoring import scorer, watch
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.registry import backend_for
from composer_ft.testing.harness.job import Job
from tests import parts
from tests.curriculum import files
from tests.curriculum.chat_models import Watcher, curriculum, jsonl
from tests.curriculum.files import command, logged, stage, train, write
from tests.ranks import on_ranks, streaming_lock, wait_until

EVALUATED = {"eval_datasets": ["held_out"], "eval_interval": "2ba"}
FORMATS = Path(__file__).parents[1] / "formats"
HOOK = {}
"""``forward`` is called at each pass of a ``Hooked`` model that evaluates."""


class Hooked(ComposerClassifier):
    def __init__(self):
        super().__init__(parts.model().module, num_classes=parts.CLASSES)

    def eval_forward(self, batch, outputs=None):
        return HOOK.get("forward", lambda logits: logits)(super().eval_forward(batch, outputs))


class Projected(Hooked):
    """No checkpoint holds its random directions, nor its ``scale``."""

    def __init__(self, scale=1):
        directions = scale * torch.randn(parts.CLASSES)  # First, as the layers have a seed of their own.
        super().__init__()
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, batch):
        return super().forward(batch) * self.directions


def counted():
    """Notes how many of the models before it are still in memory."""
    model = parts.model()
    HOOK.setdefault("alive", []).append(sum(weight() is not None for weight in HOOK.setdefault("weights", [])))
    HOOK["weights"].append(weakref.ref(model.module[0].weight))
    return model


class Sharpens(Algorithm):
    """Acts within an evaluation by its own clock, and has set an attribute of the model in training."""

    def match(self, event, state):
        return event in (Event.EVAL_AFTER_FORWARD, Event.BATCH_END)

    def apply(self, event, state, logger):
        if event is Event.BATCH_END:
            state.model.module[1].eps += 0.1
        else:
            state.outputs = state.outputs * (1 + float(state.get_elapsed_duration()))


class Pictures(parts.Numbered):
    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        return features.sin().repeat(3, 8, 2) + torch.rand(3, 8, 8), label


def convolutional():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, 2), nn.Flatten(), nn.Linear(64, 3)
    return ComposerClassifier(nn.Sequential(*layers), num_classes=parts.CLASSES)


@pytest.fixture(autouse=True)
def no_hook():
    yield
    HOOK.clear()


@pytest.fixture
def file(tmp_path):
    return write(tmp_path, stage("a", "4ba"), stage("b", "2ba"), model=f"{__name__}.Hooked", **EVALUATED)


def scored(file, *arguments):
    result = command("eval", file, "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_constant=pytest.fail)


def by_step(rows):
    return {row["step"]: row["scores"] for row in rows}


def logged_by_step(scores):
    found = {}
    for step, dataset, values in scores:
        found.setdefault(step, {}).update({f"{dataset}/{name}": value for name, value in values.items()})
    return found


def trained(file, *overrides):
    train(file, watcher := Watcher(), overrides=overrides)
    return logged_by_step(watcher.scores)


def passes_of(action):
    passes = []
    HOOK["forward"] = lambda logits: passes.append(1) or logits
    action()
    return len(passes)


EMA = {"ema": {"half_life": "2ba"}}
PICTURES = {"model": f"{__name__}.convolutional", "datasets": dict.fromkeys(["a", "held_out"], f"{__name__}.Pictures")}
RUNS = {
    "EMA of the run and of a stage": (
        [stage("a", "2ba", algorithms=EMA), stage("b", "4ba", device_train_microbatch_size=3)],
        {"algorithms": {"ema": {"half_life": "3ba", "ema_start": "3ba"}}},
    ),
    "layers that stages change": (
        [
            stage("a", "2ba"),
            stage("a", "2ba", algorithms={"squeeze_excite": {"min_channels": 4, "latent_channels": 2}}),
            stage("a", "2ba", algorithms={"blur_pool": {"min_channels": 4}, **EMA}),
        ],
        PICTURES | {"algorithms": ["channels_last"], "eval_subset_num_batches": 2, "device_eval_batch_size": 3},
    ),
    "an algorithm of the user's, and a stream": (
        [stage("a", "2ba"), stage("b", "4ba", algorithms=[f"{__name__}.Sharpens"])],
        {"eval_datasets": ["held_out", "stream"]},
    ),
    "SWA": (
        [stage("a", "8ba")],
        {"algorithms": {"swa": {"swa_start": "0.25dur", "swa_end": "0.6dur", "update_interval": "1ba"}}},
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "SWA")) for name in RUNS])
def test_the_scores_are_those_that_the_run_has_logged(tmp_path, name):
    stages, keys = RUNS[name]
    file = write(tmp_path, *stages, **EVALUATED | keys)
    expected = trained(file)
    assert by_step(scored(file, "--checkpoint", "all")) == expected
    assert len({str(values) for values in expected.values()}) > 2


@pytest.mark.older_transformers
@pytest.mark.parametrize(
    "model",
    [{"lora": {"r": 2, "target_modules": ["q_proj"]}, "add_tokens": "+1?"}, pytest.param({}, marks=pytest.mark.slow)],
)
def test_packed_conversations_and_preferences_against_the_saved_reference(tmp_path, llama, model):
    stages = stage("packed", "2ba"), stage("pairs", "4ba", loss={"name": "dpo", "beta": 0.3}, algorithms=EMA)
    keys = {"eval_datasets": ["packed", "pairs", "prose"], "eval_interval": "2ba", "save_interval": "2ba"}
    file = curriculum(tmp_path, llama, *stages, model=model, eval_subset_num_batches=1, **keys)
    expected = trained(file)
    assert by_step(scored(file, "--checkpoint", "all")) == expected
    assert expected[6]["pairs/DPOLoss"] < math.log(2) - 1e-4


@pytest.mark.parametrize(
    "keys",
    [
        {"rank_invariant": True, "device_train_microbatch_size": 1, "algorithms": EMA},
        {
            "parallelism_config": {"fsdp2": {}},
            "algorithms": EMA,
            "device_eval_batch_size": 3,
            "eval_subset_num_batches": 1,
        },
        {"datasets": files.BASE["datasets"] | {"held_out": {"name": "tests.curriculum.files.numbered", "length": 10}}},
    ],
)
def test_a_run_of_two_ranks_scores_the_same_samples(tmp_path, keys):
    file = write(tmp_path, stage("a", "4ba"), precision="fp32", **EVALUATED, **keys)
    expected = on_ranks(2, lambda: trained(file))[0]
    found = by_step(scored(file, "--checkpoint", "all"))
    assert found == {
        step: pytest.approx(values, rel=0 if "rank_invariant" in keys else 1e-6, abs=0)
        for step, values in expected.items()
    }


@pytest.mark.filterwarnings("ignore::composer_ft.ResumeWarning")
def test_a_run_of_edition_1_is_scored_on_its_own_tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / "edition-1", tmp_path / "copy"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    overrides = ["eval_datasets=[prose]", "eval_subset_num_batches=1"]
    (old,) = scored("run.yaml", *overrides)
    expected = trained("run.yaml", *overrides)
    assert by_step(scored("run.yaml", *overrides)) == {max(expected): expected[max(expected)]}
    assert old["step"] < max(expected)


@pytest.mark.slow
def test_shards_are_fetched_into_a_cache_that_the_run_does_not_use(tmp_path, llama):
    import streaming

    with streaming.MDSWriter(out=str(tmp_path / "shards"), columns={"text": "str"}) as writer:
        for number in range(12):
            writer.write({"text": f"{number} and one make {number + 1}."})
    sets = {"papers": {"name": "streaming", "remote": "shards", "local": "fetched", "shuffle": False}}
    keys = {"eval_datasets": ["papers"], "eval_interval": "1ba", "save_interval": "1ba", "eval_subset_num_batches": 2}
    file = curriculum(tmp_path, llama, stage("prose", "2ba"), sets=sets, **keys)
    with streaming_lock():
        train(file, watcher := Watcher())  # It keeps the run's dataset open.
        assert by_step(scored(file, "--checkpoint", "all")) == logged_by_step(watcher.scores)


def test_only_what_is_new_or_has_changed_is_scored_and_no_training_data_is_built(file):
    expected = trained(file)
    files.BUILT.clear()
    assert passes_of(lambda: scored(file)) == 2
    assert files.BUILT == [700]
    assert passes_of(lambda: scored(file, "--checkpoint", "all")) == 4
    assert passes_of(lambda: scored(file, "--checkpoint", 1, "eval_datasets=[held_out, c]")) == 5
    assert passes_of(lambda: scored(file, "device_train_microbatch_size=1")) == 8
    assert by_step(scored(file, "datasets.held_out.first=701"))[6] != expected[6]
    assert [score.step for score in read_scores(backend_for(file.parent / "run"))] == [2, 6]
    command("prune", file.parent / "run", "--keep", 1)
    (row,) = scored(file, "--checkpoint", 2)
    assert (row["kept"], row["scores"]) == (False, expected[4])
    assert "has no checkpoint 9. It has: 3." in command("eval", file, "--checkpoint", 9).output


@pytest.mark.slow
def test_a_row_of_the_same_size_in_a_stream_is_noticed(tmp_path, llama):
    sets = {
        "rows": {"name": "hf", "data_files": jsonl(tmp_path / "rows.jsonl", [{"text": "ab" * 500}]), "streaming": True}
    }
    file = curriculum(tmp_path, llama, stage("prose", "1ba"), sets=sets, eval_datasets=["rows"])
    assert trained(file) == (before := by_step(scored(file)))
    jsonl(tmp_path / "rows.jsonl", [{"text": "cd" * 500}])
    assert by_step(scored(file)) != before


@pytest.mark.parametrize(("key", "kind"), [("model", "Hooked"), ("algorithms", "Sharpens")])
def test_an_edit_to_the_users_code_is_noticed_but_not_a_comment(tmp_path, monkeypatch, key, kind):
    code = tmp_path / f"own_scored_{key}.py"
    (helper := tmp_path / f"helps_{key}.py").write_text("SCALE = 1\n")
    code.write_text(f"from {__name__} import {kind}\ndef build():\n    import {helper.stem}\n    return {kind}()\n")
    monkeypatch.syspath_prepend(tmp_path)
    keys = {"model": f"{__name__}.Hooked", key: f"{code.stem}.build"}
    train(file := write(tmp_path, stage("a", "2ba"), **keys, **EVALUATED))
    counts = []
    for edited, line in ((code, ""), (code, "# A remark.\n"), (code, "TEMPERATURE = 2\n"), (helper, "SCALE = 2\n")):
        edited.write_text(edited.read_text() + line)
        del sys.modules[code.stem]  # As in a new process.
        counts.append(passes_of(lambda: scored(file)))
    assert counts == [2, 0, 2, 2]


def test_a_module_that_is_loaded_by_name_counts_and_one_that_the_run_never_loads_is_not_run(tmp_path, monkeypatch):
    (tmp_path / "never_run.py").write_text("raise SystemExit\n")
    (helper := tmp_path / "by_name.py").write_text("SCALE = 1\n")
    lines = f"from {__name__} import Hooked", "__import__('by_name')", "def unused(): from never_run import main"
    (tmp_path / "loads_by_name.py").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    train(file := write(tmp_path, stage("a", "2ba"), model="loads_by_name.Hooked", **EVALUATED))
    counts = []
    for line in ("", "", "SCALE = 2\n"):
        helper.write_text(helper.read_text() + line)
        del sys.modules["loads_by_name"], sys.modules["by_name"]  # As in a new process.
        counts.append(passes_of(lambda: scored(file)))
    assert counts == [2, 0, 2]


def install(folder, modules, origin):
    """Leave the files that an installer does. The distribution has the name of the first module."""
    name = next(iter(modules)).partition("/")[0].removesuffix(".py")
    (notes := folder / f"{name}-1.0.dist-info").mkdir(parents=True, exist_ok=True)
    for path, code in modules.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(code)
    (notes / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (notes / "RECORD").write_text("".join(f"{path},,\n" for path in (*modules, f"{notes.name}/RECORD")))
    (notes / "INSTALLER").write_text("conda\n" if origin == "conda" else "pip\n")
    if origin != "index":
        (notes / "direct_url.json").write_text('{"url": "file:///project", "dir_info": {}}')


def passes_after_each(file, change):
    """Score in a new process after ``change`` has written the same twice, and then something else."""
    change("")
    on_ranks(1, lambda: train(file) and None)
    counts = []
    for line in ("", "", "SCALE = 2\n"):
        change(line)
        counts += on_ranks(1, lambda: passes_of(lambda: scored(file)))
    return counts


MINE = f"from {__name__} import Hooked\ndef later():\n    import helper\n"


@pytest.mark.parametrize(
    ("named", "origin", "passes"),
    [("mine", "index", 2), ("script", "folder", 2), ("script", "index", 0), ("script", "conda", 0)],
)
def test_all_of_an_installed_package_counts_unless_it_is_a_library(tmp_path, monkeypatch, named, origin, passes):
    def change(line):
        install(tmp_path / "site", {"mine/__init__.py": MINE, "helper.py": line}, origin)

    (tmp_path / "script.py").write_text("from mine import Hooked\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    file = write(tmp_path, stage("a", "2ba"), model=f"{named}.Hooked", **EVALUATED)
    assert passes_after_each(file, change) == [2, 0, passes]


def test_so_does_another_of_the_users_packages(tmp_path, monkeypatch):
    install(tmp_path / "site", {"mine/__init__.py": MINE}, "folder")
    monkeypatch.syspath_prepend(tmp_path / "site")
    file = write(tmp_path, stage("a", "2ba"), model="mine.Hooked", **EVALUATED)
    assert passes_after_each(file, lambda line: install(tmp_path / "site", {"helper.py": line}, "folder")) == [2, 0, 2]


def test_a_module_counts_in_a_folder_that_has_no_init_file(tmp_path):
    (helper := tmp_path / "helper/deep/part.py").parent.mkdir(parents=True)
    (tmp_path / "mine.py").write_text(MINE.replace("import helper", "from helper.deep.part import SCALE"))
    file = write(tmp_path, stage("a", "2ba"), model="mine.Hooked", **EVALUATED)
    assert passes_after_each(file, helper.write_text) == [2, 0, 2]


def test_a_module_counts_that_only_the_finder_of_an_editable_install_knows(tmp_path, monkeypatch):
    class Finder:
        def find_spec(self, name, path=None, target=None):
            return importlib.util.spec_from_file_location(name, helper) if name == "helper" else None

    (helper := tmp_path / "project/helper.py").parent.mkdir()
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    file = write(tmp_path, stage("a", "2ba"), model="mine.Hooked", **EVALUATED)
    assert passes_after_each(file, helper.write_text) == [2, 0, 2]


@pytest.mark.slow
def test_a_set_with_a_generator_of_its_own_is_the_same_for_each_checkpoint(file):
    first = trained(file, "eval_datasets=[own]")[2]
    everything = scored(file, "eval_datasets=[own]", "--checkpoint", "all")
    shutil.rmtree(file.parent / "run" / "scores")
    assert everything[0]["scores"] == first
    assert everything[-1:] == scored(file, "eval_datasets=[own]")


def test_each_model_is_freed_before_the_next_is_built(tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "_PARAMETERS_WORTH_A_COLLECTION", 0)
    train(file := write(tmp_path, stage("a", "4ba"), model=f"{__name__}.counted", algorithms=EMA, **EVALUATED))
    HOOK.update(weights=[], alive=[])
    scored(file, "--checkpoint", "all")
    assert HOOK["alive"] == [0, 0]


def in_a_process(file, *arguments):
    def evaluate(rank):
        logging.basicConfig(filename=file.parent / f"errors-{os.getpid()}", force=True)
        main(["eval", str(file), *arguments], standalone_mode=False)

    output = file.parent / f"output-{len(list(file.parent.glob('output-*')))}"
    output.touch()
    return Job(evaluate, 1, [output], None), output


def test_a_killed_evaluation_goes_on_where_it_was(file):
    expected = trained(file)
    left = iter(range(3, -1, -1))
    HOOK["forward"] = lambda logits: logits if next(left) else os.kill(os.getpid(), signal.SIGKILL)
    with in_a_process(file, "--checkpoint", "all")[0] as job:
        assert job.wait(60) == [-signal.SIGKILL]
    assert passes_of(lambda: scored(file, "--checkpoint", "all")) == 4
    assert by_step(scored(file, "--checkpoint", "all")) == expected


def test_two_watchers_follow_a_run_through_restarts_and_leave_no_trace(file, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_SECONDS_BETWEEN_LOOKS_ON_A_DISK", 0.02)
    (one, lines), (other, text) = in_a_process(file, "--watch", "--json"), in_a_process(file, "--watch")
    with one, other:
        wait_until(lambda: sum("Waiting" in path.read_text() for path in tmp_path.glob("errors-*")) == 2, "both")
        assert not (tmp_path / "run").exists()
        logged(file, crash_at=5)
        wait_until(lambda: lines.read_text().count("\n") == 2, "two scores")
        (tmp_path / "new").mkdir()
        longer = [stage("a", "4ba"), stage("b", "2ba"), stage("c", "2ba", name="[bold]last")]
        keys = {"model": f"{__name__}.Hooked", "save_folder": str(tmp_path / "run"), **EVALUATED}
        write(tmp_path / "new", *longer, **keys).replace(file)
        train(file, watched := Watcher())
        assert one.wait(60) + other.wait(60) == [0, 0]
    train(file, alone := Watcher(), overrides=[f"save_folder={tmp_path / 'alone'}"])
    parts.assert_same(watched.weights, alone.weights)
    assert by_step(map(json.loads, lines.read_text().splitlines())) == logged_by_step(alone.scores)
    assert len(parts.records(tmp_path / "run")) == 2
    losses = {step: values["held_out/CrossEntropy"] for step, values in logged_by_step(alone.scores).items()}
    assert f"{min(losses.values()):.4f} *" in text.read_text()
    assert f"{max(losses.values()):.4f} *" not in text.read_text()
    assert "[bold]last" in text.read_text()


def test_a_pruned_checkpoint_is_no_error_and_a_damaged_one_is_named(file, folder, notices):
    train(file)
    parts.payloads(folder)[2].write_bytes(b"torn")
    result = command("eval", file, "--json")
    assert (result.exit_code, json.loads(result.stdout)[0]["checkpoint"]) == (1, 2)
    assert "damaged: 3." in result.stderr
    assert any(line.startswith("Checkpoint 3 is damaged") and "4 bytes" in line for line in notices())
    with pytest.warns(ResumeWarning):
        train(file)
    shutil.rmtree(folder / "scores")
    HOOK["forward"] = lambda logits: command("prune", folder, "--keep", 1) and logits
    rows = scored(file, "--checkpoint", "all")
    assert [(row["checkpoint"], row["kept"]) for row in rows] == [(1, False), (4, True)]


def test_json_stays_json_with_nan_a_talkative_model_and_a_folder_that_cannot_be_written(file, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    train(file)
    monkeypatch.setattr(LocalBackend, "publish", refuse)  # Permissions do not bind root.
    monkeypatch.setattr(LocalBackend, "overwrite", refuse)
    HOOK["forward"] = lambda logits: print("Hello") or logits * math.nan
    with pytest.warns(ResumeWarning, match="only printed"):
        assert scored(file)[0]["scores"]["held_out/CrossEntropy"] is None


def test_mistakes_are_named(file):
    train(file)
    mistakes = [
        (["model=tests.parts.model"], "is not what checkpoint 3 was trained with"),
        (["algorithms=[ema]"], "algorithms in the file"),
        (["eval_datasets=[]"], "it has no evaluation sets"),
        (["save_folder=nowhere"], "--watch waits for the first"),
        (["--checkpoint", "best"], "or all; not 'best'"),
        (["--checkpoint", 1, "--watch"], "leave --checkpoint out"),
    ]
    for arguments, message in mistakes:
        result = command("eval", file, *arguments)
        assert result.exit_code != 0
        assert message in result.output


def test_the_seed_is_the_runs_and_only_scores_of_the_checkpoints_own_model_are_kept(tmp_path):
    keys = {"model": {"name": f"{__name__}.Projected"}, **EVALUATED}
    first = trained(write(tmp_path, stage("a", "2ba"), **keys), "seed=3")
    file = write(tmp_path, stage("a", "2ba"), stage("b", "2ba"), **keys)
    with pytest.warns(ResumeWarning):
        second = trained(file, "seed=3", "model.scale=5", "allow_changes=[model]")
    assert by_step(scored(file, "model.scale=5")) == second
    with pytest.warns(ResumeWarning, match="so they are not kept"):
        assert by_step(scored(file, "model.scale=5", "--checkpoint", 1)) != first
    assert by_step(scored(file, "--checkpoint", 1)) == first
    assert by_step(scored(file, "model.scale=5", "--checkpoint", 1)) == first
    assert "Restore the saved values" in command("eval", file, "model.scale=7", "allow_changes=[model]").output


def test_an_average_that_the_run_has_dropped_since_still_counts(tmp_path):
    file = write(tmp_path, stage("a", "4ba"), **EVALUATED)
    with pytest.raises(parts.Crash):
        train(file, watcher := Watcher(), parts.Log(crash_at=3), overrides=["algorithms=[ema]"])
    with pytest.warns(ResumeWarning):
        train(file, overrides=["allow_changes=[algorithms]"])
    with pytest.warns(ResumeWarning, match="The run has changed that since"):
        assert by_step(scored(file, "--checkpoint", 1)) == logged_by_step(watcher.scores)


@pytest.mark.parametrize(
    ("first", "weights_only"),
    [({"name": "new"}, False), ({"name": "new"}, True), pytest.param({"name": "s1"}, False, marks=pytest.mark.slow)],
)
def test_a_branch_with_the_copy_of_its_trunks_checkpoint(tmp_path, first, weights_only):
    stages = stage("a", "2ba", algorithms=[f"{__name__}.Sharpens"]), stage("b", "4ba", algorithms=EMA)
    of_the_trunk = trained(write(tmp_path, *stages, seed=3, **EVALUATED))
    point = {"run": str(tmp_path / "run"), "step": 4, "weights_only": weights_only}
    (tmp_path / "branch").mkdir()
    file = write(tmp_path / "branch", stages[1] | first, start_from=point, eval_first=weights_only, **EVALUATED)
    expected = trained(file)
    assert by_step(scored(file, "--checkpoint", "all")) == expected | ({} if weights_only else {4: of_the_trunk[4]})


@pytest.mark.slow
def test_a_run_in_a_bucket(file, bucket):
    def run_and_score():
        expected = trained(file, f"save_folder={bucket.url}")
        assert by_step(scored(file, f"save_folder={bucket.url}", "--checkpoint", "all")) == expected
        return passes_of(lambda: scored(file, f"save_folder={bucket.url}")), len(read_scores(backend_for(bucket.url)))

    assert on_ranks(1, run_and_score) == [(0, 3)]
