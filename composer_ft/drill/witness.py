"""The drill's eye inside a launch: write down the state at each moment, and die at the chosen one."""

import os
import random
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from composer.core import State

from composer_ft import parallel
from composer_ft.checkpoint import flight, optimizer
from composer_ft.drill.digests import digest
from composer_ft.drill.journal import RETURNED, Look, Moment, Pen
from composer_ft.drill.memory import Memory
from composer_ft.drill.strikes import Strike

_WITH_TENSORS = ("before_dataloader", "batch_end", RETURNED)
_WITH_DATA = ("after_dataloader", "eval_batch_start")
_BEFORE_A_SAVE = ("batch_checkpoint", "epoch_checkpoint")
_EDGES = ("epoch_start", "epoch_end", "eval_start", "eval_batch_end", "fit_end")
_EVENTS = (*_WITH_TENSORS, *_WITH_DATA, *_BEFORE_A_SAVE, *_EDGES)


class Witness:
    def __init__(self, pen: Pen, strike: Strike | None) -> None:
        self._pen, self._strike, self._memory = pen, strike, Memory()

    def look(self, state: State, fit: int, step: int, event: str) -> None:
        if event not in _EVENTS:
            return
        is_evaluating = event.startswith("eval")
        evaluation = f'"{state.dataloader_label}" at batch {int(state.eval_timestamp.batch)}' if is_evaluating else ""
        moment = Moment(fit, step, int(state.timestamp.epoch), event, evaluation)
        parts = {"RNG": _streams(), "rate": _rates(state)}
        memory, read = self._memory.look(state)
        if event in _WITH_DATA:
            parts["data"] = {"batch": digest(state.batch)}
        if event == "batch_end":
            parts["loss"] = {name: digest(value) for name, value in state.total_loss_dict.items()}
        if event in _WITH_TENSORS:
            parts |= _tensors(state, memory)
        self._pen.write("look", vars(Look(moment, parts, memory, read)))
        if self._strike is not None and moment in self._strike.due:
            self._deal(self._strike, moment)

    def _deal(self, strike: Strike, moment: Moment) -> None:
        self._strike = None
        flight.wait_for_all()  # Or chance would decide where the restart begins.
        self._pen.write("struck", moment)
        if strike.how == "in a save":
            sys.addaudithook(_die_at_a_commit)
        else:
            os.killpg(0, signal.SIGKILL if strike.how == "kill" else signal.SIGTERM)


def _die_at_a_commit(name: str, arguments: tuple[Any, ...]) -> None:
    """The checkpoint's files are written by then, and its manifest is not."""
    if name in ("os.link", "os.rename") or (name == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        paths = (Path(each) for each in arguments[:2] if isinstance(each, str | os.PathLike))
        if any(path.parent.name == "manifests" for path in paths):
            os.killpg(0, signal.SIGKILL)


def _streams() -> dict[str, str]:
    streams = {"torch": torch.get_rng_state(), "Python": repr(random.getstate()), "NumPy": np.random.get_state()}
    if torch.cuda.is_initialized():
        streams["CUDA"] = torch.cuda.get_rng_state()
    return {name: digest(value) for name, value in streams.items()}


def _rates(state: State) -> dict[str, str]:
    groups = (group for each in state.optimizers for group in each.param_groups)
    return {f"group {number}": repr(float(group.get("lr") or 0)) for number, group in enumerate(groups)}


def _tensors(state: State, memory: dict[str, str]) -> dict[str, dict[str, str]]:
    """Non-persistent buffers go to ``memory``, as they may be caches."""
    parallel.reshard(state)
    parameters, buffers = optimizer.named_parameters(state), {}
    moments: dict[str, str] = {}
    model = optimizer.bare_model(state)
    saved = None if state.fsdp_config is not None else model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if saved is None or name in saved:
            buffers[name] = digest(buffer)
        else:
            memory[f"buffer {name}"] = digest(buffer)
    for each in state.optimizers:
        for name, parameter in parameters.items():
            moments |= {f"{key} of {name}": digest(value) for key, value in each.state.get(parameter, {}).items()}
        for number, group in enumerate(each.param_groups):
            settings = (key for key in group if key not in ("params", "lr", "initial_lr"))
            moments |= {f"{key} of group {number}": digest(group[key]) for key in settings}
    weights = {name: digest(value) for name, value in parameters.items()}
    return {"weights": weights, "buffer": buffers, "optimizer": moments}
