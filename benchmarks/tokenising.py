"""The memory and the speed of tokenising, for ten times the text: python benchmarks/tokenising.py

`composer-ft plan` tokenises a text file, and JSON Lines with documents of 1 MB, with SmolLM2's tokenizer. The model is
tiny, so that its weights hide nothing. The memory is the peak of the sum over all processes, with each shared page
counted once (PSS). The times include loading the tokenizer and reading the file, but not the imports.
"""

import argparse
import contextlib
import importlib
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import datasets
import psutil
import transformers
from parts.figures import at_most
from parts.forks import TrialFailed, forked, in_fork

from composer_ft.cli import main as command

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MB = 1_000_000
PROCESSORS = len(os.sched_getaffinity(0))
KINDS = {"text file": ".txt", "JSON Lines": ".jsonl"}
IMPORTED = ("curriculum.run", "curriculum.components.models.builders", "curriculum.components.hf_data")
SECONDS_BETWEEN_READINGS = 0.05


class Memory(NamedTuple):
    """In MB."""

    peak: float
    above_imports: float


def save_model(folder: Path) -> list[str]:
    """Returns the words of its vocabulary, the most frequent first."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [text[1:] for text in texts if text[0] == " " and text[1:].isalpha() and text.isascii()]


def write_text(path: Path, megabytes: int, words: list[str]) -> None:
    """Paragraphs of words that are as frequent as Zipf's law says."""
    rng = random.Random(0)
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with path.open("w") as file:
        for _ in range(megabytes):
            paragraphs = (" ".join(rng.choices(words, cum_weights=weights, k=100)) for _ in range(MB // 400))
            document = ".\n".join(paragraphs)[:MB]
            file.write(json.dumps({"text": document}) + "\n" if path.suffix == ".jsonl" else document)


def plan(data: Path, cache: str) -> None:
    source = (
        {"name": "hf", "data_files": data.name} if data.suffix == ".jsonl" else {"name": "text", "paths": data.name}
    )
    values = {
        "run_name": "benchmark",
        "save_folder": str(data.parent / "run"),
        "cache_dir": str(data.parent / cache),
        "global_train_batch_size": 1,
        "model": {"name": "hf_causal_lm", "pretrained": str(data.parent / "model"), "max_seq_len": 64},
        "optimizer": {"name": "adamw"},
        "datasets": {"corpus": source},
        "stages": [{"name": "all", "data": "corpus", "duration": "1ep"}],
    }
    file = data.with_suffix(".yaml")
    file.write_text(json.dumps(values))
    command(["plan", str(file)], standalone_mode=False)


def map_with_datasets(data: Path) -> None:
    """It keeps only the token ids, as we do. JSON is read as lines, since the library's reader fails on these."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(data.parent / "model")
    is_json = data.suffix == ".jsonl"

    def tokens_of(lines: list[str]) -> dict[str, list[list[int]]]:
        texts = [json.loads(line)["text"] for line in lines] if is_json else lines
        return {"input_ids": tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]}

    table = datasets.Dataset.from_text(str(data), cache_dir=str(data.parent / "datasets"))
    batches = {"batched": True, "batch_size": 1 if is_json else 1000}
    table.map(tokens_of, input_columns="text", remove_columns="text", num_proc=PROCESSORS, **batches)


def megabytes_in_use() -> float:
    """This process holds the imports, and the trial and its workers descend from it."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / MB


def memory_of(trial: Callable[[], None], output: Path) -> Memory:
    readings = [megabytes_in_use()]
    with forked(trial, output) as process:
        while process.is_alive():
            readings.append(megabytes_in_use())
            time.sleep(SECONDS_BETWEEN_READINGS)
        if process.exitcode:
            raise TrialFailed(process.exitcode, output)
    return Memory(max(readings), max(readings) - readings[0])


def seconds_of(trial: Callable[..., None], *arguments: object) -> float:
    began = time.perf_counter()
    trial(*arguments)
    return time.perf_counter() - began


def compare_memory(files: dict[int, Path]) -> None:
    used = [memory_of(partial(plan, data, "for-memory"), data.with_suffix(".log")) for data in files.values()]
    for size, memory in zip(files, used, strict=True):
        print(f"  {size:4} MB of text: a peak of {memory.peak:.0f} MB, {memory.above_imports:.0f} MB above the imports")
    small, large = used
    at_most("peak memory for ten times the text", large.peak / small.peak, 1.2)
    at_most("the same above the imports", large.above_imports / small.above_imports, 1.2)


def compare_speed(data: Path, size: int) -> None:
    """In trials of their own, as reading the memory takes processor time."""
    first = in_fork(seconds_of, plan, data, "for-speed")
    second = in_fork(seconds_of, plan, data, "for-speed")
    mapped = in_fork(seconds_of, map_with_datasets, data)
    print(f"  plan of {size} MB: {size / first:.2f} MB/s, in {first:.1f} s; a second plan takes {second:.1f} s")
    print(f"  datasets.map:  {size / mapped:.2f} MB/s, in {mapped:.1f} s; plan is {mapped / first:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=8, help="the smaller size")
    smaller = parser.parse_args().megabytes
    for module in IMPORTED:
        importlib.import_module(f"composer_ft.{module}")
    with tempfile.TemporaryDirectory() as scratch:
        words = in_fork(save_model, Path(scratch, "model"))
        for kind, suffix in KINDS.items():
            print(f"{kind}, on {PROCESSORS} processors", flush=True)
            files = {size: Path(scratch, f"{size}{suffix}") for size in (smaller, 2 * smaller, 10 * smaller)}
            for size, path in files.items():
                in_fork(write_text, path, size, words)
            compare_memory({size: files[size] for size in (smaller, 10 * smaller)})
            compare_speed(files[2 * smaller], 2 * smaller)


if __name__ == "__main__":
    main()
