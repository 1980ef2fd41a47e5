"""Two agents on loopback stand for two machines. One is lost and comes back, and nobody gives another command."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from composer_ft.cli import main
from tests import language, parts
from tests.cli.test_run import last_state
from tests.curriculum import files
from tests.installs import lean_python
from tests.ranks import on_ranks

ROOT = Path(__file__).parents[2]
STEPS = 60
QUICK = "keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=1"


def curriculum(place, **keys):
    place.mkdir(exist_ok=True)
    settings = {
        "rank_invariant": True,
        "global_train_batch_size": 14,
        "device_train_microbatch_size": 2,
        "save_interval": "1000ba",
        "model": {"name": "tests.language.Transformer"},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.5}},
        "datasets": {
            name: {"name": "tests.language.Texts", "length": n, "ragged": False} for name, n in (("a", 45), ("b", 19))
        },
        "eval_datasets": ["b"],
    }
    stages = files.stage("a", f"{STEPS - 3}ba"), files.stage({"a": 1, "b": 2}, "3ba", device_train_microbatch_size=3)
    return files.write(place, *stages, **settings | keys)


def trained(file, *overrides):
    assert CliRunner().invoke(main, ["run", str(file), *overrides], catch_exceptions=False).exit_code == 0


class Machines:
    def __init__(self, place, launcher):
        self.place = place
        self.file = curriculum(place, callbacks={"tests.pacing.Paced": {"place": str(place)}})
        self.agents = []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        meeting = ["--nnodes", "1:2", "--rdzv-endpoint", f"127.0.0.1:{self.port}", "--rdzv-conf", QUICK]
        programs = Path(sys.executable).parent
        python = lean_python(place / "env")
        self.environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        self.command = [python, programs / "composer-ft", "run", self.file, *meeting]
        if launcher == "torchrun":
            self.environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            options = ["--rdzv-backend", "c10d", "--local-addr", "127.0.0.1", "--max-restarts", "1000"]
            self.command = [python, programs / "torchrun", *meeting, *options, "-m", "composer_ft", "run", self.file]

    def start(self, *more):
        self.agents.append(psutil.Popen([*self.command, *more], env=self.environment))
        return self.agents[-1]

    def steps(self):
        path = self.place / "steps"
        return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []

    def wait_for_steps_on(self, ranks):
        seen = len(self.steps())
        give_up = time.monotonic() + 180
        while [size for _, size in self.steps()[seen:]][-2:] != [ranks, ranks]:
            assert time.monotonic() < give_up and any(agent.poll() is None for agent in self.agents)
            time.sleep(0.05)

    def send(self, agent, number):
        """As the machine's end does, reach the agent and all its processes."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (agent, *agent.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def finish(self, *agents):
        (self.place / "go").touch()
        assert [agent.wait(180) for agent in agents] == [0] * len(agents)
        on_ranks(1, lambda: trained(curriculum(self.place / "alone")))
        parts.assert_same(*(last_state(place / "run")["model"] for place in (self.place, self.place / "alone")))
        batches = [batch for batch, _ in self.steps()]
        assert len(set(batches)) == len(batches), "A step was trained twice."


@pytest.fixture
def machines(tmp_path, request):
    machines = Machines(tmp_path, getattr(request, "param", "composer-ft"))
    yield machines
    for agent in machines.agents:
        if agent.poll() is None:
            machines.send(agent, signal.SIGKILL)
        agent.wait()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("machines", "victim", "number"),
    [
        ("composer-ft", 0, signal.SIGKILL),
        slow("composer-ft", 1, signal.SIGKILL),
        slow("composer-ft", 1, signal.SIGTERM),
        slow("torchrun", 1, signal.SIGKILL),
    ],
    indirect=["machines"],
)
def test_a_run_shrinks_and_grows_and_ends_on_the_bits_of_one_rank(machines, victim, number):
    """The first agent holds the rendezvous, and has rank 0."""
    agents = [machines.start()]
    machines.wait_for_steps_on(1)
    agents.append(machines.start())
    machines.wait_for_steps_on(2)
    machines.send(lost := agents.pop(victim), number)
    assert lost.wait(60) == (75 if number == signal.SIGTERM else -number)
    machines.wait_for_steps_on(1)
    agents.append(machines.start())
    machines.wait_for_steps_on(2)
    machines.finish(*agents)
    status = CliRunner().invoke(main, ["status", "--json", str(machines.place / "run")]).output
    assert ("a machine that joins" in status) == ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE" not in machines.environment)
    assert "Ranks over time: 1, 2, 1, 2." in CliRunner().invoke(main, ["status", str(machines.place / "run")]).output


