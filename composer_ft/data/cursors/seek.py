"""Resume a ``ResumableLoader``, and carry its mixture's sources from fit to fit."""

from collections.abc import Iterator
from typing import Any

from composer_ft.data.cursors.base import Cursor
from composer_ft.data.implicit_state import ImplicitState, generators_in
from composer_ft.data.loader import ResumableLoader
from composer_ft.data.microbatches import Cut
from composer_ft.data.mixture import Mixture
from composer_ft.data.tally import Tally, key_of, plain_pass
from composer_ft.utils.logging import log_info


def in_microbatches(loader: ResumableLoader, cut: Cut) -> Iterator[Any]:
    """As ``iter(loader)``, but each batch comes as ``Microbatches``."""
    return loader._iterate(cut)


class SeekCursor(Cursor):
    """For a ``ResumableLoader``, which needs only the trainer's epoch and batch to find its position."""

    tier = "seek: a restart goes straight to its sample, and reads nothing again"
    kind = "seek"
    loader: ResumableLoader

    def __init__(self, loader: ResumableLoader, implicit: ImplicitState) -> None:
        super().__init__(loader)
        self._implicit = implicit
        self._cut: Cut | None = None
        self._workers_began_with: dict[str, Any] | None = None
        """Workers keep their copy of the dataset as it was when they started, whatever a callback sets later."""

    def exactness_warnings(self) -> list[str]:
        found = list(generators_in(self.loader))
        if not found or not self.loader.num_workers:
            return []
        return [f"the workers' copies of {found[0]} are not saved: draw from the global RNGs, which are seeded"]

    def state_dict(self) -> dict[str, Any]:
        return {"workers_began_with": self._workers_began_with}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._workers_began_with = state.get("workers_began_with") if verify else None

    def cut_into(self, cut: Cut | None) -> None:
        """Have the epochs that are opened from now on give ``Microbatches``."""
        self._cut = cut

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        for index, batch in enumerate(self._start(epoch, position), start=position):
            self._before_batch(index)
            yield batch

    def _start(self, epoch: int, position: int) -> Iterator[Any]:
        if not self.loader.num_workers:
            return self._read(epoch, position)
        if self._workers_began_with is None or not (position or self.loader.persistent_workers):
            self._workers_began_with = self._implicit.copy_of_state()
            return self._read(epoch, position)
        with self._implicit.preserved():
            self._implicit.set_state(self._workers_began_with)
            batches = self._read(epoch, position)
        self.loader._layout.begin(epoch)  # The block has undone that too.
        return batches

    def _read(self, epoch: int, position: int) -> Iterator[Any]:
        return self.loader._read(epoch, position, self._cut)

    def _before_batch(self, batch: int) -> None:
        self.is_padding = self._cut is None and self.loader._layout.is_padding(batch)

    def close(self) -> None:
        self.loader._stop_workers()


class MixtureCursor(SeekCursor):
    """A mixture is one endless stream, which epochs only cut into lengths."""

    kind = "mixture"

    def __init__(self, loader: ResumableLoader, implicit: ImplicitState, tally: Tally) -> None:
        """``tally`` holds the samples that each source has given in the run. It is read and kept up to date."""
        super().__init__(loader, implicit)
        self._mixture: Mixture = loader.dataset  # type: ignore[assignment]
        self._tally = tally
        sources = self._mixture._stream_config()["sources"]
        self._keys = [key_of(name, length, loader._layout.seed) for name, length in sources.items()]
        self._earlier: list[int] | None = None
        """The samples that each source had given before the stream began; None until it does."""
        self._origin = self._drawn = 0
        """Where in the stream the epoch began, and where it stands."""

    @property
    def knows_its_epoch(self) -> bool:
        return self._earlier is not None

    def state_dict(self) -> dict[str, Any]:
        self._update_counts()
        return {**super().state_dict(), "earlier": self._earlier, "origin": self._origin, "drawn": self._drawn}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        super().load_state_dict(state, verify)
        self._earlier = state["earlier"]
        self._origin = state["origin"]
        self._drawn = state["drawn"]
        self._update_counts()

    def _read(self, epoch: int, position: int) -> Iterator[Any]:
        if self._earlier is None:
            self._earlier = [self._tally.get(key, 0) if self._mixture._continues else 0 for key in self._keys]
        found = zip(self._mixture._names, (plain_pass(self._tally, key) for key in self._keys), strict=True)
        if plain_passes := {name: plain for name, plain in found if plain is not None}:
            self._mixture._finish_passes(plain_passes)
        if position == 0:
            self._origin = self._drawn
        return self.loader._read(epoch, position, self._cut, self._origin, self._earlier)

    def _before_batch(self, batch: int) -> None:
        super()._before_batch(batch)
        self._drawn = self._origin + self.loader._layout.start_of(batch + 1)

    def close(self) -> None:
        super().close()
        self._update_counts()
        uses = (f"{name} {use.samples:,} ({use.passes:.2f} passes)" for name, use in self._mixture.report().items())
        log_info(f"Samples from each source so far: {', '.join(uses)}.")

    def _update_counts(self) -> None:
        if self._earlier is not None:
            self._mixture._set_progress(self._earlier, self._drawn)
            self._tally.update(zip(self._keys, (use.samples for use in self._mixture.report().values()), strict=True))
