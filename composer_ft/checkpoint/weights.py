"""Read only the weights of a run's checkpoint, whole, in one process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from composer_ft.checkpoint import loading
from composer_ft.checkpoint.divergence import refuse_if_diverged
from composer_ft.checkpoint.state.parameters import saved_name
from composer_ft.errors import CheckpointError
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.storage.verified_read import Keep
from composer_ft.utils.logging import first_few, log_info, warn


class Weights(NamedTuple):
    """A checkpoint's weights, with the states of its callbacks, which may say how they are to be used."""

    tensors: dict[str, torch.Tensor]
    callbacks: dict[str, Any]
    manifest: Manifest


def read_weights(folder: str, number: int | None, averaged: bool) -> Weights:
    """Return the weights of checkpoint ``number``, or of the newest good one. ``averaged`` takes EMA's or SWA's."""
    store = Store(backend_for(folder))
    manifest = store.open_newest() if number is None else open_numbered(store, number, Keep.IN_MEMORY)
    if manifest is None:
        raise CheckpointError(f"There is no checkpoint in {folder}.")
    state = loading.read(store, manifest, "outline" if manifest.is_sharded else "payload", trusted=False)["state"]
    weights = state["model"]
    algorithms = state.get("algorithms", []) if averaged else []
    if manifest.is_sharded:
        weights, algorithms = loading.with_shards(store, manifest, [weights, algorithms], {})
    refuse_if_diverged(state, weights, manifest)
    log_info(f"Reading checkpoint {title_of(manifest)} of {folder}.")
    weights = with_average(manifest, weights, algorithms, torch.equal) if averaged else dict(weights)
    return Weights(weights, state.get("callbacks", {}), manifest)


def with_average(
    manifest: Manifest, weights: dict[str, Any], algorithms: list[Any], are_equal: Callable[[Any, Any], bool]
) -> dict[str, Any]:
    """Replace each weight by EMA's or SWA's average, where it has one. ``are_equal`` compares two weights."""
    # The last is the stage's own, if the run has one too.
    average = next(filter(None, (_average_in(state) for _, state in reversed(algorithms))), None)
    if average is None:
        raise CheckpointError(
            f"Checkpoint {title_of(manifest)} has no averaged weights: no EMA or SWA had begun in it."
        )
    return _replaced(weights, average, are_equal)


def refuse_overflow(name: str, values: torch.Tensor, dtype: torch.dtype) -> None:
    """Refuse to write a finite value as an infinite one. A mask may hold infinite ones already."""
    if dtype == torch.float16 and (values.to(dtype).isinf() & values.isfinite()).any():
        raise CheckpointError(f"Cannot export as float16, for which {name} is too large. Use bfloat16.")


def check_whole(store: Store, manifest: Manifest, trusted: bool) -> None:
    """Load a verified checkpoint as a restart would, and raise ``DivergedError`` if its weights are not finite."""
    state = loading.whole(store, manifest, trusted, live={}).state
    refuse_if_diverged(state, state["model"], manifest)


def open_numbered(store: Store, number: int, keep: Keep) -> Manifest:
    """Verify a checkpoint that the user has named."""
    manifest = numbered(store, number)
    with _naming_damage(store, number):
        store.verify(manifest, keep)
    return manifest


def numbered(store: Store, number: int) -> Manifest:
    """Read the manifest of such a checkpoint, or list those that there are."""

    def read(number: int) -> Manifest:
        with _naming_damage(store, number):
            return store.manifest(number)

    with store.reading():
        numbers = store.numbers()
    if number not in numbers:
        kept = first_few((title_of(read(other)) for other in reversed(numbers)), 20)
        raise CheckpointError(f"{store.backend.location} has no checkpoint {number}. It has: {kept or 'none'}.")
    return read(number)


@contextlib.contextmanager
def _naming_damage(store: Store, number: int) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        raise CheckpointError(f"Checkpoint {number} of {store.backend.location} is damaged: {damage}.") from None


def title_of(manifest: Manifest) -> str:
    record = manifest.ledger["records"][-1]
    place = f", {'end of' if record['finished'] else 'in'} {record['name']}" if record["name"] else ""
    return f"{manifest.number} (batch {record['now']['batch']:,}{place})"


def _average_in(state: dict[str, Any]) -> dict[str, torch.Tensor] | None:
    """Return the averaged weights in an algorithm's state, if it is an EMA or SWA that has begun."""
    if state.get("ema_started"):
        return {**state["ema_model"]["named_parameters_dict"], **state["ema_model"]["named_buffers_dict"]}
    if state.get("swa_completed"):
        warn("SWA had reached its swa_end, so its average holds nothing of the steps since then.")
    if state.get("swa_started"):
        saved = state["swa_model"]
        return {name.removeprefix("module."): saved[name] for name in saved if name != "n_averaged"}
    return None


def _replaced(
    weights: dict[str, Any], average: dict[str, Any], are_equal: Callable[[Any, Any], bool]
) -> dict[str, Any]:
    average = {saved_name(name): value for name, value in average.items()}
    without_ddp = {name.removeprefix("module."): value for name, value in average.items()}
    average = max(average, without_ddp, key=lambda names: len(names.keys() & weights.keys()))
    known = [name for name in weights if name in average]

    def source_of(name: str) -> str | None:
        """Find a weight's name in the average, which has a tied weight under its first name only."""
        tensor = weights[name]
        if name in average or getattr(tensor, "ndim", 0) < 2:
            return name if name in average else None
        return next((other for other in known if are_equal(weights[other], tensor)), None)

    return {name: value if (source := source_of(name)) is None else average[source] for name, value in weights.items()}
