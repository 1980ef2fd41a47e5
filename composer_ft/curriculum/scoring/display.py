"""Show scores to a person or to a program."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from composer_ft.attempts.scores import Score
from composer_ft.attempts.text import printable


def as_json(score: Score) -> dict[str, Any]:
    """JSON has no NaN and no infinity, so those are null."""
    values = {name: value if math.isfinite(value) else None for name, value in score.values.items()}
    place = {"checkpoint": score.checkpoint, "step": score.step, "stage": score.stage}
    return {**place, "kept": score.is_kept, "scores": values}


def as_line(score: Score) -> str:
    values = ", ".join(f"{name} {_number(value)}" for name, value in score.values.items())
    return printable(f"Checkpoint {score.checkpoint} at step {score.step:,}: {values}")


def as_table(scores: Sequence[Score], rises: Mapping[str, bool | None]) -> str:
    """A row for each checkpoint. Of several, a star marks the best kept one in each column whose direction is known."""
    keys = list(dict.fromkeys(key for score in scores for key in score.values))
    sets = list(dict.fromkeys(key.rpartition("/")[0] for key in keys))
    keys.sort(key=lambda key: sets.index(key.rpartition("/")[0]))
    best = {key: _best(scores, key, rises.get(key)) for key in keys} if len(scores) > 1 else {}

    def cell(score: Score, key: str) -> str:
        value = score.values.get(key)
        return "" if value is None else _number(value) + " *" * (score.is_kept and value == best.get(key))

    rows = [
        ["", "", "", *(key.rpartition("/")[0] for key in keys)],
        ["checkpoint", "step", "stage", *(key.rpartition("/")[2] for key in keys)],
    ]
    for score in scores:
        number = f"{score.checkpoint}{'' if score.is_kept else ' (pruned)'}"
        rows.append([number, f"{score.step:,}", score.stage or "", *(cell(score, key) for key in keys)])
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, *["* the best of its column"] * any(value is not None for value in best.values())])


def _best(scores: Sequence[Score], key: str, rises: bool | None) -> float | None:
    values = [score.values[key] for score in scores if score.is_kept and math.isfinite(score.values.get(key, math.nan))]
    return None if rises is None else (max if rises else min)(values, default=None)


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e7 else f"{value:.3e}"
