"""How the time to check and to restart a curriculum grows with its stages: python benchmarks/many_stages.py"""

import contextlib
import io
import json
import logging
import statistics
import tempfile
import time
from pathlib import Path

import torch

from composer_ft.cli import main
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.store import Store

COUNTS = (250, 500, 1000)
REPEATS = 3


def write(place, count):
    stages = [{"name": f"s{number}", "data": "ab"[number % 2], "duration": "1ba"} for number in range(count)]
    values = {
        "run_name": "many",
        "save_folder": str(place / "run"),
        "save_num_checkpoints_to_keep": 1,
        "progress_bar": False,
        "global_train_batch_size": 8,
        "model": {"name": "mlp", "in_features": 64, "num_classes": 10},
        "optimizer": {"name": "adamw"},
        "scheduler": {"name": "cosine"},
        "datasets": {name: {"name": "digits", "classes": [2 * n, 2 * n + 1]} for n, name in enumerate("ab")},
        "stages": stages,
    }
    (place / f"{count}.yaml").write_text(json.dumps(values))
    return str(place / f"{count}.yaml")


def seconds(*arguments):
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        main(arguments, standalone_mode=False)
    return time.process_time() - began


def measure(place):
    """One run grows from count to count, by stages that are appended to its file."""
    for count in COUNTS:
        file = write(place, count)
        check = statistics.median(seconds("plan", file, f"save_folder={place / 'none'}") for _ in range(REPEATS))
        training = seconds("run", file)
        assert Store(LocalBackend(place / "run")).newest_manifest().fit_index + 1 == count
        yield count, check, statistics.median(seconds("run", file) for _ in range(REPEATS)), training


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        seconds("plan", write(Path(scratch), 1))  # The imports.
        print("stages  plan s  restart s  (ms a stage)  training the new stages s")
        for count, check, restart, training in measure(Path(scratch)):
            each = f"({1000 * check / count:.1f}, {1000 * restart / count:.1f})"
            print(f"{count:6}  {check:6.2f}  {restart:9.2f}  {each:>12}  {training:.0f}", flush=True)
