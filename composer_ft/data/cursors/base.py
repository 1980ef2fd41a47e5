"""What the trainer asks of each way to resume a loader."""

import abc
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, ClassVar

from composer.utils import dist
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from composer_ft import _composer


class EpochDiffers(Exception):
    """Opened again, the epoch did not give what it gave before."""


class Cursor(abc.ABC):
    """Where a loader stands. Its state is taken between two steps, and belongs to one rank."""

    tier: ClassVar[str]
    """How it resumes, in words for the user."""
    kind: str
    """The name under which its state is saved."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader: Any = loader

    @property
    def knows_its_epoch(self) -> bool:
        """Whether it can go on in mid-epoch. It cannot if the checkpoint is one of Composer's."""
        return True

    @property
    def is_filler(self) -> bool:
        """Whether the last batch only lets this rank take part in the step, and must count for nothing."""
        return False

    def doubts(self) -> list[str]:
        """Why a resume may not be exact, each with its cure."""
        return []

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        """``verify`` says that the loader is meant to yield the same as when ``state`` was taken."""

    @abc.abstractmethod
    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        """Iterate from batch ``position`` of an epoch of ``length``; at 0, that is a new epoch.

        All random streams are left as if the epoch had been read up to there.
        """

    def close(self) -> None:
        """Let go of the loader's iterator and workers. The state stays available."""
        if isinstance(self.loader, DataLoader):
            _composer.stop_workers(self.loader)


def read_and_drop(batches: Iterator[Any], count: int) -> Iterator[Any]:
    """Yield the next ``count`` batches under a progress bar, since reading them again can look like a hang."""
    hint = "Reading the epoch again (composer_ft.data.ResumableLoader would seek)"
    with tqdm(desc=hint, total=count, unit="ba", disable=dist.get_global_rank() != 0) as bar:
        for batch in islice(batches, count):
            bar.update()
            yield batch
