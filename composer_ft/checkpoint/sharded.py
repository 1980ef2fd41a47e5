"""Checkpoints of a sharded model, in the layout of ``torch.distributed.checkpoint``. No rank holds a whole tensor.

The *outline* is the state with a description in place of each sharded tensor: its name, shape and type.
``.metadata`` says where each shard of that name lies, so any number of ranks can read their parts of it.
``shard_writing`` writes them.
"""

import io
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from composer_ft.checkpoint import safe_load
from composer_ft.torch_utils.internals.distributed import ShardedTensor
from composer_ft.utils import tree

_MARK = "composer_ft sharded tensor "
"""A description is this, and then JSON text."""


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor | ShardedTensor)


def local_part(value: Any) -> Any:
    """Return this rank's shard of a sharded tensor, and any other value as it is."""
    if isinstance(value, ShardedTensor):
        return next(iter(local_tensors(value)), torch.empty(0))
    return value.to_local() if isinstance(value, DTensor) else value


def local_tensors(value: Any) -> list[torch.Tensor]:
    """Return this rank's parts of a tensor, sharded or not, and none for any other value."""
    if isinstance(value, ShardedTensor):
        return [shard.tensor for shard in value.local_shards()]
    return [local_part(value)] if isinstance(value, torch.Tensor) else []


def describe(name: str, tensor: Any) -> str:
    """What stands for a sharded tensor in the outline."""
    dims = [getattr(placement, "dim", None) for placement in getattr(tensor, "placements", ())]
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _MARK + json.dumps({"name": name, "shape": list(tensor.shape), "dtype": dtype, "dims": dims})


def description_in(value: Any) -> dict[str, Any] | None:
    """Read what ``describe`` has given. None for any other value."""
    return json.loads(value.removeprefix(_MARK)) if isinstance(value, str) and value.startswith(_MARK) else None


def read(outline: Any, index: BinaryIO, open_shard: Callable[[str], BinaryIO], live: Mapping[str, Any]) -> Any:
    """Fill ``outline`` with tensors: this rank's shards of those that are sharded in ``live``, the others whole."""
    wanted: dict[str, torch.Tensor] = {}

    def allocated(path: tree.Path, value: Any) -> Any:
        if (description := description_in(value)) is None:
            return value
        wanted[description["name"]] = _empty(description, _live_tensor(path, live), live)
        return wanted[description["name"]]

    values = tree.mapped(outline, allocated)
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    metadata = safe_load.load_shard_index(index)
    planner.set_up_planner(wanted, metadata)
    pieces = [(metadata.storage_data[item.storage_index], item) for item in planner.create_local_plan().items]
    pieces.sort(key=lambda piece: (piece[0].relative_path, piece[0].offset))
    for name, of_file in itertools.groupby(pieces, lambda piece: piece[0].relative_path):
        with open_shard(name) as file:
            for place, item in of_file:
                file.seek(place.offset)
                tensor = safe_load.read(io.BytesIO(file.read(place.length)), name, trusted=False)
                for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                    tensor = tensor.narrow(dim, start, length)
                planner.resolve_tensor(item).detach().copy_(tensor)
    return values


def cut_to_fit(values: Any, live: Mapping[str, Any]) -> Any:
    """Keep this rank's shard of each whole tensor that is sharded in ``live``."""

    def cut(path: tree.Path, value: Any) -> Any:
        like = _live_tensor(path, live) if type(value) is torch.Tensor else None
        if not isinstance(like, DTensor) or like.shape != value.shape:
            return value
        return dtensor.distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)

    return tree.mapped(values, cut)


def _live_tensor(path: tree.Path, live: Mapping[str, Any]) -> Any:
    """Find the model's tensor that ``path`` is about: optimizers and algorithms keep their state under its name."""
    return next((live[key] for key in reversed(path) if isinstance(key, str) and key in live), None)


def _empty(description: dict[str, Any], like: Any, live: Mapping[str, Any]) -> torch.Tensor:
    """Allocate the tensor that ``description`` stands for, sharded as ``like`` is."""
    if like is None:  # It is kept under another name, such as in a list of master weights.
        like = next((value for value in live.values() if isinstance(value, DTensor)), None)
    shape = torch.Size(description["shape"])
    dtype = getattr(torch, description["dtype"])
    if isinstance(like, ShardedTensor) and like.shape == shape:  # FSDP1's, with a process_group of its own.
        return like.clone().to(dtype=dtype)
    if not isinstance(like, DTensor):
        return torch.empty(shape, dtype=dtype)
    if like.shape == shape:  # FSDP1's are on the host, and so this stays there too.
        return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    placements = like.placements
    if len(description["dims"]) == len(placements):
        placements = tuple(Replicate() if dim is None else Shard(dim) for dim in description["dims"])
    return dtensor.empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
