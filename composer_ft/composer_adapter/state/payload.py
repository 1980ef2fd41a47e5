"""Capture a trainer's state, and restore the small parts of it. ``restore.py`` has the order of a whole restore."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from composer.core import Callback, State, Time
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.checkpoint.state import hooks, model_state, optimizer_state, parameters
from composer_ft.checkpoint.state.parameters import NamedOptimizer, bare_model, named_parameters
from composer_ft.composer_adapter import parallel
from composer_ft.composer_adapter.builtins import gyro_dropout
from composer_ft.composer_adapter.internals.state import metadata_of, state_dict_without
from composer_ft.composer_adapter.internals.timing import last_batch_due
from composer_ft.composer_adapter.own_callbacks import OwnCallback
from composer_ft.composer_adapter.state import hook_state, model_weights
from composer_ft.composer_adapter.state.trainer_objects import TrainerObjects, device_of
from composer_ft.objects import changes
from composer_ft.objects.encoding import Encoder, PayloadEncoder
from composer_ft.objects.tensors import tensors_in
from composer_ft.torch_utils import rng
from composer_ft.torch_utils.distributed import global_rank
from composer_ft.torch_utils.internals.distributed import dtensor_rng_state, set_dtensor_rng_state
from composer_ft.torch_utils.internals.metrics import metric_state
from composer_ft.utils import tree

_CAPTURED_HERE = ("model", "optimizers", "schedulers", "algorithms", "callbacks", "dataset_state")
_LOOP_VALUES = ("train_metric_values", "eval_metric_values", "total_loss_dict")


def saved_callbacks(state: State) -> list[Callback]:
    """The callbacks whose ``state_dict`` goes into a snapshot."""
    return [callback for callback in state.callbacks if not isinstance(callback, OwnCallback)]


def named_optimizer(state: State) -> NamedOptimizer:
    """The trainer's optimizer, with the parameters that it and the model have now."""
    named = named_parameters(state.model, state.optimizers)
    fsdp1_model = state.model if parallel.is_fsdp1(state) else None
    return NamedOptimizer(state.optimizers[0], named, device_of(state), fsdp1_model)


def optimizers_entry(state: State) -> dict[str, Any]:
    """The ``optimizers`` entry of Composer's checkpoints."""
    named = named_optimizer(state)
    return {named.kind: named.in_composers_layout(parameters.own_state_dict(named.optimizer))}


def capture(state: State, position: dict[str, Any], objects: TrainerObjects) -> Snapshot:
    """This rank's view of ``state``, at that ``position`` in the data. ``gather_snapshot`` adds the other ranks'."""
    model = capture_model(state, objects)
    return capture_loop(state, position, objects).with_parts(model, capture_metadata(state))


def capture_metadata(state: State) -> Snapshot:
    return Snapshot({"state": metadata_of(state)}, {})


def capture_model(state: State, objects: TrainerObjects) -> Snapshot:
    """This rank's view of the model and the optimizer."""
    parallel.reshard(state)
    named = named_optimizer(state)
    model = bare_model(state.model)
    weights = model_weights.state_dict(state)
    optimizer_payload, exact_optimizer = optimizer_state.capture(named, objects.graph, objects.optimizer)
    is_sharded = state.fsdp_config is not None
    optimized = set(map(id, parameters.parameters_of(*state.optimizers)))
    others = {name: parameter for name, parameter in named.parameters.items() if id(parameter) not in optimized}
    resume = {
        "outside_the_model": {name: p.detach() for name, p in parameters.outside_the_model(named.parameters).items()},
        "model_objects": model_state.capture_objects(model, weights, objects.graph, objects.model, is_sharded),
        "optimizer": exact_optimizer,
        "frozen": [name for name, parameter in named.parameters.items() if not parameter.requires_grad],
        # Nothing zeroes these gradients, and clipping by the norm counts them.
        "stray_gradients": {name: parameter.grad for name, parameter in others.items() if parameter.grad is not None},
    }
    return Snapshot({"state": {"model": weights, "optimizers": {named.kind: optimizer_payload}}}, resume)


