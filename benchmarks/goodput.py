"""Goodput under preemptions, beside Composer, Lightning and Hugging Face: python benchmarks/goodput.py

Goodput is the time in kept steps over the time held. Every trainer gets the same model, data and optimizer, and the
same seeded trace of allocations. Three in four end with notice (SIGTERM, then SIGKILL after a grace), the rest with
SIGKILL alone. The trainers take turns at each allocation, in real processes.

Held: from the fork to the end of the process, so a save after a notice is paid for and imports are not.
Kept: the step that one more start goes on from. A kept step counts for its trainer's median step time,
    which flatters one that saves slow down. So it is also counted at the fastest trainer's, which suffers from noise.
Redone: the share of finished steps that were not kept.
Interval: a short run measures each trainer's costs, and the trace is replayed with them over a grid of intervals.
    Only the best is really run.

The page cache outlives a kill here, which spares the peers, as they do not sync. The trace packs hours into seconds, so
restarts and redone steps weigh far more than in a real job. The last table predicts a trace of real length.
"""

import argparse
import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from parts.figures import verdict
from parts.preempted import Job, calibrate
from parts.trace import GRACE, Allocation, Costs, best_interval, draw, predict
from parts.trainers import SCRIPTS
from parts.workload import OURS, Workload

AUTO = f"{OURS}, auto"


def measure_costs(workload: Workload, scratch: Path) -> dict[str, Costs]:
    print(f"  {'Costs in seconds':18} restart    step    save     lag    exit  saves on notice")
    costs = {}
    for trainer in SCRIPTS:
        each = costs[trainer] = calibrate(trainer, workload, scratch / "calibration")
        seconds = " ".join(f"{value:7.3f}" for value in (each.restart, each.step, each.save, each.lag, each.exit))
        print(f"  {trainer:18} {seconds}  {'yes' if each.saves_on_notice else 'no'}")
    return costs


def run_trace(trace: list[Allocation], workload: Workload, costs: dict[str, Costs], scratch: Path) -> None:
    jobs = {name: Job(name, workload, best_interval(trace, costs[name]), scratch / name) for name in costs}
    jobs[AUTO] = Job(OURS, workload, "auto", scratch / "auto")
    for number, allocation in enumerate(trace):
        for job in list(jobs.values())[:: -1 if number % 2 else 1]:
            job.starts.append(job.run(allocation))

    steps = {name: median(each for start in job.starts for each in start.step_times()) for name, job in jobs.items()}
    print(f"  {'Measured':18} interval  goodput  at the fastest step  kept steps  redone  held (s)  repairs  step (ms)")
    goodput, redone = {}, {}
    for name, job in jobs.items():
        kept = min(job.restart().steps) - 1
        shutil.rmtree(job.scratch)
        done, held = sum(len(start.steps) for start in job.starts), sum(start.held for start in job.starts)
        own, common = goodput[name] = kept * steps[name] / held, kept * min(steps.values()) / held
        redone[name] = 1 - kept / max(done, 1)
        print(f"  {name:18} {job.interval:>8} {own:8.1%} {common:20.1%} {kept:11} {redone[name]:7.1%}", end="")
        print(f" {held:9.1f} {job.repairs:8} {steps[name] * 1000:10.1f}")
    peers = [goodput[name] for name in costs if name != OURS]
    for name in (OURS, AUTO):
        leads = all(ours > theirs for peer in peers for ours, theirs in zip(goodput[name], peer, strict=True))
        verdict(f"{name}, goodput", "{:.1%} and {:.1%}".format(*goodput[name]), "above every peer by both", leads)
        verdict(f"{name}, steps redone", f"{redone[name]:.2%}", "under 1%", redone[name] < 0.01)


def predict_long_trace(costs: dict[str, Costs], seed: int) -> None:
    trace, step = draw(100 * 3600, 100, seed), min(each.step for each in costs.values())
    print("  Predicted from the costs, not run: 100 allocations of an hour on average, all at the fastest step time")
    for name, measured in costs.items():
        each = dataclasses.replace(measured, step=step)
        interval = best_interval(trace, each)
        rate, redone = predict(trace, each, interval)
        print(f"  {name:18} {interval:8} {rate * step:8.2%} {'':11} {redone:7.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000], help="sizes of the whole state")
    parser.add_argument("--seconds", type=float, help="the trace's length: by default 45 at 100 MB and 80 at 1 GB")
    parser.add_argument("--allocations", type=int, help="by default 8, and 4 from 500 MB")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an existing folder on the disk to be measured")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for megabytes in options.megabytes:
        workload, seconds = Workload(megabytes), options.seconds or 45 * (megabytes / 100) ** 0.25
        trace = draw(seconds, options.allocations or (8 if megabytes < 500 else 4), options.seed)
        print(f"\n{megabytes:g} MB; seed {options.seed}; {seconds:.0f} s of allocations; a grace of {GRACE} s")
        print("  " + ", ".join(f"{each.seconds:.1f} s {'notice' if each.has_notice else 'KILL'}" for each in trace))
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            costs = measure_costs(workload, Path(scratch))
            run_trace(trace, workload, costs, Path(scratch))
        predict_long_trace(costs, options.seed)


if __name__ == "__main__":
    main()
