"""Save and restore GyroDropout's layers, which it adds at the first ``FIT_START`` and whose masks are no buffers."""

from typing import Any

import torch
from composer.core import State
from composer.utils import module_surgery

from composer_ft.checkpoint.state.parameters import bare_model
from composer_ft.composer_adapter.internals.algorithms import is_composers

_LAYER = "GyroDropoutLayer"
_CHOICES = ("p", "sigma", "tau")
_ARGUMENTS = ("iters_per_epoch", "max_epoch", *_CHOICES)
_MASKS = ("preselect_masks", "selected_masks")
_COUNTS = ("training_step", "iter_num")

Layers = dict[str, dict[str, Any]]


def capture(model: torch.nn.Module) -> Layers:
    layers = ((path, layer) for path, layer in model.named_modules() if is_composers(layer, _LAYER))
    return {path: {name: getattr(layer, name) for name in (*_ARGUMENTS, *_MASKS, *_COUNTS)} for path, layer in layers}


def restore(state: State, saved: Layers, may_add_layers: bool) -> None:
    """Give the saved masks to each layer whose arguments are unchanged."""
    if not saved:
        return
    model = bare_model(state.model)
    if may_add_layers:
        _add_layers(model, saved)
    for path, layer in model.named_modules():
        values = saved.get(path)
        if values and is_composers(layer, _LAYER) and all(getattr(layer, name) == values[name] for name in _CHOICES):
            vars(layer).update(values, **{name: state.device.tensor_to_device(values[name]) for name in _MASKS})


def _add_layers(model: torch.nn.Module, saved: Layers) -> None:
    """Replace the dropout layers as GyroDropout would, since a skipped fit has no ``FIT_START``."""
    from composer.algorithms.gyro_dropout.gyro_dropout import GyroDropoutLayer  # Slow, so only when it is needed.

    paths = {module: path for path, module in model.named_modules()}

    def replacement(dropout: torch.nn.Module, index: int) -> torch.nn.Module | None:
        values = saved.get(paths[dropout])
        return None if values is None else GyroDropoutLayer(**{name: values[name] for name in _ARGUMENTS})

    module_surgery.replace_module_classes(model, {torch.nn.Dropout: replacement})
