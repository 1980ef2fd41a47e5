"""Find where the tensors lie in a file of ``torch.save``, without reading them and without running code from it."""

import functools
import io
from typing import Any, BinaryIO, NamedTuple

import torch

from composer_ft.torch_utils.internals import unpickler
from composer_ft.utils import tree

_READ_AT_ONCE = 8192
"""Some objects are made from a tensor's values, such as a generator from its state. Those have fewer bytes."""


class Located(NamedTuple):
    """A tensor whose first value is at byte ``start`` of the file."""

    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def load_outline(file: BinaryIO) -> Any:
    """Like ``restricted_load``, but with a ``Located`` for each ordinary tensor within dicts, lists and tuples."""
    starts: dict[int, int] = {}

    @functools.cache
    def storage_of(key: str, dtype: torch.dtype, count: int) -> Any:
        name = f"data/{key}"
        size = count * dtype.itemsize
        if size > _READ_AT_ONCE:
            storage = torch.UntypedStorage(size, device="meta")
        else:
            storage = archive.get_storage_from_record(name, size, torch.UntypedStorage).untyped_storage()
        starts[storage._cdata] = archive.get_record_offset(name)
        return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)

    def persistent_load(saved: tuple[Any, ...]) -> Any:
        _, kind, key, _, count = saved
        return storage_of(key, torch.uint8 if kind is torch.UntypedStorage else kind.dtype, count)

    def located(path: tree.Path, value: Any) -> Any:
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if not is_plain or value.is_quantized or (start := starts.get(value.untyped_storage()._cdata)) is None:
            return value
        return Located(start + value.storage_offset() * value.itemsize, value.dtype, tuple(value.shape), value.stride())

    with torch.serialization._open_zipfile_reader(file) as archive:
        reader = unpickler._Unpickler(io.BytesIO(archive.get_record("data.pkl")), encoding="utf-8")
        reader.persistent_load = persistent_load
        outline = reader.load()
    torch._utils._validate_loaded_sparse_tensors()  # Or torch would hold on to them.
    return tree.mapped(outline, located)
