"""Combine what each rank has captured into the snapshot that gets written."""

from dataclasses import replace

import torch

from composer_ft.checkpoint import per_rank
from composer_ft.checkpoint.snapshot import TRACKER, Snapshot
from composer_ft.ledger.records import Ledger
from composer_ft.objects.tensors import tensor_bytes
from composer_ft.utils import tree
from composer_ft.utils.coordinator import Coordinator

_MOST_BYTES_TO_GATHER = 1 << 20
"""A rank with more state of its own writes a file, since what is gathered ends up on every rank."""


def gather_snapshot(snapshot: Snapshot, ledger: Ledger, coordinator: Coordinator) -> Snapshot:
    """Add the ledger and the other ranks' own state to this rank's ``snapshot``. All ranks must call it."""
    own = snapshot.ranks[0]
    rank_files = {}
    if coordinator.size > 1:
        differences = _differences_from_rank_zero(snapshot, coordinator)
        if tensor_bytes(differences) > _MOST_BYTES_TO_GATHER:
            rank_files = {coordinator.rank: differences}
        own = {**own, "differences": [] if rank_files else differences, "has_a_file": bool(rank_files)}
        # Unpickled on another rank, a tensor would open this rank's device there.
        own = tree.mapped(own, lambda path, value: value.cpu() if isinstance(value, torch.Tensor) else value)
    gathered = coordinator.all_gather("Gathering the state", lambda: (snapshot.payload["rng"][0], own))
    rng, ranks = zip(*gathered, strict=True)
    payload = {"state": snapshot.state, "rng": list(rng)}
    return with_ledger(Snapshot(payload, {**snapshot.resume, "ranks": list(ranks)}, rank_files), ledger)


def with_ledger(snapshot: Snapshot, ledger: Ledger) -> Snapshot:
    callbacks = {**snapshot.state["callbacks"], TRACKER: {"ledger": ledger.to_json()}}
    return replace(snapshot, payload={**snapshot.payload, "state": {**snapshot.state, "callbacks": callbacks}})


def _differences_from_rank_zero(snapshot: Snapshot, coordinator: Coordinator) -> per_rank.Differences:
    parts = snapshot.compared_parts()
    outline = coordinator.run_on_all("Comparing the ranks", lambda: per_rank.outline(parts))
    first = coordinator.broadcast("Comparing the ranks", lambda: outline)
    return list(per_rank.differences(parts, outline, first))
