"""The time from a restart's launch to the end of its first step, beside Composer's: python benchmarks/restart.py

Each trial is a new Python process that resumes the same small transformer, so imports are paid for. The script notes
the time after its imports, after the trainer's constructor and after the step.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from parts.figures import at_most, in_turns, show

PHASES = ("imports", "constructor", "load and first step")
SCRIPT = """
import os, sys, time
from {package} import Trainer
from composer.core import Callback
from parts.transformer import Sequences, Size, optimizer_for
from parts.workload import ForComposer
from torch.utils.data import DataLoader

class Leaves(Callback):
    def batch_end(self, state, logger):
        if state.timestamp.batch == 3:
            print(time.time(), flush=True)
            os._exit(0)

print(time.time())
network = Size().network()
trainer = Trainer(
    model=ForComposer(network), optimizers=optimizer_for(network), train_dataloader=DataLoader(Sequences(), 4),
    max_duration="9ba", callbacks=[Leaves()], run_name="restart", seed=0, progress_bar=False, autoresume=True,
    save_folder=sys.argv[1], save_interval="2ba", **{options},
)
print(time.time())
trainer.fit()
"""
OPTIONS = {"composer_ft": {"save_in_background": False}, "composer": {}}


def launch(package: str, folder: Path) -> list[float]:
    """The seconds of each phase."""
    command = [sys.executable, "-c", SCRIPT.format(package=package, options=OPTIONS[package]), folder / package]
    began = time.time()
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True)
    return [later - earlier for earlier, later in pairwise([began, *map(float, done.stdout.split())])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        results = in_turns(OPTIONS, rounds + 1, lambda package: launch(package, Path(folder)))
    totals = {}
    for package, (_, *restarts) in results.items():
        for phase, times in zip(PHASES, zip(*restarts, strict=True), strict=True):
            show(f"{package}: {phase}", times, "s", 1)
        totals[package] = show(f"{package}: all", list(map(sum, restarts)), "s", 1)
    at_most("launch to first step, relative to Composer", totals["composer_ft"] / totals["composer"], 1)


if __name__ == "__main__":
    main()
