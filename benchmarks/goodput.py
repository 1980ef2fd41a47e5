"""Goodput under faults, beside plain DDP, Lightning, Hugging Face and torchft: python benchmarks/goodput.py

Every trainer gets the same transformer, data and optimizer on two ranks, and the same seeded traces. Half the
allocations end with notice to the whole job (SIGTERM). In the others one rank is killed. Then the job starts again.

Goodput: the kept steps, each counted at plain DDP's median step time in that repeat, over the time held. So a trainer
    with slower steps has a lower goodput.
Held: from the fork to the end of the last process, so a save after a fault is paid for and imports are not.
Kept: the step that one more attempt goes on from.
Redone: the share of finished steps that were not kept.
Interval: a short run measures each peer's step and save, from which Daly's formula gives its best interval.
Spread: the range of a trainer's goodput over the repeats, each of which has a trace of its own.

The trainers take turns at each allocation, so that a drift of the machine hits all alike. Only torchft, whose
survivor trains on, has each trace in one piece. A trace packs hours into minutes, so restarts and redone steps weigh
far more than in a real job.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from parts import replicas
from parts.figures import verdict
from parts.preempted import Attempt, Job, calibrate
from parts.trace import Allocation, draw, steps_between_saves
from parts.trainers import PLAIN, SCRIPTS
from parts.transformer import Size
from parts.workload import OURS

TORCHFT = "torchft"
ALL = [*SCRIPTS, TORCHFT]


class Result(NamedTuple):
    goodput: float
    kept: float
    done: float


def run_trace(trace: list[Allocation], jobs: list[Job], with_torchft: bool) -> dict[str, Result]:
    attempts: dict[str, list[Attempt]] = {job.trainer: [] for job in jobs}
    for number, allocation in enumerate(trace):
        for job in jobs[:: -1 if number % 2 else 1]:
            attempts[job.trainer].append(job.run(allocation))
    steps = {name: median(time for one in own for time in one.step_times()) for name, own in attempts.items()}
    print(f"  {'':14} interval  goodput  kept  redone  held (s)  step (ms)  first step (s)  repairs")
    results = {}
    for job in jobs:
        own = attempts[job.trainer]
        kept = job.kept()
        shutil.rmtree(job.scratch)
        held = sum(attempt.held for attempt in own)
        result = results[job.trainer] = Result(kept * steps[PLAIN] / held, kept, sum(len(one.steps) for one in own))
        first = median(min(attempt.steps.values()) for attempt in own[1:])
        print(f"  {job.trainer:14} {'none' if job.trainer == OURS else job.interval:>8} {result.goodput:8.1%}", end="")
        print(f" {kept:5} {result.done - kept:7} {held:9.1f} {steps[job.trainer] * 1000:10.1f} {first:15.2f}", end="")
        print(f" {job.repairs:8}")
    if with_torchft:
        kept, done, held = replicas.run_trace(trace, jobs[0].size, jobs[0].scratch)
        shutil.rmtree(jobs[0].scratch)
        results[TORCHFT] = Result(kept * steps[PLAIN] / held, kept, done)
        print(f"  {TORCHFT:14} {'none':>8} {results[TORCHFT].goodput:8.1%} {kept:5.0f} {done - kept:7.0f} {held:9.1f}")
    return results


def conclude(repeats: list[dict[str, Result]]) -> None:
    goodputs = {name: [results[name].goodput for results in repeats] for name in repeats[0]}
    spreads = {name: max(values) - min(values) for name, values in goodputs.items()}
    redone = {
        name: 1 - sum(one[name].kept for one in repeats) / sum(one[name].done for one in repeats) for name in spreads
    }
    print(f"\nOver {len(repeats)} repeats")
    for name, values in goodputs.items():
        print(f"  {name:14} {mean(values):.1%} ({min(values):.1%} to {max(values):.1%}), {redone[name]:.2%} redone")
    for name in (name for name in goodputs if name != OURS):
        lead = mean(goodputs[OURS]) - mean(goodputs[name])
        spread = max(spreads[OURS], spreads[name])
        verdict(
            f"lead over {name}", f"{100 * lead:.1f} points", f"above the spread of {100 * spread:.1f}", lead > spread
        )
    verdict("steps redone", f"{redone[OURS]:.2%}", "under 1%", redone[OURS] < 0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=72, help="the length of a trace")
    parser.add_argument("--allocations", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--width", type=int, default=384, help="of the transformer")
    parser.add_argument("--batch", type=int, default=4, help="the sequences of 64 tokens in a rank's step")
    parser.add_argument("--only", nargs="+", choices=ALL, default=ALL, help="among them ours and plain DDP")
    parser.add_argument("--folder", type=Path, help="an existing folder on the disk to be measured")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    size = Size(options.width, batch=options.batch)
    names = [name for name in options.only if name != TORCHFT]
    repeats = []
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        costs = {name: calibrate(name, size, Path(scratch, "calibration")) for name in names if name != OURS}
        for name, (step, save) in costs.items():
            print(f"{name}: a step takes {step:.3f} s, and a save {save:.3f} s")
        for seed in range(options.repeats):
            trace = draw(options.seconds, options.allocations, seed)
            print(f"\nSeed {seed}: {', '.join(map(str, trace))}")
            intervals = {name: steps_between_saves(trace, *costs[name]) for name in costs}
            jobs = [Job(name, size, intervals.get(name, 0), Path(scratch, name)) for name in names]
            repeats.append(run_trace(trace, jobs, TORCHFT in options.only))
    conclude(repeats)


if __name__ == "__main__":
    main()
