"""Start the job once, in forks of this process."""

import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer_ft.drill import confinement
from composer_ft.drill.jobs import Task
from composer_ft.drill.journal import Journal, Pen
from composer_ft.drill.overlay import Overlay
from composer_ft.drill.steering import Steering
from composer_ft.drill.strikes import Strike
from composer_ft.drill.witness import Witness
from composer_ft.errors import CurriculumError, Preempted, ResumeWarning
from composer_ft.testing.job import Job

_OUTPUT_LINES = 25
_LAST_WORDS = 2.0
"""Seconds for the other ranks to end, once one has failed."""


@dataclass(frozen=True)
class Launch:
    journals: list[Journal]
    codes: list[int | None]
    """By rank, with None for one that did not end."""
    outputs: list[Path]

    def said(self, topic: str) -> list[Any]:
        return [value for journal in self.journals for value in journal.said(topic)]

    def last_words(self) -> str:
        rank = next((rank for rank, code in enumerate(self.codes) if code), 0)
        lines = self.outputs[rank].read_text(errors="replace").splitlines()[-_OUTPUT_LINES:]
        return "\n".join(f"  | {line}" for line in lines)


@dataclass(frozen=True)
class Launcher:
    task: Task
    steps: int
    ranks: int
    timeout: float
    temporary: str
    """The job's temporary folder. It is not in the scratch, since the path of a worker's socket has to be short."""

    def launch(self, run: Path, number: int, strike: Strike | None = None, saves_often: bool = False) -> Launch:
        """Launches with the same ``run`` find each other's files."""
        (run / "files").mkdir(parents=True, exist_ok=True)
        names = [f"launch-{number}" + (f"-rank-{rank}" if self.ranks > 1 else "") for rank in range(self.ranks)]
        outputs, journals = ([run / f"{name}.{ending}" for name in names] for ending in ("log", "jsonl"))
        parent = os.getpid()

        def in_rank(rank: int) -> None:
            threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
            pen = Pen(journals[rank])
            overlay = self._confine(run, pen)
            Steering(self.steps, saves_often, overlay, Witness(pen, None if rank else strike), pen).take_over()
            _note_doubts(pen)
            try:
                self.task.run(run / "files" / "run")
            except confinement.Upload as upload:
                pen.write("upload", str(upload))
            except CurriculumError as error:
                sys.exit(str(error))

        with Job(in_rank, self.ranks, outputs, None) as job:
            end = time.monotonic() + self.timeout
            while None in (codes := job.wait(0.05)) and time.monotonic() < end:
                if set(codes) - {None, 0, Preempted.EXIT_CODE}:
                    end = min(end, time.monotonic() + _LAST_WORDS)
        return Launch(list(map(Journal.read, journals)), codes, outputs)

    def _confine(self, run: Path, pen: Pen) -> Overlay:
        for name in ("SLURM_JOB_END_TIME", "MOSAICML_PLATFORM"):
            os.environ.pop(name, None)
        os.environ.update(COMPOSER_FT_DRILL="1", WANDB_MODE="disabled", TMPDIR=self.temporary)
        os.environ["MLFLOW_TRACKING_URI"] = (run / "files" / "mlruns").as_uri()
        os.environ["TRITON_CACHE_DIR"] = f"{self.temporary}/triton"
        tempfile.tempdir, sys.dont_write_bytecode = self.temporary, True
        writable = [str(run), self.temporary, "/dev", "/proc", *confinement.caches(self.task.caches)]
        pen.write("confined", confinement.forbid_writes(but=writable))
        confinement.forbid_uploads()
        overlay = Overlay(run / "files", writable)
        overlay.install()
        return overlay


def _note_doubts(pen: Pen) -> None:
    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        print(f"{category.__name__}: {message}", file=sys.stderr)
        if issubclass(category, ResumeWarning) and "may not be exact" in str(message):
            pen.write("doubt", str(message))

    warnings.simplefilter("default", ResumeWarning)  # A test run's filters are not the job's.
    warnings.showwarning = show


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
