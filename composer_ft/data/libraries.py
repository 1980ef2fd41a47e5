"""What this package knows of other data libraries. It imports none of them: the user's script has, if it uses one."""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

import xxhash
from torch.utils.data import DistributedSampler, SequentialSampler

from composer_ft.changes import BITS, FINGERPRINT, Setup
from composer_ft.data.fingerprint import fingerprint_of_rows, spread_indices
from composer_ft.data.held import parts_of

_ROWS = 256
_TESTED_DATASETS_VERSIONS = ("4.8.5",)
_STEPS_OF_A_ROW_MAP = ("MappedExamplesIterable", "FormattedExamplesIterable", "RebatchedArrowExamplesIterable")
_STREAMING_SETTINGS = (
    "shuffle",
    "shuffle_seed",
    "shuffle_algo",
    "sampling_method",
    "batching_method",
    "partition_algo",
    "epoch_size",
)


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
    is_its_own = _is_a(sampler, "torchdata.stateful_dataloader.sampler", "RandomSampler")
    return not (
        is_its_own or hasattr(sampler, "state_dict") or type(sampler) in (SequentialSampler, DistributedSampler)
    )


def starts_each_epoch_afresh(loader: Any) -> bool:
    """Whether a dataset that has a ``state_dict`` is known to need only its epoch's number to be read again."""
    dataset = getattr(loader, "dataset", loader)
    is_combined = _is_a(dataset, "litdata", "CombinedStreamingDataset")
    return is_hugging_face_stream(dataset) or (is_combined and _is_a(loader, "litdata", "StreamingDataLoader"))


def prepare_for_state(loader: Any, state: Any) -> None:
    """Mend what LitData's ``load_state_dict`` leaves from before."""
    if _is_a(loader, "litdata", "StreamingDataLoader"):
        # Still set if a resumed epoch was not read to its end. It would then go on with that epoch's indices.
        loader.restore = False
        # Only workers learn the epoch from a loaded state, so the next state would name the wrong one.
        loader.dataset.reset_state_dict()
        loader.dataset.set_epoch(state["current_epoch"])


def holds_a_lossy_stream(loader: Any) -> bool:
    """Whether ``loader`` holds a Hugging Face stream whose ``state_dict`` is not known to be whole.

    That state leaves out a shuffle buffer, and loses rows behind a filter or a batched map. Other versions have
    lost rows behind any map, or at the second resume. So only what the tests show to be exact is trusted.
    """
    return any(is_hugging_face_stream(part) and not _has_whole_state(part) for _, part in parts_of(loader))


def _has_whole_state(stream: Any) -> bool:
    if sys.modules["datasets"].__version__ not in _TESTED_DATASETS_VERSIONS:
        return False
    step, split = stream._ex_iterable, stream._distributed
    if split is not None and step.num_shards % split.world_size:
        return False  # The ranks then take turns at the rows.
    while type(step).__name__ in _STEPS_OF_A_ROW_MAP:
        if getattr(step, "batched", False) or getattr(step, "formatting", None):
            return False
        if inspect.iscoroutinefunction(getattr(step, "function", None)):
            return False
        step = step.ex_iterable
    return type(step).__name__ in ("ExamplesIterable", "ArrowExamplesIterable")


def describe_dataset(dataset: Any) -> Setup | None:
    """What a library can tell of a dataset's identity, or None for a dataset of no known library."""
    if _is_a(dataset, "datasets", "Dataset"):
        rows = dataset.with_format("arrow")[spread_indices(len(dataset), _ROWS)].to_pylist() if len(dataset) else []
        # The library's fingerprint also changes when the same files are copied to a new machine, so it only warns.
        return {"data": {FINGERPRINT: fingerprint_of_rows(rows)}, BITS: {"datasets fingerprint": dataset._fingerprint}}
    if is_hugging_face_stream(dataset):
        return {"data": {"shards": dataset.num_shards}}
    if is_mosaic_stream(dataset):
        shards = [(shard.samples, [(raw.bytes, raw.hashes) for raw, _ in shard.file_pairs]) for shard in dataset.shards]
        settings = {name: getattr(dataset, name) for name in _STREAMING_SETTINGS}
        drawn = [int(stream.choose) for stream in dataset.streams]
        return {
            "data": {"shards": _digest(shards), **settings, "epoch_size": int(dataset.epoch_size), "streams": drawn}
        }
    if _is_a(dataset, "litdata", "StreamingDataset"):
        described = {"shuffle": dataset.shuffle, "shuffle_seed": dataset.seed}
        if (index := Path(dataset.input_dir.path or "", "index.json")).is_file():
            described["chunks"] = _digest(json.loads(index.read_bytes())["chunks"])
        return {"data": described}
    return None


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
