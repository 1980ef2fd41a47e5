"""How the time of composer-ft batch depends on the step: python benchmarks/batch_lookup.py

Both steps are in one stage, a ramped mixture of packed conversations, documents and token files. The whole command is
timed in new processes. So that the imports hide nothing, it is also timed within this one.
"""

import contextlib
import io
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from composer_ft.cli import main

STEPS = (10, 1_000_000)
ROWS = 20_000


def write(place):
    with (place / "talks.jsonl").open("w") as talks, (place / "notes.jsonl").open("w") as notes:
        for number in range(ROWS):
            answer = f"The number after {number} is {number + 1}. " * (1 + number % 9)
            messages = [
                {"role": "user", "content": f"What follows {number}?"},
                {"role": "assistant", "content": answer},
            ]
            print(json.dumps({"messages": messages}), file=talks)
            print(json.dumps({"text": answer}), file=notes)
    np.random.default_rng(0).integers(1, 40_000, 20_000_000, np.uint16).tofile(place / "web.bin")
    values = {
        "run_name": "lookup",
        "save_folder": str(place / "run"),
        "cache_dir": str(place / "cache"),
        "progress_bar": False,
        "global_train_batch_size": 32,
        "model": {"name": "hf_causal_lm", "pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_seq_len": 512},
        "optimizer": {"name": "adamw"},
        "datasets": {
            "talks": {"name": "chat", "data_files": "talks.jsonl", "pack": True},
            "notes": {"name": "hf", "data_files": "notes.jsonl"},
            "web": {"name": "tokens", "paths": "web.bin", "dtype": "uint16"},
        },
        "stages": [{"name": "long", "data": {"talks": [2, 3], "notes": 3, "web": [5, 4]}, "duration": "2000000ba"}],
    }
    (place / "run.yaml").write_text(json.dumps(values))
    return str(place / "run.yaml")


def in_this_process(arguments):
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        main(arguments, standalone_mode=False)
    return time.process_time() - began


def in_a_new_process(arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "composer_ft", *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(file):
    in_this_process(["batch", file, "--step", "0"])  # It fills the token cache.
    for title, seconds, repeats in (("whole command", in_a_new_process, 3), ("after imports", in_this_process, 9)):
        rounds = [[seconds(["batch", file, "--step", str(step)]) for step in STEPS] for _ in range(repeats)]
        near, far = map(statistics.median, zip(*rounds, strict=True))
        print(f"{title}: step {STEPS[0]:,} {near:.2f} s, step {STEPS[1]:,} {far:.2f} s, ratio {far / near:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure(write(Path(folder)))
