"""The base class of the cursors, each of which saves and restores the position of one type of loader."""

import abc
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, ClassVar

from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from composer_ft.data.identity import dataset_of
from composer_ft.data.libraries import is_hugging_face_stream
from composer_ft.torch_utils.distributed import global_rank
from composer_ft.torch_utils.internals.loaders import stop_workers
from composer_ft.utils import liveness
from composer_ft.utils.logging import warn


class EpochDiffers(Exception):
    """Opened again, the epoch did not give what it gave before."""


class Cursor(abc.ABC):
    """Where a loader stands. Its state is taken between two steps, and belongs to one rank."""

    tier: ClassVar[str]
    """How it resumes, in words for the user."""
    kind: str
    """The name under which its state is saved. It is part of the storage format."""
    is_padding = False
    """Whether the last batch only lets this rank take part in the step, and must count for nothing."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader: Any = loader

    @property
    def knows_its_epoch(self) -> bool:
        """Whether it can resume in mid-epoch. It cannot if the checkpoint is one of Composer's."""
        return True

    @property
    def goes_on_across_epochs(self) -> bool:
        """Whether it holds a position from which even a new epoch reads on."""
        return False

    def exactness_warnings(self) -> list[str]:
        """Why a resume may not be exact, each with its fix."""
        return []

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any], verify: bool) -> None:
        """``verify`` says that the loader is meant to yield the same as when ``state`` was taken."""

    @abc.abstractmethod
    def open(self, epoch: int, position: int, length: int | None) -> Iterator[Any]:
        """Iterate from batch ``position`` of an epoch of ``length``; at 0, that is a new epoch.

        The RNG state is left as if the epoch had been read up to there.
        """

    def save(self) -> dict[str, Any]:
        return {"kind": self.kind, "state": self.state_dict()}

    def restore(self, saved: dict[str, Any] | None, verify: bool) -> None:
        """Load what ``save`` has returned, unless that was another kind of cursor."""
        if saved is None:
            return
        if saved["kind"] == self.kind:
            self.load_state_dict(saved["state"], verify)
        elif {saved["kind"], self.kind} == {"delegate", "replay"} and is_hugging_face_stream(dataset_of(self.loader)):
            warn(
                f"The position in this Hugging Face stream was saved on the {saved['kind']} tier, and these versions "
                f"of datasets and composer_ft use the {self.kind} tier. So the run may repeat samples, and will not "
                "match an uninterrupted one bitwise. To avoid that, install the versions that the run began with."
            )

    def close(self) -> None:
        """Let go of the loader's iterator and workers. The state stays available."""
        if isinstance(self.loader, DataLoader):
            stop_workers(self.loader)


def skip_batches(batches: Iterator[Any], count: int) -> int:
    """Drop up to ``count`` batches, and return how many there were. Without a progress bar it can look like a hang."""
    hint = "Reading the epoch again (composer_ft.data.ResumableLoader would seek)"
    skipped = tqdm(islice(batches, count), hint, total=count, unit="ba", disable=global_rank() != 0)
    return sum(liveness.tick() for _ in skipped)
