"""Describe a sample as the model gets it: its tokens with their text and loss mask, and whatever else it holds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.origins import Origin
from composer_ft.curriculum.components.tokens.sequences import IGNORED
from composer_ft.utils.parsing import common_prefix

_MOST_VALUES = 16
"""A larger array is only summed up."""


@dataclass(frozen=True)
class Drawn:
    """A sample as its dataset gives it."""

    source: str
    index: int | None
    """None in a stream that has no numbers."""
    origins: Sequence[Origin]
    value: Any


class Unreadable(dict[str, str]):
    """The value of a sample whose dataset has raised an error."""


@dataclass(frozen=True)
class Tokens:
    """One sequence of a sample."""

    ids: list[int]
    loss_mask: list[int] | None
    """1 for each token that the model learns to predict. None if the sample has no label for each."""
    real: range
    """The positions without the padding at its ends."""
    tokenizer: Any

    def text(self, positions: range) -> str:
        ids = self.ids[positions.start : positions.stop]
        if self.tokenizer is None or min(ids, default=0) < 0:
            return " ".join(map(str, ids))
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def stretches(self, positions: range) -> list[tuple[str, bool]]:
        """Cut the text of those positions where the loss mask changes, and say of each stretch if it is trained on."""
        whole = self.text(positions)
        mask = self.loss_mask or [0] * len(self.ids)
        stretches = []
        done = 0
        for is_target, run in groupby(positions, mask.__getitem__):
            # From the start each time, as a token's text depends on those before it.
            end = max(len(common_prefix(whole, self.text(range(positions.start, max(run) + 1)))), done)
            stretches.append((whole[done:end], bool(is_target)))
            done = end
        return stretches


@dataclass(frozen=True)
class Sample:
    """A sample of a step."""

    drawn: Drawn
    sequences: list[Tokens]
    """One for a text, two for a preference, and none for other data."""
    columns: dict[str, Any]
    """``input_ids`` and all else that has a value for each token, as lists."""
    values: dict[str, Any]
    """The rest, as JSON values."""


def describe(drawn: Drawn, value: Any, context: Context, predicts_next: bool) -> Sample:
    """``value`` is the sample's part of the batch. A model that ``predicts_next`` has no loss on the first token."""
    fields = _fields_of(value)
    ids = _as_tensor(fields.get("input_ids"))
    columns = {}
    sequences = []
    if ids is not None and ids.ndim and ids.numel():
        tensors = {key: _as_tensor(field) for key, field in fields.items()}
        columns = {key: tensor for key, tensor in tensors.items() if tensor is not None and tensor.shape == ids.shape}
        flat = {key: tensor.reshape(-1, ids.shape[-1]).tolist() for key, tensor in columns.items()}
        rows = (dict(zip(flat, row, strict=True)) for row in zip(*flat.values(), strict=True))
        sequences = [_tokens(row, context.tokenizer, predicts_next) for row in rows]
    values = {key: _plain(field) for key, field in fields.items() if key not in columns}
    label = values.get("label", values.get("labels"))
    classes = context.labels or context.classes
    if isinstance(label, int) and 0 <= label < len(classes):
        values["class"] = classes[label]
    return Sample(drawn, sequences, {key: _listed(tensor) for key, tensor in columns.items()}, values)


def described_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _fields_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): field for key, field in value.items()}
    if isinstance(value, tuple | list) and len(value) == 2:
        return dict(zip(("input", "label"), value, strict=True))
    return {"input": value}


def _tokens(row: Mapping[str, list[int]], tokenizer: Any, predicts_next: bool) -> Tokens:
    ids = list(map(int, row["input_ids"]))
    mask = None
    if "labels" in row or predicts_next:
        mask = [int(label != IGNORED) for label in row.get("labels", ids)]
        mask[0] = 0 if predicts_next else mask[0]
    real = np.flatnonzero(row.get("attention_mask", [1] * len(ids)))
    return Tokens(ids, mask, range(real[0], real[-1] + 1) if len(real) else range(0), tokenizer)


def _as_tensor(value: Any) -> torch.Tensor | None:
    try:
        return torch.as_tensor(value).to_dense()
    except (TypeError, ValueError, RuntimeError):
        return None


def _listed(tensor: torch.Tensor) -> Any:
    return _plain(tensor.tolist(), most=None) if tensor.is_floating_point() else tensor.tolist()


def _plain(value: Any, most: int | None = _MOST_VALUES) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)  # JSON has no such numbers.
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list) and (most is None or len(value) <= most or _as_tensor(value) is None):
        return [_plain(item, most) for item in value]
    tensor = _as_tensor(value)
    if tensor is None:
        return f"{value!r:.200}"
    return _summary(tensor) if tensor.ndim else _plain(tensor.item())


def _summary(tensor: torch.Tensor) -> dict[str, Any]:
    summary: dict[str, Any] = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
    if tensor.numel() <= _MOST_VALUES:
        return summary | {"values": _plain(tensor.tolist())}
    numbers = tensor.abs() if tensor.is_complex() else tensor.double()
    finite = numbers[numbers.isfinite()]
    extremes = {"min": finite.min().item(), "max": finite.max().item()} if len(finite) else {}
    return summary | extremes | {"not_finite": numbers.numel() - len(finite)}
