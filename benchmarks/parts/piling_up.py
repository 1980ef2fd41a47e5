"""Whether a save gets slower as checkpoints or fits pile up.

Two runs of a tiny model take turns, one save each, so that both see the same machine: a young run, and an old one that
has 10,000 checkpoints or is around its 300th fit. All checkpoints are kept, and each save is waited for. The time is
from the step's end to the beginning of the next step, or to the end of the fit. The metadata is the newest manifest.
"""

import itertools
import tempfile
import time
import warnings
from collections.abc import Iterator
from multiprocessing import Semaphore
from pathlib import Path
from statistics import mean
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger

from composer_ft import Trainer
from parts import forks
from parts.figures import at_most, show
from parts.workload import AdamW, ForComposer, Workload, loader

CHECKPOINTS = (10, 9_600, 400)
FITS = (2, 285, 15)
"""After how many the young and the old run begin to measure, and for how many saves."""


class SaveTimes(Callback):
    def __init__(self, first: int, count: int, mine: Any, other: Any) -> None:
        self.times: list[float] = []
        self._measured = range(first, first + count)
        self._turns = mine, other
        self._began: float | None = None

    def batch_end(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) in self._measured:
            self._turns[0].acquire()
            self._began = time.monotonic()

    def batch_start(self, state: State, logger: Logger) -> None:
        self.stop()

    def stop(self) -> None:
        if self._began is not None:
            self.times.append(time.monotonic() - self._began)
            self._began = None
            self._turns[1].release()


def run(first: int, count: int, has_many_fits: bool, *turns: Any) -> tuple[list[float], int]:
    warnings.simplefilter("ignore")
    network = Workload(0.01, layers=1).network()
    times = SaveTimes(first, count, *turns)
    with tempfile.TemporaryDirectory() as folder:
        saving = {"save_folder": folder, "save_interval": "1ba", "save_in_background": False}
        model = {"model": ForComposer(network), "optimizers": AdamW(network), "train_dataloader": loader()}
        trainer = Trainer(**model, **saving, run_name="benchmark", callbacks=[times], progress_bar=False)
        fits: Iterator[int] = itertools.repeat(1, first + count) if has_many_fits else iter([first + count])
        for steps in fits:
            trainer.fit(duration=f"{steps}ba")
            times.stop()
        trainer.close()
        return times.times, max(Path(folder).glob("manifests/*")).stat().st_size


def report() -> None:
    for title, (young, old, count), has_many_fits in (
        ("10,000 checkpoints", CHECKPOINTS, False),
        ("300 fits", FITS, True),
    ):
        first, second = Semaphore(1), Semaphore(0)
        (late, late_bytes), (early, early_bytes) = forks.in_forks(
            lambda: run(old, count, has_many_fits, first, second),  # noqa: B023
            lambda: run(young, count, has_many_fits, second, first),  # noqa: B023
        )
        print(f"A save at {title}")
        at_most("median", show("late", late) / show("early", early), 1.2)
        at_most("mean", mean(late) / mean(early), 1.2)
        print(f"  the manifest has {late_bytes:,} bytes, and the young run's {early_bytes:,}")
