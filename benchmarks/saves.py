"""What checkpoints cost, beside Composer and PyTorch in the same run: python benchmarks/saves.py

Every trial is a process of its own, with one thread for torch's operations, and the ways take turns. Times come from
Composer's events and the commit's audit event, never from composer_ft's own records. Each row's method is at the top
of its module under parts/. Linux only.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from parts import piling_up, restores, s3_runs, save_costs, small_runs, stops
from parts.forks import TrialFailed
from parts.workload import Workload

SIZED_ROWS = (*save_costs.WAYS_OF_ROW, "restore", "stop", "large-step")
ROWS = (*SIZED_ROWS, "step", "record", "flat", "piling", "s3")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000], help="sizes of the whole state")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--folder", type=Path, help="an existing folder on the disk to be measured")
    parser.add_argument("--rounds", type=int, default=2, help="scales the number of trials in each row")
    options = parser.parse_args()
    if options.folder is not None:
        tempfile.tempdir = str(options.folder.resolve(strict=True))
    sys.stdout.reconfigure(line_buffering=True)
    failures = []

    def run(report: Callable[..., None], *arguments: object) -> None:
        try:
            report(*arguments)
        except TrialFailed as error:
            failures.append(error)
            print(error)

    for megabytes in options.megabytes if set(SIZED_ROWS) & set(options.only) else ():
        workload = Workload(megabytes, options.device)
        print(
            f"\n{megabytes:g} MB of weights and AdamW state, {2 * workload.layers} parameter tensors, {options.device}"
        )
        if rows := [row for row in save_costs.WAYS_OF_ROW if row in options.only]:
            run(save_costs.report, rows, workload, options.rounds)
        if "restore" in options.only:
            run(restores.report, workload, options.rounds)
        if "stop" in options.only:
            run(stops.report, workload, options.rounds)
        if "large-step" in options.only and options.device == "gpu":
            run(small_runs.report_step, workload, options.rounds, 9, 1.02)
    print()
    if "step" in options.only:
        tiny = Workload(0.3, options.device, layers=1)
        run(small_runs.report_step, tiny, 3 * options.rounds, 50, 1.03)
        run(small_runs.report_step, tiny, 3 * options.rounds, 50, 1.05, True)
    if "record" in options.only:
        run(small_runs.report_record)
    if "flat" in options.only:
        run(small_runs.report_flat, options.device)
    if "piling" in options.only:
        run(piling_up.report)
    if "s3" in options.only:
        run(s3_runs.report, options.device, options.rounds)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
