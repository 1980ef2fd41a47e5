"""Checkpoints of a sharded model, in the layout of ``torch.distributed.checkpoint``. No rank holds a whole tensor.

The *outline* is the state with a description in place of each sharded tensor: its name, shape and type.
``.metadata`` says where each shard of that name lies, so any number of ranks can read their parts of it.
"""

import functools
import io
import itertools
import json
import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from composer_ft import _composer, tree
from composer_ft.checkpoint import safe_load
from composer_ft.checkpoint.commit import Part
from composer_ft.team import Team

_MARK = "composer_ft sharded tensor "
"""A description is this, and then JSON text."""
_COMPOSERS_KEYS = ("model", "optimizers")


def is_sharded(value: Any) -> bool:
    return isinstance(value, DTensor | _composer.ShardedTensor)


def local_part(value: Any) -> Any:
    return value.to_local() if isinstance(value, DTensor) else value


class Shards:
    """One rank's share of a save."""

    def __init__(self, payload: dict[str, Any], resume: dict[str, Any], team: Team) -> None:
        self._team = team
        self._others: dict[str, Any] = {}
        self._planner = dcp.DefaultSavePlanner()
        plans = team.each("Planning the save", lambda: self._local_plan(payload, resume))
        # Every rank works out the same plan, which spares sending it around.
        self._plans, self._metadata = self._planner.create_global_plan(plans)

    def take_content(self) -> tuple[Any, Any, list[Any]]:
        """The outline, the resume state, and the items of this rank's file. Nothing live is held from then on."""
        items = [self._planner.lookup_object(item.index) for item in self._plans[self._team.rank].items]
        content = self._payload, self._resume, [_detached(each) for each in items]
        del self._planner, self._others, self._payload, self._resume
        return content

    def part(self, items: list[Any], size: int) -> Part:
        return Part("shard", _file_of(self._team.rank), functools.partial(_write, items), size)

    def index(self, places_by_rank: list[list[tuple[int, int]]]) -> Part:
        places = {
            item.index: _composer.shard_place(_file_of(rank), *place)
            for rank, (plan, of_rank) in enumerate(zip(self._plans, places_by_rank, strict=True))
            for item, place in zip(plan.items, of_rank, strict=True)
        }
        return Part("index", ".metadata", functools.partial(pickle.dump, replace(self._metadata, storage_data=places)))

    def _local_plan(self, payload: dict[str, Any], resume: dict[str, Any]) -> dcp.SavePlan:
        self._payload, self._resume = tree.mapped(payload, self._described), tree.mapped(resume, self._described, ("",))
        # The whole payload goes in, under Composer's names, so that its load_path reads the folder.
        state = {**self._payload["state"], **{key: payload["state"][key] for key in _COMPOSERS_KEYS}}
        state["dataset_state"] = {"train": None, "eval": {}}
        values = {"state": state, "rng": payload["rng"], "others": self._others}
        self._planner.set_up_planner(values, is_coordinator=self._team.rank == 0)
        plan = self._planner.create_local_plan()
        # What is not sharded is rank 0's to write, as in an unsharded checkpoint.
        own = [item for item in plan.items if self._team.rank == 0 or item.type.name == "SHARD"]
        return replace(plan, items=own)

    def _described(self, path: tree.Path, value: Any) -> Any:
        if not is_sharded(value):
            return value
        name = ".".join(map(str, path))
        if path[0] != "state" or path[1] not in _COMPOSERS_KEYS:
            self._others[name], name = value, f"others.{name}"
        dims = [getattr(each, "dim", None) for each in getattr(value, "placements", ())]
        dtype = str(value.dtype).removeprefix("torch.")
        return _MARK + json.dumps({"name": name, "shape": list(value.shape), "dtype": dtype, "dims": dims})


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _write(items: list[Any], file: Any) -> list[tuple[int, int]]:
    places = []
    for content in items:
        start = file.size
        if isinstance(content, torch.Tensor):
            content = content.cpu()
            if content.untyped_storage().nbytes() != content.nbytes:  # torch would save all that it views.
                content = content.clone()
        torch.save(content, file)
        places.append((start, file.size - start))
    return places


def read(outline: Any, index: BinaryIO, open_shard: Callable[[str], BinaryIO], live: Mapping[str, Any]) -> Any:
    """``outline`` with its tensors: this rank's shards of those that are sharded in ``live``, the others whole."""
    wanted: dict[str, torch.Tensor] = {}

    def allocated(path: tree.Path, value: Any) -> Any:
        if not (isinstance(value, str) and value.startswith(_MARK)):
            return value
        description = json.loads(value.removeprefix(_MARK))
        wanted[description["name"]] = _empty(description, _namesake(path, live))
        return wanted[description["name"]]

    values = tree.mapped(outline, allocated)
    planner, metadata = dcp.DefaultLoadPlanner(flatten_state_dict=False), safe_load.load_shard_index(index)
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
        like = _namesake(path, live) if type(value) is torch.Tensor else None
        if not isinstance(like, DTensor) or like.shape != value.shape:
            return value
        return dtensor.distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)

    return tree.mapped(values, cut)


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _namesake(path: tree.Path, live: Mapping[str, Any]) -> Any:
    """The model's tensor that ``path`` is about: optimizers and algorithms keep their state under its name."""
    return next((live[key] for key in reversed(path) if isinstance(key, str) and key in live), None)


def _empty(description: dict[str, Any], like: Any) -> torch.Tensor:
    shape, dtype = torch.Size(description["shape"]), getattr(torch, description["dtype"])
    if not isinstance(like, DTensor):
        return torch.empty(shape, dtype=dtype)
    placements = like.placements
    if like.shape != shape and len(description["dims"]) == len(placements):
        placements = tuple(Replicate() if dim is None else Shard(dim) for dim in description["dims"])
    return dtensor.empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
