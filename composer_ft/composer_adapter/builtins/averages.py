"""Resume EMA and SWA, which copy the model as it is when they begin, with the wrappers that it has then."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from composer.core import Event, State
from torch.optim.swa_utils import AveragedModel

from composer_ft.checkpoint.state.hooks import Pairs
from composer_ft.composer_adapter import parallel
from composer_ft.composer_adapter.internals.algorithms import is_composers
from composer_ft.utils.logging import warn

_DDP = "module."


def prepare(state: State, pairs: Pairs) -> Pairs:
    """Make each algorithm ready to load its saved state, and give the tensors in that the names they have here."""
    prepared = []
    for algorithm, saved in pairs:
        if is_composers(algorithm, "EMA") and saved.get("ema_started"):
            saved = _for_ema(state, saved)
        elif is_composers(algorithm, "SWA") and "swa_started" in saved:
            saved = _for_swa(state, algorithm, saved)
        prepared.append((algorithm, saved))
    return prepared


def _for_ema(state: State, saved: dict[str, Any]) -> dict[str, Any]:
    """Rename EMA's tensors. It skips a name that it does not know, so it might silently average nothing."""
    names = {name for name, _ in (*state.model.named_parameters(), *state.model.named_buffers())}
    rename = _renaming([name for tensors in saved["ema_model"].values() for name in tensors], names)
    average = {kind: {rename(key): value for key, value in part.items()} for kind, part in saved["ema_model"].items()}
    return {**saved, "ema_model": average}


def _for_swa(state: State, swa: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Redo what SWA did when it began. So far it has only the copy and the scheduler that it made at ``INIT``."""
    if saved["swa_started"] and not swa.swa_started:
        swa.swa_model = AveragedModel(state.model, device=torch.device("cpu"))
        if swa.swa_scheduler is not None and "swa_lr" in state.optimizers[0].param_groups[0]:
            swa.swa_scheduler.optimizer = state.optimizers[0]
    if saved["swa_model"] is None or swa.swa_model is None:
        return saved
    live = swa.swa_model.state_dict()
    rename = _renaming(saved["swa_model"], live)
    average = {name if name == "n_averaged" else rename(name): value for name, value in saved["swa_model"].items()}
    if _shapes(average) == _shapes(live):
        return {**saved, "swa_model": average}
    if saved["swa_started"] and not saved["swa_completed"]:
        warn("SWA's average is of other layers than the model has now, so it starts again.")
    return {**saved, "swa_model": None}


def _renaming(saved: Collection[str], live: Collection[str]) -> Callable[[str], str]:
    """Choose whether to add or drop DDP's prefix, which comes and goes with the number of ranks."""
    ways: list[Callable[[str], str]] = [str, lambda name: name.removeprefix(_DDP), lambda name: _DDP + name]
    return max(ways, key=lambda way: sum(way(name) in live for name in saved))


def _shapes(values: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in values.items()}


def swap_shards(state: State) -> None:
    """Have EMA reshard before it swaps weights, as an evaluation under FSDP2 leaves whole tensors in the model."""
    if state.fsdp_config is None:
        return
    for algorithm in state.algorithms:
        if is_composers(algorithm, "EMA") and getattr(algorithm.apply, "func", None) is not _on_shards:
            vars(algorithm)["apply"] = functools.partial(_on_shards, algorithm.apply)


def _on_shards(apply: Callable[..., Any], event: Event, state: State, *more: Any) -> Any:
    if event is not Event.BATCH_START:
        parallel.reshard(state)
    return apply(event, state, *more)
