"""Put a run's summary into sentences and tables, for the terminal and the HTML report alike."""

import datetime
import itertools
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from composer_ft.attempts.record import AttemptRecord
from composer_ft.attempts.summary import Checkpoint, FitProgress, Summary
from composer_ft.ledger.records import TRUNKS_CHECKPOINT

Row = tuple[str, ...]

_MOST_SIZES = 20
_COLUMNS_THAT_FIT = 6
_FIT_COLUMNS = ("fit", "length", "saved steps", "progress")
_CHECKPOINT_COLUMNS = ("number", "step", "place", "size", "scores")
_DECISION_COLUMNS = ("action", "steps not learnt from", "why")
_ATTEMPT_COLUMNS = ("attempt", "began (UTC)", "host", "ranks", "allocated", "steps", "lost", "check", "end")


@dataclass(frozen=True)
class Table:
    """A table whose cells are text already."""

    title: str
    header: Row
    rows: Sequence[Row]
    best: Collection[tuple[int, int]] = ()
    """The row and the column of each cell that stands out."""

    def upright(self) -> "Table":
        """Swap the rows and the columns if the table is wider than it is long, as a page scrolls down best."""
        if len(self.header) <= max(len(self.rows) + 1, _COLUMNS_THAT_FIT):
            return self
        header, *rows = zip(self.header, *self.rows, strict=True)
        return Table(self.title, header, rows, [(column - 1, row + 1) for row, column in self.best])


def headlines(summary: Summary) -> list[str]:
    """Say in a few lines where the run stands, how long it has left, its goodput, and how its ranks have changed."""
    lines = [f"{summary.state.capitalize()} at step {summary.step:,}; saved up to step {summary.saved_step:,}."]
    if summary.branch is not None:
        lines.append(f"Started from {summary.branch}.")
    if summary.seconds_left and summary.state != "stalled":
        left = duration(summary.seconds_left)
        lines.append(f"About {left} left of the {summary.seconds_left_of}, at the pace so far.")
    if summary.goodput is not None:
        trained = sum(attempt.steps for attempt in summary.attempts)
        lines.append(
            f"Goodput {summary.goodput:.1%} of {duration(summary.seconds.held)} allocated. "
            f"Steps lost and redone: {summary.steps_redone:,} of {trained:,}."
        )
    sizes = [size for size, _ in itertools.groupby(attempt.world_size for attempt in summary.attempts) if size]
    if len(sizes) > 1:
        earlier = "..., " * (len(sizes) > _MOST_SIZES)
        lines.append(f"Ranks over time: {earlier}{', '.join(map(str, sizes[-_MOST_SIZES:]))}.")
    return lines


def tables(summary: Summary, most: int | None = None) -> list[Table]:
    """Return the tables of fits, checkpoints, attempts and decisions, with their newest ``most`` rows, and of time."""

    def newest(title: str, header: Row, rows: list[Row], count: int) -> Table:
        shown = rows[-most:] if most else rows
        return Table(f"{title} (the last {len(shown)} of {count:,})" if len(shown) < count else title, header, shown)

    checkpoints = [_checkpoint_row(checkpoint, summary.branch is not None) for checkpoint in summary.checkpoints]
    attempts = [_attempt_row(number, attempt) for number, attempt in enumerate(summary.attempts, start=1)]
    found = [
        newest("Fits", _FIT_COLUMNS, list(map(_fit_row, summary.fits)), len(summary.fits)),
        newest("Checkpoints", _CHECKPOINT_COLUMNS, checkpoints, summary.checkpoint_count),
        newest("Attempts", _ATTEMPT_COLUMNS, attempts, len(attempts)),
        newest("SpikeGuard", _DECISION_COLUMNS, list(map(_decision_row, summary.decisions)), len(summary.decisions)),
    ]
    spent = asdict(summary.seconds)
    if total := spent.pop("held"):
        rows = [(key.replace("_", " "), duration(time), f"{time / total:.1%}") for key, time in spent.items()]
        found.append(Table("Time", ("spent on", "time", "share"), rows))
    return [table for table in found if table.rows]


def as_text(summary: Summary, most: int) -> str:
    """Return the output of ``status``, with the newest ``most`` rows of each table."""
    lines = [summary.folder, *headlines(summary), *(f"Warning: {warning}" for warning in summary.warnings)]
    lines = list(map(printable, lines))
    for table in tables(summary, most):
        rows = [list(map(printable, row)) for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", table.title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return "\n".join(lines)


def printable(text: str) -> str:
    """Escape control characters, so that a name or an error cannot steer the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    if minutes < 100:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min" if minutes < 48 * 60 else f"{minutes / 1440:.1f} days"


def size(count: float) -> str:
    unit = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**unit:.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def moment(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M:%S}"


def _fit_row(fit: FitProgress) -> Row:
    progress = "finished" if fit.finished and not fit.stopped_early else f"{fit.fraction:.0%}"
    if fit.inherited:  # One that the branch left midway counts as stopped early, which the trunk's need not have.
        progress = f"inherited, {progress}"
    elif fit.stopped_early:
        progress = "stopped early"
    return fit.title, fit.duration, f"{fit.steps:,}", progress


def _checkpoint_row(checkpoint: Checkpoint, is_of_a_branch: bool) -> Row:
    place = f"end of {checkpoint.fit}" if checkpoint.is_fit_end else checkpoint.fit
    if is_of_a_branch and checkpoint.number == TRUNKS_CHECKPOINT:
        place = "copy of the trunk's"
    scores = ", ".join(f"{name} {value:.4g}" for name, value in list(checkpoint.scores.items())[:3])
    return str(checkpoint.number), f"{checkpoint.step:,}", place, size(checkpoint.bytes), scores


def _decision_row(decision: dict[str, Any]) -> Row:
    steps = " to ".join(dict.fromkeys(f"{decision[key]:,}" for key in ("first_step", "last_step")))
    return decision["action"], steps, decision["reason"]


def _attempt_row(number: int, attempt: AttemptRecord) -> Row:
    first = attempt.first_step
    allocated = duration(attempt.allocated_seconds)
    steps = "none" if first is None else f"{first:,} to {attempt.last_step:,}"
    lost = f"{attempt.steps - attempt.kept:,}"
    end = f"{attempt.status}: {attempt.reason[:98]}" if attempt.reason else attempt.status
    place = attempt.host, str(attempt.world_size or "")
    return str(number), moment(attempt.began), *place, allocated, steps, lost, attempt.resume_check or "", end
