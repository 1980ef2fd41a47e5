"""What a drill records at each moment of a fit: digests of everything that training depends on."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from composer.core import State

from composer_ft.checkpoint.state import parameters
from composer_ft.composer_adapter import parallel
from composer_ft.testing.drilling.attributes import AttributeWatcher
from composer_ft.testing.harness.digests import digest, learning_rates
from composer_ft.testing.harness.runner import Launch

RETURNED = "returned"
"""In place of an event: the fit has been saved, and is about to return."""
_WITH_TENSORS = ("before_dataloader", "batch_end", RETURNED)
_WITH_DATA = ("after_dataloader", "eval_batch_start")
_BOUNDARIES = ("epoch_start", "epoch_end", "eval_start", "eval_batch_end", "fit_end")
SNAPSHOT_EVENTS = (*_WITH_TENSORS, *_WITH_DATA, *_BOUNDARIES, "batch_checkpoint", "epoch_checkpoint")


class Moment(NamedTuple):
    """A point in a run, the same in every launch. It lies before the hooks of its event."""

    fit: int
    step: int
    """The steps that this fit has completed."""
    epoch: int
    event: str
    evaluation: str

    def __str__(self) -> str:
        where = {
            "after_dataloader": f"in step {self.step + 1}",
            "batch_end": f"in step {self.step}",
            "before_dataloader": f"before step {self.step + 1}",
            "epoch_start": f"before step {self.step + 1}",
        }.get(self.event, f"after step {self.step}")
        return f"{where} of fit {self.fit}" + (f", in evaluation {self.evaluation}" if self.evaluation else "")


@dataclass(frozen=True)
class Snapshot:
    """One rank's state at one moment."""

    moment: Moment
    components: dict[str, dict[str, str]]
    """Digests of what has to be equal, by component (``"weights"``, ``"RNG"``, ...) and name."""
    attributes: dict[str, str]
    """Digests of what no checkpoint holds by itself, by ``"kind name"``. It matters only if it is used."""
    read: list[str]
    """The ``attributes`` that were read since the last snapshot, before anything was assigned to them."""


def take_snapshot(state: State, fit: int, step: int, event: str, watcher: AttributeWatcher) -> Snapshot:
    """Digest what can have changed by ``event``, which is one of ``SNAPSHOT_EVENTS``."""
    is_evaluating = event.startswith("eval")
    evaluation = f'"{state.dataloader_label}" at batch {int(state.eval_timestamp.batch)}' if is_evaluating else ""
    by_group = {f"group {number}": repr(value) for number, value in enumerate(learning_rates(state))}
    components = {"RNG": _rng_digests(), "learning rate": by_group}
    attributes, read = watcher.collect(state)
    if event in _WITH_DATA:
        components["data"] = {"batch": digest(state.batch)}
    if event == "batch_end":
        components["loss"] = {name: digest(value) for name, value in state.total_loss_dict.items()}
    if event in _WITH_TENSORS:
        parallel.reshard(state)
        components["weights"] = {
            name: digest(value) for name, value in parameters.named_parameters(state.model, state.optimizers).items()
        }
        components["optimizer"] = _optimizer_digests(state)
        components["buffer"], unsaved = _buffer_digests(state)
        attributes |= unsaved  # They may be mere caches.
    return Snapshot(Moment(fit, step, int(state.timestamp.epoch), event, evaluation), components, attributes, read)


def snapshots_of(launch: Launch, rank: int = 0) -> list[Snapshot]:
    """Read one rank's snapshots back from its journal."""
    return [Snapshot(**entry | {"moment": Moment(*entry["moment"])}) for entry in launch.journals[rank]["snapshot"]]


def _rng_digests() -> dict[str, str]:
    states = {"torch": torch.get_rng_state(), "Python": repr(random.getstate()), "NumPy": np.random.get_state()}
    if torch.cuda.is_initialized():
        states["CUDA"] = torch.cuda.get_rng_state()
    return {name: digest(value) for name, value in states.items()}


def _buffer_digests(state: State) -> tuple[dict[str, str], dict[str, str]]:
    """Digest the persistent buffers, and the others."""
    model = parameters.bare_model(state.model)
    buffers = {name: digest(buffer) for name, buffer in model.named_buffers()}
    saved = buffers if state.fsdp_config is not None else model.state_dict()
    persistent = {name: value for name, value in buffers.items() if name in saved}
    return persistent, {f"buffer {name}": value for name, value in buffers.items() if name not in saved}


def _optimizer_digests(state: State) -> dict[str, str]:
    digests: dict[str, str] = {}
    for optimizer in state.optimizers:
        for name, parameter in parameters.named_parameters(state.model, state.optimizers).items():
            digests |= {f"{key} of {name}": digest(value) for key, value in optimizer.state.get(parameter, {}).items()}
        for number, group in enumerate(optimizer.param_groups):
            settings = (key for key in group if key not in ("params", "lr", "initial_lr"))
            digests |= {f"{key} of group {number}": digest(group[key]) for key in settings}
    return digests
