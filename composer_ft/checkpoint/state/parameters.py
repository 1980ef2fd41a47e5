"""Name a model's parameters, and key an optimizer's ``state_dict`` by those names, as Composer's checkpoints do.

Composer's own code for this takes a dummy step on an optimizer without state, fails on a parameter that never had a
gradient, and drops the state of frozen ones.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from composer_ft.objects import fields, policies
from composer_ft.objects.walk import walk
from composer_ft.torch_utils.distributed import world_size

_OUTSIDE = "<outside the model>"
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OF_EVERY_OPTIMIZER = ("state", "param_groups")


def bare_model(model: torch.nn.Module) -> torch.nn.Module:
    """The model without its DDP wrapper."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def saved_name(name: str) -> str:
    """A tensor's name without the wrappers of compiling, activation checkpointing and FSDP1."""
    return _WRAPPERS.sub("", name) if "_mod" in name else name


def parameter_names(model: torch.nn.Module) -> list[str]:
    """The checkpoint names of the model's parameters. A tied parameter is there under each of its names."""
    return [saved_name(name) for name, _ in bare_model(model).named_parameters(remove_duplicate=False)]


def named_parameters(model: torch.nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, torch.Tensor]:
    """The model's parameters under their checkpoint names, then any others that the optimizers hold."""
    named: dict[str, torch.Tensor] = {saved_name(name): p for name, p in bare_model(model).named_parameters()}
    inside = set(map(id, named.values()))
    outside = [parameter for parameter in parameters_of(*optimizers) if id(parameter) not in inside]
    return named | {f"{_OUTSIDE}.{number}": parameter for number, parameter in enumerate(outside)}


def outside_the_model(parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of the ``named_parameters`` that only an optimizer holds."""
    return {name: value for name, value in parameters.items() if name.startswith(_OUTSIDE)}


def parameters_of(*optimizers: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"])


def optimizers_within(optimizer: Optimizer) -> dict[str, Optimizer]:
    """``optimizer`` and all that it wraps, at any depth, by their paths from it."""
    rules = policies.OptimizerRules(())

    def policy_of(value: Any, parent: Any) -> Any:
        if policies.is_an_optimizer(value):
            skipped.update(id(vars(value).get(name)) for name in _OF_EVERY_OPTIMIZER)
        return None if id(value) in skipped or isinstance(value, torch.nn.Module) else rules(value, parent)

    skipped: set[int] = set()
    visits = walk(optimizer, "optimizer", policies.OPTIMIZER, policy_of)
    return {visit.path: visit.value for visit in visits if policies.is_an_optimizer(visit.value)}


def own_state(optimizer: Optimizer) -> MutableMapping[Any, Any] | None:
    """The optimizer's state by parameter, unless it only shows that of others through a property."""
    state = fields.attributes_of(optimizer).get("state")
    return state if isinstance(state, MutableMapping) else None


def own_state_dict(optimizer: Optimizer) -> Any:
    """What ``optimizer.state_dict()`` returns, or None if that fails, as it does while ranks share out the state."""
    # Layer freezing takes parameters out of their groups but leaves their state, on which state_dict() fails.
    state = own_state(optimizer) or {}
    in_groups = set(map(id, parameters_of(optimizer)))
    left = [key for key in state if isinstance(key, torch.Tensor) and id(key) not in in_groups]
    left_behind = {parameter: state.pop(parameter) for parameter in left}
    try:
        return optimizer.state_dict()
    except Exception:
        return None
    finally:
        state.update(left_behind)


def has_torchs_layout(state_dict: Any, optimizer: Optimizer) -> bool:
    """Whether ``state_dict`` has torch's ``state`` and ``param_groups``, with groups of the optimizer's sizes."""
    if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get("state"), Mapping):
        return False
    groups = state_dict.get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, Mapping) and "params" in group for group in groups):
        return False
    return [len(group["params"]) for group in groups] == [len(group["params"]) for group in optimizer.param_groups]


@dataclass(frozen=True)
class NamedOptimizer:
    """An optimizer, with the names under which a checkpoint holds its parameters."""

    optimizer: Optimizer
    parameters: dict[str, torch.Tensor]
    """From ``named_parameters``."""
    device: torch.device
    """The device that this rank trains on."""
    fsdp1_model: torch.nn.Module | None
    """The model, if FSDP1 shards it. FSDP1 cuts tensors anywhere, and only torch can put their state into shape."""

    @property
    def kind(self) -> str:
        return type(self.optimizer).__qualname__

    def in_composers_layout(self, state_dict: Any) -> dict[str, Any]:
        """``state_dict`` with names in place of indices. If its layout is not torch's, read the optimizer directly."""
        optimizer = self.optimizer
        if self.fsdp1_model is not None and self._has_state_on_any_rank():  # Without state, torch would take a step.
            return dict(
                get_optimizer_state_dict(self.fsdp1_model, optimizer, options=StateDictOptions(cpu_offload=True))
            )
        name_of = {id(parameter): name for name, parameter in self.parameters.items()}
        groups = [{**group, "params": [name_of[id(p)] for p in group["params"]]} for group in optimizer.param_groups]
        # Every parameter gets an entry, as Composer's load_path needs one for each.
        states: dict[Any, Any] = {name: {} for group in groups for name in group["params"]}
        if not has_torchs_layout(state_dict, optimizer):
            for inner in optimizers_within(optimizer).values():
                for key, entry in (own_state(inner) or {}).items():
                    if id(key) in name_of and not states.get(name_of[id(key)]):
                        states[name_of[id(key)]] = entry
            return {"state": states, "param_groups": groups}

        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        names = dict(zip(indices, (name for group in groups for name in group["params"]), strict=True))
        live = {name_of[id(key)]: entry for key, entry in (own_state(optimizer) or {}).items() if id(key) in name_of}
        states.update({name: entry for name, entry in live.items() if name not in states})  # Those in no group.
        states.update({names.get(key, key): entry for key, entry in state_dict["state"].items()})
        return {**state_dict, "state": states, "param_groups": groups}

    def _has_state_on_any_rank(self) -> bool:
        flag = torch.tensor([bool(self.optimizer.state)], dtype=torch.uint8, device=self.device)
        if world_size() > 1:
            torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MAX)
        return bool(flag)
