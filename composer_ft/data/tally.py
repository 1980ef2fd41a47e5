"""Count what each source of a run's mixtures has given, so that the next one continues there.

A tally is a dictionary of numbers. Its keys are part of the storage format.
"""

from typing import NamedTuple

Tally = dict[str, int]
_NONE = -1


class PlainUse(NamedTuple):
    """What a fit has read of a source with a ``ResumableLoader`` of its own, outside any mixture."""

    key: str
    length: int
    began_within_an_epoch: bool
    epoch: int
    """The trainer's at the fit's end. It decides the order of the open pass."""
    samples_in_epoch: int


def key_of(name: str, length: int, seed: int) -> str:
    """Another length or seed is another order, in which the old count means nothing."""
    return f"{name}/{length}/{seed}"


def add(tally: Tally, use: PlainUse) -> None:
    """Have a later mixture read the rest of the pass that ``use`` has left open, in that pass's order.

    Whole epochs are not counted, so that it does not matter where a branch has cut the fit in two.
    """
    passes, into_a_pass = divmod(tally.get(use.key, 0), use.length)
    passes += bool(into_a_pass and not use.began_within_an_epoch)
    samples = use.samples_in_epoch % use.length
    tally[use.key] = passes * use.length + samples
    tally[f"{use.key}/pass"] = passes if samples else _NONE
    tally[f"{use.key}/epoch"] = use.epoch


def plain_pass(tally: Tally, key: str) -> tuple[int, int] | None:
    """The last pass over a source that began outside a mixture, and the epoch whose order it has."""
    number = tally.get(f"{key}/pass", _NONE)
    return None if number == _NONE else (number, tally[f"{key}/epoch"])
