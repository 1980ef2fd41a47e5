"""A message about a bad step gives a command, and that shows the step."""

import re
import shlex

import pytest
import torch
from composer.core import Callback

from tests import parts
from tests.curriculum.files import command, stage, write


class Poisoned(parts.Numbered):
    def __getitem__(self, index):
        features, label = super().__getitem__(index)
        return features * torch.nan, label


@pytest.mark.parametrize(
    ("keys", "beginnings"),
    [
        ({}, ["The loss of step 6 is nan.", "To see the samples of step 6:"]),
        ({"callbacks": {"nan_monitor": {}}}, ['RuntimeError in fit 2 ("s1")']),
        ({"algorithms": {"spike_guard": {"patience": 1, "max_rewinds": 0}}}, ["SpikeGuard skips", "Lower the"]),
    ],
    ids=["diverged", "monitor", "given up"],
)
def test_each_message_gives_the_command_for_the_bad_step(tmp_path, caplog, keys, beginnings):
    place = tmp_path / "it's a $place"
    place.mkdir()
    file = write(place, stage("a", "5ba"), stage("b", "4ba"), **keys)
    overrides = [f"datasets.b.name={__name__}.Poisoned", "run_name=two words"]
    try:
        output = command("run", file, *overrides).output
    except RuntimeError:
        output = ""
    lines = [line for line in (*caplog.messages, *output.splitlines()) if "composer-ft batch" in line]
    for beginning in beginnings:
        line = next(line for line in lines if line.startswith(beginning))
        arguments = shlex.split(line.partition("composer-ft ")[2])
        assert arguments == ["batch", str(file), *overrides, "--step", "5"]
    assert "[nan, nan, nan, nan]".replace("nan", '"nan"') in command(*arguments).stdout


def test_a_rewind_names_the_first_bad_step(tmp_path, caplog):
    datasets = {"a": {"name": "tests.parts.Numbered"}, "b": {"name": f"{__name__}.Poisoned"}}
    guard = {"spike_guard": {"patience": 2, "max_rewinds": 1}}
    file = write(tmp_path, stage("a", "5ba"), stage("b", "3ba"), algorithms=guard, datasets=datasets)
    command("run", file)
    (rewind,) = (line for line in caplog.messages if line.startswith("SpikeGuard rewinds"))
    assert re.search(r"step 6, the first bad one: composer-ft batch \S+ --step 5$", rewind)


@pytest.mark.parametrize("step", ["-1", "2ep", "1.5"])
def test_a_step_is_a_count_of_batches(tmp_path, step):
    result = command("batch", write(tmp_path, stage("a", "5ba")), "--step", step)
    assert result.exit_code == 2
    assert "a number of batches from 0 on" in result.stderr


class Torn(parts.Numbered):
    def __getitem__(self, index):
        if index == 7:
            raise OSError("The file is torn.")
        return super().__getitem__(index)


class FailsLate(Callback):
    def batch_end(self, state, logger):
        if state.timestamp.batch == 3:
            raise OSError


def hints_of(caplog, file):
    caplog.clear()
    with pytest.raises(OSError):
        command("run", file)
    (line,) = (line for line in caplog.messages if line.startswith("OSError in"))
    return shlex.split(line.partition("composer-ft ")[2])


def test_a_sample_that_cannot_be_read_is_named_at_each_restart(tmp_path, caplog):
    file = write(tmp_path, stage("a", "5ba"), datasets={"a": f"{__name__}.Torn"}, save_interval="1ba")
    arguments = hints_of(caplog, file)
    assert hints_of(caplog, file) == arguments
    assert 'a, index 7\n  error: "OSError: The file is torn."' in command(*arguments).stdout


def test_only_an_error_within_a_step_blames_a_batch(tmp_path, caplog):
    sets = {"a": "tests.parts.Numbered", "torn": f"{__name__}.Torn"}
    assert not hints_of(caplog, write(tmp_path, stage("a", "1ep"), datasets=sets, eval_datasets=["torn"]))
    file = write(tmp_path, stage("a", "5ba"), callbacks=[f"{__name__}.FailsLate"], save_folder=str(tmp_path / "late"))
    assert hints_of(caplog, file)[-2:] == ["--step", "2"]
