"""The file that commits a checkpoint. A checkpoint without one does not exist."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any

import xxhash

from composer_ft.errors import CheckpointError

FORMAT_VERSION = 2


class Damaged(Exception):
    """A checkpoint is not what was written. An older one may still be."""


@dataclass(frozen=True)
class FileEntry:
    role: str
    """``payload`` for Composer's own checkpoint, ``resume`` for what an exact resume needs besides.

    A sharded checkpoint has an ``outline``, an ``index`` and a ``shard`` of each rank in place of the payload.
    """
    path: str
    """Relative to the run's folder."""
    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Manifest:
    number: int
    files: tuple[FileEntry, ...]
    ledger: dict[str, Any]
    abandoned: tuple[int, ...] = ()
    """Older checkpoints that are not this one's history: damaged ones, or those of an overwritten run."""
    scores: dict[str, float] = field(default_factory=dict)
    """By ``label/metric``, if these very weights were evaluated."""
    retention: dict[str, Any] | None = None
    """The rules by which older checkpoints were to be deleted after this commit."""

    @property
    def is_sharded(self) -> bool:
        return any(entry.role == "index" for entry in self.files)

    @property
    def load_path(self) -> str:
        """What Composer's ``load_path`` takes: the payload, or the folder of the shards."""
        if self.is_sharded:
            return str(PurePosixPath(self.entry_of("index").path).parent)
        return self.entry_of("payload").path

    @property
    def batch(self) -> int:
        return int(self.ledger["records"][-1]["now"]["batch"])

    def entry_of(self, role: str) -> FileEntry:
        return next(entry for entry in self.files if entry.role == role)

    def encode(self) -> bytes:
        body = {"format": FORMAT_VERSION, **vars(self), "files": [asdict(entry) for entry in self.files]}
        return json.dumps({"checksum": _checksum(body), **body}).encode() + b"\n"

    @classmethod
    def decode(cls, content: bytes, number: int) -> "Manifest":
        try:
            body = json.loads(content)
            intact = body.pop("checksum") == _checksum(body)
        except (ValueError, KeyError, AttributeError, TypeError):
            intact = False
        if not intact:
            raise Damaged("its manifest does not match its checksum")
        if body["format"] > FORMAT_VERSION:
            raise CheckpointError(
                f"Checkpoint {number} has storage format {body['format']}, and this composer_ft reads up to "
                f"{FORMAT_VERSION}. Upgrade composer_ft."
            )
        files = tuple(FileEntry(**entry) for entry in body["files"])
        if body["number"] != number or not all(stays_inside(entry.path) for entry in files):
            raise Damaged("its manifest belongs to another place")
        return cls(
            number, files, body["ledger"], tuple(body["abandoned"]), body.get("scores", {}), body.get("retention")
        )


def stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _checksum(body: dict[str, Any]) -> str:
    """Over the values and not the bytes, so that an editor or a version control system may reformat the file."""
    return xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True).encode())
