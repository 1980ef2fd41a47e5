"""Reading and checking a file. None of this needs torch."""

import json
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from composer_ft.cli import main
from composer_ft.curriculum.config.check import validate
from composer_ft.curriculum.config.schema import json_schema
from composer_ft.curriculum.config.source import read
from composer_ft.errors import CurriculumError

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


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("10 ep", "10ep"),
        ("3 Epochs", "3ep"),
        ("2B tok", "2000000000tok"),
        ("1.5Mtok", "1500000tok"),
        ("100_000tok", "100000tok"),
        ("1e6 tokens", "1000000tok"),
        ("10k steps", "10000ba"),
        ("2ba", "2ba"),
        ("10min", "600sec"),
        ("10m", "600sec"),
        ("1h 30min", "5400sec"),
    ],
)
def test_a_time_as_people_type_it(typed, meant):
    assert load(DIGITS, f"save_interval={typed}").save_interval == meant


def test_an_accent_is_the_same_however_it_is_encoded():
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    changed = load(DIGITS, f"datasets.{composed}=digits", f"stages.0.data={decomposed}")
    assert list(changed.stages[0].data) == [composed]


@pytest.mark.parametrize("path", sorted(DIGITS.parent.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_json_schema_takes_each_example_and_no_misspelt_one(path):
    schema = json.loads(CliRunner().invoke(main, ["schema"]).output)
    values = YAML(typ="safe").load(path)
    jsonschema.validate({**values, "seed": "${oc.env:SEED}"}, schema)
    values["stages"][-1]["durations"] = "1ep"
    with pytest.raises(jsonschema.ValidationError, match="durations"):
        jsonschema.validate(values, schema)


def test_every_key_has_a_description():
    """The manual's reference is made from them."""
    schema = json_schema()
    keys = [item for section in (schema, *schema["$defs"].values()) for item in section["properties"].items()]
    assert [key for key, value in keys if not value.get("description")] == []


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
        ("duration: 25ep", "duration: 25", "Did you mean 25ep or 25ba"),
        ("duration: 25ep", "duration: 10m", "wall clock"),
        ("duration: 25ep", "duration: 1,000ba", "Did you mean 1000ba"),
        ("duration: 25ep", "duraton: 25ep", "Did you mean 'duration'"),
        ("data: up_to_9", "data: {up_to_9: 1, up_to_3: -0.3}", "negative. Did you mean 0.3"),
        ("data: up_to_9", "data: {up_to_9: 0, up_to_3: 0}", "all 0"),
        ("data: up_to_9", "data: {up_to_9, up_to_3}", "needs a weight"),
        ("data: up_to_9", "data: [up_to_9, up_to_3]", "gives each dataset a weight"),
        ("name: decoupled_adamw", "name: decupled_adamw", "Did you mean 'decoupled_adamw'"),
        ("seed: 17", "algorithms: {gradient_cliping: {}}", "Did you mean 'gradient_clipping'"),
        ("seed: 17", "precision: bf16", "Did you mean 'amp_bf16'"),
        ("seed: 17", "export: {hugingface: final}", "Did you mean 'huggingface'"),
        ("seed: 17", "variables: [*.wte.*]", "needs quotes"),
        ("name: ten", "early_stop: {monitor: A, patience: 1ep}\n    name: ten", "needs an eval_interval"),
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
