"""Step over a stretch of the data."""

from composer.core import Algorithm, Event, State, Time
from composer.loggers import Logger

from composer_ft.algorithms.moments import has_come, moment
from composer_ft.composer_adapter.skipping import StepUndo

_EVENTS = (Event.BEFORE_TRAIN_BATCH, Event.AFTER_LOSS, Event.BEFORE_BACKWARD, Event.AFTER_TRAIN_BATCH)


class SkipBatches(Algorithm):
    """Learns nothing from the batches in a stretch of time, such as those behind a loss spike.

    They still pass through the model and count on the clock, so all later data and learning rates are those of the run
    without it. The weights, the buffers and the optimizer's state come out as they went in. It does not work with SAM
    or L-BFGS, which need the gradients. To add it to a run that has begun, pass ``allow_changes=["algorithms"]``.

    Args:
        start: The time at the first batch to skip: a Composer time, or a number of batches.
        end: The time at the first batch to learn from again, in the same unit.

    Example:
        >>> SkipBatches(start="1200ba", end="1400ba")
    """

    def __init__(self, start: int | str | Time, end: int | str | Time) -> None:
        self.start = moment(start, "start")
        self.end = moment(end, "end")
        if self.start.unit != self.end.unit or self.start >= self.end:
            raise ValueError(f"end must come after start, in the same unit, but they are {self.start} and {self.end}.")
        self._undo: StepUndo | None = None

    def match(self, event: Event, state: State) -> bool:
        if event not in _EVENTS:
            return False
        return has_come(self.start, state) and not has_come(self.end, state)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.BEFORE_TRAIN_BATCH:
            self._undo = StepUndo(state)
            # The first algorithm runs last after the batch, so that clipping still finds gradients.
            state.algorithms = [self, *(other for other in state.algorithms if other is not self)]
            return
        assert self._undo is not None
        if event is Event.AFTER_LOSS:
            self._undo.hide_nan_monitors()
        elif event is Event.BEFORE_BACKWARD:
            self._undo.show_nan_monitors()
        else:
            self._undo.undo()
            self._undo = None
