"""Private attributes of torch's optimizers and schedulers."""

import re
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_OF_EVERY_OPTIMIZER = re.compile(
    r"state|param_groups|defaults|step|_optimizer_\w+_hooks|_zero_grad_profile_name|_opt_called|_step_count|_warned_\w+"
)
_OF_EVERY_SCHEDULER = re.compile(r"optimizer|base_lrs|last_epoch|verbose|_step_count|_last_lr|_get_lr_called_\w+")
_OF_ZERO = re.compile(r"_\w+_cache|_is_trainable_mask|_all_\w+|_buckets|_optim_defaults|_join_config|_overlap_info")


def scheduler_parts(scheduler: LRScheduler) -> dict[str, Any]:
    """What a ``SequentialLR`` or ``ChainedScheduler`` was built from."""
    return {
        name: getattr(scheduler, f"_{name}") for name in ("schedulers", "milestones") if hasattr(scheduler, f"_{name}")
    }


def is_bookkeeping(owner: Optimizer | LRScheduler, name: str) -> bool:
    """Whether this attribute is torch's own bookkeeping, and not a hyperparameter."""
    if isinstance(owner, LRScheduler):
        return _OF_EVERY_SCHEDULER.fullmatch(name) is not None
    # By name, as importing it is slow.
    is_zero = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(owner).__mro__)
    return _OF_EVERY_OPTIMIZER.fullmatch(name) is not None or (is_zero and _OF_ZERO.fullmatch(name) is not None)


def refresh_last_lr(scheduler: LRScheduler) -> None:
    learning_rates: list[Any] = [group.get("lr") for group in scheduler.optimizer.param_groups]
    scheduler._last_lr = learning_rates


def norms_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor's Euclidean norm, by one call. The public ``get_total_norm`` shows in a step of 3 ms."""
    return list(torch._foreach_norm(tensors)) if tensors else []


def add_to_all(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Add each value to its target, by one call."""
    if targets:
        torch._foreach_add_(targets, values)


def copy_to_all(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Copy each value to its target, by one call."""
    if targets:
        torch._foreach_copy_(targets, values)
