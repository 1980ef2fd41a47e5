"""Find the state that a rank has and rank 0 does not: batch-norm statistics, a callback's counts, optimizer shards.

At each save the ranks compare digests of all that could be the same on all of them. Each keeps the parts that differ.
"""

import functools
import math
import pickle
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from composer_ft.checkpoint.sharded import is_sharded
from composer_ft.torch_utils.equality import bit_patterns, bytes_of
from composer_ft.utils.tree import Path

_FEW_VALUES = 4096
_NESTED = (dict, list, tuple, deque, torch.Tensor)

AS_ON_RANK_ZERO = "composer_ft as on rank 0"
"""Stands for a value that is known not to differ."""

Differences = list[tuple[Path, Any]]


def outline(value: Any) -> Any:
    """Return the nesting of ``value`` with digests for leaves. It is small enough to send to every rank."""
    on_devices: dict[torch.device, list[tuple[list[Any], torch.Tensor]]] = defaultdict(list)

    def outlined(part: Any) -> Any:
        if (parts := _children(part)) is not None:
            return {key: outlined(item) for key, item in parts.items()}
        if is_sharded(part):
            return "sharded"
        if not isinstance(part, torch.Tensor):
            return xxhash.xxh3_64_intdigest(pickle.dumps(part))
        digest: list[Any] = [tuple(part.shape), str(part.dtype)]
        if part.is_cpu:
            digest.append(xxhash.xxh3_64_intdigest(bytes_of(part).numpy().data))
        elif not part.is_meta:
            on_devices[part.device].append((digest, checksum_on_device(part)))
        return digest

    result = outlined(value)
    for waiting in on_devices.values():  # One wait for each device, and a few bytes copied for each tensor.
        sums = torch.stack([checksum for _, checksum in waiting]).tolist()
        for (digest, _), number in zip(waiting, sums, strict=True):
            digest.append(number)
    return result


def checksum_on_device(tensor: torch.Tensor) -> torch.Tensor:
    """One number that follows each value and its place. It is computed on the tensor's device, without a copy."""
    content = bit_patterns(tensor)
    if len(content) > _FEW_VALUES:  # Laid out as a square, the sums of its rows and columns stand for it.
        width = math.isqrt(len(content)) | 1
        square = content[: len(content) // width * width].view(-1, width)
        sums = [square.sum(dim, dtype=content.dtype) for dim in (0, 1)]
        content = torch.cat([*sums, content[square.numel() :]])
    if content.dtype == torch.int64:  # Or the products would lose the high bits.
        content = content.view(torch.int32)
    return (content * _weights(tensor.device, len(content).bit_length())[: len(content)]).sum()


def differences(value: Any, own: Any, first: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the smallest parts of ``value`` in which its outline ``own`` differs from rank 0's, ``first``."""
    if own == first or value is AS_ON_RANK_ZERO:
        return
    if isinstance(own, dict) and isinstance(first, dict) and list(own) == list(first):
        for key in own:
            yield from differences(value[key], own[key], first[key], (*path, key))
    else:
        yield path, value


@functools.cache
def _weights(device: torch.device, power: int) -> torch.Tensor:
    return torch.randint(2**62, (2**power,), generator=torch.Generator().manual_seed(0)).to(device)


def _children(value: Any) -> dict[Any, Any] | None:
    """Return the children of a container by key, or None for a leaf. A flat sequence counts as one leaf."""
    if isinstance(value, dict):
        return value
    if type(value) in (list, tuple, deque) and any(isinstance(item, _NESTED) for item in value):
        return dict(enumerate(value))
    return None
