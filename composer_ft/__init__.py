"""Exact resume for MosaicML Composer: run the same command again, get the same model.

Names that need Composer are imported on first use, because importing Composer takes seconds.
"""

import importlib
from typing import TYPE_CHECKING, Any

from composer_ft.errors import (
    CheckpointError,
    DivergedError,
    Preempted,
    ResumeError,
    ResumeWarning,
    SetupChangedError,
    StaleWeightsError,
)

if TYPE_CHECKING:
    from composer_ft import algorithms, callbacks, data, schedulers, testing
    from composer_ft.callbacks import FitTracker
    from composer_ft.trainer import Trainer

__all__ = [
    "CheckpointError",
    "DivergedError",
    "FitTracker",
    "Preempted",
    "ResumeError",
    "ResumeWarning",
    "SetupChangedError",
    "StaleWeightsError",
    "Trainer",
    "algorithms",
    "callbacks",
    "data",
    "schedulers",
    "testing",
]

_MODULE_OF_CLASS = {"Trainer": "trainer", "FitTracker": "callbacks"}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF_CLASS:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF_CLASS[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
