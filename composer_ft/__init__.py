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
from composer_ft.utils.importing import without_collections as _without_collections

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
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _without_collections():
        module = importlib.import_module(f"{__name__}.{_MODULE_OF_CLASS.get(name, name)}")
    return getattr(module, name) if name in _MODULE_OF_CLASS else module
