"""Algorithms for training in stages. ``schedulers.over_fit`` and ``over_run`` put any algorithm on a clock."""

from composer_ft.algorithms.freeze import Freeze
from composer_ft.algorithms.reset_optimizer import ResetOptimizer
from composer_ft.algorithms.skip_batches import SkipBatches
from composer_ft.algorithms.spike_guard import SpikeGuard

__all__ = ["Freeze", "ResetOptimizer", "SkipBatches", "SpikeGuard"]
