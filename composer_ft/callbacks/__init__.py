"""Callbacks that work with Composer's own trainer too."""

from composer_ft.callbacks.fit_tracker import FitTracker
from composer_ft.callbacks.preemption import Preemption

__all__ = ["FitTracker", "Preemption"]
