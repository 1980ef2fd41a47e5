"""The recipes in yamls/deploy, checked without a cluster."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

from composer_ft.curriculum.config import check
from tests.curriculum import files

RECIPES = Path(__file__).parents[2] / "yamls" / "deploy"
JOB = (RECIPES / "kubernetes-job.yaml").read_text()
ELASTIC = (RECIPES / "kubernetes-elastic.yaml").read_text()
SBATCH = (RECIPES / "slurm.sbatch").read_text()
SKYPILOT = (RECIPES / "skypilot.yaml").read_text()

# It signals the batch shell as SLURM would, and each time waits to be told to stop.
FAKE_COMPOSER_FT = """
trap 'told=1' TERM
for signal in $SIGNALS; do
    told=
    kill -"$signal" $PPID
    for _ in {1..1000}; do
        [[ $told ]] && break
        kill -0 $PPID || exit 99
        sleep 0.01
    done
    [[ $told ]] || exit 99
    sleep 0.05
    echo saved >> calls
done
exit "$CODE"
"""
FAKE_SCONTROL = """
case "$*" in
    "show job 7") printf 'JobId=7 JobName=my-run\\n   JobState=%s Reason=None\\n' "$STATE" ;;
    *) echo "$*" >> calls ;;
esac
"""
FAKE_SRUN = 'echo srun >> calls; exec "$@"'


def load(text):
    return YAML(typ="safe").load(text)


def changed(text, old, new):
    assert old in text
    return text.replace(old, new)


def shellcheck(script):
    program = Path(sysconfig.get_path("scripts")) / "shellcheck"
    return subprocess.run([program, "--norc", "--shell=bash", "-"], input=script, capture_output=True, text=True)


@pytest.fixture
def submit(tmp_path):
    """A function that runs a batch script, and gives its exit code and what the fakes have done."""
    for name, body in {"composer-ft": FAKE_COMPOSER_FT, "scontrol": FAKE_SCONTROL, "srun": FAKE_SRUN}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(script, code, signals="", state="RUNNING"):
        (tmp_path / "job").write_text(script)
        (tmp_path / "calls").write_text("")
        env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": str(tmp_path)}
        env |= {"CODE": str(code), "SIGNALS": signals, "STATE": state}
        done = subprocess.run(["bash", "job"], cwd=tmp_path, env=env, timeout=60)
        return done.returncode, (tmp_path / "calls").read_text().splitlines()

    return run


@pytest.mark.parametrize("version", ["1.31", "1.34"])
def test_the_job_fits_the_kubernetes_schema(version):
    for document in (load(JOB), *YAML(typ="safe").load_all(ELASTIC)):
        assert kubernetes_validate.validate(document, version, strict=True) == version


@pytest.mark.parametrize(("old", "new"), [("onExitCodes", "onExitCode"), ("[75]", '["75"]'), ('"4"', "4")])
def test_the_schema_finds_mistakes(old, new):
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(load(changed(JOB, old, new)), "1.31", strict=True)


def test_the_job_goes_on_after_a_stop_but_not_after_a_mistake():
    """The schema takes any string for these."""
    spec = load(JOB)["spec"]
    pod = spec["template"]["spec"]
    disruption, *rules = spec["podFailurePolicy"]["rules"]
    assert disruption == {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    matching = {"containerName": pod["containers"][0]["name"], "operator": "In"}
    assert rules == [
        {"action": "Ignore", "onExitCodes": matching | {"values": [75]}},
        {"action": "FailJob", "onExitCodes": matching | {"values": [1, 2]}},
    ]
    assert (spec["podReplacementPolicy"], pod["restartPolicy"]) == ("Failed", "Never")


def test_the_job_runs_as_pid_1_and_saves_to_the_claim():
    pod = load(JOB)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    command = container["command"]
    assert command[:2] == ["composer-ft", "run"]
    assert int(command[command.index("--nproc") + 1]) == container["resources"]["limits"]["nvidia.com/gpu"]
    assert "persistentVolumeClaim" in mounts[str(Path(command[-1].removeprefix("save_folder=")).parent)]
    assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"


@pytest.mark.parametrize("script", [SBATCH, load(SKYPILOT)["setup"], load(SKYPILOT)["run"]], ids=range(3))
def test_shellcheck_finds_nothing(script):
    done = shellcheck(script)
    assert done.returncode == 0, done.stdout + done.stderr


def test_shellcheck_finds_mistakes():
    assert "SC2086" in shellcheck(changed(SBATCH, '"$SLURM_JOB_ID"', "$SLURM_JOB_ID")).stdout


def test_sbatch_reads_the_options():
    """It stops reading at the first command."""
    header = SBATCH.splitlines()
    del header[next(index for index, line in enumerate(header) if line and not line.startswith("#")) :]
    assert {"#SBATCH --requeue", "#SBATCH --open-mode=append", "#SBATCH --signal=B:USR1@120"} <= set(header)


@pytest.mark.parametrize(
    ("code", "signals", "state", "calls"),
    [
        pytest.param(75, "", "RUNNING", ["requeue 7"], id="stopped in time"),
        pytest.param(0, "", "RUNNING", [], id="finished"),
        pytest.param(1, "", "RUNNING", [], id="mistake"),
        pytest.param(137, "", "RUNNING", [], id="killed"),
        pytest.param(75, "USR1", "RUNNING", ["saved", "requeue 7"], id="warned"),
        pytest.param(75, "TERM", "COMPLETING", ["saved"], id="cancelled"),
        pytest.param(75, "USR1 TERM TERM", "COMPLETING", ["saved"] * 3, id="signalled again"),
    ],
)
def test_only_a_stop_of_a_running_job_requeues(submit, code, signals, state, calls):
    assert submit(SBATCH, code, signals, state) == (code, calls)


@pytest.mark.parametrize(
    ("old", "new", "code", "signals", "state"),
    [
        ("code == 75", "code != 0", 1, "", "RUNNING"),
        ("JobState=RUNNING", "JobState=", 75, "TERM", "COMPLETING"),
        ("' TERM USR1", "' USR1", 75, "TERM", "COMPLETING"),
        ("while kill -0 $!", "while false", 75, "USR1", "RUNNING"),
        ("\ncomposer-ft run", "\nsrun composer-ft run", 75, "", "RUNNING"),
    ],
)
def test_the_fakes_find_mistakes(submit, old, new, code, signals, state):
    right = submit(SBATCH, code, signals, state)  # First, since a broken script may leave its child behind.
    assert submit(changed(SBATCH, old, new), code, signals, state) != right


@pytest.mark.parametrize("recipe", [JOB, ELASTIC, SBATCH, SKYPILOT], ids=range(4))
def test_each_recipe_ends_hangs_and_futile_restarts(tmp_path, recipe):
    overrides = re.findall(r"\b(?:hang_timeout|max_attempts_without_progress)=\w+", recipe)
    _, curriculum = check.load(files.write(tmp_path, files.stage("a", "1ba")), overrides)
    assert (curriculum.hang_timeout, curriculum.max_attempts_without_progress) == ("1200sec", 10)


def test_skypilot_recovers_from_a_stop_and_saves_to_the_bucket():
    task = load(SKYPILOT)
    ((path, mount),) = task["file_mounts"].items()
    assert task["resources"]["job_recovery"] == {"recover_on_exit_codes": [75]}
    assert mount["mode"] == "MOUNT"
    assert f"save_folder={path}/" in task["run"]
    assert f"spot_notices={task['resources']['infra']}" in task["run"]
