"""Draw the loss, the learning rate and the scores of one run or of several, in panels over one step axis."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from composer_ft.attempts import svg
from composer_ft.attempts.family import Member
from composer_ft.attempts.history import Curve, History, Point
from composer_ft.attempts.score_tables import mode_of, score_names

_TITLE_HEIGHT = 34
_AXIS_HEIGHT = 20
_MOST_DOTS = 40
_LETTER_HEIGHT = 12
_SPIKE = 4
"""A value that is this many times the curves' usual level is off the scale."""
_DIVERGED = 100
"""A level that is this many times that at which the curves begin does not count as usual."""
_SHORTEST_LEVEL = 5
"""The fewest points that make a level."""
_STEEPEST_START = 10_000
"""A first value that is this many times one of the next is a spike, and not where the curve begins."""
_LOGARITHMIC = 50
"""The ratio of the highest value to the lowest from which a scale is logarithmic."""


@dataclass(frozen=True)
class Axis:
    """The steps that a chart shows, and the pixel at which they begin."""

    first: int
    last: int
    left: int

    def x(self, step: float) -> float:
        """Return the pixel of a step, or the edge for one that is not shown."""
        return svg.scale(self.first, self.last, self.left, svg.RIGHT)(min(max(step, self.first), self.last))

    def shows(self, step: float) -> bool:
        return self.first <= step <= self.last

    def labels(self, y: float) -> list[str]:
        steps = [int(step) for step in svg.round_numbers(self.first, self.last, 8) if step == int(step)]
        clear = [step for step in steps if self.x(step) + len(f"{step:,}") * svg.PIXELS_A_LETTER / 2 < svg.WIDTH]
        return [svg.text(4, y, "step", "start"), *(svg.text(self.x(step), y, f"{step:,}", "middle") for step in clear)]


@dataclass(frozen=True)
class _Panel:
    title: str
    height: int
    curve_of: Callable[[History], Curve]
    is_a_score: bool = False
    has_spikes: bool = False
    """Whether it is a kind of loss, which can blow up, and can fall by orders of magnitude."""
    from_zero: bool = False
    smoothing: int = 1
    """The pixels over which it is averaged where there are several runs, whose noise would hide each other."""


def draw(members: Sequence[Member], axis: Axis, top: int) -> tuple[list[str], int]:
    """Draw all panels downwards from ``top``, and return them with the pixel at which they end."""
    histories = [member.history for member in members]
    panels = [
        _Panel("loss", 200, lambda history: history.loss, has_spikes=True, smoothing=8),
        _Panel("learning rate", 100, lambda history: history.learning_rate, from_zero=True),
        *(_score_panel(name, histories) for name in score_names(histories)),
    ]
    shapes = []
    for panel in panels:
        curves = {member: _shown(_from_the_fork(panel, member), member.offset, axis) for member in members}
        curves = {member: curve for member, curve in curves.items() if curve.kept or curve.lost}
        if curves or not panel.is_a_score:
            top += _TITLE_HEIGHT
            shapes += _draw_panel(panel, curves, axis, top, is_alone=len(members) == 1)
            top += panel.height + _AXIS_HEIGHT
            shapes += axis.labels(top - 3)
    return shapes, top


def _score_panel(name: str, histories: Sequence[History]) -> _Panel:
    falls = mode_of(name, histories) == "min"
    return _Panel(name, 110, lambda history: Curve(history.scores.get(name, []), []), True, falls)


def _from_the_fork(panel: _Panel, member: Member) -> Curve:
    """Return a run's curve. A branch's scores begin with its trunk's for the same weights, where there is one."""
    curve = panel.curve_of(member.history)
    summary = member.history.summary
    if not (panel.is_a_score and member.trunk and summary.branch and curve.kept):
        return curve
    shared = dict(panel.curve_of(member.trunk.history).kept).get(summary.branch.step)
    if shared is None or curve.kept[0][0] <= summary.first_step:
        return curve
    return Curve([(summary.first_step, shared), *curve.kept], [])


