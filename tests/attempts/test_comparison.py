"""The scores, the curves and the set-ups in a report of real runs."""

import json
import math
import shutil
from dataclasses import replace

import pytest
from composer.core import Callback
from torch.utils.data import DataLoader

from composer_ft import ResumeWarning
from composer_ft.attempts import html
from composer_ft.attempts.history import Curve
from composer_ft.attempts.score_tables import mode_of
from composer_ft.attempts.scores import choose_recipes, keep_scores
from composer_ft.attempts.trace import Trace
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.store import Store
from tests import parts
from tests.attempts.pages import Page, file_of, history_of, report
from tests.curriculum.files import BASE, logged, stage, train

LOSS = "held_out/CrossEntropy"
SETUPS = "How the set-ups differ"
NAME = "<img src=x onerror='alert(1)'>&amp;"


class Scored(Callback):
    def __init__(self):
        self.losses = {}

    def eval_end(self, state, logger):
        self.losses[int(state.timestamp.batch)] = float(state.eval_metric_values["CrossEntropy"])


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """It holds two runs that differ in their mixture and their learning rate."""
    place = tmp_path_factory.mktemp("runs")
    train(file_of(place, "one", stage({"a": 2, "b": 1}, "4ba", lr=0.1)))
    train(file_of(place, "two", stage({"a": 1, "c": 1}, "4ba", lr=0.01)))
    return place


def test_scores_outlive_their_checkpoints_but_not_their_steps(tmp_path):
    keys = {"eval_interval": "1ba", "save_interval": "3ba", "save_num_checkpoints_to_keep": 1}
    file = file_of(tmp_path, "run", stage("a", "8ba"), **keys)
    scored = Scored()
    with pytest.raises(parts.Crash):
        train(file, scored, parts.Log(crash_at=6))
    assert list(scored.losses) == [1, 2, 3, 4, 5]
    assert history_of(tmp_path / "run").scores[LOSS] == list(scored.losses.items())[:3]
    train(file, scored)
    assert history_of(tmp_path / "run").scores[LOSS] == list(scored.losses.items())
    page = report(tmp_path, "run")
    marked = [step for step, cells in page.by_label("Scores").items() if cells[1].startswith("*")]
    assert marked == [str(min(scored.losses, key=scored.losses.get))] and page.count("score") == 8 * 2


def test_the_best_last_score_is_marked_with_those_of_eval(place, tmp_path):
    for name, value in (("one", 1.00001), ("two", 1.00002)):
        backend = LocalBackend(shutil.copytree(place / name, tmp_path / name))
        keep_scores(backend, Store(backend).newest_manifest(), NAME, "recipe", {"Accuracy": value, "Length": value})
        choose_recipes(backend, {NAME: "recipe"})
    losses = [history_of(tmp_path / name).scores[LOSS][-1][1] for name in ("one", "two")]
    page = report(tmp_path, "one", "two")
    header, *rows = page.tables["Last scores"]
    columns = dict(zip(header, zip(*rows, strict=True), strict=True))
    assert columns[f"{NAME}/Accuracy ↑"] == ("1.00001", "*1.00002")
    assert columns[f"{NAME}/Length"] == ("1.00001", "1.00002")
    assert list(columns[f"{LOSS} ↓"]) == ["*" * (loss == min(losses)) + f"{loss:#.4g}" for loss in losses]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a/LanguagePerplexity", "min"),
        ("a/DPOLoss", "min"),
        ("a/MulticlassF1Score", "max"),
        ("a/exact_match", "max"),
        ("loss/Glossary", None),
        ("a/NegativeLoss", None),
        ("a/AccuracyLoss", None),
        ("a/Told", "max"),
    ],
)
def test_which_way_a_score_improves(place, name, mode):
    assert mode_of(name, [replace(history_of(place / "one"), best_modes={"a/Told": "max"})]) == mode


def test_the_set_ups_differ_in_the_words_of_the_files(place):
    assert report(place, "one", "two").by_label(SETUPS) == {
        "data": ["a 0.6667, b 0.3333", "a 0.5, c 0.5"],
        "lr": ["0.1", "0.01"],
    }


