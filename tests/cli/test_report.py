"""Which of report's arguments are runs, and which is the file to write."""

import shutil
from pathlib import Path

import pytest

from tests.attempts.pages import Page
from tests.curriculum.files import command
from tests.ranks import on_ranks

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(autouse=True)
def three_runs(tmp_path, monkeypatch):
    for name in ("runs/a", "runs/b", "other/a"):
        shutil.copytree(FORMATS / "format-3/manifests", tmp_path / name / "manifests")
    monkeypatch.chdir(tmp_path)


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def runs_in(name):
    page = Page(Path(name))
    return list(page.by_label("Runs")) if "Runs" in page.tables else "one"


@pytest.mark.parametrize(
    ("arguments", "written", "runs"),
    [
        ("runs/a", "report.html", "one"),
        ("runs/a new/page", "new/page", "one"),
        ("runs/a runs/a/ ./runs/../runs/a", "report.html", "one"),
        ("runs/a runs/b", "report.html", ["A: a", "B: b"]),
        ("runs/b/ runs/a/ out.HTML", "out.HTML", ["A: b", "B: a"]),
        ("out.html runs/a runs/b", "out.html", ["A: a", "B: b"]),
        ("runs/a -o page.txt runs/b other/a", "page.txt", ["A: runs/a", "B: b", "C: other/a"]),
    ],
)
def test_the_forms_of_the_command(arguments, written, runs):
    before = files()
    for _ in range(2):
        assert command("report", *arguments.split()).exit_code == 0
        assert files().keys() - before.keys() == {written} and runs_in(written) == runs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runs/a runs/b runs/typo", "There is no folder runs/typo"),
        ("runs/a runs/typo runs/b out.html", "There is no folder runs/typo"),
        ("runs/a runs/typo -o out.html", "There is no folder runs/typo"),
        ("runs/a runs/typo/", "There is no run in"),
        ("runs/a runs/b other", "There is no run in"),
        ("runs/a runs/b run.yaml", "There is no folder run.yaml"),
        ("runs/a runs/b index.html", "neither a run nor a report"),
        ("runs/a one.html two.html", "Give one destination"),
        ("runs/a -o runs/b", "is a folder"),
        ("runs/a runs/a/manifests/000003.json", "one of the run's own files"),
        ("runs/a s3://bucket/page.html", "is a URL"),
        ("index.html", "neither a run nor a report"),
    ],
)
def test_a_slip_writes_nothing(arguments, message):
    Path("run.yaml").write_text("stages: []")
    Path("index.html").write_text("<!doctype html><p>Mine</p>")
    before = files()
    result = command("report", *arguments.split())
    assert result.exit_code and message in result.output and files() == before


def test_a_single_run_goes_to_any_name_and_no_other_file_is_lost():
    assert "runs/typo was no folder" in command("report", "runs/a", "runs/typo").output
    for text in ("first", "second"):
        Path("notes").write_text(text)
        assert "notes.bak" in command("report", "runs/a", "notes").output and runs_in("notes") == "one"
    assert [Path(name).read_text() for name in ("notes.bak", "notes.bak1")] == ["first", "second"]


def test_a_pattern_may_find_an_earlier_report():
    command("report", "runs/a", "runs/a.html")
    assert command("report", *sorted(Path("runs").iterdir()), "all.html").exit_code == 0
    assert (runs_in("runs/a.html"), runs_in("all.html")) == ("one", ["A: a", "B: b"])


def test_disks_and_buckets_mix(bucket):
    for path in Path("runs/b/manifests").iterdir():
        bucket.put(f"far/manifests/{path.name}", path.read_bytes())
    assert on_ranks(1, lambda: command("report", "runs/a", f"{bucket.url}/far/").exit_code) == [0]
    assert runs_in("report.html") == ["A: a", "B: far"]


def test_runs_of_all_formats_are_compared():
    folders = [path.parent for path in FORMATS.rglob("manifests")]
    assert command("report", *folders).exit_code == 0
    assert len(runs_in("report.html")) == len(folders) > 10
