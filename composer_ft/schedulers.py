"""Put schedulers and algorithms on the clock of each fit or of the whole run.

Composer's schedulers read the trainer's clock, so in a second fit they begin part-way along their curve. ``over_fit``
and ``over_run`` show them another clock. They need ``composer_ft.Trainer``, or Composer's with a ``FitTracker``.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from composer.core import Algorithm, Event, State, Time
from composer.optim import ComposerScheduler
from torch.optim.lr_scheduler import LRScheduler

from composer_ft.composer_adapter import clock
from composer_ft.composer_adapter.internals.timing import convert_time
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker, tracker_among
from composer_ft.errors import ResumeError

__all__ = ["WarmupStableDecayScheduler", "over_fit", "over_run"]

AnyAlgorithm = TypeVar("AnyAlgorithm", bound=Algorithm)


@overload
def over_fit(scheduler: AnyAlgorithm) -> AnyAlgorithm: ...
@overload
def over_fit(scheduler: Callable[..., float]) -> ComposerScheduler: ...
def over_fit(scheduler: Any) -> Any:
    """Run a scheduler on the clock of each fit: time starts at 0, and ``1dur`` is the fit's length.

    Args:
        scheduler: Any of Composer's schedulers, or a function of ``state`` or of ``state, ssr``. Or any algorithm.
            Torch's schedulers count their own steps, so pass those to ``fit()`` unwrapped.

    Returns:
        A Composer scheduler. An algorithm is put on the clock in place, and returned.

    Example:
        >>> trainer.fit(train_dataloader=code, duration="5000ba", schedulers=over_fit(LinearScheduler()))
    """
    return _put_on("fit", scheduler) if isinstance(scheduler, Algorithm) else _Over("fit", scheduler)


@overload
def over_run(scheduler: AnyAlgorithm) -> AnyAlgorithm: ...
@overload
def over_run(scheduler: Callable[..., float]) -> ComposerScheduler: ...
def over_run(scheduler: Any) -> Any:
    """Run a scheduler on the clock of the run: one curve across all fits, and ``1dur`` is ``total_duration``.

    The trainer must have a ``total_duration``. ``reset_time`` leaves this clock alone, and an epoch on it counts as
    the first fit's number of batches.

    Args:
        scheduler: A scheduler, a function or an algorithm, as for ``over_fit``.

    Returns:
        A Composer scheduler. An algorithm is put on the clock in place, and returned.

    Example:
        >>> trainer = Trainer(model=model, total_duration="8000ba", schedulers=over_run(CosineAnnealingScheduler()))
    """
    return _put_on("run", scheduler) if isinstance(scheduler, Algorithm) else _Over("run", scheduler)


class _Over(ComposerScheduler, clock.Clocked):
    """Calls a scheduler while the state shows the fit's clock or the run's."""

    def __init__(self, span: Literal["fit", "run"], scheduler: Callable[..., float]) -> None:
        if isinstance(scheduler, LRScheduler):
            raise TypeError(
                f"over_{span} takes a Composer scheduler or a function. {type(scheduler).__name__} counts its own "
                "steps: pass it to fit() as it is."
            )
        if isinstance(scheduler, clock.Clocked | type) or not callable(scheduler):
            raise TypeError(f"over_{span} takes one unwrapped scheduler object or function, not {scheduler!r}.")
        self.span = span
        self.scheduler = scheduler
        self._takes_ratio = len(inspect.signature(scheduler).parameters) > 1

    def __call__(self, state: State, ssr: float = 1.0) -> float:
        if ssr != 1.0 and not self._takes_ratio:
            raise ValueError(f"scale_schedule_ratio needs a scheduler that takes (state, ssr), not {self.scheduler!r}.")
        tracker = _tracker_for(self.span, state)
        if not tracker.is_open:
            return 1.0  # Composer asks before the fit has a record. The real value is set when the fit opens.
        with tracker.showing(self.span, state):
            return self.scheduler(state, ssr) if self._takes_ratio else self.scheduler(state)


def _put_on(span: str, algorithm: AnyAlgorithm) -> AnyAlgorithm:
    """Put an algorithm on a clock. A wrapper would not do: Composer orders, saves and finds algorithms by class."""
    if clock.span_of(algorithm) is not None:
        raise TypeError(f"This {type(algorithm).__name__} is on the {clock.span_of(algorithm)}'s clock already.")
    methods = {name: functools.partial(_on_clock, span, name, algorithm) for name in ("match", "apply")}
    vars(algorithm).update(methods, **{clock.SPAN: span})
    return algorithm


def _on_clock(span: str, method: str, algorithm: Algorithm, event: Event, state: State, *more: Any) -> Any:
    call = getattr(type(algorithm), method)
    tracker = _tracker_for(span, state)
    if not tracker.is_open:
        return call(algorithm, event, state, *more)
    with tracker.showing(span, state):
        return call(algorithm, event, state, *more)


def _tracker_for(span: str, state: State) -> LedgerTracker:
    if (tracker := tracker_among(state.callbacks)) is None:
        raise ResumeError(f"over_{span} needs a ledger. Use composer_ft.Trainer, or add a FitTracker callback.")
    return tracker


_DECAY_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


class WarmupStableDecayScheduler(ComposerScheduler):
    """Raises the learning rate linearly from 0, holds it, and decays it over the last stretch.

    Up to the decay, the curve does not depend on the run's length if ``t_warmup`` is absolute.
    So a run can be made longer before its decay, without a jump in the learning rate.

    Args:
        t_warmup: The length of the warm-up. ``scale_schedule_ratio`` does not scale it.
        t_decay: The length of the decay, in the unit of ``t_max`` or in ``dur``.
        t_max: The time at which the decay ends.
        alpha_f: The final multiplier of the base learning rate.
        shape: The decay's shape: ``linear``, ``cosine``, or ``sqrt`` for one minus the square root.

    Example:
        >>> over_run(WarmupStableDecayScheduler(t_warmup="500ba", t_decay="0.1dur"))
    """

    def __init__(
        self,
        t_warmup: str | Time,
        t_decay: str | Time = "0.1dur",
        t_max: str | Time = "1dur",
        alpha_f: float = 0.0,
        shape: Literal["linear", "cosine", "sqrt"] = "linear",
    ) -> None:
        if shape not in _DECAY_SHAPES:
            raise ValueError(f"shape must be one of {', '.join(_DECAY_SHAPES)}, not {shape!r}.")
        self.t_warmup, self.t_decay, self.t_max = map(Time.from_input, (t_warmup, t_decay, t_max))
        if min(self.t_warmup.value, self.t_decay.value, self.t_max.value) < 0:
            raise ValueError("t_warmup, t_decay and t_max cannot be negative.")
        self.alpha_f = alpha_f
        self.shape = shape

    def __call__(self, state: State, ssr: float = 1.0) -> float:
        warmup = convert_time(self.t_warmup, state)
        decay, end = (convert_time(time, state, ssr) for time in (self.t_decay, self.t_max))
        if decay.unit != end.unit:
            raise ValueError(f"t_decay ({decay}) and t_max ({end}) must be in the same unit.")
        if decay.value + (warmup.value if warmup.unit == end.unit else 0) > end.value:
            raise ValueError(f"t_warmup ({warmup}) and t_decay ({decay}) do not fit into t_max ({end}).")

        if state.timestamp < warmup:
            return int(state.timestamp.get(warmup.unit)) / int(warmup)
        into_decay = int(state.timestamp.get(end.unit)) - int(end - decay)
        if into_decay < 0:
            return 1.0
        done = min(into_decay / int(decay), 1.0) if decay.value else 1.0
        return self.alpha_f + (1 - self.alpha_f) * _DECAY_SHAPES[self.shape](done)
