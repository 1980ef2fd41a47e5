"""Find the configurations of Composer's callbacks that a restart cannot repeat, and name the fix for each."""

from typing import Any

from composer.core import Event, State, TimeUnit

from composer_ft.composer_adapter.internals.algorithms import is_composers
from composer_ft.composer_adapter.internals.timing import interval_of

_IN_THE_CONSTRUCTOR = (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD)


def exactness_warnings(state: State) -> list[str]:
    return [f"{type(callback).__name__} {problem}" for callback in state.callbacks if (problem := _problem(callback))]


def _problem(callback: Any) -> str | None:
    if is_composers(callback, "Generate") and callback.generate_kwargs.get("do_sample") is not False:
        interval = interval_of(callback.check_interval)
        if interval is not None and interval.unit is TimeUnit.SECOND:
            return "may sample at times that the wall clock sets: give its interval in batches, or do_sample=False"
    if is_composers(callback, "LoadCheckpoint") and not (
        callback.load_weights_only or callback.event in _IN_THE_CONSTRUCTOR
    ):
        return "loads another run's clock within the fit: pass load_weights_only=True, or use the trainer's load_path"
    # Without a GPU these switch themselves off, and name no folder.
    if is_composers(callback, "MemorySnapshot", "OOMObserver") and callback.folder_name and not callback.overwrite:
        return f"refuses to start once {callback.folder_name} holds a file: pass overwrite=True"
    if is_composers(callback, "MLPerfCallback"):
        return "refuses to start once its result file exists: give it another index at each restart"
    return None
