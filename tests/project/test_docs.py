"""The manual's examples work as they are printed.

Every page runs in a fork, in an empty folder. Its examples may use the names that ``given_names`` defines. The YAML
examples of a page are edits of its first one, which its commands find as ``run.yaml``. A comment before an example can
say ``given: a finished run``, or ``not run: <the reason>``.
"""

import contextlib
import json
import os
import re
import runpy
import shlex
import signal
import sys
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import click
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from composer.models import ComposerClassifier
from ruamel.yaml import YAML
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from composer_ft import Trainer
from composer_ft.attempts.scores import read_scores
from composer_ft.checkpoint.weights import read_weights
from composer_ft.cli import main
from composer_ft.curriculum.config import names, schema
from composer_ft.storage.registry import backend_for
from composer_ft.testing.harness.job import Job
from tests.curriculum.chat_models import save_model

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs" / "tutorial.md"
FINE_TUNING = ROOT / "docs" / "guides" / "fine-tuning.md"
BRANCHES = ROOT / "docs" / "guides" / "branches.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TIMEOUT = 240


@dataclass(frozen=True)
class Example:
    note: str
    language: str
    title: str
    text: str

    @property
    def commands(self):
        """The arguments of each ``composer-ft`` command in it."""
        lines = self.text.splitlines() if self.language == "sh" else []
        return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("composer-ft ")]

    @property
    def runs(self):
        return not self.note.startswith("not run") and (self.language in ("python", "yaml") or bool(self.commands))


def examples_in(page):
    pattern = r"^(?:<!-- ([^\n]*) -->\n\n)?```(\w+)(?: title=\"(.*?)\")?[^\n]*\n(.*?)^```$"
    return [Example(*parts) for parts in re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)]


def build_model():
    layers = OrderedDict(encoder=nn.Linear(4, 8), dropout=nn.Dropout(0.1), head=nn.Linear(8, 2))
    return ComposerClassifier(nn.Sequential(layers), num_classes=2)


def build_dataset(seed=0):
    inputs = torch.randn(40, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs.sum(dim=1) > 0).long())


def build_loader(seed=0):
    return DataLoader(build_dataset(seed), batch_size=8, shuffle=True)


def given_names():
    model = build_model()
    return {
        "build_model": build_model,
        "build_loader": build_loader,
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "dataset": build_dataset(),
        "prose_dataset": build_dataset(1),
        "code_dataset": build_dataset(2),
        "web": build_loader(1),
        "code": build_loader(2),
        "held_out": build_loader(3),
    }


def finish_a_run():
    given = given_names()
    trainer = Trainer(model=given["model"], optimizers=given["optimizer"], run_name="demo", save_folder="runs/demo")
    trainer.fit(train_dataloader=given["web"], duration="2ep")
    trainer.close()


