"""What this package knows of other data libraries. It imports none of them: the user's script has, if it uses one."""

import inspect
import json
import posixpath
import sys
from pathlib import Path
from typing import Any

import xxhash
from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler

from composer_ft.data.fingerprint import fingerprint, spread_indices
from composer_ft.data.implicit_state import visit_parts
from composer_ft.ledger.config_diff import BITWISE, FINGERPRINT, Config

_ROWS = 256
_TESTED_DATASETS_VERSIONS = ("4.8.5", "5.0.1", "5.2.0")
_STEPS_OF_A_ROW_MAP = ("MappedExamplesIterable", "FormattedExamplesIterable", "RebatchedArrowExamplesIterable")
_MOSAIC_SETTINGS = ("shuffle", "shuffle_seed", "shuffle_algo", "sampling_method", "batching_method", "partition_algo")


def _is_a(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def is_mosaic_stream(value: Any) -> bool:
    return _is_a(value, "streaming", "StreamingDataset")


def is_hugging_face_stream(value: Any) -> bool:
    return _is_a(value, "datasets", "IterableDataset")


def is_torchdata_loader(value: Any) -> bool:
    return _is_a(value, "torchdata.stateful_dataloader", "StatefulDataLoader")


def has_lossy_state(loader: Any) -> bool:
    """Whether a library's loader has a ``state_dict`` that does not bring its order back."""
    if _is_a(loader, "litdata", "StreamingDataLoader"):
        return not _is_a(loader.dataset, "litdata", "StreamingDataset")
    if not is_torchdata_loader(loader):
        return False
    sampler = loader.sampler if loader.batch_size or loader.batch_sampler is None else loader.batch_sampler
    is_torchdatas = _is_a(sampler, "torchdata.stateful_dataloader.sampler", "RandomSampler")
    has_fixed_order = type(sampler) in (SequentialSampler, DistributedSampler)
    return not (is_torchdatas or has_fixed_order or hasattr(sampler, "state_dict"))


def starts_each_epoch_afresh(loader: Any) -> bool:
    """Whether a dataset that has a ``state_dict`` is known to need only its epoch's number to be read again."""
    dataset = getattr(loader, "dataset", loader)
    is_combined = _is_a(dataset, "litdata", "CombinedStreamingDataset")
    return is_hugging_face_stream(dataset) or (is_combined and _is_a(loader, "litdata", "StreamingDataLoader"))


def prepare_for_state(loader: Any, state: Any) -> None:
    """Clear what LitData's ``load_state_dict`` leaves from before."""
    if _is_a(loader, "litdata", "StreamingDataLoader"):
        # Still set if a resumed epoch was not read to its end. It would then continue with that epoch's indices.
        loader.restore = False
        # Only workers learn the epoch from a loaded state, so the next state would name the wrong one.
        loader.dataset.reset_state_dict()
        loader.dataset.set_epoch(state["current_epoch"])


class ChecksItsStream:
    """Marks the holder of a Hugging Face stream that uses the stream's state only if that is complete."""


def holds_a_lossy_stream(loader: Any) -> bool:
    """Whether ``loader`` holds a Hugging Face stream whose ``state_dict`` is not known to be complete.

    That state leaves out a shuffle buffer, and loses rows behind a filter or a batched map. Other versions have
    lost rows behind any map, or at the second resume. So only what the tests show to be exact is trusted.
    """
    visits = visit_parts(loader)
    parts = (visit.value for visit in visits if not (visit.parent and isinstance(visit.parent.value, ChecksItsStream)))
    return any(is_hugging_face_stream(part) and not _has_complete_state(part) for part in parts)


def _has_complete_state(stream: Any) -> bool:
    if sys.modules["datasets"].__version__ not in _TESTED_DATASETS_VERSIONS:
        return False
    step = stream._ex_iterable
    split = stream._distributed
    if split is not None and step.num_shards % split.world_size:
        return False  # The ranks then take turns at the rows.
    while type(step).__name__ in _STEPS_OF_A_ROW_MAP:
        if getattr(step, "batched", False) or getattr(step, "formatting", None):
            return False
        if inspect.iscoroutinefunction(getattr(step, "function", None)):
            return False
        step = step.ex_iterable
    return type(step).__name__ in ("ExamplesIterable", "ArrowExamplesIterable")


def describe_versions(dataset: Any) -> dict[str, str]:
    """The version of ``datasets``, if ``dataset`` is or holds one of its streams. Each shuffles them in its own way."""
    if "datasets" not in sys.modules or not isinstance(dataset, IterableDataset):
        return {}
    holds_a_stream = any(is_hugging_face_stream(visit.value) for visit in visit_parts(dataset))
    return {"datasets": sys.modules["datasets"].__version__} if holds_a_stream else {}


def sources_of(value: Any) -> list[Any] | None:
    """What a library's stream, or a step of one, reads from. None for any other object."""
    if is_mosaic_stream(value):
        firsts = (value.shards[offset] for offset in value.shard_offset_per_stream)
        return [_source_of_shards(stream, shard) for stream, shard in zip(value.streams, firsts, strict=True)]
    if is_hugging_face_stream(value):
        return [value._ex_iterable]
    if _is_a(value, "datasets.iterable_dataset", "_BaseExamplesIterable"):
        steps = [getattr(value, name, None) for name in ("ex_iterable", "ex_iterables")]
        return [*steps, *getattr(value, "kwargs", {}).values()]
    if _is_a(value, "datasets.utils.track", "TrackedIterableFromGenerator"):
        return list(value.args)
    return None


def describe_dataset(dataset: Any) -> Config | None:
    """What a library can tell of a dataset's identity, or None for a dataset of no known library."""
    if _is_a(dataset, "datasets", "Dataset"):
        rows = dataset.with_format("arrow")[spread_indices(len(dataset), _ROWS)].to_pylist() if len(dataset) else []
        # The library's fingerprint also changes when the same files are copied to a new machine, so it only warns.
        return {"data": {FINGERPRINT: fingerprint(*rows)}, BITWISE: {"datasets fingerprint": dataset._fingerprint}}
    if is_hugging_face_stream(dataset):
        return {"data": {"shards": dataset.num_shards}}
    if is_mosaic_stream(dataset):
        shards = [(shard.samples, [(raw.bytes, raw.hashes) for raw, _ in shard.file_pairs]) for shard in dataset.shards]
        settings = {name: getattr(dataset, name) for name in _MOSAIC_SETTINGS}
        sizes = {"epoch_size": int(dataset.epoch_size), "streams": [int(stream.choose) for stream in dataset.streams]}
        return {"data": {"shards": _digest(shards), **settings, **sizes}}
    if _is_a(dataset, "litdata", "StreamingDataset"):
        described = {"shuffle": dataset.shuffle, "shuffle_seed": dataset.seed}
        if (index := Path(dataset.input_dir.path or "", "index.json")).is_file():
            described["chunks"] = _digest(json.loads(index.read_bytes())["chunks"])
        return {"data": described}
    return None


def _source_of_shards(stream: Any, first_shard: Any) -> str:
    """A cache may be anywhere, and may hold nothing yet."""
    raw, compressed = first_shard.file_pairs[0]
    folder = str(stream.remote or stream.local)
    return posixpath.join(folder.rstrip("/"), stream.split, (compressed or raw).basename)


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
