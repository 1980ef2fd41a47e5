"""The report's tables of scores. The best is marked only where it is known which way a metric improves."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

from composer_ft.attempts.family import Member
from composer_ft.attempts.history import History
from composer_ft.attempts.text import Table

_MOST_STEPS = 20
_WORDS_OF_A_MODE = {
    "min": {"loss", "crossentropy", "perplexity", "error", "mse", "mae", "rmse", "nll", "wer"},
    "max": {"accuracy", "acc", "f1", "auroc", "auc", "precision", "recall", "bleu", "rouge", "exactmatch", "matthews"},
}
_NEGATIONS = {"neg", "negative", "minus", "inverse"}
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*")
_ARROWS = {"min": " ↓", "max": " ↑", None: ""}


def mode_of(name: str, histories: Sequence[History]) -> str | None:
    """Return ``min`` or ``max`` for a score: by the runs' ``best_mode``, or else by the words in the metric's name."""
    modes = {history.best_modes[name] for history in histories if name in history.best_modes}
    words = [word.lower() for word in _WORD.findall(name.rpartition("/")[2])]
    terms = {*words, *map("".join, itertools.pairwise(words))}
    if not modes and terms.isdisjoint(_NEGATIONS):
        modes = {mode for mode, known in _WORDS_OF_A_MODE.items() if terms & known}
    return modes.pop() if len(modes) == 1 else None


def last_scores(members: Sequence[Member]) -> Table:
    """Tabulate each run's last value of each score. One from before the run's last step comes with its own step."""
    histories = [member.history for member in members]
    modes = {name: mode_of(name, histories) for name in score_names(histories)}
    # What a branch has from its first checkpoint is the trunk's score.
    lasts = [
        {name: points[-1] for name, points in history.scores.items() if _is_own(points[-1][0], history)}
        for history in histories
    ]
    values = [{name: value for name, (_, value) in last.items()} for last in lasts]
    rows = []
    for member, last, cells in zip(members, lasts, _cells(values, modes), strict=True):
        step = member.history.summary.step
        notes = [f"\nat step {last[name][0]:,}" if name in last and last[name][0] != step else "" for name in modes]
        rows.append((member.title, f"{step:,}", *(cell + note for cell, note in zip(cells, notes, strict=True))))
    return Table("Last scores", ("run", "step", *_headings(modes)), rows if modes else [], _best(values, modes))


def scores_by_step(history: History) -> Table:
    """Tabulate one run's last evaluations, and the best one by each score."""
    modes = {name: mode_of(name, [history]) for name in history.scores}
    by_step: dict[int, dict[str, float]] = {}
    for name, points in history.scores.items():
        for step, value in points:
            by_step.setdefault(step, {})[name] = value
    steps = sorted(by_step)
    latest_best = {column: steps[row] for row, column in _best([by_step[step] for step in steps], modes)}
    shown = sorted({*steps[-_MOST_STEPS:], *latest_best.values()})
    values = [by_step[step] for step in shown]
    rows = [
        (f"{step:,}", str(history.checkpoints.get(step, "")), *cells)
        for step, cells in zip(shown, _cells(values, modes), strict=True)
    ]
    title = "Scores" if shown == steps else f"Scores (the best, and the last {_MOST_STEPS} of {len(steps):,})"
    return Table(title, ("step", "checkpoint", *_headings(modes)), rows, _best(values, modes))


def score_names(histories: Sequence[History]) -> list[str]:
    return sorted({name for history in histories for name in history.scores})


def _is_own(step: int, history: History) -> bool:
    return step > history.summary.first_step or history.summary.branch is None


def _headings(modes: Mapping[str, str | None]) -> list[str]:
    return [name + _ARROWS[mode] for name, mode in modes.items()]


def _cells(rows: Sequence[Mapping[str, float]], modes: Mapping[str, str | None]) -> list[list[str]]:
    """Write the values of each score with as many digits as tell them apart, from 4 to 8."""
    digits = {}
    for name in modes:
        values = {row[name] for row in rows if name in row and math.isfinite(row[name])}
        digits[name] = next((n for n in range(4, 8) if len({f"{value:.{n}g}" for value in values}) == len(values)), 8)
    return [[f"{row[name]:#.{digits[name]}g}".rstrip(".") if name in row else "" for name in modes] for row in rows]


def _best(rows: Sequence[Mapping[str, float]], modes: Mapping[str, str | None]) -> list[tuple[int, int]]:
    """Find the cells of the best values, in a table that has two columns before the scores. A tie of all has none."""
    cells = []
    for column, (name, mode) in enumerate(modes.items(), start=2):
        values = {index: row[name] for index, row in enumerate(rows) if name in row}
        finite = list(filter(math.isfinite, values.values()))
        if mode is not None and finite and len(set(values.values())) > 1:
            best = min(finite) if mode == "min" else max(finite)
            cells += [(index, column) for index, value in values.items() if value == best]
    return cells