def _shown(curve: Curve, offset: int, axis: Axis) -> Curve:
    """Move a curve to the common axis, and cut it to the steps shown. A line that crosses an edge ends on it."""

    def cut(points: list[Point]) -> list[Point]:
        points = [(step + offset, value) for step, value in points]
        edges = [
            (edge, svg.scale(start, end, before, after)(edge))
            for (start, before), (end, after) in itertools.pairwise(points)
            for edge in (axis.first, axis.last)
            if start < edge < end
        ]
        return sorted([point for point in points if axis.shows(point[0])] + edges, key=lambda point: point[0])

    return Curve(cut(curve.kept), list(filter(None, map(cut, curve.lost))))


def _draw_panel(panel: _Panel, curves: dict[Member, Curve], axis: Axis, top: int, is_alone: bool) -> list[str]:
    if not curves:
        middle = (axis.left + svg.RIGHT) / 2
        return [_title(panel, axis, top), svg.text(middle, top + panel.height / 2, "not recorded", "middle")]
    values = _Values.of(panel, list(curves.values()), top)
    shapes = [_title(replace(panel, title=panel.title + " (log scale)" * values.is_logarithmic), axis, top)]
    for value, label in values.ticks():
        shapes.append(svg.path(axis.left, values.y(value), f"H{svg.RIGHT}", "grid"))
        shapes.append(svg.text(axis.left - 8, values.y(value) + 4, label, "end"))
    ends: list[tuple[float, float, Member]] = []
    pixels = 1 if is_alone else panel.smoothing
    for member, curve in curves.items():
        name = "" if is_alone else f"{member.title}, "
        lost = [line for points in curve.lost for line in _lines(points, axis, values, pixels)]
        lines = _lines(curve.kept, axis, values, pixels)
        parts = [svg.line(line, "lost-line") for line in lost]
        parts += [svg.line(line, "kept-line", name + panel.title) for line in lines]
        # The points at which a line was cut, or joined to its trunk's, were never measured.
        whole = panel.curve_of(member.history)
        measured = [(step + member.offset, value) for step, value in itertools.chain(whole.kept, *whole.lost)]
        has_dots = len(curve.kept) <= (_MOST_DOTS if panel.is_a_score else 1)
        parts += _marks([point for point in measured if axis.shows(point[0])], axis, values, name, has_dots)
        shapes.append(svg.group(parts, "alone" if is_alone else f"run run{member.index}"))
        if lines and not is_alone and axis.x(member.span[1]) - axis.x(member.span[0]) > _LETTER_HEIGHT:
            ends.append((*lines[-1][-1], member))
    return shapes + _letters(ends, top, top + panel.height)


def _title(panel: _Panel, axis: Axis, top: int) -> str:
    return svg.label_within(axis.left, svg.RIGHT, top - 10, panel.title)


