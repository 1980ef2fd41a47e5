"""What it costs to resume data, beside Composer and a plain DataLoader in the same run."""

import logging
import shutil
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import composer
import torch
from composer.core import Callback, State
from composer.loggers import Logger
from composer.models import ComposerClassifier
from torch.utils.data import DataLoader, Dataset

import composer_ft
from composer_ft.data import ResumableLoader

BATCH = 32
POSITIONS = (500, 5000)
WAYS = {
    "Composer, DataLoader": (composer.Trainer, DataLoader),
    "composer_ft, DataLoader": (composer_ft.Trainer, DataLoader),
    "composer_ft, ResumableLoader": (composer_ft.Trainer, ResumableLoader),
}


class Slow(Dataset):
    """Each read keeps the processor busy for ``seconds``."""

    def __init__(self, length: int, seconds: float) -> None:
        self._length, self._seconds, self.reads = length, seconds, 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        self.reads += 1
        end = time.perf_counter() + self._seconds
        while time.perf_counter() < end:
            pass
        return torch.full((8,), float(index % 7)), index % 2


class Stopped(Exception):
    pass


class StopAfter(Callback):
    def __init__(self, batch: int) -> None:
        self.batch = batch

    def batch_end(self, state: State, logger: Logger) -> None:
        if state.timestamp.batch > self.batch:
            raise Stopped


def train_past(batch: int, way: str, folder: Path, seconds: float) -> tuple[float, int]:
    """The time from the trainer's constructor to the end of the step after ``batch``, and the samples read."""
    trainer_class, loader_class = WAYS[way]
    dataset, model = Slow(200_000, seconds), ComposerClassifier(torch.nn.Linear(8, 2), num_classes=2)
    start = time.perf_counter()
    trainer = trainer_class(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=0.01),
        train_dataloader=loader_class(dataset, BATCH, shuffle=True),
        max_duration="1ep",
        callbacks=[StopAfter(batch)],
        run_name="benchmark",
        seed=0,
        save_folder=str(folder),
        save_interval="500ba",
        autoresume=True,
        progress_bar=False,
    )
    try:
        trainer.fit()
    except Stopped:
        return time.perf_counter() - start, dataset.reads
    finally:
        trainer.close()
    raise AssertionError("The fit ended before the batch to be measured.")


def first_step(scratch: Path) -> None:
    print("Time to the end of the first step after a restart, at 0.1 ms a sample")
    medians = {}
    for number, way in enumerate(WAYS):
        folders = {position: scratch / f"{number}-{position}" for position in POSITIONS}
        for position, folder in folders.items():
            train_past(position, way, scratch / str(number), seconds=0)
            shutil.copytree(scratch / str(number), folder, symlinks=True)
        # The positions take turns, so that a drift of the machine hits both.
        rounds = [[train_past(at, way, folders[at], 1e-4) for at in POSITIONS] for _ in range(9 if number else 3)]
        for position, runs in zip(POSITIONS, zip(*rounds, strict=True), strict=True):
            medians[way, position] = statistics.median(seconds for seconds, _ in runs)
            again = runs[0][1] - BATCH
            print(f"  {way:30} batch {position:5}: {medians[way, position]:7.3f} s, {again:7,} samples read again")
    (stock, *ours), (early, late) = WAYS, POSITIONS
    for way in ours:
        growth, gain = medians[way, late] / medians[way, early], medians[stock, late] / medians[way, late]
        print(f"  {way}: {growth:.2f}x from batch {early} to {late}; {gain:.0f}x shorter than Composer at {late}")


def billion() -> None:
    def start_and_seek() -> None:
        loader = ResumableLoader(Slow(10**9, 0), BATCH, shuffle=True)
        loader.load_state_dict({"epoch": 7, "sample": 900_000_000})
        next(iter(loader))

    start = time.perf_counter()
    start_and_seek()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    start_and_seek()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"10^9 samples, to the batch at sample 900,000,000: {seconds * 1000:.1f} ms, {peak / 1e6:.3f} MB at the peak")


def throughput() -> None:
    def seconds(loader_class: type, workers: int) -> float:
        start = time.perf_counter()
        for _ in loader_class(Slow(3200 * max(workers, 1), 1e-3), BATCH, shuffle=True, num_workers=workers):
            pass
        return time.perf_counter() - start

    for workers in (0, 2):
        ratios = [seconds(DataLoader, workers) / seconds(ResumableLoader, workers) for _ in range(9)]
        median, spread = statistics.median(ratios), f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"Throughput at 1 ms a sample, {workers} workers: {median:.3f}x a DataLoader's ({spread})")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("composer_ft").setLevel(logging.WARNING)
    billion()
    throughput()
    with tempfile.TemporaryDirectory() as scratch:
        first_step(Path(scratch))
