"""Patch every trainer of a drill's process, for as long as that process lives."""

from collections.abc import Callable
from typing import Any

from composer_ft.composer_adapter.internals.hooked_trainer import HookedTrainer
from composer_ft.composer_adapter.internals.trainer import ComposerTrainer


def around_fits(run: Callable[[Any, Callable[[], None]], None]) -> None:
    """Call ``run(trainer, train)`` once ``fit()`` has processed its arguments, also in a fit that is replayed."""
    loop = HookedTrainer._train_loop
    HookedTrainer._train_loop = lambda self: run(self, lambda: loop(self))  # type: ignore[method-assign]


def limit_evaluations(batches: int) -> None:
    """End each evaluation after at most that many ``batches``."""
    loop = ComposerTrainer._eval_loop

    def short(self: Any, evaluator: Any, metrics: Any, subset_num_batches: int | None = None) -> None:
        own = batches if subset_num_batches is None or subset_num_batches < 0 else subset_num_batches
        loop(self, evaluator, metrics, min(own, batches))

    ComposerTrainer._eval_loop = short  # type: ignore[method-assign]
