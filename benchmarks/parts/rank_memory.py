"""What saves and restarts take of memory on several ranks. Each launch trains two steps, saves, and trains one more.

Host: a thread on each of 4 DDP ranks reads its private resident memory every millisecond. The ranks' peaks are added.
Device: the allocator's peak on 2 ranks under FSDP1, within steps and outside them, in shards of the weights.
"""

import tempfile
import threading
import time
from functools import partial

import psutil
import torch
from composer.core import Event, State
from composer.loggers import Logger
from composer.utils import dist
from torch.utils.data import DataLoader

from parts.figures import at_most, show
from parts.forks import on_ranks
from parts.timeline import Timeline
from parts.workload import BATCH, COMPOSER, OURS, AdamW, Workload, fit, saving

STEPS = 3
DDP_RANKS, FSDP_RANKS = 4, 2


def train(way: str, workload: Workload, folder: str, timeline: Timeline, **arguments: object) -> None:
    dist.initialize_dist(workload.device)
    if workload.device == "gpu":
        torch.cuda.set_device(dist.get_local_rank())
    network = workload.network(rows=8)
    samples = [{"index": index} for index in range(1000)]
    loader = DataLoader(samples, BATCH, sampler=dist.get_sampler(samples))
    options = {"train_dataloader": loader, "callbacks": [timeline], **saving(folder, "2ba"), **arguments}
    fit(way, workload, network, AdamW(network), **options)


def host_peak(way: str, workload: Workload, folder: str) -> int:
    def watch() -> None:
        while True:
            memory = process.memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)
            time.sleep(0.001)

    process = psutil.Process()
    peak = [0]
    threading.Thread(target=watch, daemon=True).start()
    train(way, workload, folder, Timeline(workload, STEPS))
    return peak[0]


def report_host(workload: Workload) -> None:
    print(f"Host memory of a DDP restart on {DDP_RANKS} ranks, over a first start's")
    for way in (COMPOSER, OURS):
        with tempfile.TemporaryDirectory() as folder:
            first, again = (sum(on_ranks(DDP_RANKS, partial(host_peak, way, workload, folder))) for _ in range(2))
        ratio = show(f"{way}, which first took {first / 1e6:,.0f} MB", [again / first], "x", 1)
    at_most("against a first start", ratio, 1.1)


class DevicePeaks(Timeline):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, STEPS)
        self.until: dict[Event, list[int]] = {Event.BATCH_START: [], Event.BATCH_END: []}

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event in self.until:
            self.until[event].append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()
        super().run_event(event, state, logger)


def device_peaks(way: str, workload: Workload, folder: str) -> dict[Event, list[int]]:
    peaks = DevicePeaks(workload)
    config = {"fsdp": {"state_dict_type": "sharded"}}
    train(way, workload, folder, peaks, parallelism_config=config, precision="amp_bf16")
    return peaks.until


def report_device(workload: Workload) -> None:
    print(f"Device memory under FSDP1 on {FSDP_RANKS} ranks")
    per_shard = 3 * FSDP_RANKS / (workload.megabytes * 1e6)
    for way in (COMPOSER, OURS):
        with tempfile.TemporaryDirectory() as folder:
            first, again = (on_ranks(FSDP_RANKS, partial(device_peaks, way, workload, folder))[0] for _ in range(2))
        peaks = {"a step": max(first[Event.BATCH_END]), "a save": first[Event.BATCH_START][2]}
        peaks["a resume"] = again[Event.BATCH_START][0]
        step, *others = (show(f"{way}, {name}", [peak], "shards", per_shard) for name, peak in peaks.items())
    at_most("against a step", max(others) / step, 1)
