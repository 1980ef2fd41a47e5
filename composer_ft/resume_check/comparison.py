"""Compare a redone step with its first pass, in the parts that must be equal.

A part that need not be equal is still compared. Once it differs, all later steps may differ rightly, since a hook can
act on any value, and so the check ends.
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from composer_ft.ledger.config_diff import BITWISE, Change, Config, compare

CONDITIONS = "conditions"
"""The key of a configuration under which the check notes what else can make results differ bitwise."""
ROUNDING = "loss rounding"
"""The label of how far nondeterministic kernels can move a loss, relative to its size."""


class Step(NamedTuple):
    """A step's fingerprint, as the texts of its line in the record."""

    batch: str
    labels: str
    torch_rng: str
    numpy_rng: str
    python_rng: str
    learning_rates: str
    """Those of all groups, separated by commas."""
    loss: str


class Part(enum.IntFlag):
    """The parts of a step's fingerprint, in the order in which a step comes to them."""

    RNG = enum.auto()
    LABELS = enum.auto()
    BATCH = enum.auto()
    LR = enum.auto()
    LOSS = enum.auto()


NOTHING = Part(0)
EVERYTHING = ~NOTHING
_DATA = Part.RNG | Part.LABELS | Part.BATCH
_STILL_EQUAL_BY_KEY = {
    "name": EVERYTHING,
    **dict.fromkeys(("lr", "scheduler", "optimizer", "duration", "total_duration"), _DATA),
    **dict.fromkeys(("model", "trainable", "early_stop"), _DATA | Part.LR),
    **dict.fromkeys(("seed", "world_size"), Part.LR),
}
_STILL_EQUAL_BY_LABEL = {
    **dict.fromkeys(("precision", "kernels", ROUNDING, "foreach", "fused", "capturable"), _DATA | Part.LR),
    **dict.fromkeys(("threads", "processors", "device"), Part.LABELS | Part.LR),
    **dict.fromkeys(("workers", "torch", "numpy"), Part.LR),
    "microbatch size": Part.LABELS | Part.BATCH | Part.LR,
    "evaluators": Part.LABELS | Part.BATCH,
}


@dataclass(frozen=True)
class Difference:
    """The first part in which a redone step differed from its first pass."""

    part: Part
    step: int
    """On the run's clock, from 0."""
    before: Step
    now: Step


class Outcome(enum.IntEnum):
    """The result of comparing one step. All ranks act on the highest."""

    NOT_RECORDED = 0
    EQUAL = 1
    NOT_COMPARABLE = 2
    EQUAL_FOR_THE_LAST_TIME = 3
    """Equal in what must be, but not in the rest, so later steps cannot be compared."""
    DIFFERENT = 4


def parts_that_must_be_equal(recorded: Config, now: Config) -> Part:
    """The parts that must be equal, given the configurations under which a step was recorded and is redone."""
    parts = EVERYTHING
    for change in compare(recorded, now):
        parts &= _still_equal(change)
    if now.get(BITWISE, {}).get("microbatch size") == "auto":
        parts &= _STILL_EQUAL_BY_LABEL["microbatch size"]
    return parts


def has_other_ranks(recorded: Config, now: Config) -> bool:
    return recorded.get("world_size") != now.get("world_size")


def _still_equal(change: Change) -> Part:
    if change.key in (BITWISE, CONDITIONS):
        return _STILL_EQUAL_BY_LABEL.get(change.label.partition(" (group")[0], NOTHING)
    return _STILL_EQUAL_BY_KEY.get(change.key, NOTHING)


class Comparison:
    """Compares the redone steps of one rank, and keeps the first difference."""

    def __init__(self) -> None:
        self.difference: Difference | None = None
        self._python_rng: Difference | None = None
        """A difference in Python's RNG state. It counts only with an effect, as network libraries draw to retry."""

    def add(self, step: int, before: Step, now: Step, must_be_equal: Part, rounding: float) -> Outcome:
        """Compare one step. The loss may be off by the share ``rounding``."""
        if before == now:
            return Outcome.EQUAL
        differing = _differing(before, now)
        if before.python_rng != now.python_rng and self._python_rng is None:
            self._python_rng = Difference(Part.RNG, step, before, now)
        if Part.RNG not in must_be_equal and (Part.RNG in differing or self._python_rng is not None):
            must_be_equal &= Part.LR
        if Part.LOSS in differing and _is_within(rounding, before.loss, now.loss):
            must_be_equal &= ~Part.LOSS
        if found := differing & must_be_equal:
            self.difference = Difference(min(found), step, before, now)
            if self._python_rng is not None and Part.RNG in must_be_equal and found != Part.LR:
                self.difference = self._python_rng
            return Outcome.DIFFERENT
        if not differing or (differing == Part.LR and must_be_equal):
            return Outcome.EQUAL
        return Outcome.EQUAL_FOR_THE_LAST_TIME if must_be_equal else Outcome.NOT_COMPARABLE


def _differing(before: Step, now: Step) -> Part:
    parts = NOTHING
    if (before.torch_rng, before.numpy_rng) != (now.torch_rng, now.numpy_rng):
        parts |= Part.RNG
    if before.learning_rates != now.learning_rates:
        parts |= Part.LR
    # With an equal loss, what differs in the batch is something that the model does not read, such as a timestamp.
    if before.loss != now.loss:
        parts |= Part.LOSS
        parts |= Part.LABELS if before.labels != now.labels else NOTHING
        parts |= Part.BATCH if before.batch != now.batch else NOTHING
    return parts


def _is_within(rounding: float, one: str, other: str) -> bool:
    return bool(rounding) and math.isclose(float(one), float(other), rel_tol=rounding, abs_tol=rounding / 10)
