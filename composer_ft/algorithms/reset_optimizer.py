"""Make the optimizer forget its moments."""

from collections.abc import Sequence
from typing import Any

from composer.core import Algorithm, Event, State, Time
from composer.loggers import Logger
from composer.utils import ensure_tuple
from torch.optim import Adagrad, Optimizer

from composer_ft.algorithms.moments import has_come, moment
from composer_ft.checkpoint.state.parameters import optimizers_within, parameters_of
from composer_ft.composer_adapter.ledger_tracker import tracker_among


class ResetOptimizer(Algorithm):
    """Clears the optimizer's state, such as Adam's moments and step counts. Its settings and learning rate stay.

    Args:
        at: One or more Composer times, or numbers of batches. The state is cleared before the step at each. By default
            it is cleared before each fit's first step, which needs ``composer_ft.Trainer`` or a ``FitTracker``.

    Example:
        >>> ResetOptimizer()
        >>> over_run(ResetOptimizer(at="0.5dur"))
    """

    def __init__(self, at: int | str | Time | Sequence[int | str | Time] | None = None) -> None:
        times: tuple[Any, ...] = ensure_tuple(at)
        self.at = [moment(time, "at") for time in times]
        self._passed = 0

    def state_dict(self) -> dict[str, Any]:
        return {"passed": self._passed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passed = state["passed"]

    def match(self, event: Event, state: State) -> bool:
        return event is Event.BATCH_START

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if self.at:
            # A fit's clock begins again with each fit.
            before = self._passed if int(state.timestamp.batch) else 0
            self._passed = sum(has_come(time, state) for time in self.at)
            is_due = self._passed > before
        elif (tracker := tracker_among(state.callbacks)) is None:
            raise ValueError("ResetOptimizer() needs a ledger. Use composer_ft.Trainer, add a FitTracker, or give at=.")
        else:
            is_due = int(tracker.progress.timestamp.batch) == tracker.record.start.batch
        if is_due:
            for optimizer in optimizers_within(state.optimizers[0]).values():
                _clear(optimizer)


def _clear(optimizer: Optimizer) -> None:
    optimizer.state.clear()
    if isinstance(optimizer, Adagrad):  # It alone makes its state in its constructor.
        first = optimizer.defaults["initial_accumulator_value"]
        optimizer.state.update(Adagrad(parameters_of(optimizer), initial_accumulator_value=first).state)
