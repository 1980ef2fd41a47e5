"""Write a sharded checkpoint. Each rank works out its own share, with no word from the others.

torch's planner would have every rank compare all ranks' plans. Here only rank 0 sees them, when it writes the index.
"""

import functools
import math
import pickle
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.tensor import DTensor

from composer_ft.checkpoint import sharded
from composer_ft.errors import CheckpointError
from composer_ft.objects.tensors import tensor_bytes
from composer_ft.storage.commit import Part
from composer_ft.torch_utils.internals.distributed import shard_offsets, shard_place
from composer_ft.utils import tree

_MODEL = "state.model."
_COMPOSERS_KEYS = ("model", "optimizers")
_SHARDED = torch.empty(0)
"""Holds a sharded tensor's place while torch names the other values."""
_SLOT = 4096
"""Other values than tensors are padded to a multiple, so that the index stays the same. A zip file may end so."""


class Item(NamedTuple):
    """One thing in a rank's file: a shard, a whole tensor or any other value."""

    name: str
    value: Any
    offsets: tuple[int, ...] | None = None
    """Of a tensor, within the whole one of this ``shape``."""
    shape: tuple[int, ...] = ()


class _Plan(NamedTuple):
    """How one ``DTensor`` is saved, for as long as it has this ``form``."""

    form: tuple[Any, ...]
    name: str
    description: str
    offsets: tuple[int, ...] | None
    """None if this rank does not write its shard."""


class ShardPlanner:
    """Finds this rank's share of each save, and remembers the plan of each tensor."""

    def __init__(self) -> None:
        self._plans: dict[tree.Path, _Plan] = {}

    def split(self, payload: dict[str, Any], resume: dict[str, Any]) -> tuple[Any, Any, list[Item]]:
        """The two with descriptions in place of sharded tensors, and the shards that this rank writes."""
        items: list[Item] = []
        with torch.no_grad():
            described = functools.partial(self._described, items)
            return tree.mapped(payload, described), tree.mapped(resume, described, ("",)), items

    def _described(self, items: list[Item], path: tree.Path, value: Any) -> Any:
        if isinstance(value, DTensor):
            plan = self._plan(path, value)
            if plan.offsets is not None:
                items.append(Item(plan.name, value.to_local().detach(), plan.offsets, tuple(value.shape)))
            return plan.description
        if not sharded.is_sharded(value):
            return value
        name = _name_of(path)
        for shard in value.local_shards():
            items.append(Item(name, shard.tensor.detach(), tuple(shard.metadata.shard_offsets), tuple(value.shape)))
        return sharded.describe(name, value)

    def _plan(self, path: tree.Path, tensor: DTensor) -> _Plan:
        form = tensor.shape, tensor.dtype, tensor.placements, tensor.device_mesh
        if (plan := self._plans.get(path)) is None or plan.form != form:
            name = _name_of(path)
            offsets = shard_offsets(tensor) if _is_this_ranks_to_write(name, tensor) else None
            plan = self._plans[path] = _Plan(form, name, sharded.describe(name, tensor), offsets)
        return plan


def _name_of(path: tree.Path) -> str:
    name = ".".join(map(str, path))
    return name if path[0] == "state" and path[1] in _COMPOSERS_KEYS else f"others.{name}"


def _is_this_ranks_to_write(name: str, tensor: DTensor) -> bool:
    """The name chooses one among the ranks that hold the same shard, so that all have about as much to write."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None or (tensor.numel() and not tensor.to_local().numel()):
        return False
    number = zlib.crc32(name.encode())
    for dim, placement in enumerate(tensor.placements):
        if not hasattr(placement, "dim"):
            number, chosen = divmod(number, mesh.size(dim))
            if coordinate[dim] != chosen:
                return False
    return True


def weights_among(items: list[Item]) -> list[tuple[str, Any]]:
    return [(item.name.removeprefix(_MODEL), item.value) for item in items if item.name.startswith(_MODEL)]


class Unsharded:
    """The rest of an ``outline``, which is rank 0's to write. It has Composer's names, for that one's ``load_path``."""

    def __init__(self, outline: dict[str, Any]) -> None:
        state = {**outline["state"], "dataset_state": {"train": None, "eval": {}}}
        for key in _COMPOSERS_KEYS:
            state[key] = tree.mapped(state[key], lambda _, value: _SHARDED if sharded.description_in(value) else value)
        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner({"state": state, "rng": outline["rng"]}, is_coordinator=True)
        self.items = [_whole(name, value) for name, value in planner.state_dict.items() if value is not _SHARDED]
        self._paths = planner.mappings

    def index(self, written_by_rank: list[bytes]) -> Part:
        """Make ``.metadata``, from what each rank's part has returned."""
        content = _index(tuple(written_by_rank), tuple(self._paths.items()))
        return Part("index", ".metadata", lambda file: file.write(content))


@functools.lru_cache(maxsize=1)
def _index(written_by_rank: tuple[bytes, ...], paths: tuple[tuple[str, Any], ...]) -> bytes:
    """It takes seconds of the GIL for a large model on many ranks, and is mostly that of the last save."""
    places = {}
    entries: dict[str, Any] = {}
    for rank, written in enumerate(written_by_rank):
        for one in pickle.loads(written):
            key = dcp_metadata.MetadataIndex(one.name, one.offsets)
            if key not in places:  # Replicas that do not know of each other have written it twice.
                places[key] = shard_place(_file_of(rank), one.start, one.length)
                _enter(one, entries)
    _check_whole(entries)
    return pickle.dumps(dcp.Metadata(entries, dict(paths), places))


def _whole(name: str, value: Any) -> Item:
    if isinstance(value, torch.Tensor):
        return Item(name, value.detach(), (0,) * value.ndim, tuple(value.shape))
    return Item(name, value)


class Written(NamedTuple):
    """An ``Item``, with its place in the file for its value."""

    name: str
    offsets: tuple[int, ...] | None
    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype | None
    start: int
    length: int


def part(items: list[Item], rank: int) -> Part:
    """This rank's file. Writing it gives a list of ``Written``, pickled so that rank 0 need only compare it."""
    return Part("shard", _file_of(rank), lambda file: pickle.dumps(list(_write(items, file))), tensor_bytes(items))


def _write(items: list[Item], file: Any) -> Iterator[Written]:
    for name, value, offsets, shape in items:
        start = file.size
        form: tuple[tuple[int, ...], torch.dtype | None] = (), None
        if offsets is not None:
            value = value.cpu()
            if value.untyped_storage().nbytes() != value.nbytes:  # torch would save all that it views.
                value = value.clone()
            form = tuple(value.shape), value.dtype
        torch.save(value, file)
        if offsets is None:
            file.write(bytes((start - file.size) % _SLOT))
        yield Written(name, offsets, shape, *form, start, file.size - start)


def _enter(written: Written, entries: dict[str, Any]) -> None:
    if written.offsets is None or written.dtype is None:
        entries[written.name] = dcp.BytesStorageMetadata()
        return
    if written.name not in entries:
        properties = dcp_metadata.TensorProperties(written.dtype)
        entries[written.name] = dcp.TensorStorageMetadata(properties, torch.Size(written.shape), [])
    chunk = dcp.ChunkStorageMetadata(torch.Size(written.offsets), torch.Size(written.sizes))
    entries[written.name].chunks.append(chunk)


def _check_whole(entries: dict[str, Any]) -> None:
    """A reader would leave a missing part as it finds it in memory."""
    for name, entry in entries.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            count = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
            if count != math.prod(entry.size):
                raise CheckpointError(f"The ranks' shards of {name} have {count:,} values, not {tuple(entry.size)}.")


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"