def composer_ft(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_python(text, namespace):
    namespace.update(given_names())
    if "trainer = Trainer(" not in text:
        namespace["trainer"] = Trainer(model=namespace["model"], optimizers=namespace["optimizer"])
    exec(text, namespace)
    for name in re.findall(r"^def (test_\w+)\(tmp_path\)", text, re.MULTILINE):
        namespace[name](Path.cwd())
    if "trainer" in namespace:
        namespace["trainer"].close()


def run_page(examples, scratch):
    namespace = {"__name__": "__main__"}
    curriculum = {}
    for number, example in enumerate(examples):
        print(example.text)
        (scratch / str(number)).mkdir()
        os.chdir(scratch / str(number))
        if example.note == "given: a finished run":
            finish_a_run()
        if example.language == "python":
            run_python(example.text, namespace)
        elif example.language == "yaml":
            edit = YAML().load(example.text)
            curriculum = curriculum or edit
            YAML().dump({**curriculum, **edit}, Path("run.yaml"))
            composer_ft("run", "run.yaml")
        else:
            YAML().dump(curriculum, Path("run.yaml"))
            for arguments in example.commands:
                composer_ft(*arguments)


@contextlib.contextmanager
def forked(function, folder, exit_code=0):
    """Run a function in a process of its own, which writes to the file ``output`` in ``folder``."""

    def in_folder(rank):
        os.chdir(folder)
        function()

    with Job(in_folder, 1, [folder / "output"], None) as job:
        yield job
        assert job.wait(TIMEOUT) == [exit_code], (folder / "output").read_text()[-4000:]


WITH_TESTS_OF_THEIR_OWN = (TUTORIAL, FINE_TUNING, BRANCHES)
GUIDES = [
    page for page in PAGES if page not in WITH_TESTS_OF_THEIR_OWN and any(example.runs for example in examples_in(page))
]


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tiny", "real"])
def test_the_guide_to_fine_tuning_ends_on_a_model_that_answers(tmp_path, is_real):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = name if is_real else str(save_model(tmp_path / "tiny"))

    def follow():
        curriculum = {"cache_dir": "cache"}
        for example in examples_in(FINE_TUNING):
            if example.language == "yaml":
                curriculum |= YAML().load(example.text.replace(name, model))
                YAML().dump(curriculum, Path(example.title))
            elif example.language == "python":
                exec(example.text, {})
            elif example.title:
                Path(example.title).write_text(example.text)
            for arguments in example.commands:
                print(composer_ft(*arguments))

    with forked(follow, tmp_path):
        pass
    output = (tmp_path / "output").read_text(errors="replace")
    before, after = map(float, re.findall(r"held_out LanguageCrossEntropy (\S+),", output)[:2])
    assert after < before
    assert "Stage 2/2 align finished at batch 9" in output
    assert not is_real or "\nIn short: " in output


def test_the_guide_to_branches_exports_the_best_of_three_anneals(tmp_path):
    def follow():
        for example in examples_in(BRANCHES):
            if example.language == "yaml":
                Path(example.title).write_text(example.text)
            for arguments in example.commands:
                composer_ft(*arguments)

    with forked(follow, tmp_path):
        pass
    scores = {name: read_scores(backend_for(tmp_path / "runs" / name)) for name in ("easy", "even", "hard")}
    assert all([score.step for score in found] == [300, 325, 350, 375, 400] for found in scores.values())
    assert min(scores, key=lambda name: scores[name][-1].values["held_out/CrossEntropy"]) == "hard"
    trained = read_weights(str(tmp_path / "runs/hard"), None, averaged=False).tensors
    exported = safetensors.torch.load_file(tmp_path / "best.safetensors")
    assert all(torch.equal(exported[name.removeprefix("module.")], value) for name, value in trained.items())
    page = (tmp_path / "anneals.html").read_text()
    assert all(f"inner {share}" in page for share in ("0.95", "0.5", "0.05"))


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_the_examples_of_a_page_run(page, tmp_path):
    examples = [example for example in examples_in(page) if example.runs]
    with forked(lambda: run_page(examples, tmp_path), tmp_path):
        pass


def test_examples_that_are_not_run_are_at_least_well_formed():
    for example in (example for page in PAGES for example in examples_in(page)):
        if example.language == "python":
            compile(example.text, "example", "exec")
        for name, *arguments in example.commands:
            command = main.commands[name]
            command.make_parser(click.Context(command)).parse_args(arguments)


def test_the_files_that_the_manual_names_exist():
    suffixes = "py|ipynb|sbatch|yaml"
    named = {path for page in PAGES for path in re.findall(rf"`(\w+/[\w/.-]*\.(?:{suffixes}))`", page.read_text())}
    named |= set(re.findall(r"`([\w/]+/)`", (ROOT / "docs" / "development.md").read_text())) - {"site/"}
    assert [path for path in named if not ((ROOT / path).exists() or (ROOT / "composer_ft" / path).exists())] == []


def test_every_yaml_key_is_described_and_every_kind_of_component_is_listed():
    page = (ROOT / "docs" / "reference" / "yaml.md").read_text()
    for section in re.findall(r"<!-- keys: (\w+)", page):
        assert [key for key, field in getattr(schema, section).model_fields.items() if not field.description] == []
    assert set(re.findall(r"<!-- components: (\w+)", page)) == names.KNOWN.keys() - {"tokenizer", "parallelism"}


class Reader:
    """Someone who follows the tutorial."""

    def __init__(self, folder):
        self.folder = folder
        self.script = folder / "train.py"
        (example,) = (example for example in examples_in(TUTORIAL) if example.language == "python")
        self.script.write_text(example.text)

    def edit(self, old, new):
        assert old in self.script.read_text()
        self.script.write_text(self.script.read_text().replace(old, new))

    def train(self, run, exit_code=0, send=None, past_step=0):
        """Run the script, and return what it printed. ``send`` is a signal for when it has saved that step."""

        def script():
            sys.argv = ["train.py", run]
            runpy.run_path("train.py", run_name="__main__")["trainer"].close()  # A fork runs no exit hooks.

        with forked(script, self.folder, exit_code) as job:
            while send and not self.has_trained_past(run, past_step):
                assert job.wait(0.2) == [None], "The run has ended before it could be interrupted."
            if send:
                os.kill(job.processes[0].pid, send)
        return (self.folder / "output").read_text()

    def has_trained_past(self, run, step):
        """Whether that step is saved, and a later one is on record for the restart to compare."""
        result = CliRunner().invoke(main, ["status", "--json", str(self.folder / run)])
        saved = json.loads(result.stdout)["saved_step"] if result.exit_code == 0 else 0
        if saved < step:
            return False
        return f"\n{saved} " in max((self.folder / run).glob("attempts/*.steps")).read_text()


@pytest.mark.filterwarnings("default:Resuming fit 2")
def test_the_tutorial_goes_as_it_says(tmp_path):
    reader = Reader(tmp_path)
    table, refusal = (example.text for example in examples_in(TUTORIAL) if example.language == "text")
    status, drill = (arguments for example in examples_in(TUTORIAL) for arguments in example.commands)

    reader.train("bumpy", 75, send=signal.SIGINT, past_step=50)
    reader.train("bumpy", -signal.SIGKILL, send=signal.SIGKILL, past_step=150)
    reader.edit("time.sleep(0.05)", "pass")  # Nothing is interrupted from here on.
    weights = re.search(r"Weights: \w+", reader.train("straight"))[0]
    assert weights in reader.train("bumpy")

    with contextlib.chdir(tmp_path):
        shown = composer_ft(*status)
    endings = r"(stopped: SIGINT|killed|matched +finished)$"
    assert re.findall(endings, shown, re.MULTILINE) == re.findall(endings, table, re.MULTILINE)
    assert table.splitlines()[1].split() in [line.split() for line in shown.splitlines()]

    reader.edit('"20ep"', '"22ep"')
    assert refusal in reader.train("bumpy", 1)
    reader.edit("autoresume=True,", 'autoresume=True, allow_changes=["duration"],')
    assert weights not in reader.train("bumpy")

    with forked(lambda: composer_ft(*drill), tmp_path):
        pass
