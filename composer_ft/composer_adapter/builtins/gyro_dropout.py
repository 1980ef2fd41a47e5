"""GyroDropout puts its layers into the model at the first ``FIT_START``, and they keep their masks in no buffer."""

from typing import Any

import torch
from composer.core import State
from composer.utils import module_surgery

from composer_ft._composer.algorithms import is_composers
from composer_ft.checkpoint.optimizer import bare_model

_LAYER = "GyroDropoutLayer"
_CHOICES = ("p", "sigma", "tau")
_ARGUMENTS = ("iters_per_epoch", "max_epoch", *_CHOICES)
_MASKS = ("preselect_masks", "selected_masks")
_COUNTS = ("training_step", "iter_num")

Layers = dict[str, dict[str, Any]]


def capture(model: torch.nn.Module) -> Layers:
    layers = ((path, each) for path, each in model.named_modules() if is_composers(each, _LAYER))
    return {path: {name: getattr(each, name) for name in (*_ARGUMENTS, *_MASKS, *_COUNTS)} for path, each in layers}


def restore(state: State, saved: Layers, may_add_layers: bool) -> None:
    model = bare_model(state)
    if saved and may_add_layers:
        _add_layers(model, saved)
    for path, layer in model.named_modules() if saved else ():
        values = saved.get(path)
        if values and is_composers(layer, _LAYER) and all(getattr(layer, name) == values[name] for name in _CHOICES):
            vars(layer).update(values, **{name: state.device.tensor_to_device(values[name]) for name in _MASKS})


def _add_layers(model: torch.nn.Module, saved: Layers) -> None:
    """A finished fit has no ``FIT_START``."""
    from composer.algorithms.gyro_dropout.gyro_dropout import GyroDropoutLayer  # Slow, so only when it is needed.

    paths = {module: path for path, module in model.named_modules()}

    def replacement(dropout: torch.nn.Module, index: int) -> torch.nn.Module | None:
        values = saved.get(paths[dropout])
        return None if values is None else GyroDropoutLayer(**{name: values[name] for name in _ARGUMENTS})

    module_surgery.replace_module_classes(model, {torch.nn.Dropout: replacement})
