"""Read and load a trainer's model: its structure, and its ``state_dict`` under Composer's keys."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from composer.core import State
from composer.loggers import Logger
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.checkpoint.state import model_state
from composer_ft.checkpoint.state.parameters import bare_model, named_parameters, outside_the_model
from composer_ft.composer_adapter import parallel
from composer_ft.composer_adapter.state.trainer_objects import TrainerObjects

_KEYS_THAT_STAY: WeakKeyDictionary[torch.nn.Module, list[str]] = WeakKeyDictionary()


def state_dict(state: State) -> dict[str, Any]:
    """The model's weights. Shards stay shards, whatever ``state_dict_type`` says."""
    if state.fsdp_config is not None:
        # FSDP1 makes copies of its shards, for which the GPU may have no room.
        return get_model_state_dict(state.model, options=StateDictOptions(cpu_offload=parallel.is_fsdp1(state)))
    # Composer's way takes several times as long, to rename keys that in most models stay as they are.
    model = bare_model(state.model)
    plain = model.state_dict()
    if list(plain) == _KEYS_THAT_STAY.get(model):
        return plain
    renamed = state.get_model_state_dict()
    _KEYS_THAT_STAY[model] = list(plain) if renamed.keys() == plain.keys() else []
    return renamed


def restore_structure(
    state: State, snapshot: Snapshot, objects: TrainerObjects, only_if_it_differs: bool, undoes_changes: bool = True
) -> list[str]:
    """Rebuild what training had changed in the model, so that the weights fit. Return what could not be rebuilt."""
    if (saved := snapshot.part("model_objects")) is None:
        model_state.size_placeholders(bare_model(state.model), snapshot.weights)
        return []
    with_structure = not only_if_it_differs or bool(model_state.mismatches(state_dict(state), snapshot.weights))
    return objects.restore_model(saved, with_structure, undoes_changes)


def restore(state: State, logger: Logger, snapshot: Snapshot, objects: TrainerObjects) -> None:
    """Load the weights whose names and shapes match, also those that only the optimizer holds."""
    weights = snapshot.weights
    given = copy.copy(weights)  # Composer renames keys in the dictionary that it is given.
    if state.fsdp_config is not None:
        parallel.reshard(state)
        set_model_state_dict(state.model, given, options=StateDictOptions(strict=False))
    else:
        for key in model_state.of_another_shape(state_dict(state), weights):
            del given[key]
        # Only the model goes in, as Composer would call eval() on any algorithms beside it.
        state.load_model_state({"model": given}, logger, strict=False)
        if (saved := snapshot.part("model_objects")) is not None:
            if any(key.endswith(model_state.EXTRA_STATE) for key in weights):
                objects.restore_model(saved, with_structure=False, undoes_changes=False)
            model_state.refill_tensors(bare_model(state.model), weights, saved)
    outside = snapshot.part("outside_the_model") or {}
    for name, parameter in outside_the_model(named_parameters(state.model, state.optimizers)).items():
        if name in outside and outside[name].shape == parameter.shape:
            parameter.detach().copy_(outside[name])
