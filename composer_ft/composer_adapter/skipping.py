"""Let a batch pass through the model, and learn nothing from it."""

import torch
from composer.callbacks import NaNMonitor
from composer.core import Callback, State

from composer_ft.checkpoint.state.parameters import parameters_of
from composer_ft.composer_adapter import parallel


class StepUndo:
    """Takes back what one step's forward and backward passes have done. Make it before they begin."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._buffers = {name: buffer.clone() for name, buffer in state.model.named_buffers()}
        self._callbacks: list[Callback] | None = None

    def hide_nan_monitors(self) -> None:
        """Keep Composer's ``NaNMonitor`` from the next event. A loss that is not learnt from is no fault."""
        callbacks = self._state.callbacks
        if any(isinstance(callback, NaNMonitor) for callback in callbacks):
            self._callbacks = list(callbacks)
            self._state.callbacks = [callback for callback in callbacks if not isinstance(callback, NaNMonitor)]

    def show_nan_monitors(self) -> None:
        if self._callbacks is not None:
            self._state.callbacks = self._callbacks
            self._callbacks = None

    def undo(self) -> None:
        """Call it after clipping, which needs gradients, and before the optimizer's update."""
        state = self._state
        parallel.reshard(state)
        for parameter in (*state.model.parameters(), *parameters_of(*state.optimizers)):
            parameter.grad = None  # Optimizers leave such a parameter and its state alone.
        with torch.no_grad():
            for name, buffer in state.model.named_buffers():
                if name in self._buffers and self._buffers[name].shape == buffer.shape:
                    buffer.copy_(self._buffers[name])
