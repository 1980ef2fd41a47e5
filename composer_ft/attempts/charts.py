"""Draw timelines as SVG: one run's fits, attempts and saves, or a lane for each of several runs, over the curves."""

from collections.abc import Sequence

from composer_ft.attempts import panels, svg
from composer_ft.attempts.family import Member
from composer_ft.attempts.history import History
from composer_ft.attempts.panels import Axis
from composer_ft.attempts.record import AttemptRecord
from composer_ft.attempts.summary import FitProgress, Summary
from composer_ft.attempts.text import moment

_LEFT = 72
_FITS_TOP = 8
_ATTEMPTS_TOP = 38
_SAVES_TOP = 64
_LANE_HEIGHT = 38
_BAR_HEIGHT = 14
_RANKS_HEIGHT = 64
_SHORT = 0.6
"""The share of the whole axis below which a branch gets a close-up, in which its curves also fill the height."""
_READABLE = 0.3
"""The share of another branch's close-up from which it needs none of its own."""


def by_step(history: History) -> str:
    """Draw one run along its own steps."""
    summary = history.summary
    axis = Axis(summary.first_step, max(history.last_step, summary.first_step + 1), _LEFT)
    x = axis.x
    curves, bottom = panels.draw([Member(history, 0, summary.folder, None, 0)], axis, _SAVES_TOP + 13)
    shapes = []
    for number, (fit, first, last) in enumerate(_own_fits(history)):
        shapes.append(svg.box(x(first), x(last), _FITS_TOP, bottom - _FITS_TOP, f"stage{number % 2}", fit.title))
        shapes.append(svg.label_within(x(first), x(last), _FITS_TOP + 17, fit.name or fit.title))
    for number, (attempt, trace) in enumerate(zip(summary.attempts, history.traces, strict=True), start=1):
        if not attempt.steps:
            continue
        first = attempt.first_step or 0
        end = first + attempt.kept
        tip = _tooltip(number, attempt)
        shapes.append(svg.box(x(first), x(end), _ATTEMPTS_TOP, 12, "kept", tip))
        shapes.append(svg.box(x(end), x(first + attempt.steps), _ATTEMPTS_TOP + 13, 5, "lost", tip))
        shapes.append(svg.path(x(first), _ATTEMPTS_TOP, f"V{bottom - 18}", "restart"))
        shapes += [svg.path(x(step), _SAVES_TOP, "v13", "save", f"saved step {step:,}") for step, _ in trace.saves]
    for saved in summary.checkpoints:
        shapes.append(svg.path(x(saved.step), _SAVES_TOP, "v13", "checkpoint", f"checkpoint {saved.number}"))
    for name, top in (("fits", _FITS_TOP + 17), ("attempts", _ATTEMPTS_TOP + 11), ("saves", _SAVES_TOP + 11)):
        shapes.append(svg.text(_LEFT - 8, top, name, "end"))
    label = "Fits, attempts and saves over the loss, the learning rate and the scores, by step"
    return svg.picture(shapes + curves, bottom + 8, label)


def together(members: Sequence[Member], first: int, last: int) -> str:
    """Draw the steps from ``first`` to ``last`` of several runs, on their common axis."""
    axis = Axis(first, max(last, first + 1), _LEFT)
    shown = [member for member in members if member.span[0] <= last and member.span[1] >= first]
    tops = {member: 20 + _LANE_HEIGHT * row for row, member in enumerate(shown)}
    curves, bottom = panels.draw(shown, axis, 4 + _LANE_HEIGHT * len(shown))
    starts = {member.span[0] for member in shown if member.history.summary.branch and axis.shows(member.span[0])}
    shapes = [svg.path(axis.x(step), 20, f"V{bottom - 18}", "restart") for step in sorted(starts)]
    for member in shown:
        if member.trunk in tops and axis.shows(member.span[0]):
            fork = svg.path(axis.x(member.span[0]), tops[member.trunk], f"V{tops[member]}", "fork")
            shapes.append(fork)
    shapes += [svg.group(_lane(member, axis, tops[member]), f"run run{member.index}") for member in shown]
    return svg.picture(shapes + curves, bottom + 8, "Each run's fits and restarts over the curves of all, by step")


