"""What one rank writes of a checkpoint, and into which files."""

import functools
from typing import Any, NamedTuple

import torch

from composer_ft.checkpoint import shard_writing
from composer_ft.checkpoint.layout import Layout
from composer_ft.checkpoint.shard_writing import Item, ShardPlanner, Unsharded
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.objects.tensors import tensor_bytes
from composer_ft.storage.commit import Part
from composer_ft.storage.manifest import RANK_ROLE, rank_file_name

RESUME_FILE = "resume.state"
_OUTLINE_FILE = "outline.state"


class Content(NamedTuple):
    """The values that one rank writes. The first two are empty on all but rank 0."""

    payload: Any
    resume: Any
    shards: list[Item] | None
    """None unless the model is sharded."""
    rank_files: dict[int, Any]

    @classmethod
    def of(cls, snapshot: Snapshot, rank: int, planner: ShardPlanner | None) -> "Content":
        """``planner`` is given if the model is sharded."""
        whole = snapshot.payload, snapshot.resume, None
        payload, resume, shards = whole if planner is None else planner.split(snapshot.payload, snapshot.resume)
        return cls({} if rank else payload, {} if rank else resume, shards, snapshot.rank_files)


class Files:
    """The files that hold one rank's ``content``. ``filename`` is that of an unsharded payload."""

    def __init__(self, content: Content, rank: int, filename: str) -> None:
        self.content = content
        self._rank = rank
        self._filename = filename
        self._unsharded = None if content.shards is None or rank else Unsharded(content.payload)
        self._items = [*(content.shards or ()), *(self._unsharded.items if self._unsharded else ())]

    def weights(self) -> list[tuple[str, Any]]:
        if self.content.shards is not None:
            return shard_writing.weights_among(self._items)
        return [] if self._rank else list(self.content.payload["state"]["model"].items())

    def main(self) -> Part | None:
        """The file with this rank's shards, or rank 0's payload."""
        if self.content.shards is not None:
            return shard_writing.part(self._items, self._rank)
        return None if self._rank else _part("payload", self._filename, self.content.payload)

    def layout(self) -> Layout | None:
        """That of the main file, whose tensors must be on the host."""
        main = self.main()
        return None if main is None else Layout(main, self._items or self.content.payload)

    def parts(self, main: Part | None) -> list[Part]:
        """All files, with ``main`` for the main one."""
        content = self.content
        own = [] if main is None else [main]
        resume = [] if self._rank else [_part("resume", RESUME_FILE, content.resume)]
        of_ranks = [_part(RANK_ROLE, rank_file_name(rank), value) for rank, value in content.rank_files.items()]
        if content.shards is None:
            return [*own, *resume, *of_ranks]
        outline = [] if self._rank else [_part("outline", _OUTLINE_FILE, content.payload)]
        return [*outline, *resume, *of_ranks, *own]

    def index(self, written_by_rank: list[Any]) -> Part | None:
        """On rank 0, the index of the shards if there are any."""
        return None if self._unsharded is None else self._unsharded.index(written_by_rank)


def _part(role: str, name: str, value: Any) -> Part:
    return Part(role, name, functools.partial(torch.save, value), tensor_bytes(value))
