"""The mean of several checkpoints' weights. It is summed a few blocks at a time, so it needs no memory but its own."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from composer_ft.checkpoint import weights
from composer_ft.checkpoint.divergence import refuse_if_diverged
from composer_ft.checkpoint.stored import Block, StoredCheckpoint, StoredTensor
from composer_ft.errors import CheckpointError
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.storage.verified_read import Keep
from composer_ft.utils.logging import first_few, log_info

_PASSES = 64
"""Each sums this share of the weights, in 64 bits. More would take less memory, but open each file more often."""
_FEWEST_VALUES_IN_A_PASS = 1 << 18


class _Member(NamedTuple):
    checkpoint: StoredCheckpoint
    tensors: dict[str, StoredTensor]
    groups: dict[str, Any]
    """The optimizers without their state. They say which weights were trained."""


class Mean:
    """What is not a floating-point tensor has no mean, and is the newest checkpoint's. So are ``callbacks``."""

    def __init__(self, members: Sequence[_Member], callbacks: dict[str, Any]) -> None:
        self._members = members
        self._newest = members[-1].tensors
        self.callbacks = callbacks
        self.manifests = [member.checkpoint.manifest for member in members]
        self.shapes = {name: tensor.shape for name, tensor in self._newest.items()}

    @property
    def singles(self) -> list["Mean"]:
        """Each checkpoint by itself, oldest first."""
        return [Mean([member], self.callbacks) for member in self._members]

    def tensors(self, names: Iterable[str], dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
        """Work out the means of these weights, in ``dtype`` or else in their own type."""
        found = {}
        for name in names:
            own = self._newest[name].dtype
            found[name] = torch.empty(self.shapes[name], dtype=(dtype or own) if own.is_floating_point else own)
        self.fill(found)
        return found

    @torch.no_grad()
    def fill(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Write the mean of each of these weights into its target, rounded once to that one's type."""
        for blocks in self._passes(targets):
            sums: list[_Sum] = []
            for member in reversed(self._members):
                values = _read(member, blocks)
                if not sums:
                    sums = list(map(_Sum, values))
                    continue
                for total, value in zip(sums, values, strict=True):
                    total.add(value)
            for (name, block), total in zip(blocks, sums, strict=True):
                weights.refuse_overflow(name, mean := total.mean(), targets[name].dtype)
                targets[name][block] = mean

    def _passes(self, names: Iterable[str]) -> Iterator[list[tuple[str, Block]]]:
        most = max(sum(map(math.prod, self.shapes.values())) // _PASSES, _FEWEST_VALUES_IN_A_PASS)
        blocks: list[tuple[str, Block]] = []
        count = 0
        for name in names:
            for block in self._newest[name].blocks():
                blocks.append((name, block))
                count += math.prod(part.stop - part.start for part in block)
                if count >= most:
                    yield blocks
                    blocks = []
                    count = 0
        yield blocks


class _Sum:
    """One block, summed in 64 bits. A value that is the same in all checkpoints keeps its bits in any type."""

    def __init__(self, newest: torch.Tensor) -> None:
        self._newest = newest
        self._has_a_mean = newest.is_floating_point() or newest.is_complex()
        self._total = newest.to(torch.complex128 if newest.is_complex() else torch.float64, copy=True)
        self._is_the_same = torch.ones_like(newest, dtype=torch.bool)
        self._count = 1

    def add(self, values: torch.Tensor) -> None:
        self._total += values.to(self._total.dtype)
        self._is_the_same &= values == self._newest
        self._count += 1

    def mean(self) -> torch.Tensor:
        if not self._has_a_mean:
            return self._newest
        return self._newest.to(self._total.dtype).where(self._is_the_same, self._total / self._count)


def open_mean(folder: str, numbers: Collection[int], averaged: bool) -> Mean:
    """Verify these checkpoints, and find their weights. ``averaged`` takes EMA's or SWA's of each."""
    store = Store(backend_for(folder))
    manifests = [weights.numbered(store, number) for number in sorted(numbers)]  # Before the slow part.
    log_info(f"Averaging checkpoints {first_few(map(weights.title_of, manifests), 20)} of {folder}.")
    members = []
    for manifest in manifests:
        checkpoint = StoredCheckpoint(store, weights.open_numbered(store, manifest.number, Keep.NOTHING))
        with checkpoint.reading():
            state = checkpoint.outline()
            members.append(_member(checkpoint, state, averaged))
        _check_alike(members[0], members[-1])
    return Mean(members, state.get("callbacks", {}))


def _member(checkpoint: StoredCheckpoint, state: dict[str, Any], averaged: bool) -> _Member:
    found, algorithms = checkpoint.with_tensors([state["model"], state.get("algorithms", []) if averaged else []])
    if averaged:
        found = weights.with_average(checkpoint.manifest, found, algorithms, checkpoint.are_equal)
    if unusual := [name for name, value in found.items() if isinstance(value, torch.Tensor)]:
        raise CheckpointError(f"Sparse or quantized weights cannot be averaged: {first_few(unusual)}.")
    tensors = {name: value for name, value in found.items() if isinstance(value, StoredTensor)}
    groups = {kind: {"param_groups": saved["param_groups"]} for kind, saved in state.get("optimizers", {}).items()}
    return _Member(checkpoint, tensors, groups)


def _check_alike(*pair: _Member) -> None:
    one, other = ({name: tensor.shape for name, tensor in member.tensors.items()} for member in pair)
    if differing := [name for name in one | other if one.get(name) != other.get(name)]:
        numbers = " and ".join(str(member.checkpoint.manifest.number) for member in pair)
        raise CheckpointError(
            f"Checkpoints {numbers} have other layers: {first_few(differing)} differ. "
            "Average only checkpoints from after the last change of layers."
        )


def _read(member: _Member, blocks: list[tuple[str, Block]]) -> list[torch.Tensor]:
    checkpoint = member.checkpoint
    with checkpoint.reading():
        values = checkpoint.read([(member.tensors[name], block) for name, block in blocks])
    if checkpoint.manifest.nonfinite is None:  # An older release has saved it without a check.
        for (name, _), value in zip(blocks, values, strict=True):
            if value.isnan().any():
                refuse_if_diverged({"optimizers": member.groups}, {**member.tensors, name: value}, checkpoint.manifest)
    return values
