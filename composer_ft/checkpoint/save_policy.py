"""Whether a save is pending, and why.

To add a reason to save, name it in ``SaveReason``. Where it arises, call ``SavePolicy.request`` if all ranks see it at
the same step, and otherwise ``SavePolicy.propose``. The session then saves at the next safe point.
"""

import enum
from collections.abc import Callable

from composer_ft.checkpoint.save_timer import SaveTimer
from composer_ft.ledger.records import FitRecord
from composer_ft.ledger.time import Span
from composer_ft.utils.logging import log_info

_MANY_CHECKPOINTS = 1000


class SaveReason(enum.Enum):
    """Why a checkpoint is to be saved."""

    INTERVAL = "the save interval has passed"
    USER = "the script has asked for it"
    VOTE = "the ranks have voted for it"
    STOP = "the run is stopping"
    SCORE = "the weights may be among the best"
    CONFIG_CHANGE = "an accepted change has to survive a kill"
    IMPORT = "the newest checkpoint is one of Composer's own"
    MILESTONE = "keep_every asks for this step"
    REWIND_POINT = "SpikeGuard may go back to this step"
    REWIND = "SpikeGuard has gone back"
    BAD_LOSS = "the loss is not finite, so the weights have to be checked"
    RETRY = "the state changed while the last save was copying it"
    MEASURE = "the state is so large that a stop may not fit the notice"


REPLACEABLE = frozenset({SaveReason.INTERVAL, SaveReason.VOTE, SaveReason.RETRY, SaveReason.MEASURE})
"""A save for only these reasons is given up for that of a stop."""


class SavePolicy:
    """Collects the reasons to save until the next safe point.

    Args:
        by_wall_clock: Whether the save interval is a wall time, and not one that the training loop counts.
        seconds: That time, or None for the one that wastes the least.
        counted: The interval that the training loop counts, if that is a plain time.
    """

    def __init__(self, by_wall_clock: bool = False, seconds: float | None = None, counted: Span | None = None) -> None:
        self.timer = SaveTimer(seconds)
        """It measures what saves cost under any interval."""
        self._by_wall_clock = by_wall_clock
        self._seconds = seconds
        self._counted = counted
        self._is_interval_due = False
        self._milestone: int | None = None
        self._pending: set[SaveReason] = set()
        self._proposed: set[SaveReason] = set()

    @property
    def has_proposal(self) -> bool:
        """Whether this rank wants a save that the others may not know of."""
        return bool(self._proposed)

    @property
    def saves_known_steps(self) -> bool:
        """Whether the script can tell which steps the interval saves, and so may count on their checkpoints."""
        return not self._by_wall_clock

    def request(self, reason: SaveReason) -> None:
        """Have the next safe point saved. All ranks call this together."""
        self._pending.add(reason)

    def propose(self, reason: SaveReason) -> None:
        """Ask for a save in the ranks' next vote. One rank alone may call this."""
        self._proposed.add(reason)

    def begin_fit(self) -> None:
        self._milestone = None  # After a rewind, it comes again.
        self.timer.begin_fit()

    def on_step(self, rank: int) -> None:
        """Time a step. Only rank 0's clock counts, as the ranks' clocks differ."""
        if self.timer.is_due_after_step() and self._by_wall_clock and rank == 0:
            self.propose(SaveReason.INTERVAL)

    def on_interval(self, is_due: bool, has_room: Callable[[], bool]) -> None:
        """Follow the interval that the loop counts. Its save is put off while a slow one runs, and holds up no step."""
        self._is_interval_due |= is_due
        if self._is_interval_due and has_room():
            self.propose(SaveReason.INTERVAL)

    def on_milestone(self, reached: int | None) -> None:
        """Save the very steps that ``keep_every`` names, so that what is kept does not depend on when saves come."""
        if reached not in (None, self._milestone):
            self._milestone = reached
            self.request(SaveReason.MILESTONE)

    def note_if_many(self, record: FitRecord) -> None:
        """Tell a run that keeps all its checkpoints if the fit may save a great many."""
        if (count := self._how_many(record)) is not None:
            log_info(
                f"All checkpoints are kept, and this save_interval can make {count}. To bound them, set "
                'save_num_checkpoints_to_keep, and keep_every="1000ba" for some that stay.'
            )

    def should_save(self) -> bool:
        """Whether a save is pending. The answer is the same on all ranks."""
        return bool(self._pending)

    def take_reasons(self) -> list[SaveReason]:
        """Give the reasons for the save that is beginning, and forget them."""
        reasons = [reason for reason in SaveReason if reason in self._pending | self._proposed]
        self._pending = set()
        self._proposed = set()
        self._is_interval_due = False
        return reasons

    def on_saved(self, is_torn: bool) -> None:
        """Note the outcome of a save that has ended without an error."""
        if is_torn:
            self.request(SaveReason.RETRY)

    def _how_many(self, record: FitRecord) -> str | None:
        if self._by_wall_clock:
            return "thousands a day" if self._seconds is None else f"{86400 / self._seconds:,.0f} a day"
        if (interval := self._counted) is None:
            return None
        left = record.now.until(record.stop_at)
        batches = record.now.batches_until(record.stop_at, record.epoch_length)
        amount = left.value if left.unit == interval.unit else batches if interval.unit == "ba" else None
        count = (amount or 0) // interval.value
        return f"{count:,} in this fit" if count >= _MANY_CHECKPOINTS else None