def capture_loop(state: State, position: dict[str, Any], objects: TrainerObjects) -> Snapshot:
    """This rank's view of the clock, the hooks and what Composer's loop carries, at that ``position`` in the data."""
    values = state_dict_without(state, _CAPTURED_HERE)
    callbacks = saved_callbacks(state)
    callback_states = hook_state.capture(callbacks)
    algorithm_states = hook_state.capture(state.algorithms)
    # A scheduler's state is all its attributes, among them functions and the schedulers that it wraps.
    scheduler_states = PayloadEncoder(objects.graph, {}).encode(hook_state.capture(state.schedulers))
    values |= {"schedulers": dict(scheduler_states), "algorithms": algorithm_states, "callbacks": dict(callback_states)}
    cells = (last_batch_due(evaluator.eval_interval) for evaluator in state.evaluators)
    resume = {
        "loss": _detached(getattr(state, "loss", None)),
        "syncs_buffers": getattr(state.model, "require_forward_param_sync", True),
        "previous_timestamp": state.previous_timestamp,
        "last_evaluated": [None if cell is None else int(cell.cell_contents) for cell in cells],
        "microbatch_size": state.device_train_microbatch_size,
        "values": {name: getattr(state, name) for name in _LOOP_VALUES},
        "twin_callbacks": hooks.twins_of(callback_states),
        "twin_schedulers": hooks.twins_of(scheduler_states),
        "scheduler_objects": changes.capture(objects.schedulers, Encoder(objects.graph, {})),
        "hook_notes": objects.hooks.notes([*state.algorithms, *callbacks], [*algorithm_states, *callback_states]),
        "in_eval_mode": modules_in_eval_mode(state),
    }
    # Composer's trainer has these callbacks where ours has none, and would warn that their state is lost.
    values["callbacks"].setdefault("Preemption", {})
    values["callbacks"].setdefault("CheckpointSaver", {"all_saved_checkpoints_to_timestamp": []})
    content = {"state": values, "rng": [rng.global_state()]}
    loose = _loose_tensors(Snapshot(content, resume)) if state.device.name != "cpu" else {}
    own = entry_of_this_rank(state, position, with_evaluation=True)
    own["on_the_device"] = [path for path, tensor in loose.items() if not tensor.is_cpu]
    return Snapshot(content, {**resume, "ranks": [own]})


def entry_of_this_rank(state: State, position: dict[str, Any], with_evaluation: bool) -> dict[str, Any]:
    """What each rank saves for itself."""
    metrics = {key: metric for key, metric in _metrics(state).items() if with_evaluation or key.startswith("train/")}
    entry = {
        "data": position,
        "metrics": {key: metric_state(metric) for key, metric in metrics.items()},
        "dtensor_rng": dtensor_rng_state(),
    }
    if layers := gyro_dropout.capture(bare_model(state.model)):
        entry["gyro_dropout"] = layers
    return entry


def restore_loop_state(state: State, snapshot: Snapshot) -> None:
    """Restore the gradient scaler, and what Composer's loop carries from batch to batch."""
    resume = snapshot.resume
    of_this_rank = snapshot.of_this_rank
    scaler_state = next(iter(snapshot.state.get("scaler", {}).values()), None)
    if scaler_state and state.scaler is not None:
        state.scaler.load_state_dict(scaler_state)
    if not resume:
        return

    copied = copier(state, snapshot)
    state.previous_timestamp = resume["previous_timestamp"]
    state.loss = copied(resume["loss"])
    for name, values in copied(resume["values"]).items():
        setattr(state, name, dict(values))
    if state.is_model_ddp:
        state.model.require_forward_param_sync = resume.get("syncs_buffers", True)
    if state.auto_microbatching:
        state.device_train_microbatch_size = resume["microbatch_size"]
    for evaluator, batch in zip(state.evaluators, resume["last_evaluated"], strict=False):
        if batch is not None and (cell := last_batch_due(evaluator.eval_interval)) is not None:
            cell.cell_contents = Time.from_batch(batch)
    for key, metric in _metrics(state).items():
        saved = of_this_rank.get("metrics", {}).get(key, {})
        for path, module in dict(metric.named_modules()).items():
            for name, value in saved.get(path, {}).items():
                setattr(module, name, value)
        state.device.module_to_device(metric)
    named = named_parameters(state.model, state.optimizers)
    # Formats 1 and 2 hold the unsharded ones for each rank.
    for name, gradient in ((snapshot.part("stray_gradients") or {}) | of_this_rank.get("stray_gradients", {})).items():
        if name in named:
            named[name].grad = gradient.to(named[name].device)


