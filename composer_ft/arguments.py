"""Check the trainer's arguments, and turn Composer's into what this package does in their place."""

import os
from collections.abc import Sequence
from typing import Any

from composer.callbacks import CheckpointSaver
from composer.core import Callback, Time

from composer_ft import _composer
from composer_ft.callbacks.fit_tracker import FitTracker, keeper_among
from composer_ft.callbacks.preemption import Preemption, requests_among
from composer_ft.clock import parse_total
from composer_ft.preemption.requests import Requests


def refuse_unsupported(
    save_folder: Any, autoresume: bool, save_on_exception: bool, callbacks: Sequence[Callback], stock: dict[str, Any]
) -> None:
    if (save_folder is not None or autoresume) and any(isinstance(each, CheckpointSaver) for each in callbacks):
        raise ValueError(
            "A CheckpointSaver callback is not supported: it saves at points that cannot be resumed exactly. "
            "Pass save_folder and the other save_* arguments to the Trainer instead."
        )
    if save_folder is None:
        if autoresume or save_on_exception:
            raise ValueError(f"{'autoresume' if autoresume else 'save_on_exception'}=True needs a save_folder.")
        if requests_among(callbacks) is not None:
            raise ValueError("Preemption needs a save_folder to save to.")
        return
    for name in ("save_weights_only", "save_ignore_keys"):
        if stock.get(name):
            raise ValueError(
                f"{name} is not supported: a restart needs the whole state. "
                "For a smaller file, call trainer.save_checkpoint(path, weights_only=True) after a fit."
            )


def run_name(given: str | None, must_be_stable: bool) -> str:
    """The name that Composer would use. For a restart it has to be the same at every start."""
    for name in (given, os.getenv("COMPOSER_RUN_NAME"), os.getenv("RUN_NAME")):
        if name is not None:
            return name
    if must_be_stable:
        raise ValueError("When autoresume=True, the `run_name` must be specified.")
    return _composer.generate_run_name()


def with_tracker(callbacks: Sequence[Callback], total_duration: int | str | Time | None) -> list[Callback]:
    keeper, total = keeper_among(callbacks), parse_total(total_duration)
    if keeper is None:
        return [FitTracker(total_duration), *callbacks]
    if total is not None:
        if keeper.given_total not in (None, total):
            raise ValueError(f"total_duration is {total} for the Trainer but {keeper.given_total} for its FitTracker.")
        keeper.given_total = total
    return list(callbacks)


def with_preemption(callbacks: list[Callback]) -> tuple[list[Callback], Requests]:
    callbacks = callbacks if requests_among(callbacks) else [*callbacks, Preemption()]
    requests = requests_among(callbacks)
    assert requests is not None
    requests.driven_by_trainer = True
    return callbacks, requests
