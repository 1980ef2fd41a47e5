"""What a save costs: blocking, the time until it is durable, the run's slowdown, and memory.

All four come from the same runs. Each saves four times, far enough apart for a save to end before the next, and trains
one more interval. A first save sets up buffers, so only the later ones count in the medians of blocking and durability.

Blocking: from BATCH_END to the next BEFORE_TRAIN_BATCH, plus from that step's AFTER_BACKWARD to the optimizer's
    update, less the median of the same in steps without a save.
Durable: from BATCH_END to the commit, while training goes on. torch.save and fsync have the process to themselves.
Slowdown: from the first save to the end of the run, over the same trainer's time without a save_folder.
Memory: the peak resident size, less that of the same trainer without a save_folder.

async_save and torch.save are called at BATCH_END under Composer's trainer, and get only the model and the optimizer.
"""

import math
import os
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from composer.core import Event

from parts.figures import at_most, in_turns, show
from parts.forks import in_fork
from parts.timeline import UPDATE, Timeline, peak_memory
from parts.workload import COMPOSER, OURS, AdamW, Workload, fit, on_commit, saving

ASYNC, SYNCED = "async_save", "torch.save + fsync"
OURS_IDLE, COMPOSER_IDLE = "composer_ft, no saves", "Composer, no saves"
WITHOUT_SAVES = {OURS: OURS_IDLE, COMPOSER: COMPOSER_IDLE, ASYNC: COMPOSER_IDLE}
WAYS_OF_ROW = {
    "pause": (OURS, ASYNC),
    "blocking": (OURS, COMPOSER),
    "durable": (OURS, SYNCED),
    "slowdown": (*WITHOUT_SAVES, OURS_IDLE, COMPOSER_IDLE),
    "memory": (*WITHOUT_SAVES, OURS_IDLE, COMPOSER_IDLE),
}
FIRST, SAVES = 3, 4


@dataclass
class Run:
    blocked: list[float]
    durable: list[float]
    overlaps: int
    """How many saves had not ended when the next was due."""
    seconds: float
    step: float
    passes: float
    peak: int


def train(way: str, workload: Workload, due: range) -> Run:
    network = workload.network()
    committed: dict[int, float] = {}
    in_flight: list[Future] = []

    def save(step: int) -> None:
        if step not in due or way not in (ASYNC, SYNCED):
            return
        state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
        if way == ASYNC:
            if in_flight:
                in_flight.pop().result()
            in_flight.append(dcp.async_save(state, checkpoint_id=Path(folder, str(step))))
            in_flight[0].add_done_callback(lambda _: committed.update({step: time.monotonic()}))
        else:
            with Path(folder, str(step)).open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            committed[step] = time.monotonic()

    last = due[-1] + due.step
    timeline = Timeline(workload, last, save)
    optimizer = AdamW(network, timeline.note_update)
    if way == OURS:
        on_commit(lambda step: committed.update({step: time.monotonic()}))
    with tempfile.TemporaryDirectory() as folder:
        arguments = saving(folder, due) if way in (OURS, COMPOSER) else {}
        fit(way, workload, network, optimizer, callbacks=[timeline], **arguments)
        for future in in_flight:
            future.result()

    began, backward, update, ended = (
        timeline.times[mark] for mark in (Event.BEFORE_TRAIN_BATCH, Event.AFTER_BACKWARD, UPDATE, Event.BATCH_END)
    )
    gaps = {step: began[step + 1] - ended[step] + update[step + 1] - backward[step + 1] for step in range(1, last)}
    quiet = [step for step in gaps if step not in due]
    return Run(
        blocked=[gaps[step] - median(gaps[each] for each in quiet) for step in due],
        durable=[committed.get(step, math.nan) - ended[step] for step in due],
        overlaps=sum(committed.get(step, 0) > ended[step + due.step] for step in due),
        seconds=ended[last] - ended[FIRST],
        step=median(ended[step + 1] - ended[step] for step in quiet),
        passes=median(backward[step + 1] - began[step + 1] for step in quiet),
        peak=peak_memory(),
    )


def report(rows: Collection[str], workload: Workload, rounds: int) -> None:
    probe = in_fork(train, SYNCED, workload, range(FIRST, FIRST + 2, 2))
    interval = math.ceil(1.5 * probe.durable[0] / probe.step) + 2
    due = range(FIRST, FIRST + SAVES * interval, interval)
    print(
        f"A step takes {probe.step * 1000:.0f} ms, {probe.passes * 1000:.0f} ms of it forward and backward. "
        f"Each run saves {SAVES} times, {interval} steps apart."
    )
    ways = dict.fromkeys(way for row in rows for way in WAYS_OF_ROW[row])
    runs = in_turns(ways, rounds, lambda way: in_fork(train, way, workload, due))
    for way in ways:
        if way != SYNCED and (overlaps := sum(run.overlaps for run in runs[way])):
            print(f"  Note: {overlaps} of {way}'s saves outlasted the interval.")

    pauses = {way: [pause for run in runs[way] for pause in run.blocked[1:]] for way in ways}
    if "pause" in rows or "blocking" in rows:
        print("Time that a save blocks the training thread")
        ours = show(OURS, pauses[OURS])
        show(f"{OURS}, first save", [run.blocked[0] for run in runs[OURS]])
    if "pause" in rows:
        show(ASYNC, pauses[ASYNC])
        at_most(f"against {ASYNC} at its quickest", ours / min(pauses[ASYNC]), 0.5)
    if "blocking" in rows:
        at_most(f"against {COMPOSER}", ours / show(COMPOSER, pauses[COMPOSER]), 0.1)
    if "durable" in rows:
        print("Time until the checkpoint is durable")
        ours, plain = (show(way, [each for run in runs[way] for each in run.durable[1:]]) for way in (OURS, SYNCED))
        at_most(f"against {SYNCED}", ours / plain, 1.1)
    if "slowdown" in rows:
        print(f"The run's time with a save every {interval} steps, over its time with none")
        slowdowns = {}
        for way, idle in WITHOUT_SAVES.items():
            ratios = [run.seconds / base.seconds for run, base in zip(runs[way], runs[idle], strict=True)]
            slowdowns[way] = show(way, ratios, "x", 1)
        at_most(f"against {COMPOSER}", slowdowns[OURS] / slowdowns[COMPOSER], 1)
    if "memory" in rows:
        print("Extra memory at the peak")
        extra = {}
        for way, idle in WITHOUT_SAVES.items():
            sizes = [run.peak - base.peak for run, base in zip(runs[way], runs[idle], strict=True)]
            extra[way] = show(way, [size / 1e6 / workload.megabytes for size in sizes], "snapshots", 1)
        at_most("against one snapshot", extra[OURS], 1.1)
