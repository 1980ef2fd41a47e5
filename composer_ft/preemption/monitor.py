"""Collect the requests to stop, and have the ranks vote on them."""

import contextlib
import enum
import signal
from collections.abc import Callable, Collection, Iterator

from composer_ft.errors import ResumeError
from composer_ft.preemption import launcher_link
from composer_ft.preemption.deadline import Deadline
from composer_ft.preemption.signals import NOTHING_LOST, SignalHandler, handled_signals
from composer_ft.preemption.spot import SpotWatch
from composer_ft.preemption.stop_file import StopFile
from composer_ft.preemption.stop_time import USUAL_NOTICE, StopTime
from composer_ft.storage.backend import Backend
from composer_ft.utils.coordinator import Coordinator

_STOP_FILE = "the stop file"
_NEW_MACHINE = "a machine that joins"
_TIME_LIMIT = "the time limit"
Shield = Callable[[Callable[[], Collection[signal.Signals]]], contextlib.AbstractContextManager[None]]
"""Keeps the signals that a function names from the data loaders' workers, within a block."""


class Vote(enum.IntEnum):
    """What a rank wants to do next. The highest vote of any rank wins."""

    CONTINUE = 0
    FINISH_SAVE = 1
    """The running save has ended, so its result can be collected without a wait."""
    SAVE = 2
    STOP = 3