def close_ups(members: Sequence[Member], first: int, last: int) -> list[tuple[int, int]]:
    """Choose stretches of steps in which each branch can be read that is too short for the whole axis."""
    branches = [member.span for member in members if member.history.summary.branch]
    spans = {(start, end) for start, end in branches if 0 < end - start < _SHORT * (last - first)}
    windows: list[tuple[int, int]] = []

    def is_readable(start: int, end: int) -> bool:
        return any(low <= start and end <= high and _READABLE * (high - low) <= end - start for low, high in windows)

    for start, end in sorted(spans, key=lambda span: (span[0] - span[1], span)):
        if not is_readable(start, end):
            beside = [span for span in spans if span[0] < end and start < span[1] and span[1] - span[0] <= end - start]
            low = min(span[0] for span in beside)
            high = max(span[1] for span in beside)
            windows.append((max(low - (high - low) // 10, first), high))
    return sorted(set(windows))


def _lane(member: Member, axis: Axis, top: int) -> list[str]:
    """Draw a run as a bar with a piece for each fit, and mark its restarts and its lost steps."""
    summary = member.history.summary

    def x(step: int) -> float:
        return axis.x(step + member.offset)

    start = axis.x(member.span[0])
    name = member.name + (f" (its step 0 is at {member.offset:,})" if member.offset else "")
    if start + svg.PIXELS_A_LETTER * (len(name) + 2) > svg.RIGHT and start > svg.WIDTH / 2:
        label = svg.text(start - 8, top + 11, name, "end", "strong")
    else:
        label = svg.label_within(start, svg.RIGHT, top - 4, name)
    shapes = [
        label,
        svg.text(_LEFT - 32, top + 11, member.letter, "end", "letter"),
        svg.path(_LEFT - 28, top + 7, "h20", "kept-line"),
        svg.box(start, max(x(summary.step), start + 2), top, _BAR_HEIGHT, "bar", member.title),
    ]
    for fit, first, last in _own_fits(member.history):
        left = max(x(first), start)
        right = x(min(last, summary.step))
        if right - left > svg.PIXELS_A_LETTER:
            shapes.append(svg.box(left, right, top, _BAR_HEIGHT, "fit", f"{member.title}, {fit.title}"))
            shapes.append(svg.label_within(left, right, top + 11, fit.name or fit.title, "on-bar"))
    for number, attempt in enumerate(summary.attempts, start=1):
        if attempt.first_step is None:
            continue
        first = attempt.first_step
        tip = _tooltip(number, attempt)
        shapes.append(svg.box(x(first + attempt.kept), x(first + attempt.steps), top + _BAR_HEIGHT + 1, 4, "lost", tip))
        if number > 1 and axis.shows(first + member.offset):
            shapes.append(svg.path(x(first), top + _BAR_HEIGHT - 3, "l4 5l-4 5l-4 -5z", "restarted", tip))
    return shapes


def _own_fits(history: History) -> list[tuple[FitProgress, int, int]]:
    """List the fits that a run has trained by itself, each with its first and last step."""
    summary = history.summary
    return [
        (
            fit,
            fit.first_step,
            history.last_step if fit is summary.fits[-1] and not fit.finished else fit.first_step + fit.steps,
        )
        for fit in summary.fits
        if not fit.inherited
    ]


def by_time(summary: Summary) -> str:
    """Draw the attempts along the wall clock, each divided into its start-up, its kept steps and its lost steps."""
    first = min(attempt.began for attempt in summary.attempts)
    last = max(attempt.began + attempt.allocated_seconds for attempt in summary.attempts)
    x = svg.scale(first, last, _LEFT, svg.RIGHT)
    shapes = [svg.text(_LEFT - 8, 23, "attempts", "end")]
    for number, attempt in enumerate(summary.attempts, start=1):
        at = attempt.began
        allocated = attempt.allocated_seconds
        starting = min(attempt.startup_seconds, allocated) if attempt.steps else allocated
        lost = (allocated - starting) * (attempt.steps - attempt.kept) / max(attempt.steps, 1)
        for kind, seconds in (("starting", starting), ("kept", allocated - starting - lost), ("lost", lost)):
            shapes.append(svg.box(x(at), x(at + seconds), 8, 22, kind, _tooltip(number, attempt)))
            at += seconds
    bottom = 30
    if (most := max(attempt.world_size or 1 for attempt in summary.attempts)) > 1:
        bottom += 14 + _RANKS_HEIGHT
        shapes += _ranks(summary.attempts, x, svg.scale(0, most, bottom, bottom - _RANKS_HEIGHT))
    shapes += [
        svg.text(_LEFT, bottom + 18, f"{moment(first)} UTC", "start"),
        svg.text(svg.RIGHT, bottom + 18, moment(last), "end"),
    ]
    return svg.picture(shapes, bottom + 26, "The attempts and their ranks by the wall clock")


def _ranks(attempts: Sequence[AttemptRecord], x: svg.Scale, y: svg.Scale) -> list[str]:
    """Draw a bar for each attempt, as high as its number of ranks."""
    shapes = [svg.text(_LEFT - 8, y(0) - 4, "ranks", "end"), svg.path(_LEFT, y(0), f"H{svg.RIGHT}", "grid")]
    for number, attempt in enumerate(attempts, start=1):
        size = attempt.world_size or 0
        left = x(attempt.began)
        right = x(attempt.began + attempt.allocated_seconds)
        shapes.append(svg.box(left, right, y(size), y(0) - y(size), "ranks", _tooltip(number, attempt)))
        if size and right - left > svg.PIXELS_A_LETTER * (len(str(size)) + 1):
            shapes.append(svg.text((left + right) / 2, y(0) - 4, str(size), "middle", "strong"))
    return shapes


def _tooltip(number: int, attempt: AttemptRecord) -> str:
    end = f"{attempt.status} ({attempt.reason})" if attempt.reason else attempt.status
    ranks = f" with {attempt.world_size} ranks" if (attempt.world_size or 1) > 1 else ""
    return f"attempt {number} on {attempt.host}{ranks}: {attempt.kept:,} of {attempt.steps:,} steps kept, {end}"
