"""Keep the last safe point in memory, so that a stop within an evaluation, or an error, can still save it."""

import copy
from typing import Any

import torch

from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.per_rank import AS_ON_RANK_ZERO
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.ledger.records import FitRecord
from composer_ft.torch_utils.equality import bit_sum
from composer_ft.torch_utils.internals.distributed import ShardedTensor
from composer_ft.utils import tree
from composer_ft.utils.coordinator import Coordinator

_ROLLING_BACK = "Rolling back"
_OPTIMIZER_STATE = [("optimizers",), ("resume", "optimizer")]
_MADE_FOR_THE_SNAPSHOT = ("integrations", "metadata")
_UNCHANGING = (str, int, float, bool, type(None))


class CannotRollBack(Exception):
    """No safe point can be saved exactly. The message says why."""


class Rollback:
    """A snapshot in which small state is copied, and large tensors are borrowed with a checksum.

    ``borrowed`` has the paths within the payload's state at or below which tensors are not copied.
    """

    def __init__(self, snapshot: Snapshot, record: FitRecord, borrowed: list[tree.Path]) -> None:
        self.record = record
        self._borrowed = set(borrowed)
        self._relies_on_rank_zero = False
        self._checksums: dict[tree.Path, tuple[torch.Tensor, torch.Tensor]] = {}
        changing = {key: value for key, value in snapshot.state.items() if key not in _MADE_FOR_THE_SNAPSHOT}
        payload = {**snapshot.payload, "state": snapshot.state | tree.mapped(changing, self._kept)}
        self.snapshot = Snapshot(payload, tree.mapped(snapshot.resume, self._kept, ("resume",)))

    def is_intact(self) -> bool:
        """Say whether the borrowed tensors are unchanged, so that the snapshot may still be saved."""
        return all(torch.equal(bit_sum(tensor), before) for tensor, before in self._checksums.values())

    def whole(self) -> Snapshot:
        """The snapshot, for a rank that saves alone.

        Raises:
            CannotRollBack: It no longer has all its values.
        """
        if self._relies_on_rank_zero or not self.is_intact():
            raise CannotRollBack("a hook of the evaluation has changed the weights")
        return self.snapshot

    def weight_checksums(self) -> dict[str, int]:
        """Return the checksums of the model's weights, for the other ranks' ``rely_on_rank_zero``."""
        weights = self.snapshot.state["model"].items()
        return {name: int(bit_sum(value)) for name, value in weights if isinstance(value, torch.Tensor)}

    def rely_on_rank_zero(self, checksums: dict[str, int]) -> None:
        """Let go of the borrowed weights that were the same as those that rank 0 has copied."""
        weights = self.snapshot.state["model"]
        for name, checksum in checksums.items():
            if ("model", name) in self._checksums and int(self._checksums["model", name][1]) == checksum:
                self._relies_on_rank_zero = True
                del self._checksums["model", name]
                weights[name] = AS_ON_RANK_ZERO

    def _kept(self, path: tree.Path, value: Any) -> Any:
        if isinstance(value, ShardedTensor):  # FSDP1 has made it for this snapshot.
            return value
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, _UNCHANGING) else copy.deepcopy(value)
        if path[:1] not in self._borrowed and path[:2] not in self._borrowed:
            return value.detach().to("cpu", copy=True)
        self._checksums[path] = value, bit_sum(value)
        return value


class LastSafePoint:
    """The last safe point, for as long as it is newer than the last save. All ranks call each method together."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._rollback: Rollback | None = None
        self.precedes_evaluation = False
        """Whether it was taken before the evaluation that is running, so that a stop can leave that."""

    def take_after_step(self, fit: FitState) -> None:
        """Remember the end of a step. Nothing large is copied."""
        self._take(fit, None, [*_OPTIMIZER_STATE, ("algorithms",), *_parameters(fit)])

    def take_before_evaluation(self, fit: FitState, pending: dict[str, Any]) -> Rollback:
        """Remember the moment before an evaluation. A restart from it then does ``pending``."""
        # Hooks such as EMA's evaluate other weights, so these are copied, by each rank that would write them. The last
        # rank would if rank 0 were lost.
        writes_weights = self._coordinator.rank in (0, self._coordinator.size - 1) or fit.shard_folder is not None
        self._take(fit, pending, _OPTIMIZER_STATE + ([] if writes_weights else _parameters(fit)))
        self.precedes_evaluation = True
        assert self._rollback is not None
        return self._rollback

    def end_evaluation(self, keep: bool) -> None:
        """No stop leaves this evaluation any more. With ``keep``, the safe point stays in case of an error."""
        self.precedes_evaluation = False
        if not keep:
            self._rollback = None

    def forget(self) -> None:
        """Free its copies."""
        self.end_evaluation(keep=False)

    def before_evaluation(self, fit: FitState) -> Rollback | None:
        """The safe point before the running evaluation, or None if a hook has changed what it borrows."""
        rollback = self._rollback
        assert rollback is not None
        if self._coordinator.size > 1 and fit.shard_folder is None:
            rollback.rely_on_rank_zero(self._coordinator.broadcast(_ROLLING_BACK, rollback.weight_checksums))
        return rollback if all(self._coordinator.all_gather(_ROLLING_BACK, rollback.is_intact)) else None

    def before_error(self) -> Rollback:
        """The last completed step.

        Raises:
            CannotRollBack: The ranks do not all have the same step, unchanged.
        """
        rollback = self._rollback
        points = self._coordinator.all_gather(
            _ROLLING_BACK, lambda: rollback and (rollback.record.now, rollback.is_intact())
        )
        if not any(points):
            raise CannotRollBack("found no completed step to save")
        if rollback is None or any(point != (rollback.record.now, True) for point in points):
            raise CannotRollBack(
                "saved nothing, as the weights or the optimizer had changed since the last completed step"
            )
        return rollback

    def _take(self, fit: FitState, pending: dict[str, Any] | None, borrowed: list[tree.Path]) -> None:
        self._rollback = None  # Free the old copies first.
        snapshot = fit.capture()
        snapshot.resume["pending"] = pending
        self._rollback = Rollback(snapshot, fit.record(), borrowed)


def _parameters(fit: FitState) -> list[tree.Path]:
    return [("model", name) for name in fit.parameter_names()]
