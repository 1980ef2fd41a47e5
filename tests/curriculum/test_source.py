"""Reading and checking a file. None of this needs torch."""

from pathlib import Path

import pytest

from composer_ft.curriculum.schema import validate
from composer_ft.curriculum.source import CurriculumError, read

DIGITS = Path(__file__).parents[2] / "yamls" / "digits.yaml"
TEXT = DIGITS.read_text()


def load(path, *overrides):
    return validate(read(path, overrides))


def line_of(fragment):
    return TEXT[: TEXT.index(fragment)].count("\n") + 1


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("10ep", "10 EP").replace("400ba", "4e2ba").replace("100ba", "1_00ba").encode(),
        TEXT.replace("up_to_9: {", "up_to_9: &all {").replace("{name: digits, split", "{<<: *all, split").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "times", "merge"],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, content):
    (tmp_path / "é.yaml").write_bytes(content)
    assert load(tmp_path / "é.yaml") == load(DIGITS)


def test_overrides_reach_lists_and_interpolations(monkeypatch):
    monkeypatch.setenv("PLACE", "/data")
    changed = load(DIGITS, "run_name=2026-12-25", "stages.1.duration=2ep", "stages.0.scheduler.name=cosine")
    assert (changed.save_folder, changed.stages[1].duration) == ("runs/2026-12-25", "2ep")
    assert changed.stages[0].scheduler.name == "cosine"
    changed = load(DIGITS, "save_folder=${oc.env:PLACE}/x", "save_interval=1h30m", "optimizer.lr=1e-4")
    assert (changed.save_folder, changed.save_interval, changed.optimizer.lr) == ("/data/x", "5400sec", 0.0001)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("save_interval", "save_intervall", "Did you mean 'save_interval'"),
        ("duration: 25ep", "duration: 25", "not a number with a unit"),
        ("duration: 25ep", "duration: 2.5ep", "whole number"),
        ("data: up_to_9", "data: upto_9", "Did you mean 'up_to_9'"),
        ("name: ten", "name: four", "named 'four' too"),
        ("    data: up_to_6", "\tdata: up_to_6", "tab"),
        ("seed: 17", "run_name: again", "duplicate key"),
        ("seed: 17", "seed: -1", "greater than or equal to 0"),
        ("seed: 17", "seed: !!python/object/apply:os.getpid []", "constructor"),
        ("${run_name}", "${name}", "'name' not found"),
        ("seed: 17", "allow_changes: [rate]", "does not know 'rate'"),
    ],
)
def test_a_mistake_gives_its_line_and_cause(tmp_path, right, wrong, cause):
    (tmp_path / "a.yaml").write_text(TEXT.replace(right, wrong))
    with pytest.raises(CurriculumError, match=rf"a\.yaml:{line_of(right)}: .*{cause}"):
        load(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("override", "cause"),
    [("seed", "key=value"), ("stages.3.duration=1ep", "list of 3"), ("seed.x=1", "single value"), ("sed=1", "'seed'")],
)
def test_a_mistake_in_an_override_names_it(override, cause):
    with pytest.raises(CurriculumError, match=f"override '{override}': .*{cause}"):
        load(DIGITS, override)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "must hold keys"),
        (b"run_name: \xe9", "UTF-8"),
        (b"#" * 2**21, "larger than the limit"),
        (BOMB.encode(), "aliases expanded"),
        (b"a: &a [*a]", "levels deep"),
    ],
    ids=["empty", "latin-1", "large", "bomb", "cycle"],
)
def test_a_file_that_is_no_curriculum_is_refused(tmp_path, content, cause):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(CurriculumError, match=cause):
        load(tmp_path / "a.yaml")
