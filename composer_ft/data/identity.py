"""Tell whether a loader is the one that a fit was trained on, without reading a sample from it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

from composer_ft.data import libraries
from composer_ft.data.fingerprint import Digested, fingerprint, spread
from composer_ft.data.loader import ResumableLoader
from composer_ft.data.mixture import Mixture
from composer_ft.data.stream_files import digest_of_files
from composer_ft.ledger.config_diff import BITWISE, FINGERPRINT, STREAM, SUBSET, Config
from composer_ft.torch_utils.distributed import world_size
from composer_ft.utils.caching import cache_by_identity

_IN_MEMORY = (list, tuple, range, torch.Tensor, np.ndarray)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def dataset_of(loader: Iterable[Any]) -> Any:
    return getattr(loader, "dataset", loader)


def sampler_of(loader: DataLoader) -> Any:
    """The object that decides the order."""
    batch_sampler = loader.batch_sampler
    return loader.sampler if batch_sampler is None else getattr(batch_sampler, "sampler", batch_sampler)


def global_batch_size(loader: Iterable[Any]) -> int | None:
    if isinstance(loader, ResumableLoader):
        return loader.global_batch_size
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return int(size) * world_size() if size else None


def is_same_for_any_ranks(loader: Iterable[Any]) -> bool:
    """Whether its global batches do not depend on the number of ranks."""
    is_stream = isinstance(loader, DataLoader) and libraries.is_mosaic_stream(loader.dataset)
    return is_stream or isinstance(loader, ResumableLoader)


def batching(loader: Iterable[Any]) -> Config:
    """The configuration by which a loader makes batches of its dataset."""
    data: dict[str, Any] = {"loader": type(loader).__name__}
    config: Config = {"data": data, "batch_size": {"global batch size": global_batch_size(loader)}}
    if not isinstance(loader, DataLoader):
        return config
    config["batch_size"]["drop_last"] = loader.drop_last
    if isinstance(loader.dataset, IterableDataset):
        # Workers take turns at a stream, so their number decides the order, unless the stream evens that out.
        if not libraries.is_mosaic_stream(loader.dataset):
            config["workers"] = {"workers": loader.num_workers}
        return config
    sampler = sampler_of(loader)
    if not isinstance(loader, ResumableLoader):
        data["sampler"] = type(sampler).__name__
    if isinstance(sampler, DistributedSampler):
        data.update({"sampler seed": sampler.seed, "shuffle": sampler.shuffle})
    else:
        data["sampler length"] = length_of(sampler)
        data["replacement"] = bool(getattr(sampler, "replacement", False))
        data[f"sampler {FINGERPRINT}"] = _fingerprint_of_sampler(sampler)
    return config


def describe_data(loader: Iterable[Any], epoch_length: int | None) -> Config:
    """The configuration of a loader and its dataset, which a resume compares with the saved one."""
    dataset = dataset_of(loader)
    config = batching(loader)
    config["data"] |= {
        "dataset": type(dataset).__name__,
        "dataset length": length_of(dataset),
        SUBSET: None if epoch_length == length_of(loader) else epoch_length,
    }
    if libraries.is_mosaic_stream(dataset):
        del config["data"]["dataset length"]  # It is one rank's share.
    if isinstance(dataset, IterableDataset):
        config[STREAM] = {f"files' {FINGERPRINT}": digest_of_files(dataset)}
    for key, values in _describe_dataset(dataset).items():
        config[key] = {**config.get(key, {}), **values}
    if versions := libraries.describe_versions(dataset):
        config[BITWISE] = {**config.get(BITWISE, {}), **versions}
    if isinstance(loader, DataLoader) and not isinstance(loader, ResumableLoader) and "workers" not in config:
        config[BITWISE] = {**config.get(BITWISE, {}), "workers": loader.num_workers}
    return config


@cache_by_identity
def _describe_dataset(dataset: Any) -> Config:
    if isinstance(dataset, Digested):
        return {"data": {FINGERPRINT: dataset.digest}}
    if isinstance(dataset, Mixture):
        parts = {f"{name} {FINGERPRINT}": fingerprint_of(source) for name, source in dataset._sources.items()}
        return {"data": dataset._stream_config() | parts}
    return libraries.describe_dataset(dataset) or {"data": {FINGERPRINT: fingerprint(*_contents(dataset))}}


def fingerprint_of(dataset: Any) -> Any:
    return _describe_dataset(dataset)["data"].get(FINGERPRINT)


@cache_by_identity
def _fingerprint_of_sampler(sampler: Any) -> float | None:
    parts = [sampler, *(getattr(sampler, name, None) for name in ("indices", "weights"))]
    return fingerprint([part for part in parts if isinstance(part, _IN_MEMORY)])


def _contents(dataset: Any) -> Iterable[Any]:
    """What a dataset holds in memory, one entry for each sample."""
    if isinstance(dataset, TensorDataset):
        return dataset.tensors
    if isinstance(dataset, Subset):
        return dataset.indices, fingerprint_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return map(fingerprint_of, spread(dataset.datasets))
    if isinstance(dataset, _IN_MEMORY):
        return [dataset]
    return [
        value
        for name, value in sorted(getattr(dataset, "__dict__", {}).items())
        if not name.startswith("_") and "cache" not in name
        if isinstance(value, _IN_MEMORY) and length_of(value) == length_of(dataset)
    ]
