"""What rank_invariant and the survivors' bookkeeping add to a step of DDP: python benchmarks/invariance.py

Three jobs train the same transformer in the same microbatches, and never save. They take turns step by step, as this
machine's speed drifts within seconds. A step is timed on rank 0, from one BATCH_END to the next, and the figure is the
median of the steps' ratios. On more ranks than cores that is mostly the processor time of all ranks.
The memory is rank 0's peak in a job of its own, less that under DDP, in copies of the gradients.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import resource
import sys
import tempfile
import time
from functools import partial
from itertools import chain
from multiprocessing.synchronize import Semaphore
from statistics import quantiles

import composer
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist
from parts.figures import at_most, show
from parts.forks import as_ranks, in_fork, in_forks, on_ranks
from parts.transformer import Sequences, Size, optimizer_for
from parts.workload import ForComposer, Stopped
from torch.utils.data import DataLoader

import composer_ft
from composer_ft.data import ResumableLoader

DDP, PLAIN, INVARIANT = "Composer's DDP", "composer_ft, DDP", "composer_ft, rank_invariant"
MICROBATCH = 4
WARM_UP = 4
_M_MMAP_THRESHOLD = -3
WAYS = (DDP, PLAIN, INVARIANT)


class Turns(Callback):
    """Times its job's steps. After each it lets the ``following`` job go, and waits for its ``own`` turn."""

    def __init__(self, steps: int, own: Semaphore, following: Semaphore) -> None:
        self.times: list[float] = []
        self._steps = steps
        self._own = own
        self._following = following
        self._began = 0.0

    def fit_start(self, state: State, logger: Logger) -> None:
        self._own.acquire()

    def batch_end(self, state: State, logger: Logger) -> None:
        dist.barrier()
        self.times.append(time.monotonic() - self._began)
        self._following.release()
        self._own.acquire()
        if len(self.times) == self._steps:
            self._following.release()
            raise Stopped
        self._began = time.monotonic()


def train(way: str, microbatches: int, turns: Turns, folder: str) -> list[float]:
    network = Size().network()
    size = microbatches * MICROBATCH
    dist.initialize_dist("cpu")
    if way == DDP:
        loader = DataLoader(data := Sequences(), size // dist.get_world_size(), sampler=dist.get_sampler(data))
        own = {}
    else:
        loader = ResumableLoader(Sequences(), size)
        own = {"rank_invariant": way == INVARIANT, "save_folder": f"{folder}/{way}", "save_interval": "10000ba"}
    trainer = (composer.Trainer if way == DDP else composer_ft.Trainer)(
        model=ForComposer(network),
        optimizers=optimizer_for(network),
        device_train_microbatch_size=MICROBATCH,
        callbacks=[turns],
        progress_bar=False,
        **own,
    )
    with contextlib.suppress(Stopped):
        trainer.fit(train_dataloader=loader, duration="1ep")
    dist.barrier()
    return turns.times[WARM_UP:]


def step_times(ranks: int, microbatches: int, steps: int) -> dict[str, list[float]]:
    gates = [multiprocessing.Semaphore(0 if number else ranks) for number in range(len(WAYS))]
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            as_ranks(ranks, partial(train, way, microbatches, Turns(WARM_UP + steps, own, following), folder))
            for way, own, following in zip(WAYS, gates, [*gates[1:], gates[0]], strict=True)
        ]
        return dict(zip(WAYS, in_forks(*chain(*jobs))[::ranks], strict=True))


def peak_memory(way: str, ranks: int, microbatches: int) -> int:
    def measure() -> int:
        # Or the peak would show what the allocator keeps, and not what is in use.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
        train(way, microbatches, Turns(2, gate, gate), folder)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    gate = multiprocessing.Semaphore(ranks)
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(ranks, measure)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--microbatches", type=int, default=4, help="in a global batch")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--memory-at", type=int, nargs="*", default=[1, 4, 8], help="microbatches a rank")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    gradients = in_fork(lambda: sum(parameter.nbytes for parameter in Size().network().parameters()))
    for ranks in options.ranks:
        print(f"\n{ranks} ranks, {options.microbatches} microbatches, {gradients / 1e6:.0f} MB of gradients")
        results = step_times(ranks, options.microbatches, options.steps)
        for way, times in results.items():
            show(way, times)
        for way in (PLAIN, INVARIANT):
            low, middle, high = quantiles(ours / usual for ours, usual in zip(results[way], results[DDP], strict=True))
            at_most(f"{way}, a step (quartiles {low:.2f} and {high:.2f})", middle, 1.1)
        for own in options.memory_at:
            usual, ours = (peak_memory(way, ranks, own * ranks) for way in (DDP, INVARIANT))
            print(f"  Extra memory at {own} microbatches a rank: {(ours - usual) / gradients:+.1f} gradients")


if __name__ == "__main__":
    main()