def copier(state: State, snapshot: Snapshot) -> Callable[[Any], Any]:
    """A ``deepcopy`` for parts of ``snapshot``, which moves the tensors that were saved from the GPU back there."""
    saved = snapshot.of_this_rank or next(iter(snapshot.ranks), {})
    paths = set(saved.get("on_the_device", ()))
    if not paths or state.device.name == "cpu":
        return copy.deepcopy
    to_move = {id(tensor) for path, tensor in _loose_tensors(snapshot).items() if path in paths and tensor.is_cpu}

    def copied(value: Any) -> Any:
        moved = {
            id(tensor): state.device.tensor_to_device(tensor.detach()).requires_grad_(tensor.requires_grad)
            for _, tensor in tensors_in(value)
            if id(tensor) in to_move
        }
        return copy.deepcopy(value, moved)

    return copied


def restore_frozen(state: State, snapshot: Snapshot, thawed: Collection[str]) -> None:
    """Give each parameter its saved ``requires_grad``, except that those in ``thawed`` become trainable."""
    if "frozen" not in snapshot.resume:
        return
    frozen = set(snapshot.resume["frozen"])
    for name, parameter in named_parameters(state.model, state.optimizers).items():
        if name in snapshot.state["model"] or name in frozen:
            parameter.requires_grad_(name not in frozen)
    for name, parameter in bare_model(state.model).named_parameters(remove_duplicate=False):
        if parameters.saved_name(name) in thawed:
            parameter.requires_grad_()


def modules_in_eval_mode(state: State) -> list[str]:
    return [name for name, module in bare_model(state.model).named_modules() if not module.training]


def restore_modes(state: State, names: Iterable[str]) -> None:
    """Put exactly the named modules into eval mode. Callbacks do so at an epoch's start, which a resume lacks."""
    in_eval_mode = set(names)
    for name, module in bare_model(state.model).named_modules():
        module.training = name not in in_eval_mode


def restore_rng(saved: list[dict[str, Any]] | None) -> bool:
    """Restore this rank's RNG state. Return False on a rank that the saved run did not have."""
    if saved and global_rank() < len(saved):
        rng.set_global_state(saved[global_rank()])
    return not saved or global_rank() < len(saved)


def restore_dtensor_rng(state: State, snapshot: Snapshot) -> None:
    """It is the same on all ranks, and gives the same values on any number of them."""
    saved = snapshot.of_this_rank or next(iter(snapshot.ranks), {})
    if "dtensor_rng" in saved and state.fsdp_config is not None and state.device.name == "gpu":
        meshes = (parameter.device_mesh for parameter in state.model.parameters() if isinstance(parameter, DTensor))
        if (mesh := next(meshes, None)) is not None:
            set_dtensor_rng_state(saved["dtensor_rng"], mesh)


def _loose_tensors(snapshot: Snapshot) -> dict[tree.Path, torch.Tensor]:
    """The tensors that no module or optimizer takes back to its device when it loads them."""
    parts = {kind: snapshot.saved(kind) for kind in ("callbacks", "algorithms")}
    found = tensors_in(parts | {key: snapshot.resume.get(key) for key in ("loss", "values")})
    return {path: tensor for path, tensor in found if type(tensor) is torch.Tensor}


def _metrics(state: State) -> dict[str, Metric]:
    found = {f"train/{name}": metric for name, metric in (state.train_metrics or {}).items()}
    for label, metrics in state.eval_metrics.items():
        found |= {f"eval/{label}/{name}": metric for name, metric in metrics.items()}
    return found


def _detached(loss: Any) -> Any:
    if isinstance(loss, Mapping):
        return {name: _detached(part) for name, part in loss.items()}
    if isinstance(loss, list | tuple):
        return tuple(map(_detached, loss))
    return loss.detach() if isinstance(loss, torch.Tensor) else None
