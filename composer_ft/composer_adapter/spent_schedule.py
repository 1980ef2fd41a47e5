"""Warn a branch that trains on at a learning rate of 0."""

from composer.core import State

from composer_ft.composer_adapter.learning_rates import learning_rate_of
from composer_ft.utils.logging import warn

_STEPS = 3
"""A warm-up or a decay has fewer in a row at that rate."""


class SpentSchedule:
    """Watches the rates of one fit, as a scheduler of any kind may end at any step."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._steps_at_zero = 0

    def after_step(self, state: State) -> None:
        is_zero = all(learning_rate_of(group) == 0 for group in state.optimizers[0].param_groups)
        self._steps_at_zero = self._steps_at_zero + 1 if is_zero else 0
        if self._steps_at_zero == _STEPS:
            warn(
                f"The branch trains {self._title} at a learning rate of 0. A schedule may have run down, as it counts "
                "the trunk's steps too. For a new curve, give the stage a scheduler, or pass schedulers=over_fit(...) "
                "to fit()."
            )
