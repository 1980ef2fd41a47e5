"""DDP, the job's store, and the shards of ``torch.distributed.checkpoint``."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint import default_planner as dcp_planner
from torch.distributed.checkpoint import filesystem as dcp_files
from torch.distributed.checkpoint import metadata as dcp_metadata

ShardedTensor = sharded_tensor.ShardedTensor


def fix_buckets(ddp: Any) -> None:
    """Have DDP average the parameters that are trainable now, in buckets that depend on nothing else.

    By itself it uses one bucket for a process's first step and others from then on. On three or more ranks that
    changes the order of the additions, and so the bits after each restart. Last to first is about the order in
    which gradients come, so they are still sent while the backward pass runs.
    """
    ddp._remove_autograd_hooks()
    parameters, are_sparse = ddp._build_params_for_reducer()
    if not ddp.find_unused_parameters:  # With that, DDP keeps its first buckets.
        parameters, are_sparse = parameters[::-1], are_sparse[::-1]
    ddp._ddp_init_helper(parameters, are_sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, hook_state in hooks:
        ddp.register_comm_hook(hook_state, hook)


def shared_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def shard_place(file: str, start: int, length: int) -> Any:
    return dcp_files._StorageInfo(file, start, length)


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
        mock.patch.object(dcp_files, "pickle", types.SimpleNamespace(load=load_index)),
        mock.patch.object(dcp_planner, "torch", Torch()),
    ):
        yield