@dataclass(frozen=True)
class _Values:
    """The vertical axis of a panel."""

    low: float
    high: float
    is_logarithmic: bool
    top: int
    bottom: int

    @classmethod
    def of(cls, panel: _Panel, curves: Sequence[Curve], top: int) -> "_Values":
        """Fit it to the curves, but not to their spikes, which would flatten all the rest."""
        wholes = (itertools.chain(curve.kept, *curve.lost) for curve in curves)
        series = list(filter(None, ([value for _, value in points if math.isfinite(value)] for points in wholes)))
        values = (_without_spikes(series) if panel.has_spikes and series else [*itertools.chain(*series)]) or [0]
        low = min(0, *values) if panel.from_zero else min(values)
        high = max(values)
        is_logarithmic = panel.has_spikes and 0 < low * _LOGARITHMIC < high
        return cls(low, high, is_logarithmic, top, top + panel.height)

    def y(self, value: float) -> float:
        """Return the pixel of a value, or the edge for one that is off the scale."""
        if self.low == self.high:
            return (self.top + self.bottom) / 2 if value == self.low else self.top if value > self.low else self.bottom
        warp = math.log if self.is_logarithmic else float
        shown = min(max(value, self.low), self.high)
        return svg.scale(warp(self.low), warp(self.high), self.bottom - 4, self.top + 6)(warp(shown))

    def ticks(self) -> list[tuple[float, str]]:
        if self.is_logarithmic:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            values = [10.0**power for power in powers[:: len(powers) // 6 + 1]]
            if len(values) < 3:
                values += [3 * value for value in (values[0] / 10, *values)]
            return [(value, f"{value:g}") for value in values if self.low <= value <= self.high]
        values = svg.round_numbers(self.low, self.high, 5)
        return [(value, f"{value:.7g}" if len(values) > 1 else f"{value:.4g}") for value in values]


def _without_spikes(series: Sequence[Sequence[float]]) -> list[float]:
    """Return the curves' values without the spikes and their flanks. A loss begins high, so that counts as usual."""
    early = [[abs(value) for value in values[:3]] for values in series]
    starts = [next(size for size in sizes if size <= _STEEPEST_START * min(sizes)) for sizes in early]
    levels = starts + [abs(statistics.median_low(values)) for values in series]
    if len(series) == 1:  # With no other curve to flatten, a stage that trains at a higher loss is shown too.
        size = max(len(series[0]) // 10, _SHORTEST_LEVEL)
        levels += [
            abs(statistics.median_low(series[0][at : at + size])) for at in range(0, len(series[0]) - size + 1, size)
        ]
    beginning = max(starts[0], statistics.median_low(starts))
    usual = max(level for level in levels if level <= _DIVERGED * beginning) or math.inf
    stretches = (
        list(stretch) for values in series for _, stretch in itertools.groupby(values, lambda value: abs(value) > usual)
    )
    return [value for stretch in stretches if max(map(abs, stretch)) <= _SPIKE * usual for value in stretch]


def _lines(points: Sequence[Point], axis: Axis, values: _Values, pixels: int) -> list[list[tuple[float, float]]]:
    """Turn points into lines, with gaps where they are not finite. Those within so many ``pixels`` are averaged."""

    def merged(near: list[Point]) -> tuple[float, float]:
        heights = [values.y(value) for _, value in near]
        has_a_spike = any(value > values.high for _, value in near)
        return axis.x(near[-1][0]), min(heights) if has_a_spike else statistics.fmean(heights)

    lines = []
    for is_finite, stretch in itertools.groupby(points, key=lambda point: math.isfinite(point[1])):
        if is_finite:
            first, *rest = stretch
            columns = itertools.groupby(rest, lambda point: axis.x(point[0]) // pixels)
            lines.append([merged([first]), *(merged(list(near)) for _, near in columns)])
    return lines


def _marks(points: Sequence[Point], axis: Axis, values: _Values, name: str, has_dots: bool) -> list[str]:
    """Draw a cross for a value that is not finite, a triangle for one off the scale, and with ``has_dots`` a dot."""
    shapes = {}
    for step, value in points:
        x = axis.x(step)
        tip = f"{name}step {step:,}: {value:.6g}"
        if not math.isfinite(value):
            shapes["cross", x // 8] = svg.path(x - 3.5, values.top - 4, "l7 7m0 -7l-7 7", "not-finite", tip)
        elif value > values.high:
            shapes["above", x // 8] = svg.path(x, values.top - 4, "l4 7h-8z", "off-scale", tip)
        elif value < values.low:
            shapes["below", x // 8] = svg.path(x, values.bottom + 4, "l4 -7h-8z", "off-scale", tip)
        elif has_dots:
            shapes["dot", x] = svg.dot(x, values.y(value), "score", tip)
    return list(shapes.values())


def _letters(ends: Sequence[tuple[float, float, Member]], top: int, bottom: int) -> list[str]:
    """Write each run's letter at the end of its line, so that no reader depends on colour. They make room in order."""
    waiting = sorted(ends, key=lambda end: end[1])
    taken: list[tuple[float, float]] = []
    shapes = []
    while waiting:
        x, y, member = waiting.pop()
        above = sum(abs(other - x) < _LETTER_HEIGHT for other, _, _ in waiting)
        below = (other - _LETTER_HEIGHT for near, other in taken if abs(near - x) < _LETTER_HEIGHT)
        y = min([max(y + 4, top + above * _LETTER_HEIGHT), bottom + 4, *below])
        taken.append((x, y))
        shapes.append(svg.group([svg.text(x + 7, y, member.letter, "start", "letter")], f"run run{member.index}"))
    return shapes
