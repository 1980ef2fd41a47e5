"""Mix kills, signals, hangs, bad batches, I/O errors and outages into one guarded run.

The loop around it restarts after exit code 75 or a kill, and does nothing else. The run must end on the bits of one
that had only the bad batches.

python -m tests.soak --chaos --signals 200 --ranks 3 --s3
"""

import errno
import multiprocessing
import os
import random
import signal
import threading
import warnings
from collections import Counter

import torch
from composer.algorithms import GradientClipping
from composer.core import Callback
from composer.optim import CosineAnnealingScheduler
from composer.utils import dist

from composer_ft.algorithms import SpikeGuard
from composer_ft.attempts.summary import summarize
from composer_ft.checkpoint.async_writer import AsyncWriter
from composer_ft.checkpoint.sharded import local_part
from composer_ft.cli.launcher import exit_code
from composer_ft.composer_adapter.state.payload import optimizers_entry
from composer_ft.data import ResumableLoader
from composer_ft.schedulers import over_fit
from composer_ft.storage.registry import backend_for
from composer_ft.testing.harness.job import Job
from composer_ft.utils.tree import mapped
from tests import parts
from tests.ranks import alive_in, on_ranks, wait_until

FAULTS = ("kill", "signal", "hang", "error", "outage")
FITS = 2
MOST_STEPS_TO_A_FAULT = 9
PLACES_TO_HANG = ("before_dataloader", "after_forward", "after_backward", "eval_batch_end", "batch_checkpoint")
FILE_OPERATIONS = ("fsync", "link", "write", "unlink")


class Faults(Callback):
    """Carries out the faults of one launch: any passing errors, and then the one that ends it."""

    def __init__(self, kinds, choose, ranks, proxy):
        self.kinds = kinds
        self.proxy = proxy
        self.done = multiprocessing.RawValue("i", 0)
        self.rank = choose.randrange(ranks)
        self.steps = [choose.randrange(1, MOST_STEPS_TO_A_FAULT) for _ in kinds]
        self.delay = choose.uniform(0, 0.01)
        self.signal = choose.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
        self.whole_group = choose.random() < 0.5
        self.place = choose.choice(PLACES_TO_HANG)
        self.operation = choose.choice(FILE_OPERATIONS)
        self.errno = choose.choice([errno.EIO, errno.ESTALE])
        self.bad_answer = choose.choice([500, 503, "cut_request", "drop_answer"])
        self.hangs = False

    def run_event(self, event, state, logger):
        if self.hangs and event.value == self.place:
            threading.Event().wait()
        if event.value == "batch_end" and self.done.value < len(self.kinds):
            kind = self.kinds[self.done.value]
            if dist.get_global_rank() == (0 if kind in ("error", "outage") else self.rank):
                self.steps[self.done.value] -= 1
                if not self.steps[self.done.value]:
                    getattr(self, f"_{kind}")()
                    self.done.value += 1

    def _kill(self):
        self._send(signal.SIGKILL)

    def _signal(self):
        self._send(self.signal)

    def _send(self, number):
        threading.Timer(self.delay, os.kill, [0 if self.whole_group else os.getpid(), number]).start()

    def _hang(self):
        self.hangs = True

    def _error(self):
        if self.proxy is None:
            self._fail(self.operation, times=2)
        else:
            self.proxy.inject(self.bad_answer, method="PUT", path="/0|manifests", times=3)

    def _outage(self):
        if self.proxy is None:
            self._fail("fsync", times=10**9)
        else:
            self.proxy.inject(503, times=None)

    def _fail(self, name, times):
        real = getattr(os, name)
        left = iter(range(times))

        def failing(*arguments, **options):
            is_output = name == "write" and arguments[0] in (1, 2)
            if not is_output and next(left, None) is not None:
                raise OSError(self.errno, os.strerror(self.errno))
            return real(*arguments, **options)

        setattr(os, name, failing)