class PreemptionMonitor:
    """Watches for signals, a stop file, a time limit and spot notices.

    Args:
        signals: The signals that mean stop.
        limit: How many seconds the process may run.
        spot: The cloud's notices, if they are to be polled.
        shield: Protects the workers from those signals.
        notice: The seconds from a request to the kill. By default the cloud's, or else the usual.
    """

    def __init__(
        self,
        signals: tuple[signal.Signals, ...],
        limit: float | None,
        spot: SpotWatch | None,
        shield: Shield,
        notice: float | None,
    ) -> None:
        self._handler = SignalHandler(signals)
        self._deadline = Deadline.of_this_job(limit)
        self._spot = spot
        self._shield = shield
        self._while_open = contextlib.ExitStack()
        self._stop_file: StopFile | None = None
        self._coordinator = Coordinator()
        self.stop_time = StopTime(notice or (USUAL_NOTICE if spot is None else spot.notice))
        self.stop_reason: str | None = None
        """Why all ranks have agreed to stop this fit."""
        self.has_stepped = False
        """Whether this fit has begun a step, and so has work to lose."""
        self.is_held = False

    @property
    def received_signal(self) -> signal.Signals | None:
        """The signal that this process has received, whether or not the ranks have voted on it."""
        return self._handler.received

    def open(self, backend: Backend, coordinator: Coordinator) -> None:
        """Take the signals, and watch ``backend`` for the stop file. Outside a fit, a signal ends the process."""
        self._stop_file = StopFile(backend) if coordinator.rank == 0 else None
        self._coordinator = coordinator
        self._handler.install(has_other_ranks=coordinator.size > 1)
        self._while_open.enter_context(self._shield(handled_signals))

    def close(self) -> None:
        """Give the signals back, and stop polling."""
        self._handler.close()
        self._while_open.close()
        if self._spot is not None:
            self._spot.close()

    @contextlib.contextmanager
    def deferring(self, bytes_to_save: Callable[[], int]) -> Iterator[None]:
        """Within a fit, hold signals back until the ranks vote. One that comes after the last vote acts at the end."""
        self.begin_fit(bytes_to_save)
        try:
            yield
            if not self.is_held:
                self._handler.stop_deferring()
        except Exception as error:
            self.is_held = False
            received = self.received_signal
            if received is not None and not self.has_stepped and not isinstance(error, ResumeError):
                # The same signal has ended ranks that were not yet within the fit.
                raise self._handler.stop(received.name, NOTHING_LOST) from error
            raise
        finally:
            self.end_fit()
            if self.is_held:
                self._handler.defer()

    def hold(self, is_held: bool) -> None:
        """Have requests wait, also from one call of ``fit()`` to the next, for a save that must come first."""
        self.is_held = is_held

    def begin_fit(self, bytes_to_save: Callable[[], int]) -> None:
        """The start of ``deferring``, for a callback. Until a save has been timed, the model's size tells its time."""
        self.stop_reason = None
        self.has_stepped = False
        has_other_ranks = self._coordinator.size > 1
        # A rank that left by itself would leave the others waiting for it.
        self._handler.install(has_other_ranks, defer=has_other_ranks or self.is_held)
        if self._spot is not None and self._coordinator.local_rank == 0:
            self._spot.start()
        self.stop_time.guess_from(bytes_to_save)

    def begin_step(self) -> None:
        self.has_stepped = True
        self._handler.defer()
        self._deadline.begin_step()

    def end_fit(self, outcome: str | None = None) -> None:
        """The end of ``deferring``, for a callback. ``outcome`` says what a signal after this fit would lose."""
        self._handler.end_fit(outcome)
        if self._stop_file is not None:
            self._stop_file.wait()
        self._deadline.pause()

    def paused_for_a_save(self) -> None:
        """Count the time since the last vote as no part of a step."""
        self._deadline.pause()

    def note_saves(self, longest: float, quickest: float | None) -> None:
        """Learn how long a stop takes, from these seconds and the steps so far."""
        self.stop_time.note_saves(longest, quickest)
        self.stop_time.note_step(self._deadline.usual_step)

    def vote(self, wants_save: bool = False, save_is_done: bool = False) -> Vote:
        """Agree with the other ranks on what comes next, by one small collective. A stop holds until the fit ends."""
        if self.stop_reason is not None:
            return Vote.STOP
        reason = self._request(self._deadline.is_near(self.stop_time.longest_save), may_wait=True)
        is_at_risk = self._spot is not None and self._spot.take_save_request()
        if reason:
            own = Vote.STOP
        elif wants_save or is_at_risk:
            own = Vote.SAVE
        else:
            own = Vote.FINISH_SAVE if save_is_done else Vote.CONTINUE
        vote = own if self._coordinator.size == 1 else Vote(self._coordinator.max(own))
        if vote is Vote.STOP:
            self.stop_reason = next(filter(None, self._coordinator.all_gather("Stopping", lambda: reason)))
        return vote

    def stop(self, outcome: str | None = None) -> BaseException:
        """Give the exception that ends the run, once the ranks have voted to stop and have saved.

        Args:
            outcome: A sentence on what is saved. By default, the one that the last fit has ended with.
        """
        assert self.stop_reason is not None
        if self._stop_file is not None:
            self._stop_file.delete_if_seen()
        self._leave_if_it_lasts(self.stop_reason)
        self._coordinator.barrier()  # A launcher ends all ranks as soon as the first has exited.
        return self._handler.stop(self.stop_reason, outcome, is_agreed=True)

    def unanswered_stop(self) -> str | None:
        """What has asked for a stop on this rank, if the ranks have not voted on it. The caller then stops the run."""
        if self.stop_reason is not None:
            return None
        request = self._request(self._deadline.has_passed(), may_wait=False)
        if request is not None and self._stop_file is not None:
            self._stop_file.delete_if_seen()
        self._leave_if_it_lasts(request)
        return request

    def ignore_signals(self) -> None:
        """Keep further signals from changing the exit code of a process that is on its way out."""
        self._handler.mark_stopped()

    def _leave_if_it_lasts(self, reason: str | None) -> None:
        """An elastic launcher starts its ranks again, unless this machine's time is up or a person wants a stop."""
        if reason in (_STOP_FILE, _TIME_LIMIT) or (self._spot is not None and self._spot.stop_reason):
            launcher_link.ask_to_leave()

    def _request(self, is_out_of_time: bool, may_wait: bool) -> str | None:
        has_stop_file = self._stop_file is not None and self._stop_file.is_there(may_wait)
        if self._handler.received is not None:
            return _NEW_MACHINE if launcher_link.is_regrouping() else self._handler.received.name
        if self._spot is not None and self._spot.stop_reason:
            return self._spot.stop_reason
        if has_stop_file:
            return _STOP_FILE
        return _TIME_LIMIT if is_out_of_time else None
