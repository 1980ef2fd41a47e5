"""Read only the weights of a run's checkpoint, whole, in one process."""

from typing import Any

import torch

from composer_ft.checkpoint import loading
from composer_ft.checkpoint.contents import Keep
from composer_ft.checkpoint.files import files_at
from composer_ft.checkpoint.manifest import Damaged, Manifest
from composer_ft.checkpoint.optimizer import saved_name
from composer_ft.checkpoint.store import Store
from composer_ft.errors import CheckpointError
from composer_ft.notices import say, some, warn


def read_weights(folder: str, number: int | None, averaged: bool) -> dict[str, torch.Tensor]:
    """The weights of checkpoint ``number``, or of the newest good one. ``averaged`` takes EMA's or SWA's."""
    store = Store(files_at(folder))
    manifest = store.open_newest() if number is None else _kept(store, number)
    if manifest is None:
        raise CheckpointError(f"There is no checkpoint in {folder}.")
    state = loading.read(store, manifest, "outline" if manifest.is_sharded else "payload", trusted=False)["state"]
    weights, algorithms = state["model"], state.get("algorithms", []) if averaged else []
    if manifest.is_sharded:
        weights, algorithms = loading.with_shards(store, manifest, [weights, algorithms], {})
    say(f"Reading checkpoint {_title(manifest)} of {folder}.")
    if not averaged:
        return dict(weights)
    # The last is the stage's own, if the run has one too.
    average = next(filter(None, (_average_in(state) for _, state in reversed(algorithms))), None)
    if average is None:
        raise CheckpointError(f"Checkpoint {_title(manifest)} has no averaged weights: no EMA or SWA had begun in it.")
    return _with_average(weights, average)


def _kept(store: Store, number: int) -> Manifest:
    try:
        if number not in store.numbers():
            kept = [_title(store.manifest(each)) for each in reversed(store.numbers())]
            raise CheckpointError(
                f"{store.files.location} has no checkpoint {number}. It has: {some(kept, 20) or 'none'}."
            )
        store.verify(manifest := store.manifest(number), Keep.IN_MEMORY)
    except Damaged as damage:
        raise CheckpointError(f"A checkpoint of {store.files.location} is damaged: {damage}.") from None
    return manifest


def _title(manifest: Manifest) -> str:
    record = manifest.ledger["records"][-1]
    place = f", {'end of' if record['finished'] else 'in'} {record['name']}" if record["name"] else ""
    return f"{manifest.number} (batch {record['now']['batch']:,}{place})"


def _average_in(state: dict[str, Any]) -> dict[str, torch.Tensor] | None:
    if state.get("ema_started"):
        return {**state["ema_model"]["named_parameters_dict"], **state["ema_model"]["named_buffers_dict"]}
    if state.get("swa_completed"):
        warn("SWA had reached its swa_end, so its average holds nothing of the steps since then.")
    if state.get("swa_started"):
        return {name.removeprefix("module."): each for name, each in state["swa_model"].items() if name != "n_averaged"}
    return None


def _with_average(weights: dict[str, Any], average: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    average = {saved_name(name): each for name, each in average.items()}
    without_ddp = {name.removeprefix("module."): each for name, each in average.items()}
    average = max(average, without_ddp, key=lambda names: len(names.keys() & weights.keys()))
    known = [name for name in weights if name in average]

    def source_of(name: str) -> str | None:
        """An average has a tied weight under its first name only."""
        tensor = weights[name]
        if name in average or not isinstance(tensor, torch.Tensor) or tensor.ndim < 2:
            return name if name in average else None
        return next((other for other in known if torch.equal(weights[other], tensor)), None)

    return {name: each if (source := source_of(name)) is None else average[source] for name, each in weights.items()}
