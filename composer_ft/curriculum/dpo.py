"""A stage of direct preference optimisation, whose reference is the model as it was when the stage began."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from composer.core import Algorithm, Event, State, get_precision_context
from composer.loggers import Logger
from torch.distributed.tensor import DTensor

from composer_ft.checkpoint.sharded import local_part
from composer_ft.checkpoint.state.parameters import named_parameters
from composer_ft.composer_adapter import parallel
from composer_ft.curriculum.components.models.preference_loss import LOG_PROBABILITIES, REFERENCE, is_pairs
from composer_ft.torch_utils.evaluating import without_side_effects

_RATE = re.compile("dropout|layerdrop|jitter")


class DPO(Algorithm):
    """Keeps a copy of the weights that can train, and gives each batch of pairs what that copy makes of it.

    The copy is this algorithm's state, so each checkpoint of the stage has it. Under LoRA it holds only the adapters.
    Dropout is off meanwhile, or the model would differ from its reference before it has learned anything.
    """

    def __init__(self, model: Any, beta: float) -> None:
        self.beta = beta
        self._model = model
        self._dropouts = list(_dropout_rates(model))
        self._weights: dict[str, torch.Tensor] = {}
        self._twin: torch.nn.Module | None = None

    def __repr__(self) -> str:
        return f"DPO(beta={self.beta})"

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weights = state["reference"]
        self._twin = None

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.BEFORE_TRAIN_BATCH, Event.BEFORE_FORWARD, Event.EVAL_BEFORE_FORWARD, Event.FIT_END)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event in (Event.BEFORE_TRAIN_BATCH, Event.FIT_END):
            for layer, name, rate in self._dropouts:
                setattr(layer, name, rate if event is Event.FIT_END else 0.0)
        if event is Event.BEFORE_TRAIN_BATCH and not self._weights:
            self._weights = {name: weight.detach().clone() for name, weight in self._trained(state).items()}
        if event in (Event.BEFORE_FORWARD, Event.EVAL_BEFORE_FORWARD) and is_pairs(state.batch):
            precision = get_precision_context(state.precision, state.precision_config)
            with self._reference(state) as net, without_side_effects(net), precision:
                reference = self._model.score(net, state.batch)[LOG_PROBABILITIES]
            state.batch = {**state.batch, REFERENCE: reference, "beta": reference.new_full([len(reference)], self.beta)}

    def _trained(self, state: State) -> dict[str, torch.Tensor]:
        parallel.reshard(state)
        weights = named_parameters(self._model, ())
        return {name: weight for name, weight in weights.items() if name not in self._model.base_names}

    @contextlib.contextmanager
    def _reference(self, state: State) -> Iterator[torch.nn.Module]:
        """Give the network with the reference's weights."""
        if not self._weights:  # No step has been trained.
            yield self._model.model
        elif state.fsdp_config is None:
            self._twin = self._twin or self._twin_of(self._model.model, self._trained(state))
            yield self._twin
        else:
            self._swap_shards(state)
            try:
                yield self._model.model
            finally:
                self._swap_shards(state)

    def _twin_of(self, net: torch.nn.Module, trained: dict[str, torch.Tensor]) -> torch.nn.Module:
        """Copy only the modules. The model itself must stay as it is, as a rank's survivors may save it at any time."""
        hooks = (value for module in net.modules() for name, value in vars(module).items() if "hooks" in name)
        shared: dict[int, Any] = {id(value): value for value in (*net.parameters(), *net.buffers(), *hooks)}
        for name, weight in trained.items():
            self._weights[name] = self._weights[name].to(weight.device)
            shared[id(weight)] = torch.nn.Parameter(self._weights[name], requires_grad=False)
        return copy.deepcopy(net, shared)

    @torch.no_grad()
    def _swap_shards(self, state: State) -> None:
        """FSDP's modules cannot be copied, so the reference takes the weights' place. No save falls within a step."""
        for name, weight in self._trained(state).items():
            assert isinstance(weight, DTensor) == isinstance(self._weights[name], DTensor)
            own = local_part(weight)
            other = local_part(self._weights[name])
            held = own.clone()
            own.copy_(other)
            other.copy_(held)


def _dropout_rates(model: torch.nn.Module) -> Iterator[tuple[Any, str, float]]:
    """Many of transformers' layers have no ``Dropout``, but keep a rate in an attribute or in their configuration."""
    configs = {id(config): config for layer in model.modules() if (config := vars(layer).get("config")) is not None}
    for holder in (*model.modules(), *configs.values()):
        for name, value in vars(holder).items():
            is_a_rate = name == "p" if isinstance(holder, torch.nn.Dropout) else _RATE.search(name)
            if is_a_rate and isinstance(value, float) and value > 0:
                yield holder, name, value
