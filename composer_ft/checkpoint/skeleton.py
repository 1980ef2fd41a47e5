"""Take a value apart into its tensors' storages and all the rest, and put it together again on other memory."""

import functools
import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from composer_ft.objects.tensors import is_plain

_View = tuple[int, torch.dtype, Any, torch.Size, tuple[int, ...], bool]
"""A tensor's storage, type, offset, shape, strides and ``requires_grad``."""


class Skeleton(NamedTuple):
    """A value without the content of its plain tensors. Other kinds of tensor reduce to plain ones, or to bytes."""

    pickled: bytes
    views: list[_View]

    def filled(self, contents: Mapping[int, torch.Tensor]) -> Any:
        """The value, with its tensors as views of ``contents``, which has the bytes of each storage."""
        return _Unpickler(self, contents).load()


def take_apart(value: Any) -> tuple[Skeleton, dict[int, torch.UntypedStorage]]:
    """The skeleton of ``value``, and its storages by their ``id``. Pickling is the quickest deep copy."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    pickler.clear_memo()
    return Skeleton(pickled.getvalue(), pickler.views), pickler.storages


def bytes_in(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _view_number(number: int) -> torch.Tensor:
    raise AssertionError("The unpickler puts _make_view in this function's place.")


def _make_view(views: list[_View], contents: Mapping[int, torch.Tensor], number: int) -> torch.Tensor:
    key, dtype, offset, shape, stride, requires_grad = views[number]
    storage = contents[key].untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    return tensor.requires_grad_() if requires_grad else tensor


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.views: list[_View] = []

    def reducer_override(self, value: Any) -> Any:
        if not is_plain(value) or not value.numel():
            return NotImplemented
        storage = value.untyped_storage()
        self.storages[id(storage)] = storage
        self.views.append(
            (id(storage), value.dtype, value.storage_offset(), value.shape, value.stride(), value.requires_grad)
        )
        if attributes := vars(value):
            return _view_number, (len(self.views) - 1,), attributes, None, None, _set_attributes
        return _view_number, (len(self.views) - 1,)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: Skeleton, contents: Mapping[int, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton.pickled))
        self._make_view = functools.partial(_make_view, skeleton.views, contents)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._make_view if found is _view_number else found
