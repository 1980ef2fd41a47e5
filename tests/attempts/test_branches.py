"""status and report on a trunk and its branches."""

import json
import shutil

import pytest

from composer_ft.attempts.charts import close_ups
from composer_ft.attempts.family import arrange
from tests.attempts.pages import file_of, history_of, report
from tests.curriculum.files import command, logged, stage, train


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A trunk of 20 steps. ``end`` has failed once, ``fresh`` took weights alone, and ``twig`` branches off that."""
    place = tmp_path_factory.mktemp("family")

    def branch(name, data, trunk, **point):
        start = {"run": str(place / trunk), **point}
        return file_of(place, name, stage(data, "4ba", name=f"on {data}"), start_from=start)

    train(file_of(place, "trunk", stage("a", "20ba", name="main"), save_interval="10ba"))
    file = branch("end", "b", "trunk", stage="main")
    logged(file, crash_at=2)
    train(file)
    train(branch("fresh", "c", "trunk", step=10, weights_only=True))
    train(branch("twig", "b", "fresh", stage="on c"))
    return place


def family(place, *names):
    return arrange([history_of(place / name) for name in names])


def test_the_status_of_a_branch_counts_only_its_own_steps(place):
    found = json.loads(command("status", place / "end", "--json").output)
    assert [found["branch"][key] for key in ("run", "step", "stage")] == [str(place / "trunk"), 20, "main"]
    assert [(fit["name"], fit["inherited"]) for fit in found["fits"]] == [("main", True), ("on b", False)]
    assert [(row["first_step"], row["steps"], row["kept"]) for row in found["starts"]] == [(20, 1, 0), (20, 4, 4)]
    assert [found[key] for key in ("state", "step", "steps_redone", "warnings")] == ["finished", 24, 1, []]
    assert found["seconds"]["kept_steps"] == found["starts"][1]["step_seconds"]
    text = command("status", place / "end").output
    assert f"Started from checkpoint 2 (step 20, end of 'main') of {place / 'trunk'}." in text
    assert "inherited, finished" in text and "copy of the trunk's" in text
    assert "Started from the weights of" in command("status", place / "fresh").output


def test_branches_follow_their_trunks_on_one_axis_also_after_a_move(place, tmp_path):
    for folder in (place, shutil.copytree(place, tmp_path / "moved")):
        members = family(folder, "twig", "end", "fresh", "trunk")
        assert [(member.name, member.trunk and member.trunk.name, member.span) for member in members] == [
            ("trunk", None, (0, 20)),
            ("end", "trunk", (20, 24)),
            ("fresh", "trunk", (10, 14)),
            ("twig", "fresh", (14, 18)),
        ]


def test_the_page_draws_each_run_from_its_fork_and_short_ones_again(place):
    page = report(place, "end", "trunk")
    trunk, end = ([float(point.split(",")[0]) for point in line] for line in page.lines("kept-line")[:2])
    assert (len(trunk), len(end)) == (20, 4) and end[0] - trunk[-1] == pytest.approx(trunk[1] - trunk[0], abs=0.2)
    assert page.by_label("Runs")["B: end"][:6] == [
        "checkpoint 2 (step 20, end of 'main') of trunk",
        *["finished", "24", "4", "1", "1"],
    ]
    assert page.by_label("How the set-ups differ") == {
        "stages": ["main", "on b"],
        "data": ["a", "b"],
        "duration": ["20ba", "4ba"],
    }
    assert "Steps 20 to 24" in page.tables and page.count("restarted") == 2
    assert close_ups(family(place, "trunk", "end", "fresh"), 0, 24) == [(10, 14), (20, 24)]


def test_branches_without_their_trunk_name_its_folder(place):
    rows = report(place, "end", "fresh").by_label("Runs")
    assert rows["A: end"][0] == f"checkpoint 2 (step 20, end of 'main') of {place / 'trunk'}"
    assert rows["B: fresh"][0] == f"the weights of checkpoint 1 (step 10, in 'main') of {place / 'trunk'}"


@pytest.mark.parametrize(("weights_only", "step", "fits"), [(False, 20, 1), (True, 0, 0)])
def test_a_branch_that_has_only_its_copy_has_a_set_up_but_no_scores(place, tmp_path, weights_only, step, fits):
    start = {"run": str(place / "trunk"), "stage": "main", "weights_only": weights_only}
    logged(file_of(tmp_path, "new", stage("c", "4ba"), start_from=start), crash_at=2)
    found = json.loads(command("status", tmp_path / "new", "--json").output)
    assert [found[key] for key in ("state", "step", "steps_redone", "seconds_left")] == ["failed", step, 1, None]
    assert len(found["fits"]) == fits
    page = report(tmp_path, "new", place / "trunk")
    assert page.by_label("Last scores")["B: new"] == [str(step), "", ""]
    assert page.by_label("How the set-ups differ")["data"] == ["a", "c"]


@pytest.mark.parametrize(
    ("name", "duration", "progress"), [("main", "20ba", "finished"), ("new", "10ba", "inherited, 50%")]
)
def test_a_branch_from_within_a_stage_owns_only_the_steps_after_it(place, tmp_path, name, duration, progress):
    start = {"run": str(place / "trunk"), "step": 10}
    train(file_of(tmp_path, "half", stage("a", duration, name=name), start_from=start, save_interval="10ba"))
    page = report(tmp_path, "half")
    assert page.by_label("Fits")['fit 1 ("main")'][-1] == progress and len(page.lines("kept-line")[0]) == 10
    assert report(tmp_path, place / "trunk", "half").by_label("Runs")["B: half"][2:6] == ["20", "10", "0", "0"]
