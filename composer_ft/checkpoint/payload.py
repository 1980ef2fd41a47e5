"""Capture a trainer's state, and put it back."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from composer.core import Callback, State, Time
from composer.loggers import Logger
from composer.utils import dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torchmetrics import Metric

from composer_ft import _composer, parallel, tree
from composer_ft.checkpoint import hooks, optimizer, per_rank, sharded
from composer_ft.data import randomness
from composer_ft.errors import SetupChangedError
from composer_ft.ledger import Ledger
from composer_ft.notices import some, warn
from composer_ft.shipped import gyro_dropout
from composer_ft.team import Team

TRACKER = "FitTracker"
LOAD_WHAT_MATCHES = ", or pass load_strict_model_weights=False to load what matches"
_CAPTURED_HERE = ("model", "optimizers", "schedulers", "algorithms", "callbacks", "dataset_state")
_KEYS_THAT_STAY: WeakKeyDictionary[torch.nn.Module, list[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Snapshot:
    """The content of a checkpoint. A captured one shares its tensors with the live state."""

    payload: dict[str, Any]
    """Composer's ``{"state", "rng"}``, which its ``load_path`` reads."""
    resume: dict[str, Any]
    """What Composer's layout has no place for. Empty for a checkpoint that Composer wrote."""

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.payload["state"]
        return state

    @property
    def of_this_rank(self) -> dict[str, Any]:
        ranks = self.resume.get("ranks", [])
        return ranks[dist.get_global_rank()] if len(ranks) == dist.get_world_size() else {}

    def saved(self, kind: str) -> hooks.Saved:
        """The states of the ``callbacks``, ``algorithms`` or ``schedulers``."""
        values = self.state.get(kind, {})
        if isinstance(values, dict):
            others = {name: state for name, state in values.items() if name != TRACKER}
            values = hooks.with_twins(others, self.resume.get(f"twin_{kind}", []))
        return self._on_this_rank(kind, values)

    @property
    def weights(self) -> dict[str, Any]:
        return self._on_this_rank("model", self.state["model"])

    def _on_this_rank(self, kind: str, value: Any) -> Any:
        for path, part in self.of_this_rank.get("differences", []):
            if path[0] == kind:
                value = tree.replaced(value, path[1:], part)
        return value

    def by_owner(self) -> dict[str, Any]:
        """The parts into which users' code can put anything."""
        parts = {
            f"{kind[:-1]} {name} (no. {number})": state
            for kind in ("callbacks", "algorithms", "schedulers")
            for number, (name, state) in enumerate(self.saved(kind), start=1)
        }
        rest = {f"the {key}": self.state.get(key) for key in ("model", "optimizers", "integrations", "train_metrics")}
        return parts | rest | {"the metrics or the data": (self.state.get("eval_metrics"), self.resume.get("ranks"))}


def model_state(state: State) -> dict[str, Any]:
    """Shards stay shards, whatever ``state_dict_type`` says."""
    if state.fsdp_config is not None:
        return get_model_state_dict(state.model)
    # Composer's way takes several times as long, to rename keys that in most models stay as they are.
    model = optimizer.bare_model(state)
    plain = model.state_dict()
    if list(plain) == _KEYS_THAT_STAY.get(model):
        return plain
    renamed = state.get_model_state_dict()
    _KEYS_THAT_STAY[model] = list(plain) if renamed.keys() == plain.keys() else []
    return renamed


