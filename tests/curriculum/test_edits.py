"""Editing the file of a run that has begun."""

import re
import shutil
from pathlib import Path

import pytest

from composer_ft import SetupChangedError
from composer_ft.checkpoint import safe_load
from tests import parts
from tests.curriculum import files
from tests.curriculum.files import command, line_of, logged, stage, write

STAGES = stage("a", "3ba"), stage({"a": 0.3, "b": 0.7}, "3ba"), stage("c", "4ba"), stage("b", "2ba")
allowed = pytest.mark.filterwarnings("ignore:.*allowed changes")


def begun(place, **keys):
    """A run that stands two steps into its third stage."""
    logged(write(place, *STAGES, **keys), crash_at=9)


def edited(index, **keys):
    return [{**given, **keys} if number == index else given for number, given in enumerate(STAGES)]


def test_a_restart_builds_only_the_data_ahead_and_loads_one_checkpoint(tmp_path, monkeypatch):
    begun(tmp_path)
    loaded, read = [], safe_load.read
    monkeypatch.setattr(safe_load, "read", lambda *given: loaded.append(given[1].split("/")[-1]) or read(*given))
    files.BUILT.clear()
    assert logged(tmp_path / "a.yaml").steps == [8, 9, 10, 11]
    assert (sorted(files.BUILT), sorted(loaded)) == ([100, 200], ["ep2-ba8-rank0.pt", "resume.state"])
    files.BUILT.clear()
    assert (logged(tmp_path / "a.yaml").steps, files.BUILT) == ([], [])


@pytest.mark.parametrize(
    ("future", "steps"), [([], 2), ([stage("a", "1ep", lr=1)], 7), ([stage("b", "1ba"), stage("own", "1ba")], 4)]
)
def test_stages_that_have_not_begun_can_be_removed_changed_and_added(tmp_path, future, steps):
    begun(tmp_path)
    assert len(logged(write(tmp_path, *STAGES[:3], *future)).steps) == steps


@pytest.mark.parametrize("index", [1, 2], ids=["finished", "running"])
@pytest.mark.parametrize(
    ("key", "value", "option"),
    [
        ("data", "held_out", "data"),
        ("global_train_batch_size", 2, "batch_size"),
        ("lr", 0.5, "lr"),
        ("scheduler", "cosine", "scheduler"),
        ("freeze", "*.0.*", "algorithms"),
        ("name", "renamed", "name"),
    ],
)
@allowed
def test_a_change_to_a_begun_stage_is_refused_with_its_line_until_allowed(tmp_path, index, key, value, option):
    begun(tmp_path)
    file, before = write(tmp_path, *edited(index, **{key: value})), parts.files_in(tmp_path / "run")
    line = line_of(file, "size: 2" if value == 2 else str(value))
    for name in ("plan", "run"):
        output = command(name, file).output
        assert f"a.yaml:{line}: stages.{index}.{key}" in output
        assert f'allow_changes=["{option}"]' in output
    assert parts.files_in(tmp_path / "run") == before
    with pytest.warns(UserWarning):
        logged(file, f"allow_changes={option}", crash_at=3)
    assert logged(file).steps[-1] == 11


@pytest.mark.parametrize(
    ("override", "place"),
    [("datasets.a.length=21", "datasets.a"), ("optimizer.weight_decay=0", "optimizer"), ("seed=1", "seed")],
)
def test_a_change_at_the_top_that_reaches_a_finished_stage_is_refused(tmp_path, override, place):
    begun(tmp_path)
    with pytest.raises(SetupChangedError, match=rf"(?s): {place} has changed.*fit 1"):
        logged(tmp_path / "a.yaml", override)


def test_a_finished_stage_keeps_its_length_whatever_is_allowed(tmp_path):
    begun(tmp_path)
    with pytest.raises(SetupChangedError, match=r"(?s)stages\.0\.duration.*Its length cannot change"):
        logged(write(tmp_path, *edited(0, duration="4ba")), "allow_changes=duration")


def test_another_spelling_is_no_change(tmp_path):
    begun(tmp_path, algorithms={"ema": {"half_life": "10ba"}})
    stages = stage("a", "3 steps"), stage({"b": 70, "a": "30%"}, "3ba"), *STAGES[2:]
    file = write(tmp_path, *stages, algorithms=[{"name": "composer.algorithms.EMA", "half_life": "10ba"}])
    assert logged(file, "optimizer={lr: 1e-1, name: AdamW}").steps == [8, 9, 10, 11]


def test_a_damaged_end_of_a_stage_brings_its_data_back(tmp_path):
    file = write(tmp_path, *STAGES)
    reference = logged(file, f"save_folder={tmp_path / 'reference'}")
    logged(file, crash_at=4)
    parts.payloads(tmp_path / "run")[-1].write_bytes(b"torn")
    with pytest.warns(UserWarning, match="Falling back"):
        assert logged(file).batches == reference.batches[2:]


def test_the_plan_says_what_a_restart_would_skip(tmp_path):
    begun(tmp_path, scheduler="linear_decay")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    output = command("plan", tmp_path / "a.yaml").output
    assert re.findall(r"skipped|resumes after step \d|trains", output) == ["skipped"] * 2 + [
        "resumes after step 2",
        "trains",
    ]
    assert re.search(r"2 s1 +3 +12 +84 +a 0.18, b 0.42 +0.075, 0.075, 0.058", output)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.filterwarnings("ignore:.*differ bitwise", "ignore:.*its CrossEntropy score depends")
def test_a_curriculum_that_the_first_release_began_goes_on(tmp_path):
    """The folder holds this file's first 4 steps. It lacks the file's words, so stages are checked by their data."""
    formats = Path(__file__).parents[1] / "formats"
    file, folder = formats / "curriculum-1.yaml", shutil.copytree(formats / "curriculum-1", tmp_path / "run")
    reference = logged(file, f"save_folder={tmp_path / 'reference'}")
    with pytest.raises(SetupChangedError, match=r"curriculum-1.yaml:\d+: stages.0: .*\n.*dataset length"):
        logged(file, f"save_folder={folder}", "datasets.few.classes=[5]")
    resumed = [logged(file, f"save_folder={folder}", crash_at=crash_at) for crash_at in (3, None)]
    assert (resumed[0].rates, resumed[1].rates) == (reference.rates[4:7], reference.rates[6:])
