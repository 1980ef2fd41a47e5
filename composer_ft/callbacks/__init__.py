"""Callbacks that work with Composer's own trainer too."""

from composer_ft.callbacks.fit_tracker import FitTracker

__all__ = ["FitTracker"]
