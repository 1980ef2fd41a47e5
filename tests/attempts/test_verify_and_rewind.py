import os
import signal
import subprocess
import sys
import warnings

import pytest
from composer.core import Time

from composer_ft import CheckpointError, ResumeWarning
from composer_ft.storage.store import Store
from tests import parts
from tests.curriculum.files import command
from tests.parts import Log, assert_same
from tests.ranks import exit_codes, on_ranks
from tests.storage.test_store import flip_a_bit, script


def test_verify_names_each_damaged_checkpoint_and_the_one_that_a_restart_takes(folder):
    script(folder, Log())
    assert command("verify", folder).exit_code == 0
    for path in (parts.payloads(folder)[1], folder / "manifests/000005.json"):
        flip_a_bit(path)
    result = command("verify", folder)
    assert [line.split(":")[0] for line in result.output.splitlines() if "DAMAGED" in line] == [
        "checkpoint 2",
        "checkpoint 5",
    ]
    assert result.exit_code == 1 and "A restart resumes from checkpoint 4." in result.output


def test_verify_misses_the_end_of_a_fit_that_a_restart_loads(folder):
    script(folder, Log(), fits=2)
    (folder / "manifests/000005.json").unlink()
    assert (result := command("verify", folder)).exit_code == 1 and "needs keep_fit_ends=False" in result.output


class KeepsAnObject(Log):
    def state_dict(self):
        return {"path": os.stat_result(range(10))}


def test_verify_loads_only_when_asked_and_runs_no_code_unless_trusted(folder):
    script(folder, KeepsAnObject(), trust_checkpoints=True)
    options = [[], ["--load"], ["--load", "--trust-checkpoints"]]
    results = [command("verify", folder, *flags) for flags in options]
    assert [result.exit_code for result in results] == [0, 1, 0] and "could run code" in results[1].output


class KeepsATime(Log):
    def state_dict(self):
        return {"every": Time.from_timestring("3ba")}


@pytest.mark.slow
def test_verify_loads_composers_values_in_a_process_of_its_own(folder):
    script(folder, KeepsATime())
    result = subprocess.run([sys.executable, "-m", "composer_ft", "verify", folder, "--load"], capture_output=True)
    assert result.returncode == 0, result.stdout


def test_a_rewound_run_resumes_from_there_and_the_old_one_stays_whole(folder, tmp_path):
    expected = script(folder, Log(), fits=2)
    before = parts.files_in(folder)
    assert "stands at step 14, in fit 2" in command("rewind", folder, tmp_path / "new", "--checkpoint", 7).output
    assert [path.stem for path in sorted(tmp_path.glob("new/manifests/*"))] == ["000005", "000007"]
    assert_same(script(tmp_path / "new", log := Log(), fits=2, save_num_checkpoints_to_keep=1), expected)
    assert (log.steps[0], parts.files_in(folder)) == (14, before)


def test_a_run_is_rewound_into_a_bucket(folder, bucket):
    def rewound():
        assert command("rewind", folder, bucket.url, "--checkpoint", 2).exit_code == 0
        return script(bucket.url, log := Log()), log.steps[0]

    expected = script(folder, Log())
    assert_same(on_ranks(1, rewound)[0], (expected, 4))


@pytest.mark.parametrize("links", [0, 1])
def test_a_rewind_that_was_killed_is_no_run_until_it_is_repeated(folder, tmp_path, links):
    def rewind():
        return command("rewind", folder, tmp_path / "new", "--checkpoint", 7)

    def killed():
        left = iter(range(links, -1, -1))
        sys.addaudithook(lambda name, _: name == "os.link" and not next(left) and os.kill(os.getpid(), signal.SIGKILL))
        rewind()

    expected = script(folder, Log(), fits=2)
    assert exit_codes(1, killed) == [-signal.SIGKILL]
    with pytest.raises(CheckpointError):
        script(tmp_path / "new", Log(), fits=2)
    assert rewind().exit_code == 0
    assert_same(script(tmp_path / "new", Log(), fits=2), expected)


def test_what_cannot_be_rewound_is_refused_and_nothing_is_lost(folder, tmp_path):
    script(folder, Log(), fits=2, keep_fit_ends=False, save_num_checkpoints_to_keep=3)
    script(tmp_path / "other", Log())
    flip_a_bit(parts.payloads(folder)[0])
    before = parts.files_in(tmp_path)
    for new, number, cause in (
        (tmp_path / "new", 3, "It has: 10, 9, 8"),
        (folder / "inside", 9, "a folder apart"),
        (tmp_path / "other", 9, "is not empty"),
        (tmp_path / "new", 8, "does not match its checksum"),
    ):
        with warnings.catch_warnings(action="ignore"):
            result = command("rewind", folder, new, "--checkpoint", number)
        assert result.exit_code == 1 and cause in result.output
    assert parts.files_in(tmp_path) == before
    with pytest.warns(ResumeWarning, match="needs keep_fit_ends=False"):
        assert command("rewind", folder, tmp_path / "new", "--checkpoint", 9).exit_code == 0


def test_verify_checks_a_newer_checkpoint_if_a_live_run_has_pruned_all_that_it_listed(folder, monkeypatch):
    def train(*callbacks):
        trainer = parts.trainer(folder, *callbacks, save_num_checkpoints_to_keep=1, keep_fit_ends=False)
        trainer.fit(train_dataloader=parts.loader(), duration="6ba")

    def after_the_run_has_moved_on(*arguments):
        monkeypatch.undo()
        train()
        return Store.manifest(*arguments)

    parts.crash(train, after=3)
    monkeypatch.setattr(Store, "manifest", after_the_run_has_moved_on)
    assert command("verify", folder).output.startswith("checkpoint 3 (step 6")
