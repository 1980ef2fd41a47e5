"""Make up to Composer's hooks for the events that a skipped fit does not fire and a resumed fit fires again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from composer.core import Event, State
from composer.loggers import Logger
from torch.utils.data import DataLoader

from composer_ft.composer_adapter.internals.algorithms import is_composers
from composer_ft.utils import patching

_EDIT_THE_DATASET = ("AugMix", "ColOut", "RandAugment")
_BUILD_ANEW = ("LowPrecisionGroupNorm", "LowPrecisionLayerNorm", "SAM")
"""At each ``AFTER_LOAD`` they would replace layers or the optimizer once more."""
_FIRED_AGAIN = (Event.AFTER_LOAD, Event.FIT_START)


def edit_dataset(state: State, logger: Logger) -> None:
    """Add the transforms that this finished fit has added. Later fits may share its dataset, or only the transform."""
    if not isinstance(state.dataloader, DataLoader):
        return
    for algorithm in state.algorithms:
        if is_composers(algorithm, *_EDIT_THE_DATASET) and algorithm.match(Event.FIT_START, state):
            algorithm.apply(Event.FIT_START, state, logger)


def measure_anew(state: State) -> None:
    """Reset RuntimeEstimator. It is silent below the fraction at which it began, and a later fit shrinks fractions."""
    for hook in state.callbacks:
        if is_composers(hook, "RuntimeEstimator"):
            vars(hook).update(start_time=None, total_eval_wct=0.0, eval_wct_per_label={}, eval_frequency_per_label={})


@contextlib.contextmanager
def only_once(state: State) -> Iterator[None]:
    """Within a resumed fit, keep the events that it fires again from hooks whose work must not be done twice."""
    methods: list[tuple[Any, str]] = [(hook, "match") for hook in state.algorithms if is_composers(hook, *_BUILD_ANEW)]
    methods += [(hook, "run_event") for hook in state.callbacks if is_composers(hook, "LoadCheckpoint")]
    with contextlib.ExitStack() as stack:
        for hook, name in methods:
            stack.enter_context(patching.replaced(hook, name, functools.partial(_unless_again, getattr(hook, name))))
        yield


def _unless_again(method: Callable[..., Any], event: Event, *more: Any) -> Any:
    return event not in _FIRED_AGAIN and method(event, *more)
