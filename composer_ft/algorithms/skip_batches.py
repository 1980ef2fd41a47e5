"""Step over a stretch of the data."""

import torch
from composer.core import Algorithm, Event, State, Time
from composer.loggers import Logger

from composer_ft import parallel
from composer_ft.algorithms.moments import has_come, moment
from composer_ft.checkpoint.optimizer import optimized


class SkipBatches(Algorithm):
    """Learns nothing from the batches in a stretch of time, such as those behind a loss spike.

    They still pass through the model and count on the clock, so every later batch and rate stays what it was.
    The weights, the buffers and the optimizer's state come out as they went in.

    Example:
        >>> SkipBatches(start="1200ba", end="1400ba")

    Args:
        start: The time at the first batch to skip.
        end: The time at the first batch to learn from again.
    """

    def __init__(self, start: int | str | Time, end: int | str | Time) -> None:
        self.start, self.end = moment(start, "start"), moment(end, "end")
        if self.start.unit != self.end.unit or self.start >= self.end:
            raise ValueError(f"end must come after start, in the same unit, but they are {self.start} and {self.end}.")
        self._buffers: dict[str, torch.Tensor] = {}

    def match(self, event: Event, state: State) -> bool:
        if event not in (Event.BEFORE_TRAIN_BATCH, Event.AFTER_TRAIN_BATCH):
            return False
        return has_come(self.start, state) and not has_come(self.end, state)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.BEFORE_TRAIN_BATCH:
            self._buffers = {name: each.clone() for name, each in state.model.named_buffers()}
            # The first runs last after the batch, so that clipping still finds gradients.
            state.algorithms = [self, *(other for other in state.algorithms if other is not self)]
            return
        parallel.reshard(state)
        for parameter in (*state.model.parameters(), *optimized(state)):
            parameter.grad = None  # Optimizers leave such a parameter and its state alone.
        for name, buffer in state.model.named_buffers():
            if name in self._buffers and self._buffers[name].shape == buffer.shape:
                buffer.detach().copy_(self._buffers[name])
        self._buffers = {}
