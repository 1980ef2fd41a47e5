"""The memory of export --average, for few checkpoints and for many: python benchmarks/averaging.py

A Llama trains with AdamW, so a checkpoint is three times the size of the model. Figures are peaks above the level after
the imports, in units of the model's weights. The first is the resident set, which counts a page of the pretrained
model's files once for each mapping. The one in brackets counts each page once, and is read every 2 ms.
"""

import argparse
import functools
import importlib
import json
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from parts.figures import at_most
from parts.forks import in_fork, on_ranks

from composer_ft.cli import main as command

CHECKPOINTS = 8
IMPORTED = (
    *("composer_ft.curriculum.run", "composer_ft.curriculum.components.models.builders"),
    *("transformers.models.llama.modeling_llama", "peft"),
)
LORA = {"r": 16, "target_modules": "all-linear"}
RUNS: dict[str, tuple[dict[str, Any], int, list[tuple[str, ...]]]] = {
    "float32": ({}, 1, [("out.safetensors",), ("out",), ("out", "--dtype", "bfloat16")]),
    "bfloat16": ({"dtype": "bfloat16"}, 1, [("out.safetensors",), ("out",)]),
    "sharded on 2 ranks": ({}, 2, [("out.safetensors",), ("out",)]),
    "LoRA": ({"lora": LORA}, 1, [("out",), ("adapter", "--adapter")]),
}
"""The model's arguments, the number of ranks, and the exports."""


def save_model(folder: Path, layers: int, dtype: torch.dtype) -> int:
    """Returns the bytes of its weights."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0, "end": 1}, "word"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": layers, "num_attention_heads": 8}
    config = transformers.AutoConfig.for_model("llama", vocab_size=32_000, tie_word_embeddings=True, **sizes)
    net = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    net.save_pretrained(folder)
    return int(net.num_parameters()) * dtype.itemsize


def write_file(place: Path, pretrained: Path, model: dict[str, Any], ranks: int) -> Path:
    (place / "text.txt").write_text("word " * 1000)
    values = {
        "run_name": "averaging",
        "save_folder": str(place / "run"),
        "cache_dir": str(place / "cache"),
        "save_interval": "1ba",
        "save_in_background": False,
        "global_train_batch_size": 2,
        "precision": "fp32",
        "parallelism_config": {"fsdp2": {}} if ranks > 1 else None,
        "model": {"name": "hf_causal_lm", "pretrained": str(pretrained), "max_seq_len": 4, **model},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "datasets": {"text": {"name": "text", "paths": "text.txt"}},
        "stages": [{"name": "only", "data": "text", "duration": f"{CHECKPOINTS}ba"}],
    }
    (file := place / "run.yaml").write_text(json.dumps(values))
    return file


def memory_of(*arguments: Any) -> tuple[int, int]:
    """The bytes that a command takes: its resident set, and its distinct pages."""

    def size_of(key: str, file: str = "status") -> int:
        return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self", file).read_text())[0])

    def distinct() -> int:
        return size_of("RssAnon") + size_of("Pss_File", "smaps_rollup")

    def follow() -> None:
        while True:
            readings.append(distinct())
            time.sleep(0.002)

    Path("/proc/self/clear_refs").write_text("5")
    before = size_of("VmRSS")
    readings = [distinct()]
    threading.Thread(target=follow, daemon=True).start()
    command(list(map(str, arguments)), standalone_mode=False)
    return size_of("VmHWM") - before, max(readings) - readings[0]


def measure(file: Path, size: int, destination: str, *options: str) -> None:
    export = ("export", file, file.parent / destination, *options)
    one = in_fork(memory_of, *export)
    few, many = (
        in_fork(memory_of, *export, "--average", ",".join(map(str, range(1, count + 1)))) for count in (2, CHECKPOINTS)
    )
    cases = {"without --average": one, "of 2": few, f"of {CHECKPOINTS}": many}
    figures = (f"{case} {whole / size:.2f} ({own / size:.2f})" for case, (whole, own) in cases.items())
    print(f"  {' '.join((destination, *options)):22} {'; '.join(figures)}", flush=True)
    at_most("memory in models", max(few[0], many[0]) / size, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=20, help="each has 4 million parameters")
    layers = parser.parse_args().layers
    for module in IMPORTED:
        importlib.import_module(module)
    for name, (model, ranks, exports) in RUNS.items():
        with tempfile.TemporaryDirectory() as place:
            pretrained = Path(place, "pretrained")
            size = in_fork(save_model, pretrained, layers, getattr(torch, model.get("dtype", "float32")))
            print(f"{name}: a model is {size / 1e6:.0f} MB", flush=True)
            file = write_file(Path(place), pretrained, model, ranks)
            on_ranks(ranks, functools.partial(command, ["run", str(file)], standalone_mode=False))
            for export in exports:
                measure(file, size, *export)


if __name__ == "__main__":
    main()
