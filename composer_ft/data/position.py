"""The position of a run in its data, from fit to fit and from checkpoint to checkpoint."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any

from composer.core import State
from torch.utils.data import DataLoader, IterableDataset

from composer_ft.changes import option_for
from composer_ft.clock import epoch_length, to_stamp, to_timestamp
from composer_ft.data import held, libraries
from composer_ft.data.cursor import Cursor, EpochDiffers
from composer_ft.data.delegate import DelegateCursor
from composer_ft.data.finished import FinishedCursor, FinishedData
from composer_ft.data.identity import batching, dataset_of
from composer_ft.data.loader import ResumableLoader
from composer_ft.data.mixture import Mixture
from composer_ft.data.replay import IndexCursor, IteratorCursor, ReplayCursor, is_plain
from composer_ft.data.seek import MixtureCursor, SeekCursor
from composer_ft.data.stream_state import StatefulStream
from composer_ft.data.streaming import StreamingCursor
from composer_ft.errors import SetupChangedError
from composer_ft.first_sight import at_first_sight
from composer_ft.notices import warn

_CHANGES_THAT_MOVE_THE_DATA = {"batch_size", "data", "seed", "workers", "world_size"}
_CHANGES_THAT_VOID_THE_POSITION = {"data", "workers"}
_KINDS_WITH_A_MEMORY = (DelegateCursor.kind, StreamingCursor.kind, IteratorCursor.kind)
_KINDS_THAT_ALL_RANKS_SHARE = (SeekCursor.kind, MixtureCursor.kind, StreamingCursor.kind)
_BY_NAME = "dataset/"
_NO_BATCH = (
    "The training loader gave no batch in a whole epoch, so the fit would never end. Its dataset may be empty or "
    "smaller than one batch with drop_last=True, or it may be an iterator that is used up."
)


def cursor_for(loader: Iterable[Any], tally: dict[str, int], taken: Counter[Any]) -> Cursor:
    """The fastest way to resume ``loader`` that is exact."""
    dataset = dataset_of(loader)
    if isinstance(loader, FinishedData):
        return FinishedCursor(loader)
    if isinstance(loader, ResumableLoader):
        return MixtureCursor(loader, tally) if isinstance(dataset, Mixture) else SeekCursor(loader)
    if isinstance(dataset, Mixture):
        raise ValueError("A Mixture needs a ResumableLoader. Any other loader would repeat its first epoch for ever.")
    if isinstance(loader, DataLoader) and libraries.is_mosaic_stream(dataset):
        return StreamingCursor(loader)
    is_stream = isinstance(loader, DataLoader) and isinstance(dataset, IterableDataset)
    if libraries.is_hugging_face_stream(dataset) and libraries.holds_a_lossy_stream(dataset):
        return ReplayCursor(loader)
    if isinstance(loader, DataLoader) and libraries.is_torchdata_loader(loader) and is_stream:
        # Its own state forgets that a worker has run out, and the place of one that is idle between two resumes.
        return DelegateCursor(loader, StatefulStream(loader)) if _is_stateful(dataset) else ReplayCursor(loader)
    if libraries.has_lossy_state(loader):
        return ReplayCursor(loader)
    if _is_stateful(loader):
        return DelegateCursor(loader, loader)
    if is_plain(loader):
        if is_stream and _is_stateful(dataset):
            return DelegateCursor(loader, StatefulStream(loader))
        if not is_stream and not loader.num_workers:
            return IndexCursor(loader)
    return IteratorCursor(loader, taken) if isinstance(loader, Iterator) else ReplayCursor(loader)


def _is_stateful(value: Any) -> bool:
    try:
        inspect.signature(value.state_dict).bind()
    except (AttributeError, TypeError):
        return False
    return hasattr(value, "load_state_dict")


class DataPosition:
    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed = allowed
        self._cursor: Cursor | None = None
        self._name = ""
        """Names the dataset and its batching in the same way at every start: by the first fit that had them."""
        self._names_of: Callable[[Any], dict[str, str]] = at_first_sight(lambda dataset: {})
        self._left: dict[str, dict[str, Any]] = {}
        """The states of loaders that have a memory, as earlier fits left them. A later fit may use one again."""
        self._tally: dict[str, int] = {}
        self._taken: Counter[Any] = Counter()
        self._held: dict[str, held.Held] = {}
        self._held_ids: set[int] = set()
        self._unbuilt: dict[str, Any] = {}
        """What named datasets held that this process has not built."""
        self.next_name: str | None = None
        """A name for the next fit's data, from a caller that does not build the data of every fit."""

    @property
    def cursor(self) -> Cursor:
        assert self._cursor is not None
        return self._cursor

    def doubts(self) -> list[str]:
        loader, doubts = self.cursor.loader, self.cursor.doubts()
        if isinstance(loader, DataLoader) and loader.num_workers and not loader.in_order:
            doubts.append("with in_order=False the order of batches depends on timing: set in_order=True")
        return doubts

    def meet_fit(self, state: State, index: int, is_same_pass: bool) -> None:
        assert state.dataloader is not None
        loader, previous = state.dataloader, self._cursor
        left = None if previous is None else self._saved(previous)
        if left is not None and left["kind"] in _KINDS_WITH_A_MEMORY:
            self._left[self._name] = left
        self._cursor = cursor_for(loader, self._tally, self._taken)
        self._name = self.next_name or self._names_of(dataset_of(loader)).setdefault(repr(batching(loader)), str(index))
        # Not verified, as the script may well change a transform between two fits.
        self._load(left if is_same_pass else self._left.get(self._name), verify=False)

        sources = [loader, *(evaluator.dataloader.dataloader for evaluator in state.evaluators)]
        for number, found in enumerate([held.held_by_model(state.model), *map(held.held_by_loader, sources)]):
            self._hold(f"{index}/{number}/", found)

    def hold_dataset(self, name: str, dataset: Any) -> None:
        """Keep what ``dataset`` holds under its name, and not under the first fit that happens to have it."""
        self._hold(f"{_BY_NAME}{name}./", held.held_by_loader(dataset))

    def state_dict(self) -> dict[str, Any]:
        cursor = self._saved(self.cursor)  # First, as it brings the tally up to date.
        left = {name: state for name, state in self._left.items() if name != self._name}
        states = {path: state for path, state in held.states_of(self._held).items() if not _is_empty(state)}
        return {"cursor": cursor, "left": left, "tally": dict(self._tally), "held": self._unbuilt | states}

    def load_state_dict(self, state: dict[str, Any], changed: Collection[str]) -> None:
        """Go back to a saved position. ``changed`` has the keys in which the set-up has changed since."""
        unchanged: dict[str, Any] = {path: {} for path, each in self._held.items() if isinstance(each, held.Attributes)}
        held.set_states(
            self._held, unchanged | state["held"] if "data" not in changed else _of_the_model(state["held"])
        )
        named = ((path, each) for path, each in state["held"].items() if path.startswith(_BY_NAME))
        self._unbuilt = {path: each for path, each in named if path not in self._held}
        self._left = dict(state["left"])
        self._tally.clear()
        self._tally.update(state["tally"])
        self._cursor = cursor_for(self.cursor.loader, self._tally, self._taken)
        if not _CHANGES_THAT_VOID_THE_POSITION.intersection(changed):
            self._load(state["cursor"], verify=not _CHANGES_THAT_MOVE_THE_DATA.intersection(changed))

    def take_over(self, dataset_state: Any) -> None:
        """Use the state that Composer saves of a ``StreamingDataset``."""
        if dataset_state and isinstance(self.cursor, StreamingCursor):
            self.cursor.load_state_dict({"dataset": dataset_state}, verify=False)

    def open_epoch(self, state: State) -> Iterator[Any]:
        """The batches that are left of the epoch in which ``state`` stands."""
        position, length = int(state.timestamp.batch_in_epoch), epoch_length(state)
        # Composer sets this when a load_path has given the dataset a state.
        if state.dataset_resumption.pop("train", False) and isinstance(self.cursor, StreamingCursor):
            self.take_over(self.cursor.loader.dataset.state_dict(0, True))
        if length == 0 and not position:
            raise ValueError(_NO_BATCH)
        if length is not None and position >= length:
            return iter(())
        if position and not self.cursor.knows_its_epoch:
            warn(
                "The checkpoint does not hold this epoch's order, so the rest of the epoch may repeat or miss samples."
            )
        try:
            batches = self.cursor.open(int(state.timestamp.epoch), position, length)
        except EpochDiffers as difference:
            self._accept_or_refuse(state, difference)
            return self.open_epoch(state)
        batches = batches if length is None else islice(batches, length - position)
        return batches if position else _refusing_none(batches)

    def _hold(self, prefix: str, found: dict[str, held.Held]) -> None:
        for path, each in found.items():
            if id(each) not in self._held_ids:
                self._held_ids.add(id(each))
                self._held[prefix + path] = each

    @staticmethod
    def _saved(cursor: Cursor) -> dict[str, Any]:
        return {"kind": cursor.kind, "state": cursor.state_dict()}

    def _load(self, saved: dict[str, Any] | None, verify: bool) -> None:
        if saved is not None and isinstance(self.cursor, FinishedCursor):
            self.cursor.kind = saved["kind"]
        if saved is not None and saved["kind"] == self.cursor.kind:
            self.cursor.load_state_dict(saved["state"], verify)

    def _accept_or_refuse(self, state: State, difference: EpochDiffers) -> None:
        problem = f"The training data changed: when the epoch is opened again, {difference}."
        if "data" in self._allowed:
            warn(f"{problem} As allowed, the epoch begins again at its first sample.")
            state.timestamp = to_timestamp(to_stamp(state.timestamp).at_epoch_start())
        elif "order" in self._allowed:
            warn(f"{problem} As allowed, it goes on at the same position, so samples may be repeated or missed.")
            self.cursor.load_state_dict(self.cursor.state_dict(), verify=False)
        else:
            raise SetupChangedError(
                f"Cannot resume at batch {int(state.timestamp.batch):,}. {problem}\n"
                f"Restore the data, or pass {option_for({*self._allowed, 'data'})} to begin the new data at its first "
                "sample. If the data is the same, but depends on something that is not saved, pass "
                f"{option_for({*self._allowed, 'order'})} to go on at the same position."
            ) from None


def shared_by_all_ranks(position: dict[str, Any]) -> dict[str, Any]:
    """What is still true of one rank's saved position after the number of ranks has changed."""
    left = {name: each for name, each in position["left"].items() if each["kind"] in _KINDS_THAT_ALL_RANKS_SHARE}
    if len(left) < len(position["left"]):
        warn("A stream of an earlier fit begins again if it is used again, as the number of ranks has changed.")
    cursor = position["cursor"] if position["cursor"]["kind"] in _KINDS_THAT_ALL_RANKS_SHARE else None
    return {**position, "cursor": cursor, "left": left}


def _is_empty(state: Any) -> bool:
    return isinstance(state, dict) and not state


def _of_the_model(states: dict[str, Any]) -> dict[str, Any]:
    """Other data must not get the old sampler's order."""
    return {path: state for path, state in states.items() if path.split("/")[1] == "0"}


def _refusing_none(batches: Iterator[Any]) -> Iterator[Any]:
    first = list(islice(batches, 1))
    if not first:
        raise ValueError(_NO_BATCH)
    yield first.pop()
    yield from batches
