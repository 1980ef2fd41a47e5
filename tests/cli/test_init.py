"""``tests/project/test_installs.py`` trains what ``init`` writes."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from composer_ft.curriculum.components.toys import spirals
from composer_ft.curriculum.config.check import load
from tests.curriculum.files import command


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["a.yaml", "new/folder/b.yml", "my ${first} 'run'.yaml", "2024.yaml", "-größe.yml"])
def test_the_printed_commands_fit_the_file(name):
    printed = [shlex.split(line, comments=True) for line in command("init", "--", name).output.splitlines()[1:]]
    assert [words[:2] for words in printed] == [["composer-ft", verb] for verb in ("run", "status", "drill")]
    (file,), (folder,), (drilled,) = (words[2:] for words in printed)
    assert Path(file) == Path(drilled) == Path(name)
    assert not file.startswith("-")
    assert load(Path(file))[1].run_folder == folder


def test_two_files_do_not_share_a_run():
    assert len({re.search(r"status (\S+)", command("init", name).output)[1] for name in ("a.yaml", "b.yaml")}) == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.yml", "a.yml exists"), ("a.yml/a.yaml", "Cannot write"), (".", "direct"), ("a.txt", "ends in .yaml")],
)
def test_nothing_is_overwritten(name, cause):
    Path("a.yml").write_text("precious")
    result = command("init", name)
    assert result.exit_code != 0
    assert cause in result.output
    assert Path("a.yml").read_text() == "precious"


def test_the_spirals_depend_on_their_seed_alone():
    """Saved runs were trained on these points."""
    points = spirals(samples=3).tensors[0]
    assert torch.equal(points, torch.tensor([[-0.291, 2.734], [-0.272, -1.066], [1.424, -2.131]]))
    assert not torch.equal(points, spirals(samples=3, seed=1).tensors[0])


@pytest.mark.parametrize(("argument", "value"), [("turns", 0), ("turns", "two"), ("samples", 0), ("samples", 2.5)])
def test_the_spirals_name_a_wrong_argument(argument, value):
    with pytest.raises(ValueError, match=f"{argument} must be"):
        spirals(**{argument: value})


def test_a_template_with_data_overwrites_none_of_it():
    Path("dpo_data").mkdir()
    Path("dpo_data/pairs.jsonl").write_text("precious")
    assert "pairs.jsonl exists" in command("init", "--template", "dpo").output
    assert [path.name for path in Path().rglob("*.*")] == ["pairs.jsonl"]
    command("init", "--template", "dpo", "new/my run.yaml")
    datasets = load(Path("new/my run.yaml"))[1].datasets.values()
    assert {Path("new", dataset.arguments["data_files"]) for dataset in datasets} == set(Path("new").glob("*/*"))
