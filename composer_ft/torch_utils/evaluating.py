"""Run a model without leaving a trace on the training."""

import contextlib
from collections.abc import Iterator

import torch

from composer_ft.torch_utils import rng


@contextlib.contextmanager
def without_side_effects(model: torch.nn.Module) -> Iterator[None]:
    """Within the block the model is in evaluation mode, has no gradients, and uses up no random numbers."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), rng.preserved():
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
