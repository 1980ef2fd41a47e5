"""Find the tensors within an ordinary value, such as a ``state_dict`` or an encoded object."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from composer_ft.objects.fields import attributes_of
from composer_ft.torch_utils import ordinary
from composer_ft.utils.tree import Path


def tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """Yield each tensor with its path, through containers, namespaces and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple | deque):
        items = enumerate(value)
    elif isinstance(value, ordinary.NAMESPACES) or dataclasses.is_dataclass(type(value)):
        items = attributes_of(value).items()
    for key, item in items:
        if type(item) not in ordinary.IMMUTABLE:
            yield from tensors_in(item, (*path, key))


def tensor_bytes(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for _, tensor in tensors_in(value))


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor whose values are just the bytes in its storage."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
