"""Note in a start's record what each moment of a fit went into."""

import math

from composer.core import State

from composer_ft.checkpoint.attempts import Attempt
from composer_ft.ledger import FitRecord


class Timesheet:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._offset = 0
        """From the trainer's clock to the run's."""
        self._rate = 0.0
        self._is_starting = True

    def begin_fit(self, title: str, record: FitRecord, batch: int) -> None:
        self._offset = record.run_start.batch - record.start.batch
        self._attempt.begin_fit(title, batch, batch + self._offset, record.setup)

    def begin_step(self, state: State) -> None:
        if self._is_starting:  # Finding the place in the data is part of it.
            self._is_starting = False
            self._attempt.account("startup_seconds")
        if self._attempt.trace.wants_rate:
            self._rate = float(state.optimizers[0].param_groups[0]["lr"])

    def end_step(self, state: State) -> None:
        batch = int(state.timestamp.batch)
        loss = state.total_loss_dict.get("loss/train/total", math.nan)
        self._attempt.trace.add_step(batch + self._offset, loss, self._rate)
        self._attempt.count_step(batch)

    def evaluated(self) -> None:
        self._attempt.account("eval_seconds")

    def paused_for_a_save(self) -> None:
        self._attempt.account("save_seconds")

    def saved(self, batch: int, seconds: float, waited: float, cost: float | None) -> None:
        self._attempt.trace.add_save(batch + self._offset)
        self._attempt.count_save(batch, seconds, waited, cost)
