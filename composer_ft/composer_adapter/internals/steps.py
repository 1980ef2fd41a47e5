"""Step into Composer's training step and its evaluation. Each patch lasts for a block, and calls the original."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import composer
import torch
from composer.core import DataSpec, Evaluator
from composer.trainer import trainer as composer_trainer
from composer.utils import dist
from torchmetrics import Metric

from composer_ft.utils import patching

Losses = dict[str, torch.Tensor]
Totals = tuple[int, int, datetime.timedelta]
_Patch = contextlib.AbstractContextManager[None]


def without_ddp() -> _Patch:
    """Keep the constructor from wrapping the model."""
    return patching.replaced(composer_trainer, "prepare_ddp_module", lambda module, find_unused_parameters: module)


def around_passes(trainer: composer.Trainer, block: Callable[[], _Patch]) -> _Patch:
    """Run each step's splitting, passes and update within a ``block``."""

    def train_batch(own: Any, use_grad_scaling: bool) -> Any:
        with block():
            return own(use_grad_scaling)

    return _wrapped(trainer, "_train_batch", train_batch)


def around_microbatch(trainer: composer.Trainer, run: Callable[[Callable[[], Losses]], Losses]) -> _Patch:
    """Call ``run(train)`` for each microbatch. ``train`` weighs its loss by its share of the global batch."""

    def train_microbatch(own: Any, use_grad_scaling: bool, mean_of_the_ranks: float, is_final: bool) -> Losses:
        whole = round(mean_of_the_ranks * dist.get_world_size(), 3)  # A third, times three, need not be whole.
        return run(lambda: own(use_grad_scaling, whole, False))

    return _wrapped(trainer, "_train_microbatch", train_microbatch)


@contextlib.contextmanager
def with_totals_known_early(
    trainer: composer.Trainer, before_update: Callable[[Losses], dict[str, float]], totals: Callable[[], Totals]
) -> Iterator[None]:
    """Leave out the collectives that follow the optimizer's update.

    ``before_update`` gets this rank's losses, and returns the step's. ``totals`` gives its samples, tokens and time.
    """
    state = trainer.state
    losses: dict[str, float] = {}

    def train_microbatches(own: Any, microbatches: Any, of_this_rank: Losses, **options: Any) -> Any:
        loss = own(microbatches, of_this_rank, **options)
        losses.update(before_update(of_this_rank))
        return loss

    def train_batch(own: Any, use_grad_scaling: bool) -> Any:
        losses.clear()
        of_this_rank = own(use_grad_scaling)
        state.total_loss_dict = dict(losses or before_update(of_this_rank))  # An optimizer may not call its closure.
        trainer.logger.log_metrics(state.total_loss_dict)
        return None  # Composer then leaves the losses alone.

    def accumulate(own: Any, *args: Any, **kwargs: Any) -> Totals:
        # The training loop passes its arguments by place, and an evaluation by name.
        return totals() if args else own(**kwargs)

    with (
        _wrapped(trainer, "_train_microbatches", train_microbatches),
        _wrapped(trainer, "_train_batch", train_batch),
        _wrapped(trainer, "_accumulate_time_across_ranks", accumulate),
    ):
        yield


def around_evaluator(trainer: composer.Trainer, block: Callable[[Evaluator, Mapping[str, Metric]], _Patch]) -> _Patch:
    """Run each evaluator within a ``block``."""

    def eval_loop(own: Any, evaluator: Evaluator, metrics: Any, subset_num_batches: int | None = None) -> None:
        with block(evaluator, metrics):
            own(evaluator, metrics, subset_num_batches)

    return _wrapped(trainer, "_eval_loop", eval_loop)


@contextlib.contextmanager
def within_an_evaluation(
    trainer: composer.Trainer, end_batch: Callable[[], tuple[float, int]], before_scores: Callable[[], None]
) -> Iterator[None]:
    """``end_batch`` follows each batch's last microbatch, and returns the samples and tokens that this rank counts."""

    def accumulate(own: Any, num_samples: float, num_tokens: int, batch_time: datetime.timedelta) -> Any:
        samples, tokens = end_batch()
        return own(num_samples=samples, num_tokens=tokens, batch_time=batch_time)

    def compute(own: Any, **arguments: Any) -> None:
        before_scores()
        own(**arguments)

    with (
        _wrapped(trainer, "_accumulate_time_across_ranks", accumulate),
        _wrapped(trainer, "_compute_and_log_metrics", compute),
    ):
        yield


def without_padding(spec: DataSpec) -> _Patch:
    """Keep an evaluation from dropping the last ranks' last samples, which it takes for a sampler's padding."""
    loader: Any = spec.dataloader
    return patching.replaced(loader.sampler, "total_size", len(loader.dataset))


@contextlib.contextmanager
def counting_nothing_in(spec: DataSpec, is_padding: Callable[[Any], bool]) -> Iterator[None]:
    """Count no samples and no tokens in a batch that is padding. Composer weighs its loss by that count."""

    def count(own: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return 0 if is_padding(batch) else own(batch, *args, **kwargs)

    with _wrapped(spec, "get_num_samples_in_batch", count), _wrapped(spec, "get_num_tokens_in_batch", count):
        yield


def scoring_unless(trainer: composer.Trainer, is_padding: Callable[[], bool]) -> _Patch:
    """Update no metric while a microbatch of padding runs. The model stays untouched, as its attributes are state."""
    model = trainer._original_model

    class StandIn:
        def __getattr__(self, name: str) -> Any:
            return getattr(model, name)

        def update_metric(self, *args: Any) -> Any:
            return None if is_padding() else model.update_metric(*args)

    return patching.replaced(trainer, "_original_model", StandIn())


def has_batch_transforms(spec: DataSpec) -> bool:
    return spec.batch_transforms != spec._default_transforms


def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> _Patch:
    return patching.replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))
