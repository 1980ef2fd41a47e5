"""``composer-ft run`` as a real process, with ``--nproc`` and without."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from composer_ft.cli.launcher import exit_code, launch
from tests import parts
from tests.cli.test_run import DIGITS, last_state, run
from tests.installs import lean_python
from tests.ranks import on_ranks
from tests.soak import wait_until

SHORT = ["stages.0.duration=20ba", "stages.1.duration=5ba", "stages.2.duration=5ba", "save_interval=2ba"]
AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


def start(folder, *arguments, wrapper=()):
    command = [*wrapper, Path(sys.executable).with_name("composer-ft"), "run", DIGITS, f"save_folder={folder}"]
    return subprocess.Popen([*command, *arguments], env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


def is_importing_torch(pid):
    return "libtorch" in Path(f"/proc/{pid}/maps").read_text()


def test_a_signal_goes_in_and_exit_75_comes_out(tmp_path):
    paced = [*SHORT, f"callbacks={{tests.pacing.Paced: {{place: {tmp_path}}}}}"]
    launcher = start(tmp_path / "run", *paced, "--nproc", "2", wrapper=[lean_python(tmp_path / "env", "digits")])
    while launcher.poll() is None and not list(tmp_path.glob("run/manifests/*.json")):
        time.sleep(0.005)
    ranks = psutil.Process(launcher.pid).children()
    launcher.send_signal(signal.SIGUSR1)
    assert (launcher.wait(), len(ranks), [rank.is_running() for rank in ranks]) == (75, 2, [False, False])
    (record,) = parts.records(tmp_path / "run")
    assert (record["reason"], record["saved_batch"]) == ("SIGUSR1", record["last_batch"])
    assert 2 <= record["saved_batch"] < 20

    (tmp_path / "go").touch()
    on_ranks(
        2, lambda: [run(tmp_path / name, *paced, "save_interval=1000ba").exit_code for name in ("run", "straight")]
    )
    parts.assert_same(last_state(tmp_path / "run")["model"], last_state(tmp_path / "straight")["model"])


def test_the_port_of_the_ranks_stays_reserved_for_them():
    rank = """
import os, socket, pytest
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
with pytest.raises(OSError, match="in use"):
    socket.socket().bind(address)
socket.create_server(address)
"""
    assert on_ranks(1, lambda: launch(1, ["-c", rank])) == [0]


@pytest.mark.parametrize("nproc", ["1", "2"])
def test_a_signal_during_the_start_up_exits_75_also_as_pid_1(folder, nproc):
    has_namespaces = shutil.which("unshare") and not subprocess.run([*AS_PID_1, "true"], check=False).returncode
    if not has_namespaces:
        pytest.skip("This system gives no PID namespaces.")
    wrapper = psutil.Process((process := start(folder, "--nproc", nproc, wrapper=AS_PID_1)).pid)
    wait_until(wrapper.children, "PID 1")
    (first,) = wrapper.children()
    wait_until(
        lambda: any(is_importing_torch(rank.pid) for rank in (first.children() if nproc == "2" else [first])), "torch"
    )
    first.terminate()
    assert (process.wait(), folder.exists()) == (75, False)


def test_ranks_whose_launcher_is_killed_stop(folder):
    launcher = psutil.Process((process := start(folder, "--nproc", "2")).pid)
    wait_until(lambda: len(launcher.children()) == 2, "the ranks")
    ranks = launcher.children()
    process.kill()
    process.wait()
    wait_until(
        lambda: all(not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE for rank in ranks), "their end"
    )
    assert not folder.exists()


@pytest.mark.parametrize(
    ("failures", "received", "code"),
    [
        *[([], [15], 0), ([75], [], 75), ([75, 1], [], 1), ([1, -9], [], 137), ([1], [15], 75)],
        *[([130, 75], [2, 2], 130), ([-9, 75], [], 75), ([-9], [], 137), ([-11, 75], [], 139)],
    ],
)
def test_a_crash_is_never_passed_off_as_a_stop(failures, received, code):
    assert exit_code(failures, received) == code
