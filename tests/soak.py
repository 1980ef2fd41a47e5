"""Send seeded signals and kills at random instants into one run, and check that it ends as if none had come.

python -m tests.soak --signals 200 --ranks 3 --s3
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from composer.optim import CosineAnnealingScheduler
from composer.utils import dist

from composer_ft.attempts.record import read_attempts
from composer_ft.checkpoint.sharded import local_part
from composer_ft.cli.startup import exit_on_signal
from composer_ft.composer_adapter.state.payload import optimizers_entry
from composer_ft.data import ResumableLoader
from composer_ft.schedulers import over_fit
from composer_ft.storage.registry import backend_for
from composer_ft.testing.harness.job import Job
from composer_ft.utils.tree import mapped
from tests import parts
from tests.chaos import chaos
from tests.elastic_soak import elastic_soak
from tests.ranks import alive_in, on_ranks, wait_until
from tests.s3 import Server
from tests.watched import MOST_STEPS_A_LAUNCH, Watched

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGKILL, signal.SIGKILL)
FITS = 3


def train(folder, url, steps, sharded, watched):
    with exit_on_signal(), watched.ready.get_lock():
        watched.ready.value += 1
    options = {"save_interval": "3ba", "save_num_checkpoints_to_keep": 2, **(parts.fsdp2() if sharded else {})}
    evaluation = {"eval_dataloader": ResumableLoader(parts.Numbered(24), 6), "eval_interval": "5ba"}
    trainer = parts.trainer(
        url or folder, watched, net=parts.model(hidden=33, norm=torch.nn.BatchNorm1d), **options, **evaluation
    )
    for fit in range(FITS):
        data = ResumableLoader(parts.Numbered(84, 100 * fit, augment=True), 12, shuffle=True, num_workers=fit % 2)
        trainer.fit(
            train_dataloader=data, duration=f"{steps // FITS}ba", schedulers=over_fit(CosineAnnealingScheduler())
        )
    state = mapped(optimizers_entry(trainer.state), lambda path, value: local_part(value))
    torch.save((parts.weights(trainer), state, torch.get_rng_state()), f"{folder}-{dist.get_global_rank()}.pt")


def checks_of(folder):
    return Counter(start.resume_check for start in read_attempts(backend_for(folder)))


def soak(scratch, signals, ranks=1, sharded=False, seed=0, url=None):
    """Counts of what was sent, and of the steps that were trained twice."""
    choose = random.Random(seed)
    steps = (signals + 2) * (MOST_STEPS_A_LAUNCH + 2)
    counts = Counter()
    groups = []

    def launch(name, watched):
        def in_rank(rank):
            train(scratch / name, url and f"{url}/{name}", steps, sharded, watched)

        logs = scratch / f"launch-{len(groups)}"
        logs.mkdir()
        outputs = [logs / f"rank-{rank}.txt" for rank in range(ranks)]
        job = jobs.enter_context(Job(in_rank, ranks, outputs, logs / "rendezvous"))
        groups.append(job.group)
        wait_until(lambda: watched.ready.get_obj().value == ranks, "the start")
        return job, logs

    with contextlib.ExitStack() as jobs:
        assert launch("reference", Watched(is_signalled=True))[0].wait(3600) == [0] * ranks
        reached = 0
        may_lose_steps = False
        for number in [*(choose.choice(SIGNALS) for _ in range(signals)), None]:
            job, logs = launch("run", watched := Watched(is_signalled=number is None))
            if number is not None:
                # An instant in the start-up, or shortly after one of the first steps.
                after_steps = choose.randrange(MOST_STEPS_A_LAUNCH)
                target = choose.randrange(-ranks, ranks)
                wait_until(lambda: watched.steps.get_obj().value >= after_steps, f"a step in {logs}")  # noqa: B023
                time.sleep(choose.uniform(0, 0.02 if after_steps else 0.15) * ranks)
                os.kill(-job.group if target < 0 else job.processes[target].pid, number)
                watched.is_signalled.value = True
                counts[number.name] += 1
            codes = job.wait(3600 if number is None else 60)
            assert None not in codes, f"A rank hangs in {logs}."
            first = watched.first.get_obj().value
            trained = watched.steps.get_obj().value
            if number not in (None, signal.SIGKILL):
                # A rank that leaves during the start-up makes the others fail, but then nothing is lost.
                assert set(codes) == {75} or (75 in codes and not trained), f"Exit codes {codes} in {logs}."
            if trained:
                # A kill loses an interval, and a second if its save is still being written.
                assert first == reached or (may_lose_steps and 0 < reached - first <= 6), f"Steps were lost in {logs}."
                counts["steps trained twice"] += reached - first
                reached = first + trained
                may_lose_steps = False
            may_lose_steps |= number == signal.SIGKILL
        assert (codes, reached) == ([0] * ranks, steps)
        # The workers of a rank that was killed alone notice within 5 seconds.
        wait_until(lambda: not alive_in(groups), "all processes to end")
    (checks,) = on_ranks(1, lambda: checks_of(f"{url}/run" if url else scratch / "run"))
    assert not checks["differed"], "The restart check has raised a false alarm."
    for rank in range(ranks):
        parts.assert_same(*(torch.load(scratch / f"{name}-{rank}.pt") for name in ("run", "reference")))
    return {"steps": steps, **counts, "restarts that matched": checks["matched"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option, default in (("--signals", 200), ("--ranks", 1), ("--seed", 0)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--sharded", action="store_true", help="use FSDP2")
    parser.add_argument("--s3", action="store_true", help="save to moto on loopback, which fails one request in 100")
    parser.add_argument("--chaos", action="store_true", help="add hangs, bad batches and failing storage: see chaos.py")
    parser.add_argument("--elastic", action="store_true", help="draw each restart's ranks: see elastic_soak.py")
    options = vars(parser.parse_args())
    is_chaos = options.pop("chaos")
    run = chaos if is_chaos else soak
    if options.pop("elastic"):
        run = elastic_soak
        del options["sharded"]
    scratch = tempfile.mkdtemp(prefix="soak-")  # It stays if the run fails.
    with Server() if options.pop("s3") else contextlib.nullcontext() as server:
        if server is not None:
            os.environ.update(server.environment)
            options["url"] = server.new_bucket().url
            if is_chaos:
                options["proxy"] = server.proxy
            else:
                server.proxy.inject(500, times=None, rate=0.01)
        print("Bit-identical, and no process is left:", run(Path(scratch), **options))
    shutil.rmtree(scratch)
