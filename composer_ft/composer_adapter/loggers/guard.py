"""Keep a logger's errors from ending a run."""

import functools
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from composer.core import Event, State
from composer.loggers import FileLogger, Logger, LoggerDestination

from composer_ft.composer_adapter.internals import loggers
from composer_ft.composer_adapter.loggers.backend import LoggerBackend
from composer_ft.errors import ResumeWarning
from composer_ft.torch_utils import rng
from composer_ft.utils.logging import log_info, warn

_SENDS = ("log_metrics", "log_table", "log_images", "log_traces", "upload_file")
_EVENTS = frozenset(event.value for event in Event) - {"init"}
_MISTAKES = (TypeError, ValueError, LookupError, AttributeError, NameError, ImportError, AssertionError)
_WRONG_PATHS = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
_SLOW_SECONDS = 0.5
_PAUSE_FACTOR = 10
"""A call that was slow to fail is left out for this many times as long, so that timeouts cannot starve the training."""
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 600.0
"""In seconds, between tries of an ``init`` that fails at once."""
_MOST_WAITING_CALLS = 1000
_ATTRIBUTE = "_composer_ft_guard"


class Guard:
    """Turns one logger's errors into warnings, until the logger is closed.

    Its replacements are no closures, so that a logger which could be pickled still can.

    Args:
        logger: The logger, with the ``backend``'s replacements in place.
        backend: What resumes it, if anything does.
        acts_alone: Whether this rank may leave out or repeat a call. It may not if the call could hold a collective.
        raises_mistakes: Whether ``init`` raises an error that waiting would not cure.
    """

    def __init__(
        self, logger: LoggerDestination, backend: LoggerBackend | None, acts_alone: bool, raises_mistakes: bool
    ) -> None:
        self._backend = backend
        self.is_down = False
        """Whether the logger gets nothing until another ``init`` has succeeded."""
        self._logger = logger
        self._acts_alone = acts_alone
        self._raises_mistakes = raises_mistakes
        self._reported: set[tuple[str, type]] = set()
        self._paused_until: dict[str, float] = {}
        self._pause = _FIRST_PAUSE
        self._waiting: deque[Callable[[], None]] = deque(maxlen=_MOST_WAITING_CALLS)
        self._run_event = logger.run_event
        self._replaced: dict[str, Any] = {_ATTRIBUTE: None}
        """What the logger itself had under each name, if anything."""
        vars(logger)[_ATTRIBUTE] = self
        self._replace("run_event", self._on_event)
        self._replace("post_close", functools.partial(self._post_close, logger.post_close))
        for name in _SENDS:
            self._wrap(name, self.call)
        for name in ("close", "load_state_dict"):
            self._wrap(name, self.call_always)
        self._wrap("log_hyperparameters", self._call_once_open)
        self._wrap("state_dict", self._state_dict)
        if isinstance(logger, FileLogger):
            self._wrap("write", self.call_always)  # Every print() of the process goes through it.

    def call(self, what: str, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call ``action``, unless the logger is down or the same call has just been slow to fail."""
        if self.is_down or (what in self._paused_until and time.monotonic() < self._paused_until[what]):
            return None
        return self.call_always(what, action, *args, **kwargs)

    def call_always(self, what: str, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call ``action``, and return None if it fails."""
        began = time.monotonic()
        try:
            return action(*args, **kwargs)
        except ResumeWarning:  # The script has asked for warnings to be errors.
            raise
        except Exception as error:
            seconds = time.monotonic() - began
            if self._backend is not None and isinstance(error, self._backend.reopens_after):
                self._go_down(seconds)
            elif self._acts_alone and seconds > _SLOW_SECONDS:
                self._paused_until[what] = time.monotonic() + _PAUSE_FACTOR * seconds
            self._report(what, error, "its log may lack or repeat values")
            return None

    def reopen(self, state: State, logger: Logger) -> bool:
        """Try ``init`` again if it is time to, and say whether the logger is back."""
        if time.monotonic() < self._paused_until["init"]:
            return False
        with rng.preserved():  # Composer seeds again after the first try, so what that draws does not count either.
            self._open(state, logger, is_first_try=False)
        if self.is_down:
            return False
        log_info(f"{type(self._logger).__name__} works again, from batch {state.timestamp.batch.value:,}.", True)
        while self._waiting:
            self.call_always("log_hyperparameters", self._waiting.popleft())
        return True

    def release(self) -> None:
        for name, before in self._replaced.items():
            vars(self._logger).pop(name, None)
            if before is not None:
                vars(self._logger)[name] = before
        self._replaced = {}

    def _replace(self, name: str, method: Callable[..., Any]) -> None:
        self._replaced[name] = vars(self._logger).get(name)
        vars(self._logger)[name] = method

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        method = getattr(self._logger, name)
        does_nothing = hasattr(method, "__func__") and method.__func__ is getattr(LoggerDestination, name, None)
        if not does_nothing:
            self._replace(name, functools.partial(wrapper, name, method))

    def _on_event(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.INIT:
            self._open(state, logger, is_first_try=True)
            return
        if self.is_down and event is Event.BATCH_START and self._backend is None:  # ``Logs`` reopens the others.
            self.reopen(state, logger)
        self.call(event.value, self._run_event, event, state, logger)

    def _open(self, state: State, logger: Logger, is_first_try: bool) -> None:
        began = time.monotonic()
        try:
            with loggers.keeping_ranks_in_step(self._logger, is_first_try):
                self._run_event(Event.INIT, state, logger)
        except ResumeWarning:
            raise
        except Exception as error:
            if is_first_try and self._raises_mistakes and self._is_mistake(error):
                raise
            if self._acts_alone:
                self._go_down(time.monotonic() - began)
            until = "a later try succeeds" if self._acts_alone else "the next restart"
            self._report("init", error, f"its log may stay empty until {until}")
        else:
            self.is_down = False

    def _go_down(self, seconds_lost: float) -> None:
        self.is_down = True
        pause = _PAUSE_FACTOR * seconds_lost if seconds_lost > _SLOW_SECONDS else 0
        self._paused_until["init"] = time.monotonic() + max(self._pause, pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _is_mistake(self, error: Exception) -> bool:
        is_known_mistake = self._backend is not None and self._backend.is_mistake(error)
        return is_known_mistake or isinstance(error, _MISTAKES + _WRONG_PATHS)

    def _call_once_open(self, what: str, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """For hyperparameters, which come only once."""
        if self.is_down:
            self._waiting.append(functools.partial(action, *args, **kwargs))
        else:
            self.call_always(what, action, *args, **kwargs)

    def _state_dict(self, what: str, action: Callable[[], Any]) -> Any:
        state = self.call_always(what, action)
        if isinstance(state, dict) and _ATTRIBUTE in state:  # It returns its ``__dict__``.
            return {key: value for key, value in state.items() if key not in self._replaced}
        return {} if state is None else state

    def _post_close(self, action: Callable[[], None]) -> None:
        self.release()
        self.call_always("post_close", action)

    def _report(self, what: str, error: Exception, effect: str) -> None:
        kind = ("event" if what in _EVENTS else what, type(error))
        if kind in self._reported:
            return
        self._reported.add(kind)  # First, as a ``FileLogger`` gets the warning too.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        warn(
            f"{type(self._logger).__name__} failed in {what} with {type(error).__name__}: {error} "
            f"({frame.filename}:{frame.lineno}). The run continues, but {effect}. This error is reported only once."
        )


def guard_of(logger: LoggerDestination) -> Guard | None:
    guard: Guard | None = vars(logger).get(_ATTRIBUTE)
    return guard
