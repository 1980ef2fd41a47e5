"""Remember a safe point in memory, so that it can still be saved after the run has moved on a little."""

import copy
from typing import Any

import torch

from composer_ft import tree
from composer_ft.checkpoint.payload import Snapshot
from composer_ft.checkpoint.sharded import local_part
from composer_ft.ledger import FitRecord

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_MADE_FOR_THE_SNAPSHOT = ("integrations", "metadata")
_UNCHANGING = (str, int, float, bool, type(None))


class Rollback:
    """Small state is copied. Large tensors are borrowed, with a checksum to show that they have not changed since."""

    def __init__(self, snapshot: Snapshot, record: FitRecord, borrowed: list[tree.Path]) -> None:
        """``borrowed`` has the paths within the payload's state at or below which tensors are not copied."""
        self.record = record
        self._borrowed = set(borrowed)
        self._checksums: list[tuple[torch.Tensor, torch.Tensor]] = []
        changing = {key: value for key, value in snapshot.state.items() if key not in _MADE_FOR_THE_SNAPSHOT}
        payload = {**snapshot.payload, "state": snapshot.state | tree.mapped(changing, self._kept)}
        self.snapshot = Snapshot(payload, tree.mapped(snapshot.resume, self._kept, ("resume",)))

    def is_intact(self) -> bool:
        return all(torch.equal(_checksum(tensor), before) for tensor, before in self._checksums)

    def _kept(self, path: tree.Path, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, _UNCHANGING) else copy.deepcopy(value)
        if path[:1] not in self._borrowed and path[:2] not in self._borrowed:
            return value.detach().to("cpu", copy=True)
        self._checksums.append((value, _checksum(value)))
        return value


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of the bit patterns. It stays on the device, so nothing waits for it."""
    values = local_part(tensor).detach().to_dense().reshape(-1)
    if values.element_size() == 2 and not values.numel() % 2 and not values.storage_offset() % 2:
        values = values.view(torch.int32)  # Summing them in a wider type would copy them.
    integers = values.view(_INTEGER_OF_SIZE[values.element_size()])
    return integers.sum(dtype=torch.int64 if values.element_size() < 4 else integers.dtype)
