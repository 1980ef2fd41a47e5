"""Give all ranks the same number of passes where each pass is a collective.

A rank whose share of a batch has one microbatch less would leave the others waiting for ever.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import composer
import torch
from composer.core import DataSpec, Evaluator, State
from composer.utils import dist
from torch.utils.data import IterableDataset

from composer_ft.composer_adapter import parallel
from composer_ft.composer_adapter.internals import steps
from composer_ft.composer_adapter.internals.trainer import train_data_spec
from composer_ft.data.identity import dataset_of
from composer_ft.data.loader import ResumableLoader
from composer_ft.utils.patching import replaced

_Block = contextlib.AbstractContextManager[None]


def in_training(trainer: composer.Trainer) -> _Block:
    """Surround Composer's loop. With an ``auto`` size, the ranks ask each other for memory errors in each pass."""
    state = trainer.state
    spec = train_data_spec(trainer)
    if not (_may_be_uneven(spec) and (state.auto_microbatching or not parallel.is_replicated(state))):
        return contextlib.nullcontext()
    return steps.around_passes(trainer, lambda: _Padding(state, spec).added())


def in_evaluations(trainer: composer.Trainer) -> _Block:
    """Surround code that may run evaluators."""

    @contextlib.contextmanager
    def evaluating(evaluator: Evaluator, metrics: Mapping[str, Any]) -> Iterator[None]:
        if not _may_be_uneven(evaluator.dataloader):
            yield
            return
        padding = _Padding(trainer.state, evaluator.dataloader)
        with padding.added(), steps.scoring_unless(trainer, lambda: padding.is_running):
            yield

    is_collective = dist.get_world_size() > 1 and not parallel.is_replicated(trainer.state)
    return steps.around_evaluator(trainer, evaluating) if is_collective else contextlib.nullcontext()


class _Padding:
    """Copies of a microbatch that count no samples and no tokens, and so have no weight in the loss.

    They take the way of any other, as a hook may run the model too.
    """

    def __init__(self, state: State, spec: DataSpec) -> None:
        self._state = state
        self._spec = spec
        self._split = spec.split_batch
        self._transform = spec.microbatch_transforms
        self._copies: list[Any] = []
        self._is_a_copy: Iterator[bool] = iter(())
        self.is_running = False
        """Whether the last microbatch that has begun is one of them."""

    @contextlib.contextmanager
    def added(self) -> Iterator[None]:
        with (
            replaced(self._spec, "split_batch", self._split_and_pad),
            replaced(self._spec, "microbatch_transforms", self._begin_microbatch),
            steps.counting_nothing_in(self._spec, lambda batch: any(batch is other for other in self._copies)),
        ):
            yield

    def _split_and_pad(self, batch: Any, size: Any) -> list[Any]:
        real = self._split(batch, size)
        most = self._state.device.tensor_to_device(torch.tensor([len(real)]))
        dist.all_reduce(most, reduce_operation="MAX")
        self._copies = [copy.deepcopy(real[-1]) for _ in range(int(most) - len(real))]
        self._is_a_copy = itertools.cycle([True] * len(self._copies) + [False] * len(real))  # A closure repeats them.
        return [*self._copies, *real]  # So the hooks find a real one's outputs at the batch's end.

    def _begin_microbatch(self, microbatch: Any) -> Any:
        microbatch = self._transform(microbatch)
        self.is_running = next(self._is_a_copy)
        if self.is_running:
            self._copies.append(microbatch)
        return microbatch


def _may_be_uneven(spec: DataSpec) -> bool:
    """torch's ``DistributedSampler`` pads by itself, and Composer then splits a batch on single ranks."""
    loader = spec.dataloader
    is_ours_or_a_stream = isinstance(loader, ResumableLoader) or isinstance(dataset_of(loader), IterableDataset)
    return dist.get_world_size() > 1 and is_ours_or_a_stream
