"""EMA and SWA keep a copy of the model as it is when they begin, with the wrappers that it has then."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from composer.core import Event, State
from torch.optim.swa_utils import AveragedModel

from composer_ft import parallel
from composer_ft._composer.algorithms import is_composers
from composer_ft.notices import warn

_DDP = "module."


def prepare(state: State, algorithm: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Make ``algorithm`` ready for the ``saved`` state, and return that under the names which it has here."""
    if is_composers(algorithm, "EMA") and saved.get("ema_started"):
        return _for_ema(state, saved)
    if is_composers(algorithm, "SWA") and "swa_started" in saved:
        return _for_swa(state, algorithm, saved)
    return saved


def _for_ema(state: State, saved: dict[str, Any]) -> dict[str, Any]:
    """It skips a name that it does not know, so without DDP's prefix it would silently average nothing."""
    names = {name for name, _ in (*state.model.named_parameters(), *state.model.named_buffers())}
    rename = _renaming([name for tensors in saved["ema_model"].values() for name in tensors], names)
    average = {kind: {rename(name): each for name, each in part.items()} for kind, part in saved["ema_model"].items()}
    return {**saved, "ema_model": average}


def _for_swa(state: State, swa: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Do what it did when it began. So far it has only the copy and the scheduler that it made at ``INIT``."""
    if saved["swa_started"] and not swa.swa_started:
        swa.swa_model = AveragedModel(state.model, device=torch.device("cpu"))
        if swa.swa_scheduler is not None and "swa_lr" in state.optimizers[0].param_groups[0]:
            swa.swa_scheduler.optimizer = state.optimizers[0]
    if saved["swa_model"] is None or swa.swa_model is None:
        return saved
    live = swa.swa_model.state_dict()
    rename = _renaming(saved["swa_model"], live)
    average = {name if name == "n_averaged" else rename(name): each for name, each in saved["swa_model"].items()}
    if _shapes(average) == _shapes(live):
        return {**saved, "swa_model": average}
    if saved["swa_started"] and not saved["swa_completed"]:
        warn("SWA's average is of other layers than the model has now, so it starts again.")
    return {**saved, "swa_model": None}


def _renaming(saved: Collection[str], live: Collection[str]) -> Callable[[str], str]:
    """The number of ranks may have changed, and with it whether DDP wraps the model."""
    ways: list[Callable[[str], str]] = [str, lambda name: name.removeprefix(_DDP), lambda name: _DDP + name]
    return max(ways, key=lambda way: sum(way(name) in live for name in saved))


def _shapes(values: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(each, "shape", None) for name, each in values.items()}


def swap_shards(state: State) -> None:
    """EMA swaps its shards back after an evaluation, where FSDP2 has left whole tensors in their place."""
    for each in state.algorithms if state.fsdp_config is not None else ():
        if is_composers(each, "EMA") and getattr(each.apply, "func", None) is not _on_shards:
            vars(each)["apply"] = functools.partial(_on_shards, each.apply)


def _on_shards(apply: Callable[..., Any], event: Event, state: State, *more: Any) -> Any:
    if event is not Event.BATCH_START:
        parallel.reshard(state)
    return apply(event, state, *more)
