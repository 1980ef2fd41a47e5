"""``examples/timm_digits.py``, shortened by its arguments, with its real model."""

import json
import runpy
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from composer_ft.cli import main
from composer_ft.testing.harness.job import Job
from tests import parts

EXAMPLE = Path(__file__).parents[2] / "examples" / "timm_digits.py"
STEPS, SAVE_EVERY = 24, 5
"""An epoch has 22 steps, so the last restart goes on into the second."""
TIMEOUT = 300


@pytest.fixture
def scratch(tmp_path):
    runpy.run_path(str(EXAMPLE))  # Its imports, which the forks then share.
    yield tmp_path
    shutil.rmtree(tmp_path)  # The checkpoints are large.


def start(folder):
    def script(rank):
        sys.argv = [str(EXAMPLE), str(folder), f"--duration={STEPS}ba", f"--save-interval={SAVE_EVERY}ba"]
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    return Job(script, 1, [folder.with_suffix(".log")], None)


def status(folder):
    result = CliRunner().invoke(main, ["status", "--json", str(folder)])
    return json.loads(result.stdout) if result.exit_code == 0 else None


def finish(folder):
    """The last checkpoint's weights, and the line with the accuracy."""
    with start(folder) as job:
        assert job.wait(TIMEOUT) == [0], folder.with_suffix(".log").read_text()[-4000:]
    assert status(folder)["saved_step"] == STEPS
    weights = torch.load(parts.payloads(folder)[-1], weights_only=False)["state"]["model"]
    (accuracy,) = (line for line in folder.with_suffix(".log").read_text().splitlines() if "Accuracy on" in line)
    return weights, accuracy[accuracy.index("Accuracy on") :]


def kill_past(folder, step):
    """Once the checkpoint of ``step`` is whole, and a later step is on record for the restart to compare."""
    end = time.monotonic() + TIMEOUT
    with start(folder) as job:  # Leaving the block sends SIGKILL to the job's own process group.
        while not has_passed(folder, step):
            assert job.wait(0.1) == [None] and time.monotonic() < end, folder.with_suffix(".log").read_text()[-4000:]
    assert job.wait(0) == [-signal.SIGKILL]


def has_passed(folder, step):
    found = status(folder)
    if found is None or found["saved_step"] < step:
        return False
    # Each line of a record but the first begins with a step's number, from 0.
    lines = max(folder.glob("attempts/*.steps")).read_text().splitlines()
    return any(line.startswith(f"{found['saved_step']} ") for line in lines)


@pytest.mark.slow
def test_killed_three_times_it_ends_on_the_same_bits(scratch):
    expected = finish(scratch / "whole")
    saved = 0
    for _ in range(3):
        kill_past(scratch / "killed", saved + SAVE_EVERY)
        saved = status(scratch / "killed")["saved_step"]
    parts.assert_same(finish(scratch / "killed"), expected)
    checks = [start["resume_check"] for start in status(scratch / "killed")["starts"]]
    assert checks == [None, "matched", "matched", "matched"]


def test_only_the_import_is_ours():
    lines = [line for line in EXAMPLE.read_text().splitlines() if "composer_ft" in line]
    assert lines == ["from composer_ft import Trainer"]
