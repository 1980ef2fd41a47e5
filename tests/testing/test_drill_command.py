"""The command, on a script and on a curriculum, and what it must leave alone."""

import http.server
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from composer_ft.cli.drill import drill
from tests import parts

SCRIPT = """
import os, pathlib, shutil, subprocess, sys, urllib.request
import safetensors.torch, torch
from composer.loggers import FileLogger, MLFlowLogger
from tests import parts

if __name__ == "__main__":
    folder, address = sys.argv[1:]
    with open("notes.txt", "a") as notes:
        notes.write("drilled")
    loggers = [FileLogger("log.txt"), MLFlowLogger(tracking_uri=address)]
    trainer = parts.trainer(folder, loggers=loggers)
    trainer.fit(train_dataloader=parts.loader(400), duration="100ep")
    torch.save(trainer.state.model.state_dict(), "model.pt")
    assert "module.0.weight" in torch.load("model.pt")
    shutil.rmtree("export")
    os.mkdir("export")
    safetensors.torch.save_file({"weight": torch.ones(1)}, "export/model.safetensors")
    pathlib.Path("export/model.safetensors").rename("moved")
    assert open("notes.txt").read().startswith("real") and os.listdir("export") == []
    os.makedirs("new", exist_ok=True)
    subprocess.run("echo drilled > by_shell.txt", shell=True)
    os.chdir("new")
    urllib.request.urlopen(urllib.request.Request(address + "/model.pt", b"weights", method="PUT"))
"""
CURRICULUM = """
run_name: toy
save_folder: s3://their-bucket/run
global_train_batch_size: 4
model: {name: tests.parts.model}
optimizer: {name: adamw, lr: 0.01}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}
datasets:
  one: {name: tests.parts.Numbered, length: 400}
  two: {name: tests.parts.Numbered, length: 200, first: 400, augment: true}
eval_datasets: [two]
loggers: {file: {filename: log.txt}}
export: {safetensors: model.safetensors}
stages:
  - {name: first, data: one, duration: 10ep, freeze: ["*.0.*"]}
  - {name: second, data: {one: 1, two: 1}, duration: 400ba}
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


@pytest.fixture
def server():
    """Its address, and the requests that it has got."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.requestline)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        running.shutdown()


def invoke(home, *words):
    return CliRunner().invoke(drill, ["--scratch", str(home.parent / "scratch"), *words], catch_exceptions=False)


def test_a_script_passes_and_touches_nothing_of_the_real_run(home, server, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(home / "export"))
    address, requests = server
    Path("train.py").write_text(SCRIPT)
    # The damaged manifest would stop a trainer that read it.
    for name in ("notes.txt", "model.pt", "export/model.safetensors", "run/manifests/000001.json"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("real")
    before, children = parts.files_in(home), psutil.Process().children(recursive=True)

    result = invoke(home, "--", "python", "train.py", "run", address)

    assert result.exit_code == 0, result.output
    for words in ("mid-epoch", "within a save", "last batch", "next epoch", "SIGTERM", "after the last fit"):
        assert words in result.output
    assert "stopped at an upload" in result.output and not requests
    if "no Landlock" in result.output:
        Path("by_shell.txt").unlink()
    assert parts.files_in(home) == before
    assert psutil.Process().children(recursive=True) == children


def test_a_curriculum_passes_without_its_bucket_logger_or_export(home):
    Path("toy.yaml").write_text(CURRICULUM)
    result = invoke(home, "toy.yaml", "stages.1.duration=2ba")
    assert result.exit_code == 0, result.output
    assert "within an evaluation" in result.output and "8 steps in 2 fits" in result.output
    assert [path.name for path in home.iterdir()] == ["toy.yaml"]


def test_a_module_that_hangs_is_ended(home):
    Path("sleeper.py").write_text("import sys, time\nprint('got', sys.argv[1])\ntime.sleep(600)")
    result = invoke(home, "--timeout", "1", "--", "python", "-m", "sleeper", "--flag")
    assert result.exit_code == 4 and "did not end within 1 s:\n  | got --flag" in result.output


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("torchrun --nproc-per-node 2 train.py", "--nproc N"),
        ("python -m composer -n 2 train.py", "--nproc N"),
        ("composer-ft run toy.yaml", "the curriculum itself"),
        ("bash train.sh", "cannot run `bash`"),
        ("/other/bin/python train.py", "/other/bin/python -m composer_ft drill"),
        ("python -O train.py", "interpreter's options"),
        ("python train.py", "There is no train.py"),
        ("toy.yaml", "cannot be read"),
    ],
)
def test_other_commands_are_refused_with_a_reason(home, words, reason):
    result = invoke(home, "--", *words.split())
    assert result.exit_code == 4 and reason in result.output


def test_the_command_loads_without_torch():
    check = "import sys, composer_ft.cli.drill; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=Path(__file__).parents[2])
