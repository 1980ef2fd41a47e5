"""Gather a small value from every rank at every step, by one collective."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import distributed as dist

from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.torch_utils.equality import bytes_of

_HEADER = 8


class Exchange:
    """Remembers how long the last values were, so that their lengths need no collective of their own."""

    def __init__(self, coordinator: TorchCoordinator) -> None:
        self._size = coordinator.size
        self._device = coordinator.device
        self._room = 256

    def __call__(self, value: Any) -> list[Any]:
        """Every rank's ``value``, with its tensors on the host. All ranks call it together."""
        content = pack(value)
        if self._size == 1:
            return [pickle.loads(content)]
        while True:
            rows = self._gather(content)
            lengths = [int.from_bytes(row[:_HEADER], "little") for row in rows]
            if not all(lengths):  # NCCL can give up on a collective and return as if it had ended.
                raise dist.DistBackendError("A collective was aborted.")
            fits = max(lengths) <= self._room
            self._room = max(lengths) * 9 // 8 + 64
            if fits:
                return [pickle.loads(row[_HEADER:]) for row in rows]

    def _gather(self, content: bytes) -> np.ndarray:
        own = bytearray(len(content).to_bytes(_HEADER, "little") + content[: self._room].ljust(self._room))
        rows = torch.zeros(self._size * len(own), dtype=torch.uint8, device=self._device)
        dist.all_gather_into_tensor(rows, torch.frombuffer(own, dtype=torch.uint8).to(self._device))
        return rows.cpu().numpy().reshape(self._size, -1)


def pack(value: Any) -> bytes:
    """Pickle ``value`` for another rank. torch's own way takes ten times as long, and would open this rank's GPU."""
    content = io.BytesIO()
    _Pickler(content, pickle.HIGHEST_PROTOCOL).dump(value)
    return content.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return _tensor, (bytes_of(value).numpy().tobytes(), value.dtype, tuple(value.shape))
        return NotImplemented


def _tensor(content: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not content:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(content), dtype=dtype).view(shape).clone()
