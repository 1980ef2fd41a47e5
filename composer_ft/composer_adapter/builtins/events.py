"""A finished fit fires no event, and a resumed one fires two again. Some of Composer's hooks need it otherwise."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from composer.core import Event, State
from composer.loggers import Logger
from torch.utils.data import DataLoader

from composer_ft._composer.algorithms import is_composers

_EDIT_THE_DATASET = ("AugMix", "ColOut", "RandAugment")
_BUILD_ANEW = ("LowPrecisionGroupNorm", "LowPrecisionLayerNorm", "SAM")
"""At each ``AFTER_LOAD`` they would replace layers or the optimizer once more."""
_FIRED_AGAIN = (Event.AFTER_LOAD, Event.FIT_START)


def edit_dataset(state: State, logger: Logger) -> None:
    """Add the transforms that this finished fit has added. Later fits may share its dataset, or only the transform."""
    for each in state.algorithms if isinstance(state.dataloader, DataLoader) else ():
        if is_composers(each, *_EDIT_THE_DATASET) and each.match(Event.FIT_START, state):
            each.apply(Event.FIT_START, state, logger)


def measure_anew(state: State) -> None:
    """RuntimeEstimator is silent below the fraction at which it began, and a later fit makes all fractions smaller."""
    for each in state.callbacks:
        if is_composers(each, "RuntimeEstimator"):
            vars(each).update(start_time=None, total_eval_wct=0.0, eval_wct_per_label={}, eval_frequency_per_label={})


@contextlib.contextmanager
def only_once(state: State) -> Iterator[None]:
    """Around a resumed fit: keep the events that it fires again from hooks whose work must not be done twice."""
    methods: list[tuple[Any, str]] = [(each, "match") for each in state.algorithms if is_composers(each, *_BUILD_ANEW)]
    methods += [(each, "run_event") for each in state.callbacks if is_composers(each, "LoadCheckpoint")]
    with contextlib.ExitStack() as stack:
        for hook, name in methods:
            stack.enter_context(mock.patch.object(hook, name, functools.partial(_unless_again, getattr(hook, name))))
        yield


def _unless_again(method: Callable[..., Any], event: Event, *more: Any) -> Any:
    return event not in _FIRED_AGAIN and method(event, *more)
