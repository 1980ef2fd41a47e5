"""The content of a checkpoint, and each rank's view of it."""

from dataclasses import dataclass, field
from typing import Any

from composer_ft.checkpoint.per_rank import Differences
from composer_ft.checkpoint.state import hooks
from composer_ft.torch_utils.distributed import global_rank, world_size
from composer_ft.utils import tree

TRACKER = "FitTracker"
IS_INVARIANT = "is_rank_invariant"
HOOK_KINDS = ("callbacks", "algorithms", "schedulers")
_COMPARED = (
    *("model_objects", "optimizer", "scheduler_objects", "hook_notes"),
    *("outside_the_model", "in_eval_mode", "stray_gradients"),
)
"""The parts of the resume state in which ranks may differ."""


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint in memory. One that was captured shares its tensors with the live state."""

    payload: dict[str, Any]
    """Composer's ``{"state", "rng"}``, which its ``load_path`` reads. It is rank 0's."""
    resume: dict[str, Any]
    """What Composer's layout has no place for. Empty for a checkpoint that Composer wrote."""
    rank_files: dict[int, Differences] = field(default_factory=dict)
    """The differences that are too large to send to rank 0, by rank. Only those that this process needs are here."""

    @property
    def state(self) -> dict[str, Any]:
        return self.payload["state"]

    @property
    def ranks(self) -> list[dict[str, Any]]:
        """What each rank has saved for itself."""
        return list(self.resume.get("ranks", ()))

    @property
    def has_this_world_size(self) -> bool:
        return len(self.ranks) == world_size()

    @property
    def of_this_rank(self) -> dict[str, Any]:
        """On another number of ranks it is empty, unless all ranks had the same."""
        if self.has_this_world_size:
            return self.ranks[global_rank()]
        return self.ranks[0] if self.resume.get(IS_INVARIANT) else {}

    @property
    def rng(self) -> list[dict[str, Any]] | None:
        """The RNG states, by rank."""
        saved = self.payload.get("rng")
        is_shared = saved and self.resume.get(IS_INVARIANT) and not self.has_this_world_size
        return saved[:1] * world_size() if saved and is_shared else saved

    @property
    def weights(self) -> dict[str, Any]:
        return self.part("model")

    def with_parts(self, *others: "Snapshot") -> "Snapshot":
        """Join snapshots that each hold some entries of the state."""
        state = dict(self.state)
        resume = dict(self.resume)
        for other in others:
            state |= other.state
            resume |= other.resume
        return Snapshot({**self.payload, "state": state}, resume)

    def saved(self, kind: str) -> hooks.Saved:
        """The states of the ``callbacks``, ``algorithms`` or ``schedulers``."""
        return self.part(kind)

    def part(self, name: str, rank: int | None = None) -> Any:
        """One of the ``compared_parts`` as ``rank`` had it. By default this one, or after a change of ranks rank 0."""
        if rank is None:
            rank = global_rank() if self.has_this_world_size else 0
        value = self._of_rank_zero(name)
        for path, part in self.differences_of(rank):
            if path[0] == name:
                value = tree.replaced(value, path[1:], part)
        return value

    def differences_of(self, rank: int) -> Differences:
        inline = self.ranks[rank].get("differences", []) if rank < len(self.ranks) else []
        return self.rank_files.get(rank, inline)

    def compared_parts(self) -> dict[str, Any]:
        """All that is saved once for all ranks, unless they differ."""
        return {name: self._of_rank_zero(name) for name in ("model", "optimizers", *HOOK_KINDS, *_COMPARED)}

    def by_owner(self) -> dict[str, Any]:
        """The parts into which users' code can put anything."""
        parts = {
            f"{kind[:-1]} {name} (no. {number})": state
            for kind in HOOK_KINDS
            for number, (name, state) in enumerate(self.saved(kind), start=1)
        }
        rest = {f"the {key}": self.state.get(key) for key in ("model", "optimizers", "integrations", "train_metrics")}
        rest["a wrapped optimizer"] = self.resume.get("optimizer")
        return parts | rest | {"the metrics or the data": (self.state.get("eval_metrics"), self.resume.get("ranks"))}

    def _of_rank_zero(self, name: str) -> Any:
        if name in _COMPARED:
            return self.resume.get(name)
        value = self.state.get(name, {})
        if name in HOOK_KINDS and isinstance(value, dict):
            others = {kind: state for kind, state in value.items() if kind != TRACKER}
            return hooks.with_twins(others, self.resume.get(f"twin_{name}", []))
        return value
