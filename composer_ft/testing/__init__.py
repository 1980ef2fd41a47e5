"""Kill a training job for real, restart it, and check that it ends as if nothing had happened.

``drill`` checks an unchanged job in one call. ``KillTest`` lets you choose the kill points.
"""

import importlib
from typing import TYPE_CHECKING, Any

# Imported on first use, so that the command line can refuse a mistake without waiting for Composer.
if TYPE_CHECKING:
    from composer_ft.testing.drilling.run import drill
    from composer_ft.testing.kill_test import KillTest, Outcome
    from composer_ft.testing.probe import Kill

__all__ = ["Kill", "KillTest", "Outcome", "drill"]

_MODULES = {"Kill": "probe", "KillTest": "kill_test", "Outcome": "kill_test", "drill": "drilling.run"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
