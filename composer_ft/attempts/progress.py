"""The lines that tell how a run goes, for output that is no terminal and so shows no progress bar."""

import logging
import math
import time
from collections.abc import Mapping

from composer_ft.attempts.summary import batches_left
from composer_ft.attempts.text import duration, printable
from composer_ft.errors import ResumeError
from composer_ft.ledger.records import FitRecord
from composer_ft.ledger.time import Stamp
from composer_ft.utils.batch_hint import batch_hint
from composer_ft.utils.logging import goes_to_a_person

_log = logging.getLogger("composer_ft.progress")
_SHORTEST_GAP = 1.0
_LONGEST_GAP = 60.0


class ProgressLog:
    """Logs a fit's start, progress, evaluations, saves and end on rank 0. Steps are those of the run's clock."""

    def __init__(self, rank: int) -> None:
        self._is_on = rank == 0 and not goes_to_a_person()
        self._title = ""
        self._offset = 0
        """From the trainer's clock to the run's."""
        self._began = 0.0
        self._due_at = math.inf
        self._logged_at = 0.0
        self._logged = Stamp()
        self._losses: list[float] = []

    def begin_fit(self, record: FitRecord, title: str) -> None:
        self._title = title
        self._offset = record.run_start.batch - record.start.batch
        self._began = time.monotonic()
        self._logged_at = self._began
        self._logged = record.now
        self._losses = []
        self._due_at = self._began if self._is_on else math.inf
        verb = "Resuming" if record.elapsed.batch else "Starting"
        self._say(f"{verb} {title} at step {_step_of(record):,}, with {record.now.until(record.stop_at)} to go.")

    def is_due_after(self, loss: float) -> bool:
        """Count a step's loss, and say whether to call ``show_progress``."""
        if self._is_on and math.isfinite(loss):  # One skipped step must not hide all others.
            self._losses.append(loss)
        return time.monotonic() >= self._due_at

    def show_progress(self, record: FitRecord, learning_rate: float) -> None:
        """Log the mean loss and the throughput since the last such line. A young fit gets one more often."""
        now = time.monotonic()
        done = record.now.since(self._logged)
        seconds = max(now - self._logged_at, 1e-6)
        if done.batch <= 0:
            return
        step = _step_of(record)
        left = batches_left(record)
        loss = sum(self._losses) / len(self._losses) if self._losses else math.nan
        parts = [f"loss {loss:.4g}", f"learning rate {learning_rate:.3g}"]
        counts = {"steps": done.batch, "samples": done.sample, "tokens": done.token}
        parts += [f"{_rate(count / seconds)} {unit}/s" for unit, count in counts.items() if count]
        if left and self._logged_at != self._began:  # The first step also loads and compiles.
            parts.append(f"about {duration(left * seconds / done.batch)} left")
        of_all = "" if left is None else f" of {step + round(left):,}"
        self._say(f"Step {step:,}{of_all}: {', '.join(parts)}.")
        self._logged_at = now
        self._logged = record.now
        self._losses = []
        self._due_at = now + min(max((now - self._began) / 2, _SHORTEST_GAP), _LONGEST_GAP)

    def show_evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        listed = ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
        self._say(f"Evaluated step {step:,}: {listed or 'no finite score'}.")

    def show_save(self, number: int, step: int, seconds: float) -> None:
        self._say(f"Saved checkpoint {number} of step {step:,} in {duration(seconds)}.")

    def show_end(self, record: FitRecord) -> None:
        early = ", earlier than planned" if record.stopped_early else ""
        after = duration(time.monotonic() - self._began)
        self._say(f"Finished {self._title} at step {_step_of(record):,}{early}, after {after} in this attempt.")

    def show_failure(self, batch: int, open_step: int | None, error: Exception) -> None:
        """Name the step, which no traceback does. Any rank does so, on a terminal too."""
        hint = ""
        if open_step is not None and not isinstance(error, ResumeError):  # Those name an earlier step, if any.
            hint = batch_hint(open_step + self._offset, " To see the step's samples:")
        _log.error("%s", printable(f"{type(error).__name__} in {self._title}, with the clock at {batch}ba.{hint}"))

    def _say(self, line: str) -> None:
        if self._is_on:
            _log.info("%s", printable(line))


def _step_of(record: FitRecord) -> int:
    return record.on_run_clock(record.now).batch


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
