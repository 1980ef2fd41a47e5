"""Tell whether a loader is the one that a fit was trained on, without reading a sample from it."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from composer.utils import dist
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

from composer_ft.changes import BITS, FINGERPRINT, Setup
from composer_ft.first_sight import at_first_sight

_VALUES_PER_ARRAY = 257
_ITEMS_PER_LIST = 17
_MAX_VALUES = 20_000
_MAX_DEPTH = 6


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def dataset_of(loader: Iterable[Any]) -> Any:
    return getattr(loader, "dataset", loader)


def sampler_of(loader: DataLoader) -> Any:
    """The object that decides the order."""
    return (
        loader.sampler
        if loader.batch_sampler is None
        else getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    )


def global_batch_size(loader: Iterable[Any]) -> int | None:
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return int(size) * dist.get_world_size() if size else None


def is_same_pass(previous: Iterable[Any], loader: Iterable[Any]) -> bool:
    """Whether ``loader`` goes on where ``previous`` stopped: the same dataset object with the same batching."""
    if previous is loader:
        return True
    if not hasattr(loader, "dataset") or dataset_of(previous) is not dataset_of(loader):
        return False
    one, other = describe_data(previous, None), describe_data(loader, None)
    return all(one[key] == other[key] for key in one if key != BITS)


def describe_data(loader: Iterable[Any], epoch_length: int | None) -> Setup:
    dataset = dataset_of(loader)
    data = {
        "loader": type(loader).__name__,
        "dataset": type(dataset).__name__,
        "dataset length": length_of(dataset),
        FINGERPRINT: _fingerprint_of_dataset(dataset),
        "train_subset_num_batches": None if epoch_length == length_of(loader) else epoch_length,
    }
    setup: Setup = {"data": data, "batch_size": {"global batch size": global_batch_size(loader)}, "workers": {}}
    if isinstance(loader, DataLoader):
        sampler = sampler_of(loader)
        data["sampler"] = type(sampler).__name__
        if isinstance(sampler, DistributedSampler):
            data.update({"sampler seed": sampler.seed, "shuffle": sampler.shuffle})
        elif not isinstance(dataset, IterableDataset):
            data["sampler length"] = length_of(sampler)
            data["sampler fingerprint"] = _fingerprint_of_indices(sampler)
        setup["batch_size"]["drop_last"] = loader.drop_last
        # Workers take turns at a stream, so there their number decides the order.
        setup.setdefault("workers" if isinstance(dataset, IterableDataset) else BITS, {})["workers"] = (
            loader.num_workers
        )
    return setup


def fingerprint(value: Any) -> float | None:
    """Boil a spread of the numbers in ``value`` down to one in [-1, 1], which rounding errors barely move."""
    numbers = [number for number in islice(_numbers_in(value, _MAX_DEPTH), _MAX_VALUES) if math.isfinite(number)]
    if not numbers:
        return None
    # The logarithm keeps large values, such as ids, from drowning small ones.
    squashed = np.sign(numbers) * np.log1p(np.abs(numbers))
    weights = np.sin(np.arange(1, len(numbers) + 1) ** 2.0)
    return round(float(np.sin(squashed @ weights / math.sqrt(len(numbers)))), 8)


@at_first_sight
def _fingerprint_of_dataset(dataset: Any) -> float | None:
    return fingerprint(_contents(dataset))


def _fingerprint_of_indices(sampler: Any) -> str | None:
    indices = sampler if isinstance(sampler, list | range) else getattr(sampler, "indices", None)
    return None if indices is None else str(fingerprint(indices))


def _contents(dataset: Any) -> Any:
    """What a dataset holds in memory, one entry for each sample."""
    if isinstance(dataset, TensorDataset):
        return dataset.tensors
    if isinstance(dataset, Subset):
        return dataset.indices, _contents(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [_contents(part) for part in _spread(dataset.datasets)]
    if isinstance(dataset, list | tuple | range | torch.Tensor | np.ndarray):
        return dataset
    length = length_of(dataset)
    return [
        value
        for name, value in sorted(getattr(dataset, "__dict__", {}).items())
        if not name.startswith("_")
        and "cache" not in name
        and isinstance(value, list | tuple | range | torch.Tensor | np.ndarray)
        and length_of(value) == length
    ]


def _spread(items: Any) -> list[Any]:
    return [items[index] for index in _spread_indices(len(items), _ITEMS_PER_LIST)]


def _spread_indices(length: int, count: int) -> list[int]:
    count = min(length, count)
    return [step * (length - 1) // max(count - 1, 1) for step in range(count)]


def _numbers_in(value: Any, depth: int) -> Iterator[float]:
    if isinstance(value, bool | int | float | np.integer | np.floating):
        yield float(value)
    elif isinstance(value, str | PurePath):
        # Only a path's last part, so that data can be mounted elsewhere after a restart.
        yield float(zlib.crc32(str(value).rsplit("/", 1)[-1].encode(errors="replace")) % 1000)
    elif depth == 0 or (isinstance(value, torch.Tensor) and value.layout != torch.strided):
        return
    elif isinstance(value, torch.Tensor | np.ndarray):
        if size := math.prod(value.shape):
            picked = np.unravel_index(_spread_indices(size, _VALUES_PER_ARRAY), value.shape or (1,))
            for item in value.reshape(value.shape or (1,))[picked].tolist():
                yield from _numbers_in(item, depth - 1)
    elif isinstance(value, Mapping):
        for key in islice(sorted(value, key=str), _ITEMS_PER_LIST):
            yield from _numbers_in(value[key], depth - 1)
    elif isinstance(value, list | tuple | range):
        for item in _spread(value):
            yield from _numbers_in(item, depth - 1)
