"""Draw a run's timeline as SVG: its fits, attempts and saves over the curves."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from composer_ft.attempts.record import AttemptRecord
from composer_ft.attempts.summary import Summary
from composer_ft.attempts.text import moment
from composer_ft.attempts.trace import Trace

_WIDTH = 1000
_LEFT = 72
_RIGHT = 984
_FITS_TOP = 8
_ATTEMPTS_TOP = 38
_SAVES_TOP = 64
_PANELS = (("loss", 1, 110, 180), ("learning rate", 2, 324, 110))
"""A name, its column in ``Trace.curve``, and the top and height of its panel."""
_BOTTOM = 434
_RANKS_HEIGHT = 64
_PIXELS_A_LETTER = 7

Scale = Callable[[float], float]


def by_step(summary: Summary, traces: Sequence[Trace]) -> str:
    """Draw the chart whose axis is the run's steps. ``traces`` has one trace for each attempt."""
    numbered = enumerate(zip(summary.attempts, traces, strict=True), start=1)
    trained = [(number, attempt, trace) for number, (attempt, trace) in numbered if attempt.steps]
    last = max([summary.step, 1, *((attempt.first_step or 0) + attempt.steps for _, attempt, _ in trained)])
    x = _scale(0, last, _LEFT, _RIGHT)
    shapes = []
    for number, fit in enumerate(summary.fits):
        is_open = fit is summary.fits[-1] and not fit.finished
        left = x(fit.first_step)
        right = x(last if is_open else fit.first_step + fit.steps)
        shapes.append(_box(left, right, _FITS_TOP, _BOTTOM - _FITS_TOP, f"stage{number % 2}", fit.title))
        shapes.append(_label_within(left, right, _FITS_TOP + 17, fit.name or fit.title))
    for number, attempt, trace in trained:
        first = attempt.first_step or 0
        tip = _tooltip(number, attempt)
        shapes.append(_box(x(first), x(first + attempt.kept), _ATTEMPTS_TOP, 12, "kept", tip))
        shapes.append(_box(x(first + attempt.kept), x(first + attempt.steps), _ATTEMPTS_TOP + 13, 5, "lost", tip))
        shapes.append(f'<path class="restart" d="M{x(first):.1f} {_ATTEMPTS_TOP}V{_BOTTOM}"/>')
        shapes += [_tick(x(step), "save", f"saved step {step:,}") for step, _ in trace.saves]
    shapes += [_tick(x(saved.step), "checkpoint", f"checkpoint {saved.number}") for saved in summary.checkpoints]
    for name, column, top, height in _PANELS:
        shapes += _panel(name, column, top, height, x, [(attempt, trace.curve) for _, attempt, trace in trained])
    for name, top in (("fits", _FITS_TOP + 17), ("attempts", _ATTEMPTS_TOP + 11), ("saves", _SAVES_TOP + 11)):
        shapes.append(_text(_LEFT - 8, top, name, "end"))
    steps = [int(step) for step in _round_numbers(0, last, 8) if step == int(step)]
    shapes += [_text(x(step), _BOTTOM + 18, f"{step:,}", "middle") for step in steps]
    shapes.append(_text(_LEFT - 30, _BOTTOM + 18, "step", "end"))
    return _svg(shapes, _BOTTOM + 28, "Fits, attempts and saves over the loss and the learning rate, by step")


def by_time(summary: Summary) -> str:
    """Draw the attempts along the wall clock, each divided into its start-up, its kept steps and its lost steps."""
    first = min(attempt.began for attempt in summary.attempts)
    last = max(attempt.began + attempt.allocated_seconds for attempt in summary.attempts)
    x = _scale(first, last, _LEFT, _RIGHT)
    shapes = [_text(_LEFT - 8, 23, "attempts", "end")]
    for number, attempt in enumerate(summary.attempts, start=1):
        at = attempt.began
        allocated = attempt.allocated_seconds
        starting = min(attempt.startup_seconds, allocated) if attempt.steps else allocated
        lost = (allocated - starting) * (attempt.steps - attempt.kept) / max(attempt.steps, 1)
        for kind, seconds in (("starting", starting), ("kept", allocated - starting - lost), ("lost", lost)):
            shapes.append(_box(x(at), x(at + seconds), 8, 22, kind, _tooltip(number, attempt)))
            at += seconds
    bottom = 30
    if (most := max(attempt.world_size or 1 for attempt in summary.attempts)) > 1:
        bottom += 14 + _RANKS_HEIGHT
        shapes += _ranks(summary.attempts, x, _scale(0, most, bottom, bottom - _RANKS_HEIGHT))
    shapes += [
        _text(_LEFT, bottom + 18, f"{moment(first)} UTC", "start"),
        _text(_RIGHT, bottom + 18, moment(last), "end"),
    ]
    return _svg(shapes, bottom + 26, "The attempts and their ranks by the wall clock")


