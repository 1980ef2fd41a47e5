"""Skip a finished fit without building its data."""

from collections.abc import Iterator
from typing import Any

from composer_ft.data.cursors.base import Cursor


class FinishedData:
    """Takes the place of the loader of a fit that will not train again."""

    batch_size = 1
    """Composer derives a microbatch size from it."""

    def __init__(self, length: int | None, is_continued: bool) -> None:
        """``is_continued`` says that the next fit's loader is over the same dataset with the same batching."""
        self.length = length or 1
        self.is_continued = is_continued

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        raise RuntimeError("The data of a finished fit was not built.")


class FinishedCursor(Cursor):
    """Keeps the saved state of the real loader's cursor, of whatever kind, for a later fit on the same data."""

    tier = kind = "finished"

    def __init__(self, loader: FinishedData) -> None:
        super().__init__(loader)
        self._state: dict[str, Any] = {}

    def restore(self, saved: dict[str, Any] | None, verify: bool) -> None:
        self.kind = self.kind if saved is None else saved["kind"]
        super().restore(saved, verify)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        self._state = state

    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        return iter(self.loader)
