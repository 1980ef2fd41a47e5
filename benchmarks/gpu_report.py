"""Run the GPU tests and benchmarks within ten minutes, and write a page of the results: make gpu-report

It uses the Python that runs it and installs nothing. Without a GPU it uses the simulated one, and measures no times.
"""

import argparse
import contextlib
import datetime
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import composer
import torch

ROOT = Path(__file__).resolve().parents[1]
SECONDS, SECONDS_TO_END = 570, 10
BILLION_WITH_ADAMW = 12_000
"""In megabytes."""
STATES_IN_THE_STEP_ROW = 6.5
"""Two trainers share the card, with their gradients and activations."""
OUTCOMES = ("passed", "failure", "error", "skipped")


class Ran(NamedTuple):
    output: str
    code: int | None
    """None if its time ran out."""

    @property
    def verdict(self) -> str:
        return {0: "", None: "**Its time ran out.**"}.get(self.code, f"**It ended with code {self.code}.**")


def run(arguments: list[str], seconds: float) -> Ran:
    """Run Python. When the time is up it gets a Ctrl-C, at which pytest still reports what has run."""
    print(f"python {' '.join(arguments)}", flush=True)
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        variables = {**os.environ, "PYTHONPATH": str(ROOT)}
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=variables, stdout=file, stderr=file, process_group=0
        )
        code = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(max(seconds - SECONDS_TO_END, 0))
        finally:
            for number in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(SECONDS_TO_END)
        file.seek(0)
        return Ran(file.read(), code)


def tests_section(ran: Ran, junit: Path) -> list[str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    problems = []
    for case in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
        if not case.get("name"):  # The test that was interrupted.
            continue
        found = next((child for child in case if child.tag in OUTCOMES), None)
        counts[case.get("classname", "")]["passed" if found is None else found.tag] += 1
        if found is not None:
            problems.append(f"{found.tag}: {case.get('name')}: {found.get('message', '')[:300]}")
    rows = [f"| `{name}` | {' | '.join(str(counts[name][kind]) for kind in OUTCOMES)} |" for name in sorted(counts)]
    table = "\n".join(["| Module | Passed | Failed | Errors | Skipped |", "|---|---|---|---|---|", *rows])
    return ["## Tests", ran.verdict, table, as_code("\n".join(problems) if counts else ran.output)]


def as_code(text: str) -> str:
    """Indented, as no text can end such a block."""
    return "\n".join(f"    {line}".rstrip() for line in text.strip("\n").splitlines())


def machine_section(gpus: list[str]) -> list[str]:
    facts = {
        "Date": datetime.date.today(),
        "Devices": ", ".join(f"{count} x {name}" for name, count in Counter(gpus).items()) or "**simulated**, no GPU",
        "Processor cores": len(os.sched_getaffinity(0)),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "cuDNN": torch.backends.cudnn.version(),
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if torch.version.cuda else None,
        "Composer": composer.__version__,
    }
    return [
        "# GPU report",
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {fact} |" for name, fact in facts.items())]),
    ]


def benchmarks(has_a_gpu: bool) -> list[tuple[str, float]]:
    """Each command, and its part of the time that is left when it begins."""
    memory = "benchmarks/many_ranks.py --device gpu --only host device --megabytes 300"
    if not has_a_gpu:
        return [(memory, 1)]
    fitting = torch.cuda.get_device_properties(0).total_memory / 1e6 / STATES_IN_THE_STEP_ROW
    saves = f"benchmarks/saves.py --device gpu --rounds 1 --megabytes {min(BILLION_WITH_ADAMW, fitting):.0f} --only"
    return [(f"{saves} pause", 0.65), (f"{saves} large-step", 0.65), (memory, 1)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all of it")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    python = [] if gpus else ["-m", "tests.simulated_cuda"]
    if gpus:
        os.environ["FULL_SWEEP"] = "1"
    blocks = machine_section(gpus)

    def add(more: list[str]) -> None:
        """The page is written after each part, so that one that is cut off keeps the others."""
        blocks.extend(filter(None, more))
        options.page.write_text("\n\n".join(blocks) + "\n")

    add([])
    with tempfile.TemporaryDirectory() as scratch:
        junit = Path(scratch, "tests.xml")
        pytest = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "6", "--dist", "worksteal", "-m", "gpu"]
        ran = run([*python, *pytest, "tests/gpu", f"--junitxml={junit}"], options.seconds * (0.4 if gpus else 0.8))
        add([*tests_section(ran, junit), "## Benchmarks"])
    codes = [ran.code]
    for command, share in benchmarks(bool(gpus)):
        ran = run([*python, *command.split()], share * (deadline - time.monotonic()))
        add([f"`python {command}`", ran.verdict, as_code(ran.output)])
        codes.append(ran.code)
    print(f"Wrote {options.page}.")
    return 0 if set(codes) == {0} else 1


if __name__ == "__main__":
    sys.exit(main())
