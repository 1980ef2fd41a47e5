"""Resume a ``ResumableLoader``, and carry its mixture's sources from fit to fit."""

from collections.abc import Iterator
from typing import Any

from composer_ft.data import held
from composer_ft.data.cursor import Cursor
from composer_ft.data.loader import ResumableLoader
from composer_ft.data.mixture import Mixture
from composer_ft.notices import say


class SeekCursor(Cursor):
    """The trainer's clock is all the state that there is."""

    tier = "seek: a restart goes straight to its sample, and reads nothing again"
    kind = "seek"
    loader: ResumableLoader

    def __init__(self, loader: ResumableLoader) -> None:
        super().__init__(loader)
        self._is_filler = False

    @property
    def is_filler(self) -> bool:
        return self._is_filler

    def doubts(self) -> list[str]:
        found = [path for path, each in held.held_by_loader(self.loader).items() if isinstance(each, held.Generator)]
        if not found or not self.loader.num_workers:
            return []
        return [f"the workers' copies of {found[0]} are not saved: draw from the global streams, which are seeded"]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        pass

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        for index, batch in enumerate(self._read(epoch, position), start=position):
            self._handing_out(index)
            yield batch

    def _read(self, epoch: int, position: int) -> Iterator[Any]:
        return self.loader._read(epoch, position, 0, [])

    def _handing_out(self, batch: int) -> None:
        self._is_filler = self.loader._layout.is_filler(batch)

    def close(self) -> None:
        self.loader._stop_workers()


class MixtureCursor(SeekCursor):
    """A mixture is one endless stream, which epochs only cut into lengths."""

    kind = "mixture"

    def __init__(self, loader: ResumableLoader, tally: dict[str, int]) -> None:
        """``tally`` holds the samples that each source has given in the run. It is read and kept up to date."""
        super().__init__(loader)
        self._mixture: Mixture = loader.dataset  # type: ignore[assignment]
        self._tally = tally
        # Another length or seed is another order, in which the old count means nothing.
        sources = self._mixture._recipe()["sources"]
        self._keys = [f"{name}/{length}/{loader._layout.seed}" for name, length in sources.items()]
        self._earlier: list[int] | None = None
        """The samples that each source had given before the stream began; None until it does."""
        self._origin = self._drawn = 0
        """Where in the stream the epoch began, and where it stands."""

    @property
    def knows_its_epoch(self) -> bool:
        return self._earlier is not None

    def state_dict(self) -> dict[str, Any]:
        self._update_counts()
        return {"earlier": self._earlier, "origin": self._origin, "drawn": self._drawn}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._earlier, self._origin, self._drawn = state["earlier"], state["origin"], state["drawn"]
        self._update_counts()

    def _read(self, epoch: int, position: int) -> Iterator[Any]:
        if self._earlier is None:
            self._earlier = [self._tally.get(key, 0) if self._mixture._continues else 0 for key in self._keys]
        if position == 0:
            self._origin = self._drawn
        return self.loader._read(epoch, position, self._origin, self._earlier)

    def _handing_out(self, batch: int) -> None:
        super()._handing_out(batch)
        self._drawn = self._origin + self.loader._layout.start_of(batch + 1)

    def close(self) -> None:
        super().close()
        self._update_counts()
        uses = (f"{name} {use.samples:,} ({use.passes:.2f} passes)" for name, use in self._mixture.report().items())
        say(f"Samples from each source so far: {', '.join(uses)}.")

    def _update_counts(self) -> None:
        if self._earlier is not None:
            self._mixture._earlier, self._mixture._drawn = self._earlier, self._drawn
            self._tally.update(zip(self._keys, (use.samples for use in self._mixture.report().values()), strict=True))
