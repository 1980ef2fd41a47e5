"""Keep a model under DDP or FSDP consistent with what the script and the hooks do to it."""

from collections.abc import Mapping
from typing import Any

import torch
from composer.core import State
from composer.distributed import prepare_ddp_module
from composer.utils import dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from composer_ft.data.loader import ResumableLoader
from composer_ft.torch_utils.internals.distributed import fix_buckets
from composer_ft.utils.logging import first_few


def why_not_resumable(config: Any, model: Any) -> str | None:
    """The kind of parallelism that cannot be restored exactly, if the trainer is given one, and the way out."""
    tensor_parallel = _setting(config, "tp", None)
    if tensor_parallel is not None and _setting(tensor_parallel, "tensor_parallel_degree", 1) > 1:
        return "tensor parallelism (use FSDP alone)"
    if not _setting(_setting(config, "fsdp", None), "use_orig_params", True):
        return "FSDP's use_orig_params=False (leave that at True)"
    if isinstance(model, torch.nn.Module) and _is_sharded(model):
        return "a model that is sharded already (leave the sharding to parallelism_config)"
    return None


def check_loader(state: State) -> None:
    """The ranks of a tensor-parallel group must get the same samples."""
    if state.tp_config is not None and isinstance(state.dataloader, ResumableLoader):
        raise ValueError("ResumableLoader gives each rank other samples, so it cannot go with tensor parallelism.")


def _setting(config: Any, name: str, default: Any) -> Any:
    """Composer takes each config as a dictionary or as an object."""
    return config.get(name, default) if isinstance(config, Mapping) else getattr(config, name, default)


def _is_sharded(model: torch.nn.Module) -> bool:
    is_wrapped = any(isinstance(module, FullyShardedDataParallel | FSDPModule) for module in model.modules())
    return is_wrapped or any(isinstance(parameter, DTensor) for parameter in model.parameters())


def is_replicated(state: State) -> bool:
    """Whether each rank has the whole model."""
    return state.fsdp_config is None and state.tp_config is None and not _is_sharded(state.model)


def asks_for_shards(config: Any, model: Any) -> bool:
    """As ``is_replicated`` will deny, from the arguments of a trainer that is still to be built."""
    has_a_config = any(_setting(config, name, None) is not None for name in ("fsdp", "fsdp2", "tp"))
    return has_a_config or (isinstance(model, torch.nn.Module) and _is_sharded(model))


def is_fsdp1(state: State) -> bool:
    return state.fsdp_config is not None and any(
        isinstance(module, FullyShardedDataParallel) for module in state.model.modules()
    )


def reshard(state: State) -> None:
    """Put FSDP2's shards back. An evaluation leaves whole copies in place of the parameters that the optimizer has."""
    for module in _fsdp2_modules(state):
        module.reshard()


def exactness_warnings(state: State) -> list[str]:
    """Why the sharding may keep a resume from being exact, with the fix."""
    if state.fsdp_config is None or dist.get_world_size() == 1 or is_fsdp1(state):
        return []
    whole = [name for name, p in state.model.named_parameters() if p.requires_grad and not isinstance(p, DTensor)]
    fix = "build them before the trainer, within a child module of the model"
    return [f"FSDP does not keep {first_few(whole)} equal between the ranks: {fix}"] if whole else []


def average_on_gloo(state: State) -> None:
    """Make FSDP2 average the gradients on gloo, which in torch 2.7 gives their sum when asked for the mean."""
    ranks = dist.get_world_size()
    if ranks == 1 or state.fsdp_config is None or state.device.dist_backend != "gloo":
        return
    mean = torch.zeros(1)
    torch.distributed.reduce_scatter_tensor(mean, torch.ones(ranks), op=torch.distributed.ReduceOp.AVG)
    if mean != 1:
        for module in _fsdp2_modules(state):
            module.set_all_reduce_hook(lambda gradients: gradients.div_(ranks))  # type: ignore[arg-type]


def _fsdp2_modules(state: State) -> list[FSDPModule]:
    if state.fsdp_config is None:
        return []
    return [module for module in state.model.modules() if isinstance(module, FSDPModule)]


class GradientSync:
    """Rebuilds DDP's reducer whenever the trainable parameters change. By itself, DDP chooses them only once."""

    def __init__(self, state: State) -> None:
        self._is_ddp = dist.get_world_size() > 1 and state.fsdp_config is None and not _is_sharded(state.model)
        # Holding the tensors keeps their ids from being used again.
        self._known = {id(parameter): parameter for parameter in state.model.parameters()} if self._is_ddp else {}
        self._built_for: tuple[list[int], bool] | None = None

    def forget(self) -> None:
        """Force a rebuild. After an error, DDP may still be waiting for the gradients of the step that failed."""
        self._built_for = None

    def follow(self, state: State) -> None:
        """Have DDP average exactly the parameters that are trainable now. It runs before every step."""
        if not self._is_ddp:
            return
        parameters = list(state.model.parameters())
        trainable = [id(parameter) for parameter in parameters if parameter.requires_grad]
        find_unused = any(algorithm.find_unused_parameters for algorithm in state.algorithms)
        if (trainable, find_unused) == self._built_for or not trainable:
            return
        with torch.no_grad():
            for parameter in parameters:
                if id(parameter) not in self._known:
                    dist.broadcast(parameter.detach(), src=0)  # Each rank has drawn its own first weights.
        if not isinstance(state.model, DistributedDataParallel):
            state.model = prepare_ddp_module(state.model, find_unused)
        vars(state.model)["find_unused_parameters"] |= find_unused
        fix_buckets(state.model)
        self._known = {id(parameter): parameter for parameter in parameters}
        self._built_for = (trainable, find_unused)
