"""Choose where to kill, from the moments of the straight run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from composer_ft.drill.journal import RETURNED, Moment

How = Literal["kill", "in a save", "stop"]
_MOST_FITS = 8


@dataclass(frozen=True)
class Strike:
    title: str
    how: How
    due: frozenset[Moment]
    """Its own moment and all later ones, as a stop may have taken the run past it."""


def strikes_for(moments: Sequence[Moment]) -> list[Strike]:
    """One run takes them all in turn, so each resume but the first is the resume of a resume."""
    steps = {each.fit: each.step for each in moments if each.step}
    chosen: list[tuple[int, str, How]] = []

    def first(title: str, how: How, matches: Callable[[Moment], bool]) -> None:
        if (index := next((index for index, each in enumerate(moments) if matches(each)), None)) is not None:
            chosen.append((index, title, how))

    def step_end(fit: int, step: int) -> Callable[[Moment], bool]:
        return lambda each: (each.fit, each.step, each.event) == (fit, step, "batch_end")

    fits = list(steps)
    for fit in dict.fromkeys(fits[: _MOST_FITS - 1] + fits[-1:]):
        first("a kill in mid-epoch", "kill", step_end(fit, min(2 if fit == fits[0] else 3, steps[fit])))
    longest = max(fits, key=steps.__getitem__)
    first("a kill within a save", "in a save", step_end(longest, min(3, steps[longest])))
    first("a kill within an evaluation", "kill", lambda each: each.event == "eval_batch_end")
    first("a kill after an epoch's last batch", "kill", lambda each: each.event == "epoch_end")
    first("a kill at the next epoch's start", "kill", lambda each: each.event == "epoch_start" and each.step > 0)
    first("SIGTERM", "stop", step_end(longest, steps[longest] - 1))
    first("a kill before a fit's end is saved", "kill", lambda each: each.event == "fit_end")
    first("a kill between two fits", "kill", lambda each: each.event == RETURNED and each.fit < fits[-1])
    first("a kill after the last fit", "kill", lambda each: each == moments[-1])
    chosen.sort(key=lambda each: each[0])
    return [Strike(title, how, frozenset(moments[index:])) for index, title, how in chosen]
