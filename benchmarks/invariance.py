"""What rank_invariant and the survivors' bookkeeping add to a step of DDP: python benchmarks/invariance.py

Each trial forks its ranks, which train the same transformer in the same microbatches, and never save. The time is the
median from one step's end to the next, on rank 0. The memory is rank 0's peak, less that of the DDP trial of the same
round, in copies of the gradients. On more ranks than cores the time is mostly the processor's, over all ranks.
"""

import argparse
import ctypes
import resource
import sys
import tempfile
import time
from itertools import pairwise
from statistics import median

import composer
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist
from parts.figures import at_most, in_turns, show
from parts.forks import in_fork, on_ranks
from parts.transformer import Sequences, Size, optimizer_for
from parts.workload import ForComposer, Stopped
from torch.utils.data import DataLoader

import composer_ft
from composer_ft.data import ResumableLoader

DDP, PLAIN, INVARIANT = "Composer's DDP", "composer_ft, DDP", "composer_ft, rank_invariant"
MICROBATCH = 4
WARM_UP = 4
_M_MMAP_THRESHOLD = -3


class Times(Callback):
    def __init__(self, steps: int) -> None:
        self.ends: list[float] = []
        self._steps = steps

    def batch_end(self, state: State, logger: Logger) -> None:
        self.ends.append(time.monotonic())
        if len(self.ends) == self._steps:
            raise Stopped


def train(way: str, microbatches: int, steps: int, folder: str, frees_at_once: bool) -> tuple[float, int]:
    """One rank's median step, and its peak memory."""
    if frees_at_once:  # Or the peak would show what the allocator keeps, and not what is in use.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    network = Size().network()
    size = microbatches * MICROBATCH
    times = Times(steps)
    dist.initialize_dist("cpu")
    if way == DDP:
        loader = DataLoader(data := Sequences(), size // dist.get_world_size(), sampler=dist.get_sampler(data))
        own = {}
    else:
        loader = ResumableLoader(Sequences(), size)
        own = {"rank_invariant": way == INVARIANT, "save_folder": folder, "save_interval": "10000ba"}
    trainer = (composer.Trainer if way == DDP else composer_ft.Trainer)(
        model=ForComposer(network),
        optimizers=optimizer_for(network),
        device_train_microbatch_size=MICROBATCH,
        callbacks=[times],
        progress_bar=False,
        **own,
    )
    try:
        trainer.fit(train_dataloader=loader, duration="1ep")
    except Stopped:
        dist.barrier()
    step = median([later - earlier for earlier, later in pairwise(times.ends[WARM_UP:])] or [0])
    return step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def trial(way: str, ranks: int, microbatches: int, steps: int, frees_at_once: bool = False) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(ranks, lambda: train(way, microbatches, steps, folder, frees_at_once))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--microbatches", type=int, default=4, help="in a global batch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=14)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    gradients = in_fork(lambda: sum(parameter.nbytes for parameter in Size().network().parameters()))
    for ranks in options.ranks:
        print(f"\n{ranks} ranks, {options.microbatches} microbatches, {gradients / 1e6:.0f} MB of gradients")
        results = in_turns(
            (DDP, PLAIN, INVARIANT),
            options.rounds,
            lambda way: trial(way, ranks, options.microbatches, options.steps)[0],  # noqa: B023
        )
        for way, times in results.items():
            show(way, times)
        for way in (PLAIN, INVARIANT):
            ratios = [ours / theirs for ours, theirs in zip(results[way], results[DDP], strict=True)]
            at_most(f"{way}, a step ({min(ratios):.2f} to {max(ratios):.2f})", median(ratios), 1.1)
        for microbatches in (ranks, 4 * ranks):
            usual, ours = (trial(way, ranks, microbatches, 3, frees_at_once=True)[1] for way in (DDP, INVARIANT))
            print(f"  Extra memory at {microbatches // ranks} a rank: {(ours - usual) / gradients:+.1f} gradients")


if __name__ == "__main__":
    main()
