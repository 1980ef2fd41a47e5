"""Make the optimizer forget its moments."""

from collections.abc import Sequence
from typing import Any

from composer.core import Algorithm, Event, State, Time
from composer.loggers import Logger
from composer.utils import ensure_tuple
from torch.optim import Adagrad, Optimizer

from composer_ft.algorithms.moments import has_come, moment
from composer_ft.callbacks.fit_tracker import keeper_among
from composer_ft.checkpoint.optimizer import parameters_of


class ResetOptimizer(Algorithm):
    """Clears the optimizer's state, such as Adam's moments and step counts. Its settings and rate stay.

    Example:
        >>> ResetOptimizer()                       # before each fit's first step
        >>> over_run(ResetOptimizer(at="0.5dur"))

    Args:
        at: One or more times, before whose step to clear it. By default, the start of each fit.
    """

    def __init__(self, at: int | str | Time | Sequence[int | str | Time] | None = None) -> None:
        times: tuple[Any, ...] = ensure_tuple(at)
        self.at = [moment(each, "at") for each in times]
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
            self._passed = sum(has_come(each, state) for each in self.at)
            is_due = self._passed > before
        elif (keeper := keeper_among(state.callbacks)) is None:
            raise ValueError("ResetOptimizer() needs a ledger. Use composer_ft.Trainer, add a FitTracker, or give at=.")
        else:
            assert keeper.progress is not None
            is_due = int(keeper.progress.timestamp.batch) == keeper.record.start.batch
        for optimizer in state.optimizers if is_due else ():
            _clear(optimizer)


def _clear(optimizer: Optimizer) -> None:
    optimizer.state.clear()
    if isinstance(optimizer, Adagrad):  # It alone makes its state in its constructor.
        first = optimizer.defaults["initial_accumulator_value"]
        optimizer.state.update(Adagrad(parameters_of(optimizer), initial_accumulator_value=first).state)
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer):
            _clear(inner)
