"""Capture and restore the state of hooks, with what Composer's own remember but leave out of their ``state_dict``."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from composer_ft.checkpoint.state.hooks import Pairs, Saved
from composer_ft.composer_adapter.internals.algorithms import SEQ_LENGTH_WARMUP_FLAG, is_composers
from composer_ft.composer_adapter.internals.timing import last_batch_due
from composer_ft.torch_utils.equality import first_difference

_ATTRIBUTES = {
    "ActivationMonitor": ("last_train_time_value_logged",),
    "EarlyStopper": ("best", "best_occurred"),
    "Generate": ("last_generate_batch",),
    "ImageVisualizer": ("last_train_time_value_logged",),
    # It tries out one step on its first batch, which draws random numbers.
    "SeqLengthWarmup": (SEQ_LENGTH_WARMUP_FLAG,),
    "SpeedMonitor": ("history_samples", "history_tokens", "history_wct", "history_flops"),
}
_LAST_DUE = "last_batch_due"
_SAMPLE = "sample_input"
_KEY = "composer_ft"


def capture(hooks: Iterable[Any]) -> Saved:
    return [(type(hook).__qualname__, _state_of(hook)) for hook in hooks]


def changed(pairs: Pairs) -> Pairs:
    """The hooks whose state differs from the saved one."""
    return [(hook, saved) for hook, saved in pairs if first_difference(_state_of(hook), saved) is not None]


def restore(pairs: Pairs, copied: Callable[[Any], Any] = copy.deepcopy) -> None:
    # A copy, as some keep or edit what they are given. One for all, so that what two of them share stays shared.
    states = copied([state for _, state in pairs])
    for (hook, _), state in zip(pairs, states, strict=True):
        if isinstance(state, dict) and _KEY in state and _hidden_state(hook):
            _restore_hidden_state(hook, state[_KEY])
            state = {key: value for key, value in state.items() if key != _KEY}
        elif is_composers(hook, "EarlyStopper"):  # Older checkpoints have its values at the top.
            _restore_hidden_state(hook, state)
        hook.load_state_dict(state)


def _state_of(hook: Any) -> Any:
    state = hook.state_dict()
    return {**state, _KEY: values} if (values := _hidden_state(hook)) else state


def _hidden_state(hook: Any) -> dict[str, Any]:
    values = {name: getattr(hook, name) for name in _attributes(hook)}
    values = {name: list(value) if isinstance(value, deque) else value for name, value in values.items()}
    if (cell := _last_due(hook)) is not None:
        values[_LAST_DUE] = cell.cell_contents
    # ONNX is traced with the run's first batch. A restart may have no batch left to take in its place.
    if is_composers(hook, "ExportForInferenceCallback") and hook.save_format == "onnx":
        values[_SAMPLE] = _as_plain_data(hook.sample_input)
    return values


def _restore_hidden_state(hook: Any, saved: dict[str, Any]) -> None:
    for name in (name for name in _attributes(hook) if name in saved):
        now = getattr(hook, name)
        setattr(hook, name, deque(saved[name], now.maxlen) if isinstance(now, deque) else saved[name])
    if (cell := _last_due(hook)) is not None:
        cell.cell_contents = saved.get(_LAST_DUE, cell.cell_contents)
    if is_composers(hook, "ExportForInferenceCallback") and hook.sample_input is None:
        hook.sample_input = saved.get(_SAMPLE)


def _attributes(hook: Any) -> list[str]:
    names = (name for kind, of_kind in _ATTRIBUTES.items() if is_composers(hook, kind) for name in of_kind)
    return [name for name in names if hasattr(hook, name)]


def _last_due(hook: Any) -> Any:
    return last_batch_due(hook.check_interval) if is_composers(hook, "Generate") else None


def _as_plain_data(batch: Any) -> Any:
    """``batch`` in plain containers, or None if it holds anything that the restricted loader might refuse."""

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
