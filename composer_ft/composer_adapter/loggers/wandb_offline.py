"""Read the files of an offline W&B run, which have the format of LevelDB's log. W&B has no Python reader for them."""

import contextlib
import importlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BLOCK = 32768
_FILE_HEADER = 7
_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(1, 5)


def last_offline_values(own_file: Path) -> set[tuple[str, int]]:
    """The keys of the last step that earlier attempts logged, each with that step. ``own_file`` is this attempt's."""
    paths = (path for path in own_file.parents[1].glob(f"offline-run-*/{own_file.name}") if path != own_file)
    rows = [row for row in map(_last_row, paths) if row is not None]
    last = max((row.step.num for row in rows), default=0)
    return {(item.key or ".".join(item.nested_key), last) for row in rows if row.step.num == last for item in row.item}


def _last_row(path: Path) -> Any:
    """The last history record of a file, or None. Ever longer stretches are read, from its end."""
    size = path.stat().st_size
    span = _BLOCK
    while True:
        start = max(size - span, 0) // _BLOCK * _BLOCK
        row = None
        for record in wandb_records(path, start):
            if record.HasField("history"):
                row = record.history
        if row is not None or start == 0:
            return row
        span *= 8


def wandb_records(path: Path, start: int = 0) -> Iterator[Any]:
    """Yield the whole records, from the block at offset ``start`` on."""
    record = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    damage = importlib.import_module("google.protobuf.message").DecodeError
    pieces: list[bytes] = []
    for kind, piece in _chunks(path, start):
        if kind in (_WHOLE, _FIRST):
            pieces = [piece]
        elif pieces:
            pieces.append(piece)
        if kind in (_WHOLE, _LAST) and pieces:
            with contextlib.suppress(damage):
                yield record.FromString(b"".join(pieces))
            pieces = []


def _chunks(path: Path, start: int) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        file.seek(start)
        offset = 0 if start else _FILE_HEADER
        while block := file.read(_BLOCK):
            while offset + _CHUNK_HEADER.size <= len(block):
                _, length, kind = _CHUNK_HEADER.unpack_from(block, offset)
                offset += _CHUNK_HEADER.size + length
                if kind in (_WHOLE, _FIRST, _MIDDLE, _LAST) and offset <= len(block):
                    yield kind, block[offset - length : offset]
            offset = 0
