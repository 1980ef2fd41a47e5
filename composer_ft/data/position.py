"""Choose the cursor that resumes a loader, and decide when a position carries over to another fit or job.

To support a new type of dataset, subclass ``cursors.base.Cursor`` and return it from ``cursor_for``.
"""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from composer_ft.data import libraries
from composer_ft.data.cursors.base import Cursor
from composer_ft.data.cursors.delegate import DelegateCursor
from composer_ft.data.cursors.finished import FinishedCursor, FinishedData
from composer_ft.data.cursors.replay import IndexCursor, IteratorCursor, ReplayCursor, is_plain
from composer_ft.data.cursors.seek import MixtureCursor, SeekCursor
from composer_ft.data.cursors.stream_state import StatefulStream
from composer_ft.data.cursors.streaming import StreamingCursor
from composer_ft.data.identity import batching, dataset_of
from composer_ft.data.implicit_state import ImplicitState
from composer_ft.data.loader import ResumableLoader
from composer_ft.data.mixture import Mixture
from composer_ft.utils.logging import warn

KINDS_KEPT_FOR_LATER_FITS = (DelegateCursor.kind, StreamingCursor.kind, IteratorCursor.kind)
_KINDS_THAT_ALL_RANKS_SHARE = (SeekCursor.kind, MixtureCursor.kind, StreamingCursor.kind)


def cursor_for(loader: Iterable[Any], state: ImplicitState, tally: dict[str, int], taken: Counter[Any]) -> Cursor:
    """The fastest exact way to resume ``loader``. The other arguments go to the cursors that need them."""
    dataset = dataset_of(loader)
    is_stream = isinstance(loader, DataLoader) and isinstance(dataset, IterableDataset)
    if isinstance(loader, FinishedData):
        return FinishedCursor(loader)
    if isinstance(loader, ResumableLoader):
        return MixtureCursor(loader, state, tally) if isinstance(dataset, Mixture) else SeekCursor(loader, state)
    if isinstance(dataset, Mixture):
        raise ValueError("A Mixture needs a ResumableLoader. Any other loader would repeat its first epoch for ever.")
    if isinstance(loader, DataLoader) and libraries.is_mosaic_stream(dataset):
        return StreamingCursor(loader)
    if libraries.is_hugging_face_stream(dataset) and libraries.holds_a_lossy_stream(dataset):
        return ReplayCursor(loader, state)
    if isinstance(loader, DataLoader) and libraries.is_torchdata_loader(loader) and is_stream:
        # Its own state forgets that a worker has run out, and the place of one that is idle between two resumes.
        return DelegateCursor(loader, StatefulStream(loader)) if _is_stateful(dataset) else ReplayCursor(loader, state)
    if libraries.has_lossy_state(loader):
        return ReplayCursor(loader, state)
    if _is_stateful(loader):
        return DelegateCursor(loader, loader)
    if is_plain(loader) and is_stream and _is_stateful(dataset):
        return DelegateCursor(loader, StatefulStream(loader))
    if is_plain(loader) and not is_stream and not loader.num_workers:
        return IndexCursor(loader, state)
    return IteratorCursor(loader, taken) if isinstance(loader, Iterator) else ReplayCursor(loader, state)


def is_same_pass(previous: Iterable[Any], loader: Iterable[Any]) -> bool:
    """Whether ``loader`` continues where ``previous`` stopped: the same dataset object with the same batching."""
    if isinstance(previous, FinishedData):
        return previous.is_continued
    has_same_dataset = hasattr(loader, "dataset") and dataset_of(previous) is dataset_of(loader)
    return previous is loader or (has_same_dataset and batching(previous) == batching(loader))


def shared_by_all_ranks(position: dict[str, Any], is_of_a_finished_fit: bool) -> dict[str, Any]:
    """What is still true of one rank's saved position after the number of ranks has changed."""
    left = {name: saved for name, saved in position["left"].items() if saved["kind"] in _KINDS_THAT_ALL_RANKS_SHARE}
    kind = position["cursor"]["kind"]
    cursor = position["cursor"] if kind in _KINDS_THAT_ALL_RANKS_SHARE else None
    loses_the_last = is_of_a_finished_fit and cursor is None and kind in KINDS_KEPT_FOR_LATER_FITS
    if len(left) < len(position["left"]) or loses_the_last:
        warn("A stream of an earlier fit begins again if it is used again, as the number of ranks has changed.")
    return {**position, "cursor": cursor, "left": left}


def _is_stateful(value: Any) -> bool:
    try:
        inspect.signature(value.state_dict).bind()
    except (AttributeError, TypeError):
        return False
    return hasattr(value, "load_state_dict")
