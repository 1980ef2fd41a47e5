"""Know what the other ranks hold, so that one rank alone can write the checkpoint of all.

Before each update the ranks send each other the little that is each one's own: the RNG state, the position in the data,
the training metrics and the buffers. They also compare digests of all the rest, which has to be the same everywhere.
A rank-invariant run has nothing of the first kind.
"""

import pickle
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import xxhash

from composer_ft.checkpoint import per_rank
from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.safe_point import CannotRollBack
from composer_ft.checkpoint.snapshot import HOOK_KINDS, Snapshot
from composer_ft.survivors.finished_step import MOST_BYTES_TO_COPY, ModelView
from composer_ft.torch_utils.equality import first_difference, is_identical
from composer_ft.torch_utils.exchange import pack
from composer_ft.utils import tree

WEIGHTS = "the weights"
OPTIMIZER = "the optimizer's state"
ATTRIBUTES = "the model's attributes"
_FEW_VALUES = 16


class Message(NamedTuple):
    """What a rank sends before an update."""

    digests: dict[str, int]
    """Of the step before, by the name that a message gives the part."""
    own: bytes | None
    obstacle: str | None
    """Why this rank has stopped keeping steps."""


class Replicas:
    """One rank's knowledge of the others, through one fit."""

    def __init__(self, fit: FitState, rank: int, size: int) -> None:
        self.is_invariant = fit.is_rank_invariant
        self._fit = fit
        self._rank = rank
        self._size = size
        self._loggers = fit.logger_names()
        self._digests: dict[str, int] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        self._own: list[bytes | None] = []

    def compare_next(self, loop: Snapshot, view: ModelView | None) -> None:
        """Digest a finished step for the next message. Without a ``view``, only the hooks' few numbers are read."""
        hooks = _hooks_of(loop, self._loggers)
        parts: dict[str, Any] = {f"the state of {name}": states for name, states in hooks.items()}
        if view is None:
            self._digests = {name: _digest(tree.mapped(state, _if_quick)) for name, state in parts.items()}
            return
        model = view.content
        buffers = {path[2]: tensor for path, tensor in view.small.items() if path[1] == "model" and len(path) == 3}
        is_small = sum(tensor.nbytes for tensor in buffers.values()) <= MOST_BYTES_TO_COPY
        self._buffers = buffers if is_small and not self.is_invariant else {}
        weights = {name: value for name, value in model.weights.items() if name not in self._buffers}
        parts[WEIGHTS] = weights, model.resume["outside_the_model"], model.resume["stray_gradients"]
        parts[OPTIMIZER] = model.state["optimizers"], model.resume["optimizer"]
        parts[ATTRIBUTES] = model.resume["model_objects"], loop.resume["in_eval_mode"]
        self._digests = {name: _digest(per_rank.outline(part)) for name, part in parts.items()}

    def message(self) -> Message:
        own = None
        if not self.is_invariant:
            own = pack({**self._fit.capture_own(), "buffers": self._buffers})
            if len(own) > 2 * MOST_BYTES_TO_COPY:
                return Message({}, None, "each rank's position in the data is too large to send at every step")
        return Message(self._digests, own, None)

    def receive(self, messages: list[Message]) -> list[str]:
        """Take all ranks' messages, and return the parts in which they differ."""
        self._own = [message.own for message in messages]
        names = dict.fromkeys(name for message in messages for name in message.digests)
        return [name for name in names if len({message.digests.get(name) for message in messages}) > 1]

    def of_all_ranks(self, snapshot: Snapshot) -> Snapshot:
        """Turn this rank's ``snapshot`` of the last step into that of all.

        Raises:
            CannotRollBack: What the ranks have sent before the update is out of date.
        """
        (entry,) = snapshot.ranks
        (rng,) = snapshot.payload["rng"]
        if self.is_invariant:
            payload = {**snapshot.payload, "rng": [rng] * self._size}
            return Snapshot(payload, {**snapshot.resume, "ranks": [entry] * self._size})
        sent = [pickle.loads(own or b"") for own in self._own]
        own = sent[self._rank]
        now = {
            "rng": rng,
            "entry": {key: _cut_to(entry.get(key), value, key) for key, value in own["entry"].items()},
            "buffers": {name: snapshot.weights.get(name) for name in own["buffers"]},
        }
        if (changed := first_difference(own, now)) is not None:
            what = {"rng": "the RNG state", "buffers": "a buffer"}.get(changed.split("/")[1], "the data or a metric")
            raise CannotRollBack(f"the update or a hook after it changes {what}, which is each rank's own")
        state = {**snapshot.state, "model": tree.mapped(snapshot.weights, _replacing(sent[0]["buffers"]))}
        ranks = [_entry_of(of_rank, entry, sent[0]["buffers"]) for of_rank in sent]
        payload = {"state": state, "rng": [of_rank["rng"] for of_rank in sent]}
        return Snapshot(payload, {**snapshot.resume, "ranks": ranks})


def _entry_of(sent: dict[str, Any], own: dict[str, Any], first: dict[str, torch.Tensor]) -> dict[str, Any]:
    """A rank's entry in the checkpoint. The evaluation's metrics are this rank's, as they hold the result of all."""
    buffers = sent["buffers"]
    differences = [(("model", name), buffers[name]) for name in buffers if not is_identical(buffers[name], first[name])]
    metrics = own["metrics"] | sent["entry"]["metrics"]
    return {**own, **sent["entry"], "metrics": metrics, "differences": differences, "has_a_file": False}


def _cut_to(value: Any, sent: Any, key: str) -> Any:
    return {name: value.get(name) for name in sent} if key == "metrics" else value


def _replacing(buffers: dict[str, torch.Tensor]) -> Any:
    return lambda path, value: buffers.get(path[0], value)


def _hooks_of(loop: Snapshot, loggers: Collection[str]) -> dict[str, list[Any]]:
    states: dict[str, list[Any]] = {}
    for name, state in (pair for kind in HOOK_KINDS for pair in loop.saved(kind)):
        if name not in loggers:
            # Composer saves each algorithm's repr, which may hold its address.
            state = {key: value for key, value in state.items() if key != "repr"} if isinstance(state, dict) else state
            states.setdefault(name, []).append(state)
    return states


def _if_quick(path: tree.Path, value: Any) -> Any:
    is_slow = isinstance(value, torch.Tensor) and not (value.is_cpu and value.numel() <= _FEW_VALUES)
    return None if is_slow else value


def _digest(value: Any) -> int:
    # Pickle writes equal values in other ways, by which of them are one object.
    return xxhash.xxh3_64_intdigest(repr(tree.mapped(value, _as_text)).encode())


def _as_text(path: tree.Path, value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else pack(value)
