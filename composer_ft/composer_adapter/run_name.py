"""Work out a run's name before Composer does."""

import os

from composer_ft.composer_adapter.internals.trainer import generate_run_name


def stable_run_name(given: str | None) -> str | None:
    """The name that is the same in every attempt, if there is one."""
    names = (given, os.getenv("COMPOSER_RUN_NAME"), os.getenv("RUN_NAME"))
    return next((name for name in names if name is not None), None)


def run_name_for(given: str | None, must_be_stable: bool) -> str:
    """The name that Composer would use."""
    if (name := stable_run_name(given)) is not None:
        return name
    if must_be_stable:
        raise ValueError("When autoresume=True, the `run_name` must be specified.")
    return generate_run_name()
