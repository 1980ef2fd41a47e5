"""What Composer's hooks remember, but leave out of their ``state_dict``."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from composer_ft import _composer
from composer_ft._composer.algorithms import SEQ_LENGTH_WARMUP_HAS_REHEARSED, composer_names, is_composers

_ATTRIBUTES = {
    "ActivationMonitor": ("last_train_time_value_logged",),
    "EarlyStopper": ("best", "best_occurred"),
    "Generate": ("last_generate_batch",),
    "ImageVisualizer": ("last_train_time_value_logged",),
    # It rehearses one step on its first batch, which draws random numbers.
    "SeqLengthWarmup": (SEQ_LENGTH_WARMUP_HAS_REHEARSED,),
    "SpeedMonitor": ("history_samples", "history_tokens", "history_wct", "history_flops"),
}
_LAST_DUE, _SAMPLE = "last_batch_due", "sample_input"
_KEY = "composer_ft"


def added(hook: Any, state: Any) -> Any:
    """The hook's own ``state``, with what it leaves out."""
    return {**state, _KEY: values} if (values := _capture(hook)) else state


def restore(hook: Any, state: Any) -> Any:
    """Put back what ``added`` has added, and return the hook's own state."""
    if isinstance(state, dict) and _KEY in state and _capture(hook):
        _restore(hook, state[_KEY])
        return {key: value for key, value in state.items() if key != _KEY}
    if is_composers(hook, "EarlyStopper"):  # Older checkpoints have its values at the top.
        _restore(hook, state)
    return state


def _capture(hook: Any) -> dict[str, Any]:
    values = {name: getattr(hook, name) for name in _attributes(hook)}
    values = {name: list(value) if isinstance(value, deque) else value for name, value in values.items()}
    if (cell := _last_due(hook)) is not None:
        values[_LAST_DUE] = cell.cell_contents
    # ONNX is traced with the run's first batch. A restart may have no batch left to take in its place.
    if is_composers(hook, "ExportForInferenceCallback") and hook.save_format == "onnx":
        values[_SAMPLE] = _as_plain_data(hook.sample_input)
    return values


def _restore(hook: Any, saved: dict[str, Any]) -> None:
    for name in (name for name in _attributes(hook) if name in saved):
        now = getattr(hook, name)
        setattr(hook, name, deque(saved[name], now.maxlen) if isinstance(now, deque) else saved[name])
    if (cell := _last_due(hook)) is not None:
        cell.cell_contents = saved.get(_LAST_DUE, cell.cell_contents)
    if is_composers(hook, "ExportForInferenceCallback") and hook.sample_input is None:
        hook.sample_input = saved.get(_SAMPLE)


def _attributes(hook: Any) -> list[str]:
    return [name for kind in sorted(composer_names(hook)) for name in _ATTRIBUTES.get(kind, ()) if hasattr(hook, name)]


def _last_due(hook: Any) -> Any:
    return _composer.last_batch_due(hook.check_interval) if is_composers(hook, "Generate") else None


def _as_plain_data(batch: Any) -> Any:
    """None if it holds anything that the restricted loader might refuse."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {plain(key): plain(part) for key, part in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        if value is None or type(value) in (torch.Tensor, bool, int, float, str):
            return value
        raise TypeError

    try:
        return plain(batch)
    except TypeError:
        return None
