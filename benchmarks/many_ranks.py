"""What saves and restarts cost on many ranks: python benchmarks/many_ranks.py

Each row's method is at the top of its module under parts/. The rows of memory also run on the simulated GPU:
python -m tests.simulated_cuda benchmarks/many_ranks.py --device gpu --only host device
"""

import argparse
import sys

import torch
from parts import planning, rank_memory
from parts.workload import Workload

ROWS = ("plan", "host", "device")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000, help="the size of the whole state")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    workload = Workload(options.megabytes, options.device)
    gpus = torch.cuda.device_count() if options.device == "gpu" else 0
    if "plan" in options.only:
        planning.report()
    if "host" in options.only:
        if options.device == "cpu" or gpus >= rank_memory.DDP_RANKS:
            rank_memory.report_host(workload)
        else:
            print(f"Host memory of a DDP restart: not run, as it needs {rank_memory.DDP_RANKS} GPUs.")
    if "device" in options.only:
        if gpus >= rank_memory.FSDP_RANKS:
            rank_memory.report_device(workload)
        else:
            print(f"Device memory under FSDP1: not run, as it needs {rank_memory.FSDP_RANKS} GPUs.")


if __name__ == "__main__":
    main()
