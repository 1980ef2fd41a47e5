"""Send seeded faults into one rank-invariant run, whose number of ranks is drawn anew at each restart.

python -m tests.soak --elastic --signals 200 --ranks 4
"""

import contextlib
import os
import random
import signal
import time
from collections import Counter

import torch
from composer.optim import CosineAnnealingScheduler

from composer_ft.attempts.record import read_attempts
from composer_ft.cli.startup import exit_on_signal
from composer_ft.data import Mixture, ResumableLoader
from composer_ft.schedulers import over_fit
from composer_ft.storage.registry import backend_for
from composer_ft.testing.harness.job import Job
from tests import language, parts
from tests.ranks import alive_in, on_ranks, wait_until
from tests.watched import MOST_STEPS_A_LAUNCH, Watched

FAULTS = [
    *[("one killed", signal.SIGKILL)] * 4,
    *[("all killed", signal.SIGKILL), ("one frozen", signal.SIGSTOP)],
    *[("one stopped", signal.SIGTERM), ("all stopped", signal.SIGTERM)],
]
DIST_TIMEOUT = 6


def train(folder, result, steps, watched):
    with exit_on_signal(), watched.ready.get_lock():
        watched.ready.value += 1
    evaluation = {"eval_dataloader": language.loader(language.Texts(19), 8), "eval_interval": "5ba"}
    saving = {"save_interval": "3ba", "save_num_checkpoints_to_keep": 2}
    trainer = language.trainer(folder, watched, dist_timeout=DIST_TIMEOUT, **evaluation, **saving)
    mixture = Mixture({"a": language.Texts(9), "b": language.Texts(30)}, {"a": 1, "b": 2})
    for data in (language.loader(), ResumableLoader(mixture, 10, collate_fn=language.padded, num_workers=1)):
        trainer.fit(train_dataloader=data, duration=f"{steps // 2}ba", schedulers=over_fit(CosineAnnealingScheduler()))
    torch.save(language.ending(trainer), f"{result}-{os.environ.get('RANK', 0)}.pt")


def elastic_soak(scratch, signals, ranks=4, seed=0, url=None):
    """Counts of the faults, and of the steps that were trained twice after each kind."""
    choose = random.Random(seed)
    steps = (signals + 2) * (MOST_STEPS_A_LAUNCH + 2)
    counts = Counter()
    groups = []
    folder = f"{url}/run" if url else scratch / "run"
    on_ranks(1, lambda: train(None, scratch / "reference", steps, Watched(is_signalled=True)), 3600)
    reached = 0
    lossy = None
    """The last fault that was allowed to lose steps, since any were trained."""
    for number, fault in enumerate([*(choose.choice(FAULTS) for _ in range(signals)), None]):
        size = choose.randint(1, ranks)
        watched = Watched(is_signalled=fault is None)
        logs = [scratch / f"launch-{number}-rank-{rank}.txt" for rank in range(size)]
        with Job(lambda rank: train(folder, scratch / "run", steps, watched), size, logs, None) as job:  # noqa: B023
            groups.append(job.group)
            kind = "none" if fault is None else _strike(job, watched, fault, choose)
            codes = job.wait(3600 if fault is None else 90)
        assert None not in codes, f"A rank hangs in {logs[0]}."
        counts[kind] += fault is not None
        if trained := watched.steps.get_obj().value:
            first = watched.first.get_obj().value
            assert first >= reached or lossy, f"Finished steps were lost before {logs[0]}."
            counts[f"steps trained twice after {lossy}"] += max(reached - first, 0)
            reached = first + trained
            lossy = kind if kind in ("all killed", "the only rank lost") else None
    assert (codes, reached) == ([0] * size, steps)
    wait_until(lambda: not alive_in(groups), "all processes to end")
    (checks,) = on_ranks(1, lambda: Counter(attempt.resume_check for attempt in read_attempts(backend_for(folder))))
    assert not checks["differed"], "The restart check has raised a false alarm."
    for rank in range(size):
        parts.assert_same(torch.load(scratch / "reference-0.pt"), torch.load(scratch / f"run-{rank}.pt"))
    return {"steps": steps, **+counts, "restarts that matched": checks["matched"]}


def _strike(job, watched, fault, choose):
    """Send the fault in the start-up or shortly after one of the first steps, and return its kind."""
    kind, number = fault
    size = len(job.processes)
    after_steps = choose.randrange(MOST_STEPS_A_LAUNCH)
    victim = job.processes[choose.randrange(size)]
    wait_until(lambda: watched.ready.get_obj().value == size and watched.steps.get_obj().value >= after_steps, "a step")
    time.sleep(choose.uniform(0, 0.03 if after_steps else 0.15) * size)
    os.kill(-job.group if kind.startswith("all") else victim.pid, number)
    watched.is_signalled.value = True
    if number == signal.SIGSTOP:  # A launcher would end it once the others have gone.
        wait_until(lambda: all(other is victim or other.exitcode is not None for other in job.processes), "the others")
        with contextlib.suppress(ProcessLookupError):
            victim.kill()
    return "the only rank lost" if size == 1 and number != signal.SIGTERM else kind
