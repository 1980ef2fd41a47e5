"""What a restart costs, in time, reads and memory.

Time and reads: from before the trainer's constructor to the first BATCH_START, in a fresh process. Every way's
checkpoint is written, synced, and read once before the trials, so all of them read from the page cache.
Memory: the peak resident size of a restart over that of a first start. Both train two steps, save, and train one more.
The peak is taken before that save too, as a snapshot's buffers could hide a wasteful load.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from composer.core import Event

from parts.figures import at_most, in_turns, show
from parts.forks import in_fork
from parts.timeline import Timeline, bytes_read, peak_memory
from parts.workload import COMPOSER, FOREGROUND, OURS, AdamW, Stopped, Workload, fit, saving

SAVED = 2


@dataclass
class Peaks:
    before_save: int
    in_all: int


class UntilFirstBatch(Timeline):
    def run_event(self, event: Event, *details: object) -> None:
        super().run_event(event, *details)
        if event is Event.BATCH_START:
            self.read = bytes_read()
            raise Stopped


def restore(way: str, workload: Workload, folder: Path) -> tuple[float, float]:
    """The seconds, and the bytes read."""
    network, timeline = workload.network(), UntilFirstBatch(workload, steps=1)
    optimizer, read, start = AdamW(network), bytes_read(), workload.now()
    fit(way, workload, network, optimizer, callbacks=[timeline], **saving(folder, ()))
    ((step, end),) = timeline.times[Event.BATCH_START].items()
    assert step == SAVED + 1, f"{way} began at step {step}."
    return end - start, timeline.read - read


def train(way: str, workload: Workload, folder: Path) -> Peaks:
    network, peaks = workload.network(), []
    timeline = Timeline(workload, SAVED + 1, lambda step: peaks.append(peak_memory()))
    fit(way, workload, network, AdamW(network), callbacks=[timeline], **saving(folder, f"{SAVED}ba"))
    return Peaks(peaks[SAVED - 1], peak_memory())


def read_all(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                while block := file.read(1 << 24):
                    size += len(block)
    return size


def report(workload: Workload, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {way: Path(scratch, str(number)) for number, way in enumerate((OURS, FOREGROUND, COMPOSER))}
        fresh = {way: in_fork(train, way, workload, folder) for way, folder in folders.items()}
        sizes = {way: read_all(folders[way]) for way in (OURS, COMPOSER)}
        trials = in_turns(sizes, 2 * rounds + 1, lambda way: in_fork(restore, way, workload, folders[way]))
        resumed = {way: in_fork(train, way, workload, folder) for way, folder in folders.items()}

    print("Time from the constructor to the first batch after a restart")
    ours, stock = (show(way, [seconds for seconds, _ in trials[way]]) for way in trials)
    at_most(f"against {COMPOSER}, which verifies nothing", ours / stock, 1.25)
    print("Bytes read by system calls, over the checkpoint's size")
    ours, _ = (show(way, [read / sizes[way] for _, read in trials[way]], "x", 1) for way in trials)
    at_most("against one read", ours, 1.1)
    print("Peak memory of a restart, over a first start's")
    for way, first in fresh.items():
        again = resumed[way]
        early, whole = again.before_save / first.before_save, again.in_all / first.in_all
        print(
            f"  {way:24} before a save {early:.3f}x of {first.before_save / 1e6:.0f} MB, "
            f"with one {whole:.3f}x of {first.in_all / 1e6:.0f} MB"
        )
        if way != COMPOSER:
            at_most("the greater", max(early, whole), 1.1)
