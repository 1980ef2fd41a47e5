"""Private attributes of a ``DataLoader``: its iterator and its workers."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader


def has_live_workers(loader: DataLoader) -> bool:
    return loader._iterator is not None


def stop_workers(loader: DataLoader) -> None:
    """Drop the iterator that a loader keeps, with its workers. Composer refuses a loader that has one."""
    getattr(loader._iterator, "_shutdown_workers", lambda: None)()
    loader._iterator = None


def replace_indices(batches: Any, replace: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Swap the indices of a new ``DataLoader`` iterator without workers."""
    batches._sampler_iter = replace(batches._sampler_iter)