def test_stages_models_and_allowed_changes_show_and_names_stay_text(place, tmp_path):
    shutil.copytree(place / "one", tmp_path / "one")
    stages = stage({"a": 2, "b": 1}, "4ba", lr=0.1), stage(NAME, "4ba", name=NAME, lr=0.1)
    keys = {"model": BASE["model"] | {"hidden": 7}, "datasets": BASE["datasets"] | {NAME: BASE["datasets"]["c"]}}
    file = file_of(tmp_path, NAME, *stages, **keys)
    logged(file, crash_at=7)
    with pytest.warns(ResumeWarning, match="allowed changes"):
        train(file, overrides=["stages.1.lr=0.2", "allow_changes=[lr]"])
    page = report(tmp_path, "one", NAME)
    assert page.by_label(SETUPS) == {
        "stages": ["s0", f"s0\n{NAME}"],
        "data": ["a 0.6667, b 0.3333", f"s0: a 0.6667, b 0.3333\n{NAME}"],
        "lr": ["0.1", f"s0: 0.1\n{NAME}: 0.2"],
        "model.hidden": ["not set", "7"],
        "changed on the way": ["", "lr: 0.1 → 0.2 at step 6"],
    }
    assert f"B: {NAME}" in page.by_label("Runs")
    assert not [tag for tag, attributes in page.tags if tag in ("script", "img") or {"src", "href"} & attributes.keys()]


def test_fingerprints_show_only_where_nothing_else_differs(tmp_path):
    for name, first, lr in (("one", 0, 0.1), ("data", 100, 0.1), ("both", 200, 0.2)):
        trainer = parts.trainer(tmp_path / name, lr=lr)
        data = DataLoader(parts.Numbered(8, first), batch_size=4)
        trainer.fit(train_dataloader=data, duration="1ba")
        trainer.close()
    assert report(tmp_path, "one", "both").by_label(SETUPS) == {"learning rate": ["0.1", "0.2"]}
    assert list(report(tmp_path, "one", "data").by_label(SETUPS)) == ["fingerprint"]


def test_a_run_without_a_checkpoint_has_its_set_up_and_its_lost_steps(place, tmp_path):
    shutil.copytree(place / "one", tmp_path / "one")
    logged(file_of(tmp_path, "new", stage({"a": 2, "b": 1}, "4ba", lr=0.3), save_interval="9ba"), crash_at=3)
    page = report(tmp_path, "new", "one")
    assert page.by_label("Runs")["A: new"][1:6] == ["failed", "0", "0", "0", "2"]
    assert page.by_label(SETUPS) == {"lr": ["0.3", "0.1"]}


def page_with_loss(place, tmp_path, loss):
    history = history_of(place / "one")
    history = replace(history, summary=replace(history.summary, step=100), loss=loss)
    (tmp_path / "page.html").write_text(html.page([history]), encoding="utf-8")
    return Page(tmp_path / "page.html")


@pytest.mark.parametrize("spike", [1e3, 1.7e308, -1e30])
def test_a_spike_and_a_nan_are_marked_and_flatten_nothing(place, tmp_path, spike):
    losses = [(step, {40: spike, 70: math.nan}.get(step, 3 - step / 100)) for step in range(1, 101)]
    page = page_with_loss(place, tmp_path, Curve(losses, []))
    before, after = ([float(point.split(",")[1]) for point in line] for line in page.lines("kept-line")[:2])
    assert (page.count("off-scale"), page.count("not-finite"), len(before), len(after)) == (1, 1, 69, 30)
    assert after[-1] - before[0] > 150


def test_a_trace_keeps_its_last_steps_and_few_scores_but_the_rare_ones():
    trace = Trace()
    for step in range(1, 5_004):
        trace.add_step(step, 1.0, 0.1)
        trace.add_scores(step, {"often": step} | ({"once": 1} if step == 7 else {}))
    found = json.loads(trace.to_json())
    steps = [step for step, _ in found["scores"]["often"]]
    assert (len(steps), steps[0], steps[-1], found["curve"][-1][0]) == (100, 1, 5_003, 5_003)
    assert max(map(int.__sub__, steps[1:], steps)) < 150 and found["scores"]["once"] == [[7, 1]]
    trace.go_on_from(6)
    assert trace.scores["once"] == []


def test_a_stage_at_a_higher_loss_and_lost_steps_are_on_the_scale(place, tmp_path):
    kept = [(step, 10.0 if step > 70 else 1.0) for step in range(1, 101)]
    page = page_with_loss(place, tmp_path, Curve(kept, [[(50, 1.0), (51, 0.5)]]))
    assert page.count("off-scale") == 0 and len(page.lines("lost-line")) == 1
