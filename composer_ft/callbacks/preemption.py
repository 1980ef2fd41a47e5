"""Save and stop on request."""

import contextlib
import datetime
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from composer.callbacks import CheckpointSaver
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist, format_name_with_dist

from composer_ft.composer_adapter import clock
from composer_ft.composer_adapter.compat.savers import savers_among
from composer_ft.composer_adapter.fit_state import bytes_to_save
from composer_ft.composer_adapter.internals.trainer import loading_without, save_with
from composer_ft.composer_adapter.ledger_tracker import tracker_among
from composer_ft.composer_adapter.own_callbacks import OwnCallback
from composer_ft.preemption import signals as signal_handling
from composer_ft.preemption.deadline import parse_limit
from composer_ft.preemption.monitor import PreemptionMonitor, Vote
from composer_ft.preemption.signals import NOTHING_LOST
from composer_ft.preemption.spot import SpotWatch
from composer_ft.storage.local import LocalBackend
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.torch_utils.internals.workers import shield_workers, unshield_workers


class Preemption(OwnCallback):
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
        notice: How long the platform waits before it kills the job. The trainer warns if a stop takes longer.
            By default 30 s, or 120 s with ``spot_notices="aws"``.
    """

    def __init__(
        self,
        *,
        time_limit: str | float | datetime.timedelta | None = None,
        spot_notices: str | None = None,
        metadata_url: str | None = None,
        signals: Iterable[str | int] = ("SIGTERM", "SIGUSR1", "SIGINT"),
        notice: str | float | datetime.timedelta | None = None,
    ) -> None:
        if metadata_url is not None and spot_notices is None:
            raise ValueError("metadata_url needs spot_notices, to say which cloud's service it is.")
        spot = None if spot_notices is None else SpotWatch(spot_notices, metadata_url)
        self._monitor = PreemptionMonitor(
            signal_handling.parse(signals), parse_limit(time_limit), spot, _shielded, parse_limit(notice, "notice")
        )
        self._saver: CheckpointSaver | None = None
        """Only on Composer's own trainer. On ours the session works with the monitor, and the hooks do nothing."""
        self._is_save_pending = False
        self._while_loading = contextlib.ExitStack()

    def init(self, state: State, logger: Logger) -> None:
        if any(isinstance(other, Preemption) and other is not self for other in state.callbacks):
            raise ValueError("A trainer takes one Preemption callback, but this one has several.")
        if (tracker := tracker_among(state.callbacks)) is not None and tracker.driven_by_trainer:
            return
        self._saver = next(iter(savers_among(state.callbacks)), None)
        if self._saver is None:
            raise ValueError("Preemption needs a save_folder to save to.")
        # Go last, so that the save comes after the other hooks.
        state.callbacks = [*(other for other in state.callbacks if other is not self), self]
        folder = Path(format_name_with_dist(self._saver.folder, state.run_name))
        self._monitor.open(LocalBackend(folder), TorchCoordinator(state.device.tensor_to_device))

    def before_load(self, state: State, logger: Logger) -> None:
        self._while_loading.enter_context(loading_without(type(self).__qualname__))

    def after_load(self, state: State, logger: Logger) -> None:
        self._while_loading.close()

    def fit_start(self, state: State, logger: Logger) -> None:
        if self._saver is not None:
            self._monitor.begin_fit(lambda: bytes_to_save(state.model))
            if self._votes_to_stop():
                raise self._monitor.stop()

    def batch_start(self, state: State, logger: Logger) -> None:
        if self._saver is not None:
            self._monitor.begin_step()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if self._saver is not None:
            self._votes_to_stop()
            if not clock.is_at_last_step(state):
                self._save_and_stop(self._saver, state, logger)

    def fit_end(self, state: State, logger: Logger) -> None:
        if self._saver is None:
            return
        is_stopping = self._votes_to_stop()
        if is_stopping and (tracker := tracker_among(state.callbacks)) is not None:
            tracker.fail()  # The call raises although its fit has ended.
        if self._monitor.has_stepped or is_stopping:
            self._save_and_stop(self._saver, state, logger)
        is_saved = self._saver.last_checkpoint_batch == state.timestamp.batch
        outcome = NOTHING_LOST if is_saved else "The steps since the last save are lost."
        self._monitor.end_fit(outcome if self._monitor.has_stepped else None)

    def close(self, state: State, logger: Logger) -> None:
        self._while_loading.close()
        self._monitor.close()

    def _votes_to_stop(self) -> bool:
        vote = self._monitor.vote()
        self._is_save_pending |= vote >= Vote.SAVE
        return vote is Vote.STOP

    def _save_and_stop(self, saver: CheckpointSaver, state: State, logger: Logger) -> None:
        monitor = self._monitor
        if self._is_save_pending and monitor.has_stepped and saver.last_checkpoint_batch != state.timestamp.batch:
            began = time.monotonic()
            save_with(saver, state, logger)
            monitor.note_saves(time.monotonic() - began, None)
            monitor.paused_for_a_save()
        self._is_save_pending = False
        if monitor.stop_reason is not None:
            saver.fit_end(state, logger)  # It waits for uploads.
            dist.barrier()
            raise monitor.stop(f"Batch {int(state.timestamp.batch):,} is saved.")


def monitor_among(callbacks: Iterable[Callback]) -> PreemptionMonitor | None:
    """The monitor of the ``Preemption`` among ``callbacks``, if there is one. For use inside this package."""
    holders = (callback for callback in callbacks if isinstance(callback, Preemption))
    return next((holder._monitor for holder in holders), None)  # noqa: SLF001


@contextlib.contextmanager
def _shielded(signals: Callable[[], Collection[signal.Signals]]) -> Iterator[None]:
    holder = object()
    shield_workers(holder, signals)
    try:
        yield
    finally:
        unshield_workers(holder)
