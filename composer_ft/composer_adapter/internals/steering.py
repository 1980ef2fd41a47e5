"""Where a drill steps into every trainer of its process."""

from collections.abc import Callable
from typing import Any

import composer

from composer_ft._composer.seams import SeamedTrainer


def around_fits(run: Callable[[Any, Callable[[], None]], None]) -> None:
    """Call ``run(trainer, train)`` once ``fit()`` has processed its arguments, also in a fit that is replayed."""
    loop = SeamedTrainer._train_loop
    SeamedTrainer._train_loop = lambda self: run(self, lambda: loop(self))  # type: ignore[method-assign]


def limit_evaluations(batches: int) -> None:
    loop = composer.Trainer._eval_loop

    def short(self: Any, evaluator: Any, metrics: Any, subset_num_batches: int | None = None) -> None:
        own = batches if subset_num_batches is None or subset_num_batches < 0 else subset_num_batches
        loop(self, evaluator, metrics, min(own, batches))

    composer.Trainer._eval_loop = short  # type: ignore[method-assign]
