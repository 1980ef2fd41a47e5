"""``composer-ft eval --watch`` gives the run's scores also when its data, its file or its code change meanwhile."""

import contextlib
import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from composer_ft import ResumeWarning
from composer_ft.curriculum.config.check import load
from composer_ft.curriculum.scoring import watch
from composer_ft.curriculum.scoring.own_code import CodeEditedError
from composer_ft.curriculum.scoring.run_scores import RunScores
from tests.curriculum.files import BASE, command, logged, numbered, stage, write
from tests.curriculum.test_scoring import EVALUATED, by_step, trained
from tests.ranks import wait_until

ARMED = False
MODULE = """
from tests import parts

def build():
    model = parts.model()
    model.module.register_forward_hook(lambda module, inputs, outputs: outputs * {scale})
    return model
"""


def from_a_file(path):
    return numbered(8, int(Path(path).read_text()))


@contextlib.contextmanager
def watching(file):
    with contextlib.closing(RunScores(*load(file, []))) as run:
        watcher = watch.Watcher(run, lambda: load(file, []), has_worked=False)
        yield watcher, watcher.watch()


def test_a_set_whose_file_is_replaced_is_read_again_and_its_old_scores_are_dropped(tmp_path):
    (rows := tmp_path / "first.txt").write_text("700")
    sets = BASE["datasets"] | {"held_out": {"name": f"{__name__}.from_a_file", "path": str(rows)}}
    file = write(tmp_path, stage("a", "6ba"), datasets=sets, **EVALUATED)
    logged(file, crash_at=5)
    with watching(file) as (watcher, scores):
        before = list(islice(scores, 2))
        rows.write_text("801")
        command("prune", tmp_path / "run", "--keep", 1)
        expected = trained(file)
        after = list(scores)
    assert [score.step for score in after] == [4, 6]
    assert after[0].values != before[1].values
    assert after[1].values == expected[6]
    assert not watcher.scores[1].values


def test_a_mistake_in_the_file_is_named_and_waited_out(tmp_path, monkeypatch):
    file = write(tmp_path, stage("a", "4ba"), **EVALUATED)
    good = file.read_text()
    logged(file, crash_at=3)
    with watching(file) as (_, scores):
        next(scores)
        file.write_text(good.replace("length: 8", "lenght: 8"))
        expected = {}
        monkeypatch.setattr(watch.time, "sleep", lambda _: file.write_text(good) and expected.update(trained(file)))
        with pytest.warns(ResumeWarning, match="lenght(.|\n)*tried again"):
            (last,) = scores
    assert last.values == expected[4]


def with_own_model(place, name, **keys):
    (code := place / f"{name}.py").write_text(MODULE.format(scale=1))
    file = write(place, stage("a", "4ba"), model=f"{name}.build", **EVALUATED, **keys)
    logged(file, crash_at=3)
    del sys.modules[name]  # As in a new process.
    return file, code


def test_edited_code_is_never_scored_by_the_process_that_has_imported_the_old(tmp_path):
    file, code = with_own_model(tmp_path, "edited_while_watched")
    with watching(file) as (_, scores):
        next(scores)
        code.write_text(MODULE.format(scale=20))
        trained(file)
        with pytest.raises(CodeEditedError):
            next(scores)


def edits_while_it_is_built(path):
    if ARMED:
        Path(path).write_text(MODULE.format(scale=20))
    return numbered(8, 700)


def test_nor_is_code_that_is_edited_while_the_sets_are_built(tmp_path, monkeypatch):
    held_out = {"name": f"{__name__}.edits_while_it_is_built", "path": str(tmp_path / "edited_early.py")}
    file, _ = with_own_model(tmp_path, "edited_early", datasets=BASE["datasets"] | {"held_out": held_out})
    monkeypatch.setattr(f"{__name__}.ARMED", True)
    with watching(file) as (_, scores), pytest.raises(CodeEditedError):
        next(scores)
    assert not (tmp_path / "run" / "scores").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::composer_ft.ResumeWarning")
def test_the_command_starts_again_after_an_edit_to_the_code(tmp_path):
    file, code = with_own_model(tmp_path, "edited_and_restarted")
    arguments = [sys.executable, "-m", "composer_ft", "eval", file, "--watch", "--json"]
    with (lines := tmp_path / "lines").open("w") as output, subprocess.Popen(arguments, stdout=output) as process:
        try:
            wait_until(lines.read_text, "a score")
            code.write_text(MODULE.format(scale=20))
            expected = trained(file)
            assert process.wait(120) == 0
        finally:
            process.kill()
    assert by_step(map(json.loads, lines.read_text().splitlines()))[4] == expected[4]
