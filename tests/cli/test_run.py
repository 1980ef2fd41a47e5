import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from composer_ft.cli import main
from composer_ft.testing.harness.job import Job
from tests import parts
from tests.soak import wait_until

DIGITS = str(Path(__file__).parents[2] / "yamls" / "digits.yaml")
SHORT = ["stages.0.duration=1ep", "stages.1.duration=5ba", "stages.2.duration=100sp", "save_interval=4ba"]


def run(folder, *overrides, file=DIGITS):
    return CliRunner().invoke(main, ["run", str(file), f"save_folder={folder}", *overrides], catch_exceptions=False)


def last_state(folder):
    return torch.load(folder / "latest-rank0.pt", weights_only=False)["state"]


@pytest.mark.slow
def test_the_digits_learn_survive_a_kill_and_then_train_nothing(tmp_path, notices):
    straight = run(tmp_path / "straight").output
    accuracies = [float(value) for value in re.findall(r"held_out MulticlassAccuracy (\S+)", straight)]
    assert len(accuracies) == 3
    assert accuracies[0] < accuracies[1] < 0.9 <= accuracies[2]

    folder = tmp_path / "killed"
    with Job(lambda rank: run(folder), 1, None, tmp_path) as job:
        wait_until(lambda: (folder / "manifests" / "000005.json").exists(), "a checkpoint of the second stage")
    assert job.wait(0) == [-signal.SIGKILL]
    run(folder)
    assert re.match(
        r'Restart of .*: skipping finished fit 1 \("four"\).*resuming fit . \(".*"\) at batch', notices()[3]
    )
    parts.assert_same(last_state(folder)["model"], last_state(tmp_path / "straight")["model"])

    files = parts.files_in(folder)
    assert run(folder).output.splitlines()[-1] == straight.splitlines()[-1]
    assert parts.files_in(folder) == files


@pytest.mark.parametrize("durations", [("7ba", "1ep", "1500sp"), ("1450sp", "33sp", "2ep")])
def test_the_total_is_the_sum_of_the_stages_also_on_shared_data(folder, durations):
    overrides = [f"stages.{n}.{change}" for n in range(3) for change in (f"duration={durations[n]}", "data=up_to_9")]
    bars = re.findall(r" (\d+)/(\d+) \d+:", run(folder, *overrides).output)
    assert len(bars) == 3
    assert all(done == total for done, total in bars)


@pytest.mark.filterwarnings("ignore:.*allowed changes")
def test_a_changed_stage_is_refused_until_it_is_allowed(folder):
    run(folder, *SHORT)
    refused = run(folder, *SHORT, "stages.2.duration=200sp")
    assert refused.exit_code == 1
    assert 'allow_changes=["duration"]' in refused.output
    assert "finished at batch 30" in run(folder, *SHORT, "stages.2.duration=200sp", "allow_changes=[duration]").output


def test_a_stage_can_be_appended_but_a_begun_one_not_removed(folder, tmp_path):
    longer = tmp_path / "longer.yaml"
    stage = "  - {name: '[b]more', data: up_to_3, duration: 2ba, optimizer: {name: sgd}, scheduler: {name: cosine}}\n"
    longer.write_text(Path(DIGITS).read_text() + stage)
    run(folder, *SHORT)
    assert "Stage 4/4 [b]more finished at batch 29" in run(folder, *SHORT, file=longer).output
    assert list(last_state(folder)["optimizers"]) == ["SGD"]
    assert "lacks stages" in run(folder, *SHORT).output


def test_a_part_can_come_from_a_module_beside_the_file(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside.py").write_text("import torch\n\ndef zeros(n):\n    return [(torch.zeros(64), 0)] * n\n")
    (tmp_path / "a.yaml").write_text(Path(DIGITS).read_text())
    output = run(folder, *SHORT, "datasets.up_to_3={name: beside.zeros, n: 64}", file=tmp_path / "a.yaml").output
    assert "four finished at batch 2," in output


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.name=mpl", "Did you mean 'mlp'"),
        ("model.hiden=[3]", "Did you mean 'hidden'"),
        ("model.name=no_such_package.build", "cannot import"),
        ("datasets.up_to_9.classes=[11]", "digits from 0 to 9"),
        ("stages.2.optimizer={name: sgd, lr: -1}", "Invalid learning rate"),
        ("stages.2.scheduler={name: cosine_with_warmup, t_warmup: 5}", "does not work over"),
        ("save_folder=ftp://bucket/run", "unknown object store"),
    ],
)
def test_a_mistake_shows_without_a_traceback_and_before_any_training(folder, override, cause):
    result = run(folder, override)
    assert (result.exit_code, folder.exists()) == (1, False)
    assert cause in result.output


def test_a_changed_model_argument_is_refused(folder):
    run(folder, *SHORT)
    assert 'allow_changes=["model"]' in run(folder, *SHORT, "model.dropout=0.5").output


def test_a_longer_run_shows_the_jump_in_the_rate(folder, tmp_path):
    longer = tmp_path / "longer.yaml"
    longer.write_text(Path(DIGITS).read_text() + "  - {name: more, data: up_to_3, duration: 27ba}\n")
    run(folder, *SHORT)
    with pytest.warns(UserWarning, match=r"from 27ba to 54ba, so the learning rate jumps from 1.8\de-05 to 0.002"):
        run(folder, *SHORT, file=longer)
