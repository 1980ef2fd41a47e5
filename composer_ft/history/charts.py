"""A run's timeline as SVG: the stages, starts and saves over the curves."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from composer_ft.history import wording
from composer_ft.history.starts import Start, points
from composer_ft.history.summary import Summary

_WIDTH, _LEFT, _RIGHT = 1000, 72, 984
_STAGES, _STARTS, _SAVES = 8, 38, 64
_CURVES = (("loss", 1, 110, 180), ("rate", 2, 324, 110))
"""A name, its column in a trace, and the top and height of its panel."""
_BOTTOM = 434
_PIXELS_A_LETTER = 7

Scale = Callable[[float], float]


def by_step(summary: Summary, traces: Sequence[dict[str, Any]]) -> str:
    trained = [(n, each, trace) for n, (each, trace) in enumerate(zip(summary.starts, traces, strict=True), start=1)]
    trained = [each for each in trained if each[1].steps]
    last = max([summary.step, 1, *((each.first_step or 0) + each.steps for _, each, _ in trained)])
    x, parts = _scale(0, last, _LEFT, _RIGHT), []
    for number, fit in enumerate(summary.fits):
        is_open = fit is summary.fits[-1] and not fit.finished
        left, right = x(fit.first_step), x(last if is_open else fit.first_step + fit.steps)
        parts.append(_box(left, right, _STAGES, _BOTTOM - _STAGES, f"stage{number % 2}", fit.title))
        parts.append(_label_within(left, right, _STAGES + 17, fit.name or fit.title))
    for number, start, trace in trained:
        first, tip = start.first_step or 0, _tip(number, start)
        parts.append(_box(x(first), x(first + start.kept), _STARTS, 12, "kept", tip))
        parts.append(_box(x(first + start.kept), x(first + start.steps), _STARTS + 13, 5, "lost", tip))
        parts.append(f'<path class="restart" d="M{x(first):.1f} {_STARTS}V{_BOTTOM}"/>')
        parts += [_tick(x(step), _SAVES, "save", f"saved step {step:,}") for step, _ in points(trace, "saves", 2)]
    parts += [_tick(x(each.step), _SAVES, "checkpoint", f"checkpoint {each.number}") for each in summary.checkpoints]
    for name, column, top, height in _CURVES:
        curves = [(start, points(trace, "curve", 3)) for _, start, trace in trained]
        parts += _panel(name, column, top, height, x, curves)
    for name, top in (("fits", _STAGES + 17), ("starts", _STARTS + 11), ("saves", _SAVES + 11)):
        parts.append(_text(_LEFT - 8, top, name, "end"))
    steps = [each for each in _round_numbers(0, last, 8) if each == int(each)]
    parts += [_text(x(each), _BOTTOM + 18, f"{int(each):,}", "middle") for each in steps]
    parts.append(_text(_LEFT - 30, _BOTTOM + 18, "step", "end"))
    return _svg(parts, _BOTTOM + 28, "Fits, starts and saves over the loss and the learning rate, by step")


def by_time(summary: Summary) -> str:
    starts = summary.starts
    first, last = min(each.began for each in starts), max(each.began + each.held for each in starts)
    x, parts = _scale(first, last, _LEFT, _RIGHT), [_text(_LEFT - 8, 23, "starts", "end")]
    for number, start in enumerate(starts, start=1):
        at, tip = start.began, _tip(number, start)
        starting = min(start.startup_seconds, start.held) if start.steps else start.held
        lost = (start.held - starting) * (start.steps - start.kept) / max(start.steps, 1)
        for kind, seconds in (("starting", starting), ("kept", start.held - starting - lost), ("lost", lost)):
            parts.append(_box(x(at), x(at := at + seconds), 8, 22, kind, tip))
    parts += [_text(_LEFT, 48, f"{wording.moment(first)} UTC", "start"), _text(_RIGHT, 48, wording.moment(last), "end")]
    return _svg(parts, 56, "The starts by the wall clock")


def _panel(name: str, column: int, top: int, height: int, x: Scale, curves: list[tuple[Start, list[Any]]]) -> list[str]:
    values = [row[column] for _, rows in curves for row in rows if row[column] is not None]
    parts = [_text(_LEFT - 8, top - 8, name, "end", "strong")]
    if not values:
        return [*parts, _text((_LEFT + _RIGHT) / 2, top + height / 2, "not recorded", "middle")]
    low, high = min(0, *values), max(values)
    y = _scale(low, high, top + height, top + 6)
    for value in _round_numbers(low, high, 5):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value):.1f}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(value) + 4, f"{value:.3g}", "end"))
    kept: list[Any] = []
    for start, rows in curves:
        rows, end = [row for row in rows if row[column] is not None], (start.first_step or 0) + start.kept
        kept += [row for row in rows if row[0] <= end]
        if lost := [row for row in rows if row[0] > end]:
            parts.append(_line([(x(row[0]), y(row[column])) for row in kept[-1:] + lost], "lost-line"))
    return [*parts, _line([(x(row[0]), y(row[column])) for row in kept], "kept-line")]


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (end - start) * (value - low) / ((high - low) or 1)


def _round_numbers(low: float, high: float, most: int) -> list[float]:
    if not 0 < high - low < math.inf:
        return [low]
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= most)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _tip(number: int, start: Start) -> str:
    end = start.status + f" ({start.reason})" * bool(start.reason)
    return f"start {number} on {start.host}: {start.kept:,} of {start.steps:,} steps kept, {end}"


def _box(left: float, right: float, top: float, height: float, kind: str, tip: str) -> str:
    if right <= left:
        return ""
    place = f'x="{left:.1f}" y="{top}" width="{max(right - left, 0.5):.1f}" height="{height}"'
    return f'<rect class="{kind}" {place}><title>{escape(tip)}</title></rect>'


def _tick(x: float, top: float, kind: str, tip: str) -> str:
    return f'<path class="{kind}" d="M{x:.1f} {top}v13"><title>{escape(tip)}</title></path>'


def _line(places: list[tuple[float, float]], kind: str) -> str:
    return f'<polyline class="{kind}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in places)}"/>'


def _label_within(left: float, right: float, y: float, text: str) -> str:
    room = int(right - left - 10) // _PIXELS_A_LETTER
    return _text(left + 6, y, text if len(text) <= room else text[: room - 1] + "…", "start", "strong") * (room > 3)


def _text(x: float, y: float, text: str, anchor: str, kind: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{kind}">{escape(text)}</text>'


def _svg(parts: list[str], height: int, label: str) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
