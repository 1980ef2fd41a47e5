"""The step that is shown is the one that the model gets."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from composer_ft.errors import ResumeWarning
from tests import parts
from tests.curriculum.batches.asking import Received, ask, inputs_of, received, refusal, shown
from tests.curriculum.files import BASE, stage, train, write
from tests.ranks import on_ranks

STAGES = [
    stage("a", "3ba", global_train_batch_size=6),
    stage("a", "27sp", global_train_batch_size=6),  # It continues the epoch, through a short batch.
    stage({"a": 1, "b": 2}, "1ep", global_train_batch_size=16),
    stage({"b": [1, 0], "c": [1, 3]}, "5ba"),
    stage("c", "70tok"),  # It continues the mixture's pass.
    stage("b", "2ep", global_train_batch_size=9),
    stage({"a": 1, "held_out": 1}, "4ba", global_train_batch_size=12),
]


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_every_step_is_right_before_during_and_after_the_run(tmp_path):
    file = write(tmp_path, *STAGES)
    before = shown(file, range(30))
    assert not (tmp_path / "run").exists()
    first = received(file, crash_at=14)
    during = shown(file, [13, 14, 20, 29])
    whole = first.inputs | received(file).inputs
    saved = files_in(tmp_path / "run")
    assert before == shown(file, whole) == whole == whole | during
    assert files_in(tmp_path / "run") == saved
    assert "There is no step 30: the run has the steps 0 to 29." in refusal(file, 30)


def test_it_works_beside_a_run_that_holds_the_lock(tmp_path):
    file = write(tmp_path, *STAGES[:2])

    class Asking(Received):
        def batch_end(self, state, logger):
            if self._step == 3:
                self.beside = on_ranks(1, lambda: shown(file, [0, 3, 7]))[0]

    train(file, watcher := Asking())
    assert watcher.beside == {step: watcher.inputs[step] for step in (0, 3, 7)}


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_ranks_share_the_batch_that_is_shown(tmp_path, ranks, monkeypatch):
    file = write(tmp_path, stage("a", "1ep", global_train_batch_size=7), *STAGES[2:4])
    of_ranks = on_ranks(ranks, lambda: received(file, "num_workers=1").inputs)
    joined = {step: [sample for inputs in of_ranks for sample in inputs[step]] for step in of_ranks[0]}
    assert shown(file, joined, "num_workers=1") == joined
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert shown(file, [0]) == {0: joined[0]}


def test_a_datasets_own_generator_is_followed_if_it_is_seeded_and_else_named(tmp_path):
    file = write(tmp_path, stage("own", "2ba"), device_train_microbatch_size=3)
    assert "a random generator of its own" in ask(file, 1)["notes"][0]
    inputs = received(file, "rank_invariant=true").inputs
    found = ask(file, 1, "rank_invariant=true")
    assert (inputs_of(found), found["notes"]) == (inputs[1], [])


def test_the_steps_after_an_early_stop_move_up(tmp_path):
    stop = {"monitor": "CrossEntropy", "target": 100, "dataset": "held_out"}
    stages = stage("a", "9ba", early_stop=stop, eval_interval="2ba"), stage("a", "4ba"), stage({"a": 1, "b": 1}, "2ba")
    file = write(tmp_path, *stages)
    assert ask(file, 10)["notes"] == ["This holds unless s0 stops early."]
    inputs = received(file, crash_at=2).inputs
    during = shown(file, range(8))
    assert during == inputs | received(file).inputs
    assert ask(file, 2)["notes"] == []


def test_a_finished_run_can_be_made_longer(tmp_path):
    file = write(tmp_path, stage("a", "3ba"), allow_changes=["duration"])
    received(file)
    ahead = shown(file, range(3, 7), "stages.0.duration=7ba")
    with pytest.warns(ResumeWarning):
        assert received(file, "stages.0.duration=7ba").inputs == ahead


@pytest.mark.parametrize(
    ("data", "change"),
    [
        ("a", "global_train_batch_size=3"),
        pytest.param("a", "datasets.a.first=50", marks=pytest.mark.slow),
        ({"a": 1, "b": 2}, "global_train_batch_size=5"),
        ({"a": 1, "b": 2}, "global_train_batch_size=40"),  # Not one such batch has been read.
        ({"a": 1, "b": 2}, "stages.0.data.a=5"),
    ],
)
def test_a_change_within_a_stage_is_followed_and_never_hidden(tmp_path, data, change):
    last = stage({"a": 1, "b": 1}, "1ba", global_train_batch_size=4)
    file = write(tmp_path, stage(data, "11ba"), last, allow_changes=["data", "batch_size"])
    old = received(file, crash_at=6).inputs
    assert "ask again once the run has resumed" in refusal(file, 7, change)
    with pytest.warns(ResumeWarning):
        new = received(file, change).inputs
    assert min(new) == 6
    assert shown(file, new, change) == new
    assert "other values than the file has now" in refusal(file, 5, change)
    assert shown(file, [0, 5]) == {0: old[0], 5: old[5]}
    assert "other values than the file has now" in refusal(file, 6)


@pytest.mark.parametrize(
    "stages",
    [
        [stage({"a": 1, "b": 2}, "9ba", name="s1")],
        [stage({"a": 1, "b": 2}, "3ba", name="same"), stage("b", "2ba", name="then")],
        [stage("a", "3ba", name="alone"), stage({"a": 3, "c": 1}, "2ba", name="then")],
    ],
    ids=["resumed", "cut", "other"],
)
def test_a_branch_goes_on_from_its_trunk_and_sends_earlier_steps_there(tmp_path, stages):
    (tmp_path / "branch").mkdir()
    received(write(tmp_path, stage("a", "2ba"), stage({"a": 1, "b": 2}, "9ba")))
    file = write(tmp_path / "branch", *stages, start_from={"run": str(tmp_path / "run"), "step": 6})
    before = shown(file, range(6, 11))
    assert before == received(file).inputs == shown(file, range(6, 11))
    assert f"its trunk's. Ask with the file whose save_folder is {tmp_path / 'run'}." in refusal(file, 5)


def test_skipped_steps_are_those_that_move_no_weight(tmp_path):
    def skip(start, end, **more):
        return [{"name": "skip_batches", "start": start, "end": end, **more}]

    stages = [
        stage("a", "6ba", algorithms=skip("1ba", "2ba")),
        stage("b", "2ep", global_train_batch_size=8, algorithms=skip("0.5dur", "0.6dur")),
        stage("c", "5ba", algorithms=[*skip(13, 14, clock="run"), *skip("12sp", "13sp")]),
    ]
    file = write(tmp_path, *stages, algorithms=[*skip("0.2dur", "0.3dur"), *skip("2ep", "3ep")])
    before = {step for step in range(17) if ask(file, step)["skipped"]}
    assert before == received(file).idle == {step for step in range(17) if ask(file, step)["skipped"]}
    assert len(before) == 9
    assert ask(file, 1)["skipped"] == "skip_batches passes over 1ba to 2ba of the stage"

    added = ask(file, 0, "algorithms.0.start=0dur")
    assert added["skipped"] is None
    assert "trained with other algorithms" in added["notes"][0]


class Poisoned(parts.Numbered):
    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        return features * (torch.nan if index in (3, 17) else 1), label


POISONED = {**BASE, "datasets": {"a": {"name": f"{__name__}.Poisoned", "length": 48}}}


@pytest.mark.parametrize("patience", [8, 1], ids=["skip", "rewind"])
def test_what_the_guard_has_skipped_is_said_to_be(tmp_path, patience):
    file = write(
        tmp_path,
        stage("a", "1ep", algorithms={"spike_guard": {"patience": patience}}),
        stage("a", "1ba", lr=0),
        base=POISONED,
        allow_nonfinite=["*"],
    )
    assert "only the log tells" in ask(file, 0)["notes"][0]
    idle = received(file).idle - {12}
    assert len(idle) >= 2
    assert {step for step in range(12) if ask(file, step)["skipped"]} == idle


def test_an_algorithm_that_alters_batches_is_named(tmp_path):
    file = write(tmp_path, stage("a", "2ba"), stage("b", "2ba", algorithms={"mixup": {}}))
    assert ask(file, 1)["notes"] == []
    assert ask(file, 2)["notes"] == ["This is the batch before mix_up, which may alter what the model gets."]


@pytest.mark.slow
def test_runs_of_earlier_releases_are_followed(tmp_path, monkeypatch):
    formats = Path(__file__).parents[2] / "formats"
    monkeypatch.chdir(shutil.copytree(formats / "edition-1", tmp_path / "copy"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    trained = json.loads(Path("trained.json").read_text())["input_ids"]
    with pytest.warns(ResumeWarning):
        train("run.yaml")
    samples = [sample for step in range(-(-len(trained) // 4)) for sample in ask("run.yaml", step)["samples"]]
    assert [sample["input_ids"][: sum(sample["attention_mask"])] for sample in samples] == trained

    file = formats / "curriculum-1.yaml"
    folder = f"save_folder={shutil.copytree(formats / 'curriculum-1', tmp_path / 'first')}"
    whole = received(file, f"save_folder={tmp_path / 'whole'}").labels
    assert {step: [one["values"]["label"] for one in ask(file, step, folder)["samples"]] for step in whole} == whole


def test_a_far_step_reads_only_its_own_samples(tmp_path, monkeypatch):
    file = write(tmp_path, stage({"a": [1, 2], "b": 1}, "1000000000000ba"), stage("c", "1000000000000ep"))
    read = []
    monkeypatch.setattr(parts.Numbered, "__getitem__", lambda self, index: read.append(index) or index)
    for step in (10**12 - 1, 5 * 10**12):
        assert [sample["index"] for sample in ask(file, step)["samples"]] == read
        read.clear()