def capture(state: State, callbacks: list[Callback], data: dict[str, Any]) -> Snapshot:
    """This rank's view of ``state`` with the given ``callbacks``. It still lacks what ``complete`` adds."""
    parallel.reshard(state)
    attributes = state.serialized_attributes
    state.serialized_attributes = [name for name in attributes if name not in _CAPTURED_HERE]
    try:
        values = state.state_dict()
    finally:
        state.serialized_attributes = attributes
    callback_states, scheduler_states = hooks.capture(callbacks), hooks.capture(state.schedulers)
    parameters, model = optimizer.named_parameters(state), optimizer.bare_model(state)
    values |= {
        "model": model_state(state),
        "optimizers": optimizer.capture(state, parameters),
        "schedulers": dict(scheduler_states),
        "algorithms": hooks.capture(state.algorithms),
        "callbacks": dict(callback_states),
    }

    optimized = set(map(id, optimizer.optimized(state)))
    # Nothing zeroes these, and clipping by the norm counts them.
    stray = {
        name: each.grad for name, each in parameters.items() if id(each) not in optimized and each.grad is not None
    }
    of_this_rank: dict[str, Any] = {
        "data": data,
        "metrics": {key: _composer.metric_state(metric) for key, metric in _metrics(state).items()},
        "stray_gradients": {name: each for name, each in stray.items() if not sharded.is_sharded(each)},
    }
    if layers := gyro_dropout.capture(model):
        of_this_rank["gyro_dropout"] = layers
    cells = (_composer.last_batch_due(evaluator.eval_interval) for evaluator in state.evaluators)
    resume = {
        "twin_callbacks": hooks.twins_of(callback_states),
        "twin_schedulers": hooks.twins_of(scheduler_states),
        "outside_the_model": {name: each.detach() for name, each in optimizer.outside_the_model(parameters).items()},
        "wrapped": optimizer.capture_wrapped(state, parameters),
        "loss": _detached(getattr(state, "loss", None)),
        "frozen": [name for name, each in parameters.items() if not each.requires_grad],
        "in_eval_mode": modules_in_eval_mode(state),
        "stray_gradients": {name: each for name, each in stray.items() if sharded.is_sharded(each)},
        "buffers": [optimizer.saved_name(name) for name, _ in model.named_buffers(remove_duplicate=False)],
        "syncs_buffers": getattr(state.model, "require_forward_param_sync", True),
        "previous_timestamp": state.previous_timestamp,
        "last_evaluated": [None if cell is None else int(cell.cell_contents) for cell in cells],
        "microbatch_size": state.device_train_microbatch_size,
        "values": {
            name: getattr(state, name) for name in ("train_metric_values", "eval_metric_values", "total_loss_dict")
        },
    }
    content = {"state": values, "rng": [randomness.global_state()]}
    loose = _loose_tensors(Snapshot(content, resume)) if state.device.name != "cpu" else {}
    of_this_rank["on_the_device"] = [path for path, tensor in loose.items() if not tensor.is_cpu]
    return Snapshot(content, {**resume, "ranks": [of_this_rank]})


def _loose_tensors(snapshot: Snapshot) -> dict[tree.Path, torch.Tensor]:
    """Those that no module or optimizer takes back to its device when it loads them."""
    parts = {kind: snapshot.saved(kind) for kind in ("callbacks", "algorithms")}
    return _plain_tensors(parts | {key: snapshot.resume.get(key) for key in ("loss", "values")})


def _plain_tensors(value: Any) -> dict[tree.Path, torch.Tensor]:
    leaves: dict[tree.Path, Any] = {}
    tree.mapped(value, leaves.setdefault)
    return {path: leaf for path, leaf in leaves.items() if type(leaf) is torch.Tensor}


def copier(state: State, snapshot: Snapshot) -> Callable[[Any], Any]:
    """Copies parts of ``snapshot``. It is read onto the host, so this returns to the device what came from there."""
    saved = snapshot.of_this_rank or next(iter(snapshot.resume.get("ranks", ())), {})
    paths = set(saved.get("on_the_device", ()))
    if not paths or state.device.name == "cpu":
        return copy.deepcopy
    strays = {id(tensor) for path, tensor in _loose_tensors(snapshot).items() if path in paths and tensor.is_cpu}

    def copied(value: Any) -> Any:
        tensors = (each for each in _plain_tensors(value).values() if id(each) in strays)
        moved = {
            id(each): state.device.tensor_to_device(each.detach()).requires_grad_(each.requires_grad)
            for each in tensors
        }
        return copy.deepcopy(value, moved)

    return copied


def complete(snapshot: Snapshot, ledger: Ledger, team: Team) -> Snapshot:
    """Add the ledger, and what the other ranks have captured."""
    resume = dict(snapshot.resume)
    buffers, own = set(resume.pop("buffers")), resume["ranks"][0]
    if team.size > 1:
        view = Snapshot(snapshot.payload, {**resume, "ranks": []})
        values: dict[str, Any] = {kind: view.saved(kind) for kind in ("callbacks", "algorithms")}
        values["model"] = {name: each for name, each in snapshot.state["model"].items() if name in buffers}
        outline = team.keep("Comparing the ranks", lambda: per_rank.outline(values))
        first = team.first("Comparing the ranks", lambda: outline)
        own = tree.mapped({**own, "differences": list(per_rank.differences(values, outline, first))}, _on_the_host)
    rng, ranks = zip(*team.each("Gathering the state", lambda: (snapshot.payload["rng"][0], own)), strict=True)
    callbacks = {**snapshot.state["callbacks"], TRACKER: {"ledger": ledger.to_json()}}
    state = {**snapshot.state, "callbacks": callbacks}
    return Snapshot({"state": state, "rng": list(rng)}, {**resume, "ranks": list(ranks)})


def _on_the_host(path: tree.Path, value: Any) -> Any:
    """Unpickled on another rank, a tensor would open this rank's device there."""
    return value.cpu() if isinstance(value, torch.Tensor) else value