def bad_batches(steps):
    """Single NaNs and spikes all along, and a stretch in each fit that is long enough for a rewind."""
    stretches = {step for fit in range(FITS) for step in range(fit * steps // FITS + 24, fit * steps // FITS + 29)}
    return [parts.Spoils({*range(13, steps, 31), *stretches}), parts.Spoils(set(range(19, steps, 43)), 1e3, ranks=[0])]


def train(place, result, steps, sharded, faults):
    os.environ["COMPOSER_FT_RETRY_SECONDS"] = "0.2"
    AsyncWriter.thins_saves = True
    warnings.filterwarnings("ignore", "Cannot delete old checkpoints|SpikeGuard keeps skipping")
    trainer = parts.trainer(
        place,
        *bad_batches(steps),
        *faults,
        net=parts.model(hidden=33, norm=torch.nn.BatchNorm1d),
        lr=0.01,
        algorithms=[SpikeGuard(patience=3, rewind_interval=10), GradientClipping("value", 1.0)],
        hang_timeout=1.5 if faults else None,
        save_interval="3ba",
        save_num_checkpoints_to_keep=1,
        eval_dataloader=ResumableLoader(parts.Numbered(12), 6),
        eval_interval="5ba",
        **(parts.fsdp2() if sharded else {}),
    )
    for fit in range(FITS):
        data = ResumableLoader(parts.Numbered(84, 100 * fit, augment=True), 12, shuffle=True, num_workers=fit % 2)
        schedule = over_fit(CosineAnnealingScheduler())
        trainer.fit(train_dataloader=data, duration=f"{steps // FITS}ba", schedulers=schedule)
    state = mapped(optimizers_entry(trainer.state), lambda path, value: local_part(value))
    torch.save((parts.weights(trainer), state, torch.get_rng_state()), f"{result}-{dist.get_global_rank()}.pt")
    trainer.close()


def chaos(scratch, signals, ranks=1, sharded=False, seed=0, url=None, proxy=None):
    """Counts of the ``signals`` faults by kind, of the launches, and of the guard's decisions."""
    choose = random.Random(seed)
    left = [kind for _ in range(signals) for kind in choose.sample(FAULTS, len(FAULTS))][:signals]
    steps = FITS * (signals * 6 + 30)
    counts = Counter()
    groups = []

    def place(name):
        return f"{url}/{name}" if url else scratch / name

    def launch(name, *faults):
        logs = scratch / f"launch-{len(groups)}"
        logs.mkdir()
        outputs = [logs / f"rank-{rank}.txt" for rank in range(ranks)]

        def in_rank(rank):
            train(place(name), scratch / name, steps, sharded, faults)

        with Job(in_rank, ranks, outputs, logs / "rendezvous") as job:
            groups.append(job.group)
            codes = job.wait(600)
            assert None not in codes, f"A rank hangs in {logs}."
            if min(codes) >= 0:  # The workers of a rank that was killed alone take 5 seconds to notice.
                wait_until(lambda: not alive_in(groups), f"the workers of {logs} to end")
        if proxy is not None:
            proxy.reset()
        return exit_code([code for code in codes if code], received=()), logs

    assert launch("reference")[0] == 0
    code = None
    while code != 0:
        last = next((place for place, kind in enumerate(left) if kind != "error"), len(left))
        faults = Faults(left[: last + 1], choose, ranks, proxy)
        code, logs = launch("run", faults)
        assert code in (0, 75, 128 + signal.SIGKILL), f"Exit code {code} in {logs}."
        counts.update(left[: faults.done.value])
        del left[: faults.done.value]
    assert not left, "The run has ended before its last fault."
    for rank in range(ranks):
        parts.assert_same(*(torch.load(scratch / f"{name}-{rank}.pt") for name in ("run", "reference")))
    ((run, reference),) = on_ranks(1, lambda: [summarize(backend_for(place(name))) for name in ("run", "reference")])
    assert run.decisions == reference.decisions
    checks = Counter(attempt.resume_check for attempt in run.attempts)
    assert not checks["differed"], "The restart check has raised a false alarm."
    counts.update(decision["action"] for decision in run.decisions)
    return {"steps": steps, **counts, "launches": len(groups) - 1, "restarts that matched": checks["matched"]}