@pytest.mark.slow
def test_the_recipes_rendezvous_outlives_every_machine(machines):
    _, deployment, _ = YAML(typ="safe").load_all((ROOT / "yamls/deploy/kubernetes-elastic.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    machines.agents.append(
        psutil.Popen([sys.executable, "-c", container["command"][2].replace("29400", str(machines.port))])
    )
    guest = "--rdzv-conf", f"{QUICK},is_host=false", "--nproc", "2"
    first = machines.start(*guest, "dist_timeout=20")
    machines.wait_for_steps_on(2)
    first.children()[0].send_signal(signal.SIGSTOP)
    time.sleep(5)
    machines.wait_for_steps_on(2)
    (machines.place / "run" / "STOP").touch()
    assert first.wait(60) == 75
    machines.finish(machines.start(*guest))


def test_a_curriculum_ends_on_equal_bits_on_one_to_four_ranks(tmp_path):
    short = "stages.0.duration=5ba"
    for ranks in (1, 2, 3, 4):
        file = curriculum(tmp_path / str(ranks))
        on_ranks(ranks, lambda: trained(file, short))  # noqa: B023
    states = [last_state(tmp_path / str(ranks) / "run") for ranks in (1, 2, 3, 4)]
    assert states[0]["model"]["head.weight"].shape == (language.WORDS, language.WIDTH)
    for state in states[1:]:
        parts.assert_same(
            *([of["model"], of["optimizers"], of["callbacks"]["StageProgress"]] for of in (states[0], state))
        )


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--nnodes", "1:2"], "give both --nnodes"),
        (["--rdzv-endpoint", "127.0.0.1:9"], "give both --nnodes"),
        (["--nnodes", "1:8", "--nproc", "2", "--rdzv-endpoint", "127.0.0.1:9"], "may grow to 16 ranks"),
        (["--nnodes", "3:2"], "the fewest and the most"),
        (["--nnodes", "2", "--rdzv-conf", "quick"], "It takes settings such as"),
        (["device_train_microbatch_size=null"], "needs a number as device_train_microbatch_size"),
        (["device_eval_batch_size=4"], "cannot go with rank_invariant"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, problem):
    result = CliRunner().invoke(main, ["run", str(curriculum(tmp_path)), *arguments])
    assert (result.exit_code in (1, 2), problem in result.output) == (True, True), result.output


def test_the_launcher_waits_for_a_save_and_ends_a_frozen_rank(tmp_path):
    """Rank 1 dies and rank 2 freezes. Rank 0 saves for longer than the launcher waits without a sign of life."""
    rank = f"""
import os, pathlib, signal, sys, time
from composer_ft.preemption import launcher_link
if os.environ["RANK"] != "0":
    os.kill(os.getpid(), signal.SIGKILL if os.environ["RANK"] == "1" else signal.SIGSTOP)
for _ in range(30):
    launcher_link.show_life()
    time.sleep(0.1)
pathlib.Path({str(tmp_path / "saved")!r}).touch()
sys.exit(75)
"""
    launch = (
        "import sys; from composer_ft.cli import launcher; launcher._SECONDS_WITHOUT_A_SIGN_OF_LIFE = 2; "
        "sys.exit(launcher.launch(3, ['-c', sys.argv[1]]))"
    )
    assert subprocess.run([sys.executable, "-c", launch, rank], timeout=60).returncode == 75
    assert (tmp_path / "saved").exists()


def test_an_agent_exits_with_its_code_in_the_middle_of_a_heartbeat():
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    agent = f"""
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from composer_ft.cli import elastic
def endless_beat(handler):
    while True:
        handler._store.num_keys()
DynamicRendezvousHandler._keep_alive = endless_beat
print("Not flushed yet.")
meeting = elastic.Meeting("a", (1, 1), {endpoint!r}, {{"keep_alive_interval": "1"}}, None)
elastic.launch(1, ["-c", "import time; time.sleep(2); raise SystemExit(3)"], meeting)
"""
    ended = subprocess.run([sys.executable, "-E", "-c", agent], stdout=subprocess.PIPE, cwd=ROOT, timeout=120)
    assert (ended.returncode, ended.stdout) == (3, b"Not flushed yet.\n")
