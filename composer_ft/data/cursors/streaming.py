"""Resume mosaicml-streaming's ``StreamingDataset``, whose state is an epoch and a count of samples."""

from collections.abc import Iterable, Iterator
from typing import Any

from composer_ft.data.cursors.delegate import SeededCursor
from composer_ft.torch_utils.distributed import barrier, world_size


class StreamingCursor(SeededCursor):
    tier = "delegate: a restart tells the StreamingDataset its epoch and sample"
    kind = "streaming"

    def __init__(self, loader: Iterable[Any]) -> None:
        super().__init__(loader)
        self._state: dict[str, Any] | None = None
        """The dataset's state at the start of its current epoch."""
        self._must_load = False

    @property
    def knows_its_epoch(self) -> bool:
        return self._state is not None

    def state_dict(self) -> dict[str, Any]:
        return {"dataset": self._state, "key": self._key}

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._state = state["dataset"]
        self._key = state.get("key")
        self._must_load = True

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        # On a resume the dataset deals the samples out anew, so the first worker has the next batch.
        return self._seeded(position, length, list(range(position, position + self._workers)))

    def _batches(self, position: int, length: int | None) -> Iterator[Any]:
        dataset = self.loader.dataset
        barrier()  # The ranks of a node share the dataset's epoch and state.
        if self._state is None:
            self._state = {**dataset.state_dict(0, True), "epoch": 0}
        elif position == 0:
            self._state = {**self._state, "epoch": self._state["epoch"] + 1}
        # Each load opens shared memory that stays open, so load only when the epoch alone does not say enough.
        if position or self._must_load:
            ranks = world_size() // (dataset.replication or 1)
            samples = position * (self.loader.batch_size or dataset.batch_size) * ranks
            dataset.load_state_dict({**self._state, "sample_in_epoch": samples})
        dataset.next_epoch = self._state["epoch"]
        self._must_load = False
        barrier()
        yield from self.loader
