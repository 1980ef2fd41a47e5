"""Turn an error in one rank's loader into an error on all ranks, so that ``save_on_exception`` can save."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from composer_ft.torch_utils.distributed import TorchCoordinator


class LoaderErrors:
    """Lets a failing loader seem to end its epoch. Composer then ends that on all ranks, and none is left waiting."""

    def __init__(self, coordinator: TorchCoordinator) -> None:
        self._coordinator = coordinator
        self._error: Exception | None = None

    def guard(self, open_epoch: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Open an epoch now, and give its batches up to the first error."""
        batches: Iterator[Any] = iter(())
        with self._catching():
            batches = open_epoch()

        def guarded() -> Iterator[Any]:
            with self._catching():
                yield from batches

        return guarded()

    def raise_if_any(self) -> None:
        """Call it on all ranks once the epoch has ended."""
        error = self._error
        self._error = None
        if error is not None:
            raise error
        if (rank := self._coordinator.announced_failure()) is not None:
            raise RuntimeError(f"The training loader has failed on rank {rank}.")

    @contextlib.contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error
            self._coordinator.announce_failure()
