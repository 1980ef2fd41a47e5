"""The position of a run in its data, from fit to fit and from checkpoint to checkpoint."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from composer.core import State
from torch.utils.data import DataLoader

from composer_ft import _composer
from composer_ft.changes import option_for
from composer_ft.clock import epoch_length, to_stamp, to_timestamp
from composer_ft.data import randomness
from composer_ft.data.replay import EpochDiffers, ReplayCursor
from composer_ft.errors import SetupChangedError
from composer_ft.notices import warn


class DataPosition:
    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed = allowed
        self._cursor: ReplayCursor | None = None
        self._generators: dict[str, randomness.Generator] = {}
        """Those of every fit so far, as a later fit may use one again."""

    @property
    def cursor(self) -> ReplayCursor:
        assert self._cursor is not None
        return self._cursor

    def meet_fit(self, state: State, index: int, continues_epoch: bool) -> None:
        assert state.dataloader is not None
        previous, self._cursor = self._cursor, ReplayCursor(state.dataloader)
        if previous is not None and continues_epoch:
            # Not verified, as the script may well change a transform between two fits.
            self.cursor.load_state_dict(previous.state_dict(), verify=False)

        loaders = [state.dataloader, *(evaluator.dataloader.dataloader for evaluator in state.evaluators)]
        known = set(map(id, self._generators.values()))
        for number, loader in enumerate(loaders):
            for path, generator in randomness.generators_in(loader).items():
                if id(generator) not in known:
                    known.add(id(generator))
                    self._generators[f"{index}/{number}/{path}"] = generator

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self.cursor.state_dict(), "generators": randomness.generator_states(self._generators)}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        """Go back to a saved position. ``verify`` says that the loader is meant to yield the same as then."""
        randomness.set_generator_states(self._generators, state["generators"])
        self.cursor.load_state_dict(state["cursor"], verify)

    def open_epoch(self, state: State) -> Iterator[Any]:
        """The batches that are left of the epoch in which ``state`` stands."""
        position, length = int(state.timestamp.batch_in_epoch), epoch_length(state)
        if length is not None and position >= length:
            return iter(())
        # Composer sets this when a load_path has put the dataset in its place already.
        is_in_place = state.dataset_resumption.pop("train", False)
        try:
            batches = self.cursor.open(0 if is_in_place else position)
        except EpochDiffers as difference:
            self._accept_or_refuse(state, difference)
            return self.open_epoch(state)
        return batches if length is None else islice(batches, length - position)

    def leave_fit(self) -> None:
        if isinstance(self.cursor.loader, DataLoader):
            _composer.stop_workers(self.cursor.loader)

    def _accept_or_refuse(self, state: State, difference: EpochDiffers) -> None:
        problem = f"The training data changed: when the epoch is read again, {difference}."
        if "data" in self._allowed:
            warn(f"{problem} As allowed, the epoch begins again at its first sample.")
            state.timestamp = to_timestamp(to_stamp(state.timestamp).at_epoch_start())
        elif "order" in self._allowed:
            warn(f"{problem} As allowed, it goes on at the same position, so samples may be repeated or missed.")
            self.cursor.check_first_batch = False
        else:
            raise SetupChangedError(
                f"Cannot resume at batch {int(state.timestamp.batch):,}. {problem}\n"
                f"Restore the data, or pass {option_for({*self._allowed, 'data'})} to begin the new data at its first "
                "sample. If the data is the same, but draws on randomness that no seed controls, pass "
                f"{option_for({*self._allowed, 'order'})} to go on at the same position."
            ) from None
