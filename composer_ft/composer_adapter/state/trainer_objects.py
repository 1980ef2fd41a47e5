"""Remember the objects of a trainer as each fit finds them, so that a save can tell what training has changed."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from composer.core import State
from composer.loggers import LoggerDestination
from composer.models import HuggingFaceModel

from composer_ft.checkpoint.state import model_state, parameters
from composer_ft.checkpoint.state.hook_repair import HookRepair
from composer_ft.composer_adapter import parallel
from composer_ft.objects import changes, fields, policies
from composer_ft.objects.encoding import Decoder, Encoder
from composer_ft.objects.graph import Graph, Scope
from composer_ft.objects.walk import walk

_MOST_OBJECTS_OF_A_HOOK = 2000


def device_of(state: State) -> torch.device:
    return state.device.tensor_to_device(torch.empty(0)).device


class TrainerObjects:
    """Owns the graph in which the trainer's objects are remembered, and a scope in it for each component."""

    def __init__(self, state: State) -> None:
        self.graph = Graph()
        self.device = device_of(state)
        self.model = Scope()
        self.optimizer = Scope()
        self.schedulers = Scope()
        self.hooks = HookRepair(self.graph)
        self._seen_hooks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def see_fit(self, state: State, index: int) -> set[int]:
        """Remember what the script has built for a fit. Return the ids at which a walk through its data ends."""
        self.graph.begin_fit(index)
        model = parameters.bare_model(state.model)
        of_training = set(map(id, (*state.optimizers, *state.schedulers)))
        model_rules = policies.ModelRules(of_training, state.fsdp_config is not None, parallel.is_fsdp1(state))
        self.model.extend(self.graph.see(walk(model, "model", policies.MODULE, model_rules), f"{self.graph.fit}/"))
        for _, node in self.model:
            if isinstance(node.value, HuggingFaceModel):
                node.ignore(["labels"])  # It keeps each microbatch's for its metrics, and never reads them again.
        stops = {id(part) for part in (state.model, *model.modules(), *model.buffers())}
        stops.update(map(id, parameters.named_parameters(state.model, state.optimizers).values()))
        self.optimizer = Scope()
        self.schedulers = Scope()
        for optimizer in state.optimizers:
            within = parameters.optimizers_within(optimizer).values()
            states = {id(parameters.own_state(inner)) for inner in within}
            groups = {id(optimizer.param_groups), *map(id, optimizer.param_groups)}
            rules = policies.OptimizerRules(stops | states | set(map(id, state.schedulers)), groups)
            self._see(self.optimizer, optimizer, "optimizer", rules)
            stops |= states | groups | set(map(id, within))
        for number, scheduler in enumerate(state.schedulers):
            self._see(self.schedulers, scheduler, f"scheduler {number}", policies.OptimizerRules(stops))
        return stops | set(map(id, state.schedulers))

    def see_trunk(self, state: State, fits: int) -> None:
        """Remember what a branch's script has built, as if it were the first of the trunk's ``fits``."""
        self.graph.begin_trunk(fits)
        self.see_hooks([*state.algorithms, *state.callbacks], self.see_fit(state, 0))

    def see_hooks(self, hooks: Iterable[Any], stops: set[int]) -> None:
        """Remember the user's hooks, each only once: what one makes in training is not there at a restart."""
        counts: Counter[str] = Counter()
        for hook in hooks:
            name = type(hook).__qualname__
            counts[name] += 1
            is_built_in = fields.package_of(type(hook)) in ("composer", "composer_ft")
            if is_built_in or isinstance(hook, LoggerDestination) or id(hook) in self._seen_hooks:
                continue
            self._seen_hooks[id(hook)] = hook
            rules = policies.HookRules(hook, stops)
            visits = walk(hook, f"{name} {counts[name]}", policies.DATA, rules, _MOST_OBJECTS_OF_A_HOOK)
            self.graph.see(visits, f"{self.graph.fit}/", is_passive=True)
        self.graph.exclude(())  # All is seen, so what the last fit has made can be freed.

    def iterators(self) -> list[str]:
        """The attributes of the model, the optimizer and the schedulers that hold an iterator."""
        return [name for scope in (self.model, self.optimizer, self.schedulers) for name in scope.iterators()]

    def glance(self, state: State) -> list[Any]:
        """What the model's and the optimizer's objects hold. While these are the same objects, none has been set."""
        held: list[Any] = []
        for scope in (self.model, self.optimizer):
            for _, node in scope:
                held += node.glance()
        for module in parameters.bare_model(state.model).modules():
            if self.graph.node_of(module) is None:  # Training has added it.
                held += vars(module).values()
        return held

    def end_fit(self, encode_data: Callable[[Encoder], None]) -> None:
        """Note which objects the fit has made, so that the next does not take them for the script's."""
        encoder = Encoder(self.graph, {})
        for scope in (self.model, self.optimizer, self.schedulers):
            changes.capture(scope, encoder, skip=lambda node: isinstance(node.value, torch.Tensor))
        encode_data(encoder)
        self.graph.exclude(encoder.made)

    def decoder(self) -> Decoder:
        return Decoder(self.graph, {}, self.device)

    def restore_model(self, saved: dict[str, Any], with_structure: bool, undoes_changes: bool) -> list[str]:
        """Restore the model's objects, as ``model_state.restore_objects`` describes."""
        decoder = self.decoder()
        return model_state.restore_objects(self.graph, self.model, saved, decoder, with_structure, undoes_changes)

    def _see(self, scope: Scope, root: Any, name: str, rules: policies.OptimizerRules) -> None:
        scope.extend(self.graph.see(walk(root, name, policies.OPTIMIZER, rules), f"{self.graph.fit}/"))
