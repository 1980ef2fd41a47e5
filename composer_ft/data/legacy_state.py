"""Read what storage formats 1 and 2 saved of the objects in loaders and models.

They have one entry for each path: a generator's state, with its class after the path; an object's changed
attributes; or a stream's epoch.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from composer_ft.objects import changes, fields, policies
from composer_ft.objects.graph import Node, Scope

_GENERATORS = (":Generator", ":RandomState", ":Random")


def converted(scope: Scope, states: Mapping[str, Any]) -> changes.Saved:
    """In the form that ``changes.restore`` takes."""
    changed = {}
    for name, node in scope:
        key = f"{name}:{node.kind}"
        if fields.is_generator(node.value) and key in states:
            changed[key] = {fields.CONTENT: states[key]}
        elif isinstance(states.get(name), dict) and node.owner is None:
            changed[key] = states[name]
    return {"changed": changed, "unsaved": {}}


def without_classes(states: Mapping[str, Any]) -> dict[str, Any]:
    """The changed fields by key, for objects that are not built and whose class is therefore left empty."""
    changed = {}
    for path, state in states.items():
        if path.endswith(_GENERATORS):
            changed[path] = {fields.CONTENT: state}
        elif isinstance(state, dict):
            changed[f"{path}:"] = state
    return changed


def is_known_unchanged(node: Node, name: Any) -> bool:
    """Whether a field that such a checkpoint does not hold is known to have been unchanged."""
    value = node.value
    if node.owner is not None or type(value).__module__.startswith("torch."):
        return False
    is_a_sampler = node.policy is policies.SAMPLER and not isinstance(value, DistributedSampler)
    field = fields.attributes_of(value).get(name)
    return policies.is_an_epoch(name, field) or (is_a_sampler and not isinstance(field, dict | bool | str))


def restore_model(model: torch.nn.Module, states: Mapping[str, Any], was_in_ddp: bool) -> None:
    """Put back the modules' numbers and generators, which those formats saved with the data's position."""
    modules = dict(model.named_modules())
    for key, state in states.items():
        _, number, path = key.split("/", 2)
        if number != "0" or key.startswith("dataset/"):
            continue
        if was_in_ddp:
            path = path.removeprefix("module").removeprefix(".") if path else "DDP itself"
        owner, _, name = path.rpartition(".")
        if path in modules and isinstance(state, dict):
            vars(modules[path]).update(state)
        elif owner in modules and fields.is_generator(generator := vars(modules[owner]).get(name)):
            fields.set_fields(generator, {fields.CONTENT: state})
