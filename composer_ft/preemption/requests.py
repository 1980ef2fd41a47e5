"""Collect the requests to stop, and have the ranks agree on them."""

import enum
import signal
import time
from collections.abc import Callable

from composer.core import State
from composer.utils import dist

from composer_ft import _composer, ranks
from composer_ft.checkpoint.files import Files
from composer_ft.notices import warn
from composer_ft.preemption.deadline import Deadline
from composer_ft.preemption.signals import Listener
from composer_ft.preemption.spot import SpotWatch

STOP_FILE = "STOP"
_SHARE_OF_TIME_FOR_THE_STOP_FILE = 0.005
_ASSUMED_BYTES_A_SECOND = 100e6
_COPIES_IN_A_CHECKPOINT = 3
"""The weights, and Adam's two moments."""


class _Wish(enum.IntEnum):
    GO_ON = 0
    SETTLE = 1
    SAVE = 2
    STOP = 3


class Requests:
    def __init__(self, signals: tuple[signal.Signals, ...], limit: float | None, spot: SpotWatch | None) -> None:
        self.listener = Listener(signals)
        self.deadline = Deadline.of_this_job(limit)
        self.driven_by_trainer = False
        self.after_a_fit: Callable[[], None] = lambda: None
        """Tells a ``FitTracker`` on Composer's trainer that the call raises although its fit has ended."""
        self.reason: str | None = None
        """Why all ranks have agreed to stop."""
        self.settles = False
        """Whether all ranks have just learnt that the save in flight has ended."""
        self._spot = spot
        self._files: Files | None = None
        self._next_look = 0.0
        self._has_seen_stop_file = False
        self._longest_save = 0.0

    def open(self, files: Files) -> None:
        """Begin to listen. Until a fit begins, a signal ends the process at once."""
        self._files = files
        self.listener.waits_for_others = dist.get_world_size() > 1
        self.listener.listen()
        _composer.shield_workers(lambda: () if Listener.current is None else Listener.current.signals)

    def close(self) -> None:
        self.listener.close()
        if self._spot is not None:
            self._spot.close()

    def begin_fit(self, state: State) -> None:
        self.reason = None
        # A rank that left by itself would leave the others waiting for it.
        self.listener.defers = dist.get_world_size() > 1
        self.listener.listen()
        if self._spot is not None and dist.get_local_rank() == 0:
            self._spot.start()
        if not self._longest_save:
            size = sum(parameter.numel() * parameter.element_size() for parameter in state.model.parameters())
            self.deadline.save_seconds = _COPIES_IN_A_CHECKPOINT * size / _ASSUMED_BYTES_A_SECOND

    def begin_step(self) -> None:
        self.listener.defers = True
        self.deadline.begin_step()

    def end_fit(self) -> None:
        self.listener.defers = False
        self.listener.is_answered = self.listener.has_stopped
        self.deadline.pause()

    def note_save(self, seconds: float) -> None:
        self.deadline.save_seconds = self._longest_save = max(self._longest_save, seconds)

    def agree(self, state: State, wants_save: bool = False, can_settle: bool = False) -> bool:
        """Whether any rank wants a save. If one wants to stop as well, ``reason`` says why from now on."""
        self.settles = False
        if self.reason is not None:
            return True
        reason = self._own_reason()
        if self._spot is not None and self._spot.wants_save:
            self._spot.wants_save, wants_save = False, True
        wish = ranks.highest(state, _Wish.STOP if reason else _Wish.SAVE if wants_save else int(can_settle))
        self.settles = wish == _Wish.SETTLE
        if wish == _Wish.STOP:
            self.reason = next(filter(None, dist.all_gather_object(reason)))
        return wish >= _Wish.SAVE

    def stop(self, outcome: str) -> BaseException:
        """What to raise once the agreed stop has been saved."""
        assert self.reason is not None
        if self._has_seen_stop_file and self._files is not None:
            self._has_seen_stop_file = False
            try:
                self._files.delete(STOP_FILE)
            except OSError as error:
                warn(f"Delete {self._files.location}/{STOP_FILE}, or the next start stops too: {error.strerror}.")
        dist.barrier()  # A launcher ends all ranks as soon as the first has exited.
        self.listener.is_answered = True
        return self.listener.stop(self.reason, outcome)

    def _own_reason(self) -> str | None:
        is_out_of_time, has_stop_file = self.deadline.is_near(), self._finds_stop_file()
        if self.listener.received is not None:
            return self.listener.received.name
        if self._spot is not None and self._spot.stop_reason:
            return self._spot.stop_reason
        return "the stop file" if has_stop_file else "the time limit" if is_out_of_time else None

    def _finds_stop_file(self) -> bool:
        if self._files is None or (now := time.monotonic()) < self._next_look or dist.get_global_rank() != 0:
            return False
        try:
            self._has_seen_stop_file = self._files.exists(STOP_FILE)
        except OSError:
            self._has_seen_stop_file = False
        # On a network mount, a look can take as long as a step.
        self._next_look = now + min((time.monotonic() - now) / _SHARE_OF_TIME_FOR_THE_STOP_FILE, 10)
        return self._has_seen_stop_file
