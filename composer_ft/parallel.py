"""Keep a data-parallel model in step with what the script does to it."""

import torch
from composer.core import State
from composer.distributed import prepare_ddp_module
from composer.utils import dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from composer_ft import _composer
from composer_ft.notices import some


def is_fsdp1(state: State) -> bool:
    return state.fsdp_config is not None and any(
        isinstance(module, FullyShardedDataParallel) for module in state.model.modules()
    )


def reshard(state: State) -> None:
    """After an evaluation, FSDP2 leaves whole copies in place of the parameters that the optimizer knows."""
    for module in state.model.modules() if state.fsdp_config is not None else ():
        if isinstance(module, FSDPModule):
            module.reshard()


def doubts(state: State) -> list[str]:
    if state.fsdp_config is None or dist.get_world_size() == 1 or is_fsdp1(state):
        return []
    named = state.model.named_parameters()
    whole = [name for name, each in named if each.requires_grad and not isinstance(each, DTensor)]
    cure = "build them before the trainer, within a child module of the model"
    return [f"FSDP does not keep {some(whole)} equal between the ranks: {cure}"] if whole else []


def average_on_gloo(state: State) -> None:
    """FSDP2 asks for the mean of the gradients, but in torch 2.7 gloo gives their sum, which grows with the ranks."""
    ranks = dist.get_world_size()
    if ranks == 1 or state.fsdp_config is None or state.device.dist_backend != "gloo":
        return
    mean = torch.zeros(1)
    torch.distributed.reduce_scatter_tensor(mean, torch.ones(ranks), op=torch.distributed.ReduceOp.AVG)
    for module in state.model.modules() if mean != 1 else ():
        if isinstance(module, FSDPModule):
            module.set_all_reduce_hook(lambda gradients: gradients.div_(ranks))  # type: ignore[arg-type]


class GradientSync:
    """DDP decides once which parameters it averages. This decides again whenever the trainable ones change."""

    def __init__(self, state: State) -> None:
        self._is_ddp = dist.get_world_size() > 1 and state.fsdp_config is None
        # Holding the tensors keeps their ids from being used again.
        self._known = {id(each): each for each in state.model.parameters()} if self._is_ddp else {}
        self._built_for: tuple[list[int], bool] | None = None

    def forget(self) -> None:
        """After an error, DDP may still be waiting for the gradients of the step that failed."""
        self._built_for = None

    def follow(self, state: State) -> None:
        if not self._is_ddp:
            return
        parameters = list(state.model.parameters())
        trainable = [id(each) for each in parameters if each.requires_grad]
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
        _composer.fix_buckets(state.model)
        self._known, self._built_for = {id(each): each for each in parameters}, (trainable, find_unused)
