"""A summary in words and rows, for the terminal and the page alike."""

import datetime
from dataclasses import dataclass

from composer_ft.history.summary import Summary

_NAMES_OF_TIME = {
    "kept_steps": "kept steps",
    "lost_steps": "lost steps",
    "starting": "starting",
    "saving": "saving",
    "evaluating": "evaluating",
    "other": "other",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def headlines(summary: Summary) -> list[str]:
    lines = [f"{summary.state.capitalize()} at step {summary.step:,}; saved up to step {summary.saved_step:,}."]
    if summary.seconds_left:
        lines.append(
            f"About {duration(summary.seconds_left)} left of the {summary.seconds_left_of}, at the pace so far."
        )
    if summary.goodput is not None:
        trained = sum(each.steps for each in summary.starts)
        lines.append(
            f"Goodput {summary.goodput:.1%} of {duration(summary.seconds.held)} held. "
            f"Steps lost and redone: {summary.steps_redone:,} of {trained:,}."
        )
    return lines


def tables(summary: Summary, most: int | None = None) -> list[Table]:
    """With the newest ``most`` rows of each."""
    fits = [
        (
            each.title,
            each.duration,
            f"{each.steps:,}",
            "stopped early" if each.stopped_early else "finished" if each.finished else f"{each.fraction:.0%}",
        )
        for each in summary.fits
    ]
    checkpoints = [
        (
            str(each.number),
            f"{each.step:,}",
            "end of " * each.is_fit_end + each.fit,
            size(each.bytes),
            ", ".join(f"{name} {value:.4g}" for name, value in list(each.scores.items())[:3]),
        )
        for each in summary.checkpoints
    ]
    starts = [
        (
            str(number),
            moment(each.began),
            each.host,
            duration(each.held),
            f"{each.first_step:,} to {each.first_step + each.steps:,}" if each.first_step is not None else "none",
            f"{each.steps - each.kept:,}",
            each.status + f": {each.reason}"[:100] * bool(each.reason),
        )
        for number, each in enumerate(summary.starts, start=1)
    ]
    held = summary.seconds.held
    spent = [(name, getattr(summary.seconds, key)) for key, name in _NAMES_OF_TIME.items()] if held else []
    found = [
        _newest("Fits", ("fit", "length", "saved steps", "progress"), fits, len(fits), most),
        _newest(
            "Checkpoints", ("number", "step", "place", "size", "scores"), checkpoints, summary.checkpoint_count, most
        ),
        _newest("Starts", ("start", "began (UTC)", "host", "held", "steps", "lost", "end"), starts, len(starts), most),
        Table("Time", ("spent on", "time", "share"), [(name, duration(s), f"{s / held:.1%}") for name, s in spent]),
    ]
    return [table for table in found if table.rows]


def as_text(summary: Summary, most: int) -> str:
    lines = [summary.folder, *headlines(summary), *(f"Warning: {each}" for each in summary.warnings)]
    lines = list(map(printable, lines))
    for table in tables(summary, most):
        rows = [list(map(printable, row)) for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", table.title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return "\n".join(lines)


def printable(text: str) -> str:
    """A name or an error must not steer the terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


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


def _newest(title: str, header: tuple[str, ...], rows: list, count: int, most: int | None) -> Table:
    shown = rows[-(most or 0) :]
    return Table(title + f" (the last {len(shown)} of {count:,})" * (len(shown) < count), header, shown)
