"""Read any block of a checkpoint's tensors, sharded or not, with no memory for the rest of the checkpoint."""

import contextlib
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

from composer_ft.checkpoint import safe_load, sharded
from composer_ft.errors import CheckpointError
from composer_ft.storage.manifest import Manifest
from composer_ft.storage.store import Store
from composer_ft.torch_utils.internals.archives import Located
from composer_ft.utils import tree

Block = tuple[slice, ...]
"""A part of a tensor, with a start and a stop for each dimension."""

_VALUES_IN_A_BLOCK = 1 << 18


@dataclass(frozen=True)
class _Piece:
    """A whole tensor or a shard, which begins at ``offsets`` within the whole."""

    path: str
    offsets: tuple[int, ...]
    place: Located


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's values lie. Those of tied weights are equal, unless the checkpoint is sharded."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: tuple[_Piece, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def blocks(self) -> Iterator[Block]:
        """Cut it into blocks of a few megabytes at most."""
        return _blocks(self.shape) if math.prod(self.shape) else iter(())


class StoredCheckpoint:
    """A checkpoint whose checksums have been verified. It holds files open only within ``reading``."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.manifest = manifest
        self._store = store
        self._open: dict[str, BinaryIO] = {}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._store.reading():
            try:
                yield
            except FileNotFoundError:
                place = f"Checkpoint {self.manifest.number} of {self._store.backend.location}"
                raise CheckpointError(f"{place} has been pruned while it was being read.") from None
            finally:
                while self._open:
                    self._open.popitem()[1].close()

    def outline(self) -> dict[str, Any]:
        """Composer's ``state``, of which ``with_tensors`` completes the parts that are wanted."""
        state: dict[str, Any] = safe_load.read_outline(self._file(self._main_path), self._main_path)["state"]
        return state

    def with_tensors(self, outline: Any) -> Any:
        """Put a ``StoredTensor`` in the place of each tensor in a part of the outline."""
        descriptions: list[Any] = []
        tree.mapped(outline, lambda path, value: descriptions.append(sharded.description_in(value)))
        shards = self._shards({description["name"] for description in descriptions if description})

        def stored(path: tree.Path, value: Any) -> Any:
            if isinstance(value, Located):
                return StoredTensor(
                    value.shape, value.dtype, (_Piece(self._main_path, (0,) * len(value.shape), value),)
                )
            if (description := sharded.description_in(value)) is None:
                return value
            pieces = tuple(shards[description["name"]])
            return StoredTensor(tuple(description["shape"]), getattr(torch, description["dtype"]), pieces)

        return tree.mapped(outline, stored)

    def read(self, wanted: Sequence[tuple[StoredTensor, Block]]) -> list[torch.Tensor]:
        """Read these blocks, in one pass through each file."""
        blocks = [torch.empty([part.stop - part.start for part in block], dtype=one.dtype) for one, block in wanted]
        parts = [
            (piece, block, values) for (one, block), values in zip(wanted, blocks, strict=True) for piece in one.pieces
        ]
        for piece, block, values in sorted(parts, key=lambda part: (part[0].path, part[0].place.start)):
            self._copy(piece, block, values)
        return blocks

    def are_equal(self, one: StoredTensor, other: StoredTensor) -> bool:
        if one == other or one.shape != other.shape:
            return one == other
        return all(torch.equal(*self.read([(one, block), (other, block)])) for block in one.blocks())

    @property
    def _main_path(self) -> str:
        return self.manifest.entry_of("outline" if self.manifest.is_sharded else "payload").path

    def _shards(self, names: set[str]) -> dict[str, list[_Piece]]:
        shards: dict[str, list[_Piece]] = {name: [] for name in names}
        if not names:
            return shards
        index = safe_load.load_shard_index(self._file(self.manifest.entry_of("index").path))
        for key, place in sorted(index.storage_data.items(), key=lambda item: (item[1].relative_path, item[1].offset)):
            if key.fqn in shards:
                path = f"{self.manifest.load_path}/{place.relative_path}"
                window: Any = _Window(self._file(path), place.offset, place.length)
                found = safe_load.read_outline(window, path)
                shards[key.fqn].append(
                    _Piece(path, tuple(key.offset), found._replace(start=found.start + place.offset))
                )
        return shards

    def _copy(self, piece: _Piece, block: Block, values: torch.Tensor) -> None:
        """Copy what ``piece`` has of ``block`` into that block's ``values``."""
        place = piece.place
        skipped = 0
        count = 1
        for dim, (part, offset) in enumerate(zip(block, piece.offsets, strict=True)):
            first = max(part.start, offset)
            size = min(part.stop, offset + place.shape[dim]) - first
            if size <= 0:
                return
            values = values.narrow(dim, first - part.start, size)
            skipped += (first - offset) * place.stride[dim]
            count += (size - 1) * place.stride[dim]
        content = self._bytes(piece.path, place.start + skipped * values.itemsize, count * values.itemsize)
        values.copy_(content.view(place.dtype).as_strided(values.shape, place.stride))

    def _bytes(self, path: str, start: int, size: int) -> torch.Tensor:
        content = torch.empty(size, dtype=torch.uint8)
        file: Any = self._file(path)
        file.seek(start)
        if file.readinto(content.numpy()) != size:
            raise CheckpointError(f"{self._store.backend.location}/{path} ends within a tensor.")
        return content

    def _file(self, path: str) -> BinaryIO:
        """Only one is open at a time, as a bucket's has tens of megabytes of buffers."""
        if path not in self._open:
            if all(entry.path != path for entry in self.manifest.files):
                raise CheckpointError(f"The index of checkpoint {self.manifest.number} names {path}, which it lacks.")
            while self._open:
                self._open.popitem()[1].close()
            self._open[path] = self._store.backend.read(path)
        return self._open[path]


def _blocks(shape: tuple[int, ...]) -> Iterator[Block]:
    if not shape:
        yield ()
        return
    rows = max(_VALUES_IN_A_BLOCK // math.prod(shape[1:]), 1)
    for first in range(0, shape[0], rows):
        for rest in _blocks(shape[1:]):
            yield slice(first, min(first + rows, shape[0])), *rest


class _Window(io.RawIOBase):
    """A stretch of a file, as a file of its own."""

    def __init__(self, file: Any, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._at = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._length)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count: int = self._file.readinto(memoryview(buffer)[: max(self._length - self._at, 0)])
        self._at += count
        return count
