"""Private parts of DDP, FSDP1, ``DTensor``, the job's key-value store and ``torch.distributed.checkpoint``."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint import default_planner as dcp_planner
from torch.distributed.checkpoint import filesystem as dcp_files
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import _random as dtensor_random

from composer_ft.utils import patching

ShardedTensor = sharded_tensor.ShardedTensor


def fix_buckets(ddp: Any) -> None:
    """Rebuild DDP's gradient buckets from the parameters that are trainable now, and keep them fixed.

    By itself DDP uses one bucket for a process's first step, and then rebuilds. On three or more ranks that changes
    the order of the additions, so a restart would not be bitwise exact. The parameters go last to first, about the
    order in which gradients arrive, so that communication still overlaps with the backward pass.
    """
    ddp._remove_autograd_hooks()
    parameters, are_sparse = ddp._build_params_for_reducer()
    if not ddp.find_unused_parameters:  # With that, DDP keeps its first buckets.
        parameters = parameters[::-1]
        are_sparse = are_sparse[::-1]
    ddp._ddp_init_helper(parameters, are_sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    hooks = ddp._comm_hooks
    ddp._comm_hooks = []
    for hook, hook_state in hooks:
        ddp.register_comm_hook(hook_state, hook)


def sizes_under_fsdp1(model: torch.nn.Module) -> dict[int, int]:
    """The whole size of each parameter that FSDP1 has cut down to this rank's part, by its ``id``."""
    flats: list[Any] = [unit._flat_param for unit in FullyShardedDataParallel.fsdp_modules(model)]
    cut = (flat for flat in flats if flat is not None and flat._params)
    return {id(parameter): size for flat in cut for parameter, size in zip(flat._params, flat._numels, strict=True)}


def shared_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far() -> int:
    """A count that grows with each collective of the default process group."""
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return 0
    group: Any = torch.distributed.group.WORLD
    with contextlib.suppress(RuntimeError):  # Only gloo and NCCL count.
        return int(group._get_sequence_number_for_group())
    return 0


def shard_place(file: str, start: int, length: int) -> Any:
    """The entry of a sharded checkpoint's ``.metadata`` that says where a shard's bytes are."""
    return dcp_files._StorageInfo(file, start, length)


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Where this rank's shard of a ``DTensor`` begins within the whole."""
    return tuple(tensor.__create_chunk_list__()[0].offsets)


def dtensor_rng_state() -> dict[str, torch.Tensor] | None:
    """The generator that random operations on a GPU's ``DTensor`` draw from. None until the first has run.

    It is None too in versions of torch in which they draw from the device's own.
    """
    states = getattr(dtensor_random._rng_tracker, "rng_states", None)
    return None if states is None else dict(states)


def set_dtensor_rng_state(states: dict[str, torch.Tensor] | None, mesh: Any) -> None:
    if not hasattr(dtensor_random.OffsetBasedRNGTracker, "rng_states"):
        return
    dtensor_random._rng_tracker = None
    if states is not None:
        dtensor_random.manual_seed(0, mesh)  # It makes the generator, with no collective.
        tracker: Any = dtensor_random._rng_tracker
        tracker.rng_states.update(states)


def is_part_of_a_shard_index(module: str, name: str) -> bool:
    if module == "torch":
        return name == "Size" or isinstance(getattr(torch, name, None), torch.dtype)
    if module == dcp_metadata.__name__:
        found = vars(dcp_metadata).get(name)
        return isinstance(found, type) and found.__module__ == module
    return (module, name) in (
        (dcp_files.__name__, "_StorageInfo"),
        ("torch.serialization", "_get_layout"),
        ("pathlib", "PosixPath"),
        ("collections", "OrderedDict"),
    )


@contextlib.contextmanager
def shards_read_by(load_index: Callable[[Any], Any], load_bytes: Callable[[Any], Any]) -> Iterator[None]:
    """Make ``torch.distributed.checkpoint`` use these in place of its two unrestricted unpicklers."""

    class Torch:
        def __getattr__(self, name: str) -> Any:
            return (lambda file, **options: load_bytes(file)) if name == "load" else getattr(torch, name)

    with (
        patching.replaced(dcp_files, "pickle", types.SimpleNamespace(load=load_index)),
        patching.replaced(dcp_planner, "torch", Torch()),
    ):
        yield
