"""Track where a run stands in its data, and give Composer the batches from there."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from composer.core import DataSpec, State
from torch.utils.data import DataLoader, IterableDataset

from composer_ft.composer_adapter.clock import epoch_length, to_stamp, to_timestamp
from composer_ft.composer_adapter.shared_end import SharedEnd
from composer_ft.data import tally
from composer_ft.data.cursors.base import Cursor, EpochDiffers
from composer_ft.data.cursors.delegate import DelegateCursor
from composer_ft.data.cursors.finished import FinishedCursor, FinishedData
from composer_ft.data.cursors.replay import start_persistent_workers
from composer_ft.data.cursors.seek import SeekCursor, in_microbatches
from composer_ft.data.cursors.streaming import StreamingCursor
from composer_ft.data.identity import batching, dataset_of
from composer_ft.data.implicit_state import ImplicitState
from composer_ft.data.microbatches import Cut
from composer_ft.data.position import KINDS_KEPT_FOR_LATER_FITS, cursor_for
from composer_ft.errors import SetupChangedError
from composer_ft.ledger.config_diff import option_for
from composer_ft.objects.encoding import Encoder
from composer_ft.objects.graph import Graph
from composer_ft.torch_utils.distributed import world_size
from composer_ft.utils.caching import cache_by_identity
from composer_ft.utils.logging import first_few, log_info, warn

_CHANGES_THAT_MOVE_THE_DATA = {"batch_size", "data", "seed", "workers", "world_size"}
_CHANGES_THAT_VOID_THE_POSITION = {"data", "workers"}
_BY_NAME = "dataset/"
_NO_BATCH = (
    "The training loader gave no batch in a whole epoch, so the fit would never end. Its dataset may be empty or "
    "smaller than one batch with drop_last=True, which a stream needs for each rank and worker, or it may be an "
    "iterator that is used up."
)


class DataPosition:
    """Owns the cursor of the current fit's loader, and what earlier fits' loaders have left behind."""

    def __init__(self, allowed: Collection[str], graph: Graph, device: torch.device) -> None:
        self._allowed = allowed
        self._cursor: Cursor | None = None
        self._name = ""
        """Names the dataset and its batching in the same way in every attempt: by the first fit that had them."""
        self._next_name: str | None = None
        self._names_of: Callable[[Any], dict[str, str]] = cache_by_identity(lambda dataset: {})
        self._left: dict[str, dict[str, Any]] = {}
        """By name, the cursors of stateful loaders as earlier fits left them. A later fit may use one again."""
        self._tally: tally.Tally = {}
        self._taken: Counter[Any] = Counter()
        self._implicit = ImplicitState(graph, device)
        """Of the loaders of all fits so far, those of evaluators too."""
        self._of_this_fit: list[ImplicitState] = []
        self._prefix = ""
        """Under which the objects of this fit's training loader are saved."""
        self._carried: tuple[str, ...] = (_BY_NAME,)
        """The prefixes of saved objects that a later fit may still build."""
        self._follows_a_checkpoint = False
        self._passes: dict[bool, SharedEnd] = {}
        """Those over streams on several ranks, by whether they are of training."""

    @property
    def cursor(self) -> Cursor:
        assert self._cursor is not None
        return self._cursor

    def exactness_warnings(self, is_rank_invariant: bool) -> list[str]:
        loader = self.cursor.loader
        if is_rank_invariant:  # That seeds the loader's own generators too.
            return []
        warnings = self.cursor.exactness_warnings()
        if isinstance(loader, DataLoader) and loader.num_workers and not loader.in_order:
            warnings.append("with in_order=False the order of batches depends on timing: set in_order=True")
        return warnings

    def iterators(self) -> list[str]:
        """The attributes in the training loader that hold an iterator, whose position cannot be saved."""
        return self._of_this_fit[0].iterators()

    def name_next_fit(self, name: str) -> None:
        """Name the data of the fits from now on. This is for a caller that does not build the data of every fit."""
        self._next_name = name

    def hold_dataset(self, name: str, dataset: Any) -> None:
        """Save the state of ``dataset`` under its name, and not under the first fit that happens to have it."""
        self._implicit.add(dataset, f"{_BY_NAME}{name}./")

    def note_plain_use(self, use: tally.PlainUse) -> None:
        """Call it after a fit on one of the mixtures' sources alone, whether it has trained or was skipped."""
        tally.add(self._tally, use)

    def begin_trunk(self, stand_in: FinishedData, fits: int) -> None:
        """Take the place of the last of a trunk's ``fits``, none of whose loaders a branch has built."""
        self._carried = (_BY_NAME, *(f"{index}/" for index in range(fits)))
        self._prefix = f"{fits - 1}/stand-in/"
        self._of_this_fit = [self._implicit.add(stand_in, self._prefix)]
        self._cursor = FinishedCursor(stand_in)
        self._name = self._next_name or str(fits - 1)

    def forget(self, name: str) -> None:
        """Have the stream of this name begin at its start."""
        self._left.pop(name, None)
        if name == self._name:
            self._cursor = FinishedCursor(self.cursor.loader)

    def begin_fit(
        self, state: State, spec: DataSpec, index: int, is_same_pass: bool, stops: Collection[int], alike: Sequence[int]
    ) -> None:
        """Switch to the loaders in ``state``.

        ``stops`` has the ids of objects that are no data, such as the model. ``alike`` has the fits of a trunk that
        had the same data, whose loaders these stand for.
        """
        assert state.dataloader is not None
        loader = state.dataloader
        self._passes.clear()
        left = None if self._cursor is None else self._cursor.save()
        if left is not None and left["kind"] in KINDS_KEPT_FOR_LATER_FITS:
            self._left[self._name] = left
        eval_specs = [evaluator.dataloader for evaluator in state.evaluators]
        loaders = enumerate([loader, *(eval_spec.dataloader for eval_spec in eval_specs)], start=1)
        self._of_this_fit = [self._implicit.add(source, f"{index}/{number}/", stops) for number, source in loaders]
        for number, data_spec in enumerate([spec, *eval_specs], start=1):
            for name in ("batch_transforms", "microbatch_transforms"):
                if getattr(transform := getattr(data_spec, name), "__self__", None) is not data_spec:
                    self._implicit.add(transform, f"{index}/{number} {name}/", stops)
        self._prefix = f"{index}/1/"
        self._cursor = cursor_for(loader, self._of_this_fit[0], self._tally, self._taken)
        names = self._names_of(dataset_of(loader))
        self._name = self._next_name or names.setdefault(repr(batching(loader)), str(index))
        if self._next_name is None:
            for earlier in alike:
                self._implicit.take_up(f"{earlier}/", f"{index}/")
                if str(earlier) in self._left:
                    self._left[self._name] = self._left.pop(str(earlier))
        # Not verified, as the script may well change a transform between two fits.
        self._cursor.restore(left if is_same_pass else self._left.get(self._name), verify=False)

    def state_dict(self) -> dict[str, Any]:
        cursor = self.cursor.save()  # First, as it brings the tally up to date.
        left = {name: state for name, state in self._left.items() if name != self._name}
        return {"cursor": cursor, "left": left, "tally": dict(self._tally), "held": self._implicit.get_state()}

    def encode_objects(self, encoder: Encoder) -> None:
        """Show ``encoder`` all that has changed in the loaders' objects."""
        self._implicit.get_state(encoder)

    def load_state_dict(self, state: dict[str, Any], changed: Collection[str]) -> list[str]:
        """Go to a saved position, and return what could not be restored. ``changed`` has the changed config keys."""
        self._follows_a_checkpoint = True
        problems = []
        if "data" not in changed:  # Other data must not get the old sampler's order.
            problems = self._implicit.set_state(state["held"])
            gone = [key.removeprefix(self._prefix) for key in self._implicit.unbuilt(state["held"], self._prefix)]
            if gone and not isinstance(self.cursor, FinishedCursor):  # A finished stage's data is never built.
                log_info(f"The script no longer builds these, so their saved state is left out: {first_few(gone)}.")
        self._implicit.keep_unbuilt(state["held"], self._carried)
        self._left = dict(state["left"])
        self._tally = dict(state["tally"])
        self._cursor = cursor_for(self.cursor.loader, self._of_this_fit[0], self._tally, self._taken)
        if _CHANGES_THAT_VOID_THE_POSITION.isdisjoint(changed):
            self._cursor.restore(state["cursor"], verify=_CHANGES_THAT_MOVE_THE_DATA.isdisjoint(changed))
        return problems

    def take_over(self, dataset_state: Any) -> None:
        """Resume from one of Composer's checkpoints, which holds at most the state of a ``StreamingDataset``."""
        self._follows_a_checkpoint = True
        if dataset_state and isinstance(self.cursor, StreamingCursor):
            self.cursor.load_state_dict({"dataset": dataset_state}, verify=False)

    def open_epoch(self, state: State, cut: Cut | None = None) -> Iterator[Any]:
        """The batches that are left of the epoch in which ``state`` stands. A ``cut`` is for a ``ResumableLoader``."""
        if isinstance(self.cursor, SeekCursor):
            self.cursor.cut_into(cut)
        position = int(state.timestamp.batch_in_epoch)
        length = epoch_length(state)
        # Composer sets this when a load_path has given the dataset a state.
        if state.dataset_resumption.pop("train", False) and isinstance(self.cursor, StreamingCursor):
            self.take_over(self.cursor.loader.dataset.state_dict(0, True))
        if length == 0 and not position:
            raise ValueError(_NO_BATCH)
        if length is not None and position >= length:
            return iter(())
        if position and not self.cursor.knows_its_epoch and not self._follows_a_checkpoint:
            log_info(f"The clock stands within an epoch, so the loader's first {position:,} batches are passed over.")
        elif position and not self.cursor.knows_its_epoch:
            warn(
                "The checkpoint does not hold this epoch's order, so the rest of the epoch may repeat or miss samples."
            )
        self._follows_a_checkpoint = False
        try:
            batches = self.cursor.open(int(state.timestamp.epoch), position, length)
        except EpochDiffers as difference:
            self._accept_or_refuse(state, difference)
            return self.open_epoch(state, cut)
        batches = self._implicit.watch_first_read(batches, self._of_this_fit[0])
        batches = batches if length is None else islice(batches, length - position)
        return self._to_the_shared_end(state, batches if position else _at_least_one(batches), is_training=True)

    def open_evaluation(self, state: State, cut: Cut | None = None) -> Iterator[Any]:
        """The batches of the loader that is being evaluated."""
        assert state.dataloader is not None
        start_persistent_workers(state.dataloader)
        batches = iter(state.dataloader) if cut is None else in_microbatches(state.dataloader, cut)
        for evaluator, own in zip(state.evaluators, self._of_this_fit[1:], strict=False):
            if evaluator.dataloader.dataloader is state.dataloader:
                batches = self._implicit.watch_first_read(batches, own)
                break
        return self._to_the_shared_end(state, batches, is_training=False)

    def end_pass(self, state: State, is_training: bool) -> None:
        """Call it on all ranks once the loader has ended on any."""
        if (shared := self._passes.pop(is_training, None)) is None or not shared.was_cut:
            return
        left = "the rest"
        if is_training and isinstance(self.cursor, DelegateCursor) and self.cursor.ends_on_all_ranks:
            left = shared.count_the_rest()
            self.cursor.begin_anew()
        label = state.dataloader_label
        log_info(
            f"Another rank's share of {label} has ended, so this rank leaves out {left} of its own.", any_rank=True
        )

    def _to_the_shared_end(self, state: State, batches: Iterator[Any], is_training: bool) -> Iterator[Any]:
        if world_size() == 1 or not isinstance(dataset_of(state.dataloader), IterableDataset):
            return batches
        self._passes[is_training] = SharedEnd(batches, epoch_length(state))
        return self._passes[is_training]

    def _accept_or_refuse(self, state: State, difference: EpochDiffers) -> None:
        problem = f"The training data changed: when the epoch is opened again, {difference}."
        if "data" in self._allowed:
            warn(f"{problem} As allowed, the epoch begins again at its first sample.")
            state.timestamp = to_timestamp(to_stamp(state.timestamp).at_epoch_start())
        elif "order" in self._allowed:
            warn(f"{problem} As allowed, it resumes at the same position, so samples may be repeated or missed.")
            self.cursor.load_state_dict(self.cursor.state_dict(), verify=False)
        else:
            raise SetupChangedError(
                f"Cannot resume at batch {int(state.timestamp.batch):,}. {problem}\n"
                f"Restore the data, or pass {option_for({*self._allowed, 'data'})} to begin the new data at its first "
                "sample. If the data is the same, but depends on something that is not saved, pass "
                f"{option_for({*self._allowed, 'order'})} to resume at the same position."
            ) from None


def _at_least_one(batches: Iterator[Any]) -> Iterator[Any]:
    first = list(islice(batches, 1))
    if not first:
        raise ValueError(_NO_BATCH)
    yield first.pop()
    yield from batches