def _ranks(attempts: Sequence[AttemptRecord], x: Scale, y: Scale) -> list[str]:
    """Draw a bar for each attempt, as high as its number of ranks."""
    shapes = [_text(_LEFT - 8, y(0) - 4, "ranks", "end"), f'<path class="grid" d="M{_LEFT} {y(0):.1f}H{_RIGHT}"/>']
    for number, attempt in enumerate(attempts, start=1):
        size = attempt.world_size or 0
        left = x(attempt.began)
        right = x(attempt.began + attempt.allocated_seconds)
        shapes.append(_box(left, right, y(size), y(0) - y(size), "ranks", _tooltip(number, attempt)))
        if size and right - left > _PIXELS_A_LETTER * (len(str(size)) + 1):
            shapes.append(_text((left + right) / 2, y(0) - 4, str(size), "middle", "strong"))
    return shapes


def _panel(
    name: str, column: int, top: int, height: int, x: Scale, curves: list[tuple[AttemptRecord, list[Any]]]
) -> list[str]:
    """Draw one curve: a line through the kept steps of all attempts, and a branch for each one's lost steps."""
    values = [row[column] for _, rows in curves for row in rows if row[column] is not None]
    shapes = [_text(_LEFT + 6, top - 8, name, "start", "strong")]
    if not values:
        return [*shapes, _text((_LEFT + _RIGHT) / 2, top + height / 2, "not recorded", "middle")]
    low = min(0, *values)
    high = max(values)
    y = _scale(low, high, top + height, top + 6)
    for value in _round_numbers(low, high, 5):
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(value):.1f}H{_RIGHT}"/>')
        shapes.append(_text(_LEFT - 8, y(value) + 4, f"{value:.3g}", "end"))
    kept: list[Any] = []
    for attempt, rows in curves:
        rows = [row for row in rows if row[column] is not None]
        end = (attempt.first_step or 0) + attempt.kept
        kept += [row for row in rows if row[0] <= end]
        if lost := [row for row in rows if row[0] > end]:
            shapes.append(_line([(x(row[0]), y(row[column])) for row in kept[-1:] + lost], "lost-line"))
    return [*shapes, _line([(x(row[0]), y(row[column])) for row in kept], "kept-line")]


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (end - start) * (value - low) / ((high - low) or 1)


def _round_numbers(low: float, high: float, most: int) -> list[float]:
    if not 0 < high - low < math.inf:
        return [low]
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= most)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tooltip(number: int, attempt: AttemptRecord) -> str:
    end = f"{attempt.status} ({attempt.reason})" if attempt.reason else attempt.status
    ranks = f" with {attempt.world_size} ranks" if (attempt.world_size or 1) > 1 else ""
    return f"attempt {number} on {attempt.host}{ranks}: {attempt.kept:,} of {attempt.steps:,} steps kept, {end}"


def _box(left: float, right: float, top: float, height: float, kind: str, tip: str) -> str:
    if right <= left:
        return ""
    place = f'x="{left:.1f}" y="{top}" width="{max(right - left, 0.5):.1f}" height="{height}"'
    return f'<rect class="{kind}" {place}><title>{escape(tip)}</title></rect>'


def _tick(x: float, kind: str, tip: str) -> str:
    return f'<path class="{kind}" d="M{x:.1f} {_SAVES_TOP}v13"><title>{escape(tip)}</title></path>'


def _line(places: list[tuple[float, float]], kind: str) -> str:
    return f'<polyline class="{kind}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in places)}"/>'


def _label_within(left: float, right: float, y: float, text: str) -> str:
    room = int(right - left - 10) // _PIXELS_A_LETTER
    shortened = text if len(text) <= room else text[: room - 1] + "…"
    return _text(left + 6, y, shortened, "start", "strong") if room > 3 else ""


def _text(x: float, y: float, text: str, anchor: str, kind: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{kind}">{escape(text)}</text>'


def _svg(shapes: list[str], height: int, label: str) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'
