"""The speed of SFT, and the losses of SFT and DPO, against TRL's: python benchmarks/fine_tuning.py

Both train SmolLM2-135M-Instruct in float32 on the CPU, with AdamW, no clipping and no activation checkpointing. For the
speed, each step takes the same conversations, so it has the same target tokens however they are packed or grouped.
Start-up and the first step are left out. Each side has its best settings, which the part "settings" finds.
"""

import argparse
import os
import random
import re
import tempfile
from dataclasses import replace
from itertools import pairwise

import huggingface_hub
import transformers
from parts.chat_runs import Job, Row, Settings, Steps, with_composer_ft, with_trl
from parts.figures import in_turns, show, verdict
from parts.forks import in_fork

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = "composer-ft"
TRL = "TRL"
TRAIN = {OURS: with_composer_ft, TRL: with_trl}
BEST = {OURS: Settings(pack=True, length=512), TRL: Settings(2, padding_free=True)}
OF_BOTH = [
    Settings(),
    Settings(fused=False),
    Settings(microbatch=2),
    Settings(pack=True, length=512),
    Settings(pack=True, length=512, microbatch=4),
    Settings(pack=True, length=1024),
    Settings(pack=True, length=2048),
]
OF_TRL = [Settings(size, by_length=True) for size in (2, 4)] + [Settings(size, padding_free=True) for size in (2, 4, 8)]
CONVERSATIONS = 8
LOSS_STEPS = 20
WORDS = "the a of to and in is that it for you can with as this on be are by or from water time people work make"


def sentence(rng: random.Random, median: int) -> str:
    """The lengths of real messages are about log-normal."""
    count = min(round(median * rng.lognormvariate(0, 0.7)) + 1, 3 * median)
    return " ".join(rng.choices(WORDS.split(), k=count)).capitalize() + "."


def message(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def conversation(rng: random.Random) -> Row:
    messages = []
    for _ in range(rng.choice((1, 1, 2))):
        messages += [message("user", sentence(rng, 20)), message("assistant", sentence(rng, 60))]
    return {"messages": messages}


def short_row(rng: random.Random, number: int, is_pair: bool) -> Row:
    """Its number tells in which order composer-ft took the rows. The system message replaces a longer one."""
    prompt = [message("system", "Help."), message("user", f"#{number}?")]
    chosen, rejected = ([message("assistant", sentence(rng, 4) + end)] for end in (" Yes", " No"))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected} if is_pair else {"messages": prompt + chosen}


def speeds(steps: Steps, clock: list[float]) -> list[float]:
    """The target tokens a second of each step but the first."""
    return [count / (end - start) for count, (start, end) in zip(steps.targets[1:], pairwise(clock), strict=True)]


def compare_speeds(job: Job, rounds: int) -> None:
    trials = in_turns(TRAIN, rounds, lambda side: in_fork(TRAIN[side], job, BEST[side]))
    targets = {count for runs in trials.values() for steps in runs for count in steps.targets}
    assert len(targets) == 1, f"The steps have unequal targets: {targets}"
    print(f"SFT: {len(job.rows)} conversations and {targets.pop():,} target tokens a step, {job.threads} threads")
    medians = {}
    for side, runs in trials.items():
        values = [speed for steps in runs for speed in speeds(steps, steps.wall)]
        medians[side] = show(f"{side}: {BEST[side]}", values, "tok/s", 1)
    ratio = medians[OURS] / medians[TRL]
    verdict("target tokens a second, to TRL's", f"{ratio:.3f}x", "at least 1x", ratio >= 1)


def compare_settings(job: Job) -> None:
    print("Target tokens a second of processor time")
    for side, choices in ((OURS, OF_BOTH), (TRL, OF_BOTH + OF_TRL)):
        for settings in choices:
            steps = in_fork(TRAIN[side], job, settings)
            show(f"{side}: {settings}", speeds(steps, steps.processor), "tok/s", 1)


def compare_losses(model: str, threads: int) -> None:
    print(f"Losses of the first {LOSS_STEPS} steps, of two rows in two microbatches")
    for name in ("SFT", "DPO"):
        rng = random.Random(0)
        rows = [short_row(rng, number, name == "DPO") for number in range(2 * LOSS_STEPS)]
        job = Job(model, rows, LOSS_STEPS, batch=2, threads=threads)
        ours = in_fork(with_composer_ft, job, Settings(length=64))
        in_our_order = [rows[int(re.findall(r"#(\d+)", text)[0])] for text in ours.samples]
        theirs = in_fork(with_trl, replace(job, rows=in_our_order), Settings(length=64))
        gap = max(abs(one - other) for one, other in zip(ours.losses, theirs.losses, strict=True))
        label = f"largest gap of {name}, whose loss goes from {ours.losses[0]:.3f} to {ours.losses[-1]:.3f}"
        verdict(label, f"{gap:.1e}", "at most 1e-4", gap <= 1e-4)


def save_with_fewer_layers(layers: int, folder: str) -> None:
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=layers).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=("speed", "losses", "settings"), default=("speed", "losses"))
    parser.add_argument("--layers", type=int, help="keep only so many of the model's 30 layers")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--steps", type=int, default=2, help="the timed steps of a trial")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    with tempfile.TemporaryDirectory() as folder:
        model = folder if arguments.layers else MODEL
        if arguments.layers:
            in_fork(save_with_fewer_layers, arguments.layers, folder)
        rng = random.Random(0)
        rows = [conversation(rng) for _ in range(CONVERSATIONS)]
        job = Job(model, rows, 1 + arguments.steps, len(rows), arguments.threads)
        if "settings" in arguments.parts:
            compare_settings(job)
        if "speed" in arguments.parts:
            compare_speeds(job, arguments.rounds)
        if "losses" in arguments.parts:
            compare_losses(model, arguments.threads)


if __name__ == "__main__":
    main()
