"""Save and stop on request."""

import datetime
import time
from collections.abc import Iterable
from pathlib import Path

from composer.callbacks import CheckpointSaver
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist, format_name_with_dist

from composer_ft import _composer, clock
from composer_ft.checkpoint.files import LocalFiles
from composer_ft.preemption import signals as signal_handling
from composer_ft.preemption.deadline import parse_limit
from composer_ft.preemption.requests import Requests
from composer_ft.preemption.signals import NOTHING_LOST
from composer_ft.preemption.spot import SpotWatch


class Preemption(Callback):
    """Saves at the next safe point and raises ``Preempted``: on a signal, a stop file, a time limit or a spot notice.

    With a ``save_folder``, ``composer_ft.Trainer`` and ``FitTracker`` add one by themselves. Pass your own to set it.

    Example:
        >>> trainer = Trainer(model=model, callbacks=[Preemption(time_limit="4h", spot_notices="aws")], ...)

    Args:
        time_limit: How long the process may run: seconds, a ``timedelta``, or a time such as ``"3h30m"``.
            The end of a SLURM job counts without it.
        spot_notices: The cloud whose metadata service to poll: ``"aws"``, ``"gcp"`` or ``"azure"``.
        metadata_url: That service's address, if it is not the cloud's usual one.
        signals: The signals that mean stop.
    """

    def __init__(
        self,
        *,
        time_limit: str | float | datetime.timedelta | None = None,
        spot_notices: str | None = None,
        metadata_url: str | None = None,
        signals: Iterable[str | int] = ("SIGTERM", "SIGUSR1", "SIGINT"),
    ) -> None:
        if metadata_url is not None and spot_notices is None:
            raise ValueError("metadata_url needs spot_notices, to say which cloud's service it is.")
        spot = None if spot_notices is None else SpotWatch(spot_notices, metadata_url)
        self._requests = Requests(signal_handling.parse(signals), parse_limit(time_limit), spot)
        self._saver: CheckpointSaver | None = None
        self._owes_save = self._has_stepped = False

    def init(self, state: State, logger: Logger) -> None:
        if any(isinstance(other, Preemption) and other is not self for other in state.callbacks):
            raise ValueError("A trainer takes one Preemption callback, but this one has several.")
        if self._requests.driven_by_trainer:
            return
        self._saver = next((each for each in state.callbacks if isinstance(each, CheckpointSaver)), None)
        if self._saver is None:
            raise ValueError("Preemption needs a save_folder to save to.")
        # Go last, so that the save comes after the other hooks.
        state.callbacks = [*(other for other in state.callbacks if other is not self), self]
        self._requests.open(LocalFiles(Path(format_name_with_dist(self._saver.folder, state.run_name))))

    def fit_start(self, state: State, logger: Logger) -> None:
        if self._saver is not None:
            self._requests.begin_fit(state)
            self._has_stepped = False
            self._owes_save |= self._requests.agree(state)
            if self._requests.reason is not None:
                raise self._requests.stop(self._requests.listener.outcome)

    def batch_start(self, state: State, logger: Logger) -> None:
        if self._saver is not None:
            self._requests.begin_step()
            self._has_stepped = True

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if self._saver is None:
            return
        self._owes_save |= self._requests.agree(state)
        if not clock.is_at_last_step(state):
            self._save_and_stop(state, logger)

    def fit_end(self, state: State, logger: Logger) -> None:
        if self._saver is None:
            return
        self._owes_save |= self._requests.agree(state)
        if self._requests.reason is not None:
            self._requests.after_a_fit()
        if self._has_stepped or self._requests.reason is not None:
            self._save_and_stop(state, logger)
        self._requests.end_fit()
        if self._has_stepped:
            is_saved = self._saver.last_checkpoint_batch == state.timestamp.batch
            self._requests.listener.outcome = NOTHING_LOST if is_saved else "The steps since the last save are lost."

    def close(self, state: State, logger: Logger) -> None:
        self._requests.close()

    def _save_and_stop(self, state: State, logger: Logger) -> None:
        saver, requests = self._saver, self._requests
        assert saver is not None
        if self._owes_save and self._has_stepped and saver.last_checkpoint_batch != state.timestamp.batch:
            began = time.monotonic()
            _composer.save_with(saver, state, logger)
            requests.note_save(time.monotonic() - began)
            requests.deadline.pause()
        self._owes_save = False
        if requests.reason is not None:
            saver.fit_end(state, logger)  # It waits for uploads.
            dist.barrier()
            raise requests.stop(f"Batch {int(state.timestamp.batch):,} is saved.")


def requests_among(callbacks: Iterable[Callback]) -> Requests | None:
    """What the ``Preemption`` among ``callbacks`` has heard. For use inside this package."""
    return next((each._requests for each in callbacks if isinstance(each, Preemption)), None)  # noqa: SLF001
