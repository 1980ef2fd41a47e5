"""The shapes and the axes that all charts share. Every text passes through here, and is escaped."""

import math
from collections.abc import Callable, Iterable
from html import escape

WIDTH = 1000
RIGHT = 972
PIXELS_A_LETTER = 7

Scale = Callable[[float], float]


def scale(low: float, high: float, start: float, end: float) -> Scale:
    """Map values to pixels. They are halved first, as the difference of two huge ones would overflow."""
    return lambda value: start + (end - start) * ((value / 2 - low / 2) / ((high / 2 - low / 2) or 1))


def round_numbers(low: float, high: float, most: int) -> list[float]:
    """Choose the ticks of a linear axis."""
    if not 1e-300 < high - low < 1e300:
        return [low]
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= most)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def box(left: float, right: float, top: float, height: float, kind: str, tip: str) -> str:
    if right <= left:
        return ""
    place = f'x="{left:.1f}" y="{top:.1f}" width="{max(right - left, 0.5):.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {place}>{_tooltip(tip)}</rect>'


def path(x: float, y: float, moves: str, kind: str, tip: str = "") -> str:
    """Draw the ``moves`` of SVG's path language, from a place."""
    return f'<path class="{kind}" d="M{x:.1f} {y:.1f}{moves}">{_tooltip(tip)}</path>'


def dot(x: float, y: float, kind: str, tip: str) -> str:
    return f'<circle class="{kind}" cx="{x:.1f}" cy="{y:.1f}" r="3">{_tooltip(tip)}</circle>'


def line(places: Iterable[tuple[float, float]], kind: str, tip: str = "") -> str:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    return f'<polyline class="{kind}" points="{points}">{_tooltip(tip)}</polyline>'


def text(x: float, y: float, words: str, anchor: str, kind: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{kind}">{escape(words)}</text>'


def label_within(left: float, right: float, y: float, words: str, kind: str = "strong") -> str:
    """Write as much of ``words`` as fits."""
    room = int(right - left - 10) // PIXELS_A_LETTER
    shortened = words if len(words) <= room else words[: room - 1] + "…"
    return text(left + 6, y, shortened, "start", kind) if room > 3 or len(words) <= room else ""


def group(shapes: Iterable[str], kind: str) -> str:
    return f'<g class="{kind}">{"".join(shapes)}</g>'


def picture(shapes: Iterable[str], height: float, label: str) -> str:
    return f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{escape(label)}">{"".join(shapes)}</svg>'


def _tooltip(tip: str) -> str:
    return f"<title>{escape(tip)}</title>" if tip else ""
