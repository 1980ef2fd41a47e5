"""The file that commits a checkpoint. A checkpoint without one does not exist."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any

import xxhash

from composer_ft.errors import CheckpointError
from composer_ft.ledger.records import FitRecord, Ledger

FORMAT_VERSION = 3
RANK_ROLE = "rank"
MANIFEST_COPY = "manifest.copy"
"""Within a checkpoint's folder, so that a backup which has caught the files but not the manifest can be resumed."""
_OPTIONAL_KEYS = ("scores", "retention", "nonfinite", "rewind_points", "decisions")


class Damaged(Exception):
    """A checkpoint is not what was written. An older one may still be."""


@dataclass(frozen=True)
class FileEntry:
    """One file of a committed checkpoint."""

    role: str
    """``payload`` for Composer's own checkpoint, ``resume`` for what an exact resume needs besides.

    A sharded checkpoint has an ``outline``, an ``index`` and a ``shard`` of each rank in place of the payload.
    A rank that holds much that rank 0 does not has a file with the role ``rank``.
    """
    path: str
    """Relative to the run's folder."""
    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Manifest:
    """The content of ``manifests/<number>.json``. The names of the fields are part of the storage format."""

    number: int
    files: tuple[FileEntry, ...]
    ledger: dict[str, Any]
    """The run's ``Ledger`` at this checkpoint, as JSON values. ``Store.ledger`` adds any archived records."""
    abandoned: tuple[int, ...] = ()
    """Older checkpoints that are not this one's history: damaged ones, or those of an overwritten run."""
    scores: dict[str, float] = field(default_factory=dict)
    """By ``label/metric``, if these very weights were evaluated."""
    retention: dict[str, Any] | None = None
    """The rules by which older checkpoints were to be deleted after this commit."""
    nonfinite: dict[str, list[str]] | None = None
    """The names of the weights that may hold a ``nan`` or an ``inf``. None if the weights were not checked."""
    rewind_points: list[int] = field(default_factory=list)
    """The steps whose checkpoints a ``SpikeGuard`` may go back to from here."""
    decisions: list[dict[str, Any]] = field(default_factory=list)
    """What that guard has decided so far."""

    @property
    def folder(self) -> str:
        """The name of the folder with the checkpoint's files."""
        return self.files[0].path.split("/")[0]

    @property
    def record(self) -> FitRecord:
        """The last record of the ledger. Only that is decoded, as there can be a thousand."""
        return Ledger.from_json(json.dumps({**self.ledger, "records": self.ledger["records"][-1:]})).records[0]

    @property
    def fit_index(self) -> int:
        """The number of fits before that record's."""
        archived = self.ledger.get("archived")
        return len(self.ledger["records"]) - 1 + (0 if archived is None else int(archived.partition("-")[0]) + 1)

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

    @property
    def rank_files(self) -> dict[int, FileEntry]:
        entries = (entry for entry in self.files if entry.role == RANK_ROLE)
        return {int(PurePosixPath(entry.path).stem.removeprefix("rank-")): entry for entry in entries}

    def encode(self) -> bytes:
        body = {"format": FORMAT_VERSION, **vars(self), "files": [asdict(entry) for entry in self.files]}
        return json.dumps({"checksum": checksum_of(body), **body}).encode() + b"\n"

    @classmethod
    def decode(cls, content: bytes, number: int) -> "Manifest":
        """Parse the manifest of checkpoint ``number``, or raise ``Damaged``."""
        try:
            body = json.loads(content)
            intact = body.pop("checksum") == checksum_of(body)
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
        optional = {key: body[key] for key in _OPTIONAL_KEYS if key in body}
        return cls(number, files, body["ledger"], tuple(body["abandoned"]), **optional)


def rank_file_name(rank: int) -> str:
    return f"rank-{rank}.state"


def stays_inside(name: str) -> bool:
    """Say whether a name, taken as relative to a folder, leads to something within that folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def checksum_of(body: Any) -> str:
    """Hash the values and not the bytes, so that an editor or a version control system may reformat the file."""
    return xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True).encode())
