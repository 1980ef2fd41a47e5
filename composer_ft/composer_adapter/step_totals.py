"""Add up a step's loss, samples, tokens and time before the optimizer's update, where Composer does so after it.

From its update to its end, a step then needs no other rank. So it can be finished, and saved, whichever rank dies.
"""

import datetime
import math
import time
from typing import Any, NamedTuple

import numpy as np
from composer.core import State

from composer_ft.composer_adapter.internals.steps import Losses, Totals
from composer_ft.session import NullSession, Session
from composer_ft.torch_utils.exchange import Exchange


class _Part(NamedTuple):
    """One rank's."""

    losses: Losses
    samples: float
    tokens: int
    seconds: float
    for_survivors: Any


class StepTotals:
    """Those of one fit. ``has_whole_losses`` says that each rank's losses are the global batch's already."""

    def __init__(self, state: State, session: Session | NullSession, has_whole_losses: bool) -> None:
        self._state = state
        self._session = session
        self._has_whole_losses = has_whole_losses
        self._exchange = Exchange(session.coordinator)
        self._own: tuple[float, int] = (0, 0)
        self._totals: Totals | None = None
        self._seconds = 0.0
        self._timed_until = time.monotonic()

    def see_batch(self, samples: float, tokens: int) -> None:
        """Note this rank's part of the step that begins."""
        self._own = samples, tokens

    def count_time(self, is_training: bool) -> None:
        """Call it before and after what is no part of any step, such as an evaluation."""
        now = time.monotonic()
        self._seconds += (now - self._timed_until) * is_training
        self._timed_until = now

    def before_update(self, losses: Losses) -> dict[str, float]:
        """Return the step's losses. It is the step's last collective."""
        for metric in (self._state.train_metrics or {}).values():
            metric.compute()  # It gathers from all ranks, and keeps the result for Composer's own call.
        self.count_time(is_training=True)
        parts = self._exchange(_Part(losses, *self._own, self._seconds, self._session.message_to_all()))
        self._session.begin_update([part.for_survivors for part in parts])
        samples = round(math.fsum(part.samples for part in parts))
        self._totals = samples, sum(part.tokens for part in parts), datetime.timedelta(seconds=parts[0].seconds)
        if self._has_whole_losses:
            return {name: float(loss) for name, loss in parts[0].losses.items()}
        names = dict.fromkeys(name for part in parts for name in part.losses)
        sums = {name: sum(np.float32(float(part.losses.get(name, 0))) for part in parts) for name in names}
        return {name: float(total) / len(parts) for name, total in sums.items()}

    def take(self) -> Totals:
        """The samples, the tokens and the time of the step, the same on all ranks."""
        assert self._totals is not None
        self._seconds = 0.0
        return self._totals
