"""Merge the state that each rank of a checkpoint had for itself, for a restart on another number of ranks."""

from collections.abc import Iterable
from typing import Any

from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.checkpoint.state import optimizer_state
from composer_ft.torch_utils.equality import first_difference
from composer_ft.utils.logging import first_few, warn


def merged_optimizer(snapshot: Snapshot, kind: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The optimizer of class ``kind`` in Composer's layout, and its exact state, each with every rank's entries."""
    payloads = [snapshot.part("optimizers", rank)[kind] for rank in range(len(snapshot.ranks))]
    exacts = [
        optimizer_state.with_repeats(snapshot.part("optimizer", rank), payload) for rank, payload in enumerate(payloads)
    ]
    conflicts: set[Any] = set()
    states = {}
    for path, first in exacts[0]["states"].items():
        of_ranks = [exact["states"][path] for exact in exacts if path in exact["states"]]
        states[path] = {
            **first,
            "state": _union((saved["state"] for saved in of_ranks), conflicts),
            "parameters": [name for saved in of_ranks for name in saved["parameters"]],
            "is_merged": True,
        }
    if conflicts:
        warn(
            f"The {len(payloads)} ranks that saved the checkpoint each had their own optimizer state for "
            f"{first_few(sorted(map(str, conflicts)))}. All ranks now take the lowest rank's. To keep each rank's, "
            f"resume on {len(payloads)} ranks."
        )
    payload = {**payloads[0], "state": _union((saved["state"] for saved in payloads), set())}
    return payload, {**exacts[0], "states": states}


def warn_of_own_parameters(snapshot: Snapshot, parameters: Iterable[str]) -> None:
    """Warn of parameters that differed between ranks, such as experts. Buffers often differ, and matter little."""
    paths = (path for rank in range(len(snapshot.ranks)) for path, _ in snapshot.differences_of(rank))
    own = {path[1] for path in paths if path[0] == "model" and len(path) > 1}.intersection(parameters)
    if own:
        warn(
            f"The {len(snapshot.ranks)} ranks that saved the checkpoint each had their own {first_few(sorted(own))}. "
            f"All ranks now take rank 0's. To keep each rank's, resume on {len(snapshot.ranks)} ranks."
        )


def _union(states: Iterable[dict[Any, Any]], conflicts: set[Any]) -> dict[Any, Any]:
    """The first entry that is not empty for each name. Names whose entries disagree are added to ``conflicts``."""
    union: dict[Any, Any] = {}
    for state in states:
        for name, entry in state.items():
            if optimizer_state.is_empty(union.get(name, {})):
                union[name] = entry
            elif not optimizer_state.is_empty(entry) and first_difference(union[name], entry) is not None:
                conflicts.add(name)
    return union