def check_model(state: State, saved: dict[str, Any], source: str, strict: bool) -> None:
    """Compare keys and shapes, which Composer's full load does not."""
    live = model_state(state)
    reshaped = [
        f"{key} (saved {tuple(saved[key].shape)}, now {tuple(value.shape)})"
        for key, value in live.items()
        if isinstance(value, torch.Tensor) and key in saved and saved[key].shape != value.shape
        if not torch.nn.parameter.is_lazy(value)
    ]
    kinds = {
        "not in the checkpoint": [key for key in live if key not in saved],
        "not in the model": [key for key in saved if key not in live],
        "of another shape": reshaped,
    }
    if problems := [f"  {kind}: {some(keys)}" for kind, keys in kinds.items() if keys]:
        message = "\n".join([f"The model does not match {source}.", *problems])
        if reshaped or strict:
            cure = "" if reshaped else LOAD_WHAT_MATCHES
            raise SetupChangedError(f"{message}\nBuild the model as it was then{cure}.")
        warn(message)


def restore_model(state: State, logger: Logger, snapshot: Snapshot) -> None:
    # Composer renames keys in the dictionary that it is given, and calls eval() on any algorithms in it.
    weights = copy.copy(snapshot.weights)
    if state.fsdp_config is None:
        state.load_model_state({"model": weights}, logger, strict=False)
    else:
        parallel.reshard(state)
        set_model_state_dict(state.model, weights, options=StateDictOptions(strict=False))
    saved = snapshot.resume.get("outside_the_model", {})
    for name, parameter in optimizer.outside_the_model(optimizer.named_parameters(state)).items():
        if name in saved and saved[name].shape == parameter.shape:
            parameter.detach().copy_(saved[name])


def restore_frozen(state: State, snapshot: Snapshot, thawed: Collection[str]) -> None:
    if "frozen" in snapshot.resume:
        frozen = set(snapshot.resume["frozen"])
        for name, parameter in optimizer.named_parameters(state).items():
            if name in snapshot.state["model"] or name in frozen:
                parameter.requires_grad_(name not in frozen)
        for name, parameter in optimizer.bare_model(state).named_parameters(remove_duplicate=False) if thawed else ():
            parameter.requires_grad_(parameter.requires_grad or optimizer.saved_name(name) in thawed)


def modules_in_eval_mode(state: State) -> list[str]:
    return [name for name, module in optimizer.bare_model(state).named_modules() if not module.training]


def restore_modes(state: State, names: Iterable[str]) -> None:
    """Callbacks put modules such as batch norm into eval mode at an epoch's start, and a resume has no such start."""
    in_eval_mode = set(names)
    for name, module in optimizer.bare_model(state).named_modules():
        module.training = name not in in_eval_mode


def restore_loop_state(state: State, snapshot: Snapshot) -> None:
    """Restore the small things that Composer's loop carries from batch to batch."""
    resume, of_this_rank = snapshot.resume, snapshot.of_this_rank
    scaler_state = next(iter(snapshot.state.get("scaler", {}).values()), None)
    if scaler_state and state.scaler is not None:
        state.scaler.load_state_dict(scaler_state)
    if not resume:
        return

    copied = copier(state, snapshot)
    state.previous_timestamp, state.loss = resume["previous_timestamp"], copied(resume["loss"])
    for name, values in copied(resume["values"]).items():
        setattr(state, name, dict(values))
    if state.is_model_ddp:
        state.model.require_forward_param_sync = resume.get("syncs_buffers", True)
    if state.auto_microbatching:
        state.device_train_microbatch_size = resume["microbatch_size"]
    for evaluator, batch in zip(state.evaluators, resume["last_evaluated"], strict=False):
        if batch is not None and (cell := _composer.last_batch_due(evaluator.eval_interval)) is not None:
            cell.cell_contents = Time.from_batch(batch)
    for key, metric in _metrics(state).items():
        parts = dict(metric.named_modules())
        for path, values in of_this_rank.get("metrics", {}).get(key, {}).items():
            for name, value in values.items() if path in parts else ():
                setattr(parts[path], name, value)
        state.device.module_to_device(metric)
    parameters = optimizer.named_parameters(state)
    for name, gradient in (resume.get("stray_gradients", {}) | of_this_rank.get("stray_gradients", {})).items():
        if name in parameters:
            parameters[name].grad = gradient.to(parameters[name].device)


def restore_rng(saved: list[dict[str, Any]] | None) -> bool:
    """False for a rank that the saved run did not have."""
    if saved and dist.get_global_rank() < len(saved):
        randomness.set_global_state(saved[dist.get_global_rank()])
    return not saved or dist.get_global_rank() < len(saved)


def _metrics(state: State) -> dict[str, Metric]:
    train = {f"train/{name}": metric for name, metric in (state.train_metrics or {}).items()}
    return train | {
        f"eval/{label}/{name}": metric
        for label, metrics in state.eval_metrics.items()
        for name, metric in metrics.items()
    }


def _detached(loss: Any) -> Any:
    if isinstance(loss, Mapping):
        return {name: _detached(part) for name, part in loss.items()}
    if isinstance(loss, list | tuple):
        return tuple(map(_detached, loss))
    return loss.detach() if isinstance(loss, torch.Tensor) else None
