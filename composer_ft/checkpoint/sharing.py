"""Share out the writing of an unsharded payload. Each rank writes its own copy of some tensors into the one file."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from composer_ft.checkpoint.layout import LONGEST_RANGE, Digests, Layout, digest
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.objects.tensors import is_plain, tensors_in
from composer_ft.storage.backend import Range
from composer_ft.storage.commit import Part
from composer_ft.utils import tree
from composer_ft.utils.coordinator import Coordinator

_SHARING = "Sharing out the save"
_PAGE = 64 << 10
"""No page is written by two ranks, as a network file system may send a machine's whole page."""


class _Stretch(NamedTuple):
    """Some bytes of the tensor at ``path``, which begins at ``offset`` in the file."""

    path: tree.Path
    offset: int
    start: int
    end: int


def share_out(snapshot: Snapshot, own: tuple[Layout, Any] | None, filename: str, ranks: Coordinator) -> Part | None:
    """Give this rank's part of the payload's file. All ranks call it, and all get None if rank 0 has no layout.

    Args:
        snapshot: What this rank has captured.
        own: On rank 0, the layout of the file and the payload that it was made of.
        filename: The file's name.
        ranks: Those that write.
    """
    tensors = _as_on_rank_zero(snapshot, ranks.rank)
    offers = ranks.all_gather(_SHARING, lambda: set(tensors))
    shares = ranks.broadcast(_SHARING, lambda: own and _shares(*own, set.intersection(*offers), ranks.size))
    if shares is None:
        return None
    filename = ranks.broadcast(_SHARING, lambda: filename)  # A name may have the rank in it.
    if own is not None:
        return own[0].part([[(stretch.start, stretch.end) for stretch in share] for share in shares if share])
    written: Digests = {}  # It fills while the ranges are written, and then goes to rank 0, which compares it.
    share = shares[ranks.rank]
    ranges = [Range(one.start, functools.partial(_content, tensors[one.path], one, written)) for one in share]
    return Part(None, filename, lambda file: written, ranges=ranges)


def _large_tensors(payload: Any) -> dict[tree.Path, torch.Tensor]:
    found = tensors_in({key: payload["state"][key] for key in ("model", "optimizers")})
    return {path: one for path, one in found if is_plain(one) and one.is_contiguous() and one.nbytes >= 2 * _PAGE}


def _as_on_rank_zero(snapshot: Snapshot, rank: int) -> dict[tree.Path, torch.Tensor]:
    differing = {path for path, _ in snapshot.differences_of(rank)}
    found = _large_tensors(snapshot.payload).items()
    return {path: one for path, one in found if differing.isdisjoint(path[: end + 1] for end in range(len(path)))}


def _shares(layout: Layout, payload: Any, common: set[tree.Path], ranks: int) -> list[list[_Stretch]]:
    """Each rank's stretches, in the file's order. Rank 0 is given none, as it writes all that is left."""
    found = _large_tensors(payload).items()
    by_offset = {layout.offset_of(tensor): (path, tensor.nbytes) for path, tensor in found if path in common}
    quota = layout.size // ranks
    shares: list[list[_Stretch]] = [[] for _ in range(ranks)]
    given = 0
    for offset in sorted(filter(None, by_offset)):
        for stretch in _stretches(offset, *by_offset[offset], longest=min(quota // 8, LONGEST_RANGE)):
            if (rank := 1 + given // quota) < ranks:
                shares[rank].append(stretch)
            given += stretch.end - stretch.start
    return shares


def _stretches(offset: int, path: tree.Path, size: int, longest: int) -> Iterator[_Stretch]:
    """Cut up the whole pages that a tensor covers."""
    end = (offset + size) // _PAGE * _PAGE
    step = max(longest // _PAGE, 1) * _PAGE
    for start in range(offset + -offset % _PAGE, end, step):
        yield _Stretch(path, offset, start, min(start + step, end))


def _content(tensor: torch.Tensor, stretch: _Stretch, written: Digests) -> Any:
    whole = tensor.detach().view(-1).view(torch.uint8)
    content = whole[stretch.start - stretch.offset : stretch.end - stretch.offset].cpu().numpy()
    written[stretch.start] = digest(content)
    return content
