"""Decide which steps to skip, when to rewind, and where to. Steps are counted from 1, on the run's clock."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from composer_ft.errors import DivergedError
from composer_ft.spikes.outliers import WARM_UP, Recent
from composer_ft.utils.batch_hint import batch_hint

DECISIONS_KEPT = 100
_SKIPS_OF_A_PATTERN = 10
_STEPS_OF_A_PATTERN = 20_000
_LEEWAY_AT_AN_EPOCHS_END = 4
"""That batch is often short, and so noisy."""


@dataclass(frozen=True)
class Settings:
    """The arguments of ``SpikeGuard``, which describes them."""

    threshold: float
    window: int
    patience: int
    rewind_interval: int
    max_rewinds: int

    def __post_init__(self) -> None:
        if isinstance(self.threshold, bool) or not isinstance(self.threshold, int | float) or not self.threshold > 1:
            raise ValueError(f"threshold takes a number above 1, not {self.threshold!r}.")
        for name, least in {"window": WARM_UP, "patience": 1, "rewind_interval": 1, "max_rewinds": 0}.items():
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"{name} takes a whole number of at least {least}, not {value!r}.")


@dataclass
class History:
    """What a rewind does not undo. The field names are part of the storage format."""

    fit: int = -1
    """The index of the fit that the next four fields are about."""
    rewind_points: list[int] = field(default_factory=list)
    """The steps whose checkpoints a rewind can go to, oldest first."""
    passed_over: list[list[int]] = field(default_factory=list)
    """The first and the last step of each stretch that a rewind has given up."""
    rewinds: int = 0
    level: int = 0
    """How many rewinds the last of those stretches has taken."""
    decisions: list[dict[str, Any]] = field(default_factory=list)
    """The last of the whole run, each with its ``action``, ``first_step``, ``last_step`` and ``reason``."""


class SpikePolicy:
    """The state of one guard. All ranks give it the same values, so all decide alike."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.history = History()
        self._recent = Recent()
        self._in_a_row = 0
        """The number of steps that it has skipped, up to the last."""
        self._hooks: list[int] = []
        """The last rewind point, and the number of torch hooks that the script had registered then."""

    @property
    def is_skipping(self) -> bool:
        return self._in_a_row > 0

    def to_json(self) -> str:
        recent = vars(self._recent)
        return json.dumps(
            {"history": asdict(self.history), "recent": recent, "in_a_row": self._in_a_row, "hooks": self._hooks}
        )

    def load_json(self, text: str) -> None:
        saved = json.loads(text)
        self.history = History(**saved["history"])
        self._recent = Recent(**saved["recent"])
        self._in_a_row = saved["in_a_row"]
        self._hooks = saved["hooks"]

    def note_hooks(self, step: int, count: int) -> None:
        self._hooks = [step, count]

    def hooks_at(self, step: int) -> int | None:
        """The count that ``note_hooks`` was last given, if that was for ``step``."""
        return self._hooks[1] if self._hooks[:1] == [step] else None

    def begin_fit(self, index: int, is_resumed: bool) -> None:
        """A new fit may have other data or another folder, so it has statistics and rewinds of its own."""
        if index != self.history.fit or not is_resumed:
            self.history = History(index, decisions=self.history.decisions)
            self._recent = Recent()
            self._in_a_row = 0

    def rewind_no_further_than(self, step: int) -> None:
        """A branch has none of its trunk's checkpoints before that of ``step``."""
        self.history.rewind_points = sorted({max(point, step) for point in self.history.rewind_points})

    def after_rewind(self, history: History, step: int) -> None:
        """Take up the ``history`` from before a rewind, once the checkpoint of ``step`` has replaced all else."""
        # The skips that lie ahead again will be decided again.
        ahead = [made for made in history.decisions if made["action"] == "skip" and made["first_step"] > step]
        self.history = history
        again = [made for made in ahead if not self.passes_over(made["first_step"])]
        history.decisions = [made for made in history.decisions if made not in again]
        history.rewind_points = [point for point in history.rewind_points if point < step] + [step]
        self._in_a_row = 0

    def passes_over(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.history.passed_over)

    def keeps_skipping(self, step: int) -> bool:
        """Whether steps with finite values are skipped so regularly that they may be a rare kind of good data."""
        recent = [made for made in self.history.decisions if made["first_step"] > step - _STEPS_OF_A_PATTERN]
        return sum(made["action"] == "skip" and ", above " in made["reason"] for made in recent) >= _SKIPS_OF_A_PATTERN

    def judge(self, step: int, loss: float, norm: float, ends_an_epoch: bool) -> str | None:
        """Return the reason to skip ``step``, or None to train it."""
        leeway = _LEEWAY_AT_AN_EPOCHS_END if ends_an_epoch else 1
        reason = self._recent.objection(loss, norm, leeway * self._settings.threshold)
        if reason is None:
            self._recent.add(loss, norm, self._settings.window)
            self._in_a_row = 0
        elif self._in_a_row:
            self.history.decisions[-1]["last_step"] = step
            self._in_a_row += 1
        else:
            self._decide("skip", step, step, reason)
            self._in_a_row = 1
        return reason

    def _first_bad_step(self, step: int) -> int:
        """The first of the steps in a row that it has skipped, of which ``step`` is the last."""
        return step - self._in_a_row + 1

    def hint_at_first_bad_step(self, step: int) -> str:
        first = self._first_bad_step(step)
        return batch_hint(first - 1, f" To see the samples of step {first:,}, the first bad one:")

    def is_a_rewind_point(self, step: int) -> bool:
        """Whether ``step``, which has just ended, has to be saved. The fit's first is, and each multiple after it."""
        points = self.history.rewind_points
        if points and (step % self._settings.rewind_interval or step <= points[-1]):
            return False
        points[:] = [*points[-1:], step]
        return True

    def rewind_after(self, step: int) -> int | None:
        """Return the step to go back to if skipping has not been enough, and note the stretch that is given up.

        Raises:
            DivergedError: No rewind is left.
        """
        if not self._in_a_row:
            return None
        history = self.history
        first_bad = self._first_bad_step(step)
        patience = self._settings.patience
        # Trouble right after the last stretch shows that it was too short, so each try doubles the reach.
        is_the_same = bool(history.passed_over) and first_bad <= history.passed_over[-1][1] + patience
        level = history.level if is_the_same else 0
        reach = patience * 2**level
        if self._in_a_row < reach:
            return None
        trouble = f"{self._in_a_row} steps in a row were bad"
        if history.rewinds >= self._settings.max_rewinds or not history.rewind_points:
            raise DivergedError(
                f"SpikeGuard gives up at step {step:,}, after {history.rewinds} rewinds: {trouble}. In step "
                f"{first_bad:,}, {history.decisions[-1]['reason']}.\nLower the learning rate or mend the data. If such "
                "values are normal here, raise the guard's threshold. Name the change in allow_changes."
                + self.hint_at_first_bad_step(step)
            )
        first = (history.passed_over[-1][0] if is_the_same else first_bad) - reach
        points = history.rewind_points
        target = max((point for point in points if point < first), default=points[0])
        first = max(first, target + 1)
        history.passed_over = [*history.passed_over, [first, step]]
        history.rewind_points = [point for point in points if point <= target]
        history.rewinds += 1
        history.level = level + 1
        self._decide("rewind", first, step, f"{trouble}, so it went back to step {target:,}")
        return target

    def _decide(self, action: str, first: int, last: int, reason: str) -> None:
        decisions = self.history.decisions
        decisions.append({"action": action, "first_step": first, "last_step": last, "reason": reason})
        del decisions[:-DECISIONS_KEPT]
