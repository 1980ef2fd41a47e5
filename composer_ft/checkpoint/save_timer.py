"""Save by the wall clock: at a given interval, or at the one that wastes the least time."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

_FIRST_GUESS_OF_A_SAVE = 0.5


def best_interval(save_seconds: float, seconds_between_failures: float) -> float:
    """Daly's estimate of the training time between saves (Future Generation Computer Systems 22, 2006).

    Its first term is Young's, the square root of twice their product.
    """
    ratio = save_seconds / (2 * seconds_between_failures)
    if ratio >= 1:
        return seconds_between_failures
    young = math.sqrt(2 * save_seconds * seconds_between_failures)
    return young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_seconds


class SaveTimer:
    """Measures what saves cost, and says when the next is due. ``seconds`` is None for the best interval."""

    def __init__(self, seconds: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds = seconds
        self._clock = clock
        self._started = self._saved_at = self._stepped_at = clock()
        self._seconds_before = 0.0
        self._failures = 0
        self._stops = 0
        self._do_stops_lose_steps = False
        self._usual_steps: deque[float] = deque(maxlen=21)
        self._costs: deque[float] = deque(maxlen=5)
        self._cost = _FIRST_GUESS_OF_A_SAVE
        self._blocked = 0.0
        self._steps_beside_a_save: list[float] | None = None

    def learn(self, seconds: float, failures: int, save_cost: float | None, stops: int = 0) -> None:
        """Take in what earlier attempts have seen. The ``stops`` with notice lose nothing, so they are no failures."""
        self._stops = stops
        self._seconds_before = seconds
        self._failures = failures
        self._cost = save_cost or self._cost

    def note_notice(self, is_too_short: bool) -> None:
        """While a stop does not fit the notice, each is as bad as a kill."""
        self._do_stops_lose_steps = is_too_short

    @property
    def save_cost(self) -> float | None:
        """The training time that a save takes away: its pause, and the slowing of the steps beside it."""
        return self._cost if self._costs else None

    @property
    def interval(self) -> float:
        if self._seconds is not None:
            return self._seconds
        # As if the next failure came now. So a young run saves often, and a lucky one ever more rarely.
        allocated = self._seconds_before + self._clock() - self._started
        failures = self._failures + self._stops * self._do_stops_lose_steps
        return best_interval(self._cost, max(allocated, 1e-3) / (failures + 1))

    def begin_fit(self) -> None:
        self._saved_at = self._stepped_at = self._clock()

    def is_due_after_step(self) -> bool:
        """Whether a save is due. Never while one is running, as training would have to wait for that."""
        now = self._clock()
        before = self._stepped_at
        self._stepped_at = now
        if self._steps_beside_a_save is not None:
            self._steps_beside_a_save.append(now - before)
            return False
        self._usual_steps.append(now - before)
        return now - self._saved_at >= self.interval

    def save_began(self, blocked: float) -> None:
        self._saved_at = self._stepped_at = self._clock()
        self._blocked = blocked
        self._steps_beside_a_save = []

    def save_ended(self) -> None:
        steps = self._steps_beside_a_save or []
        self._steps_beside_a_save = None
        usual = statistics.median(self._usual_steps) if self._usual_steps else math.inf
        self._costs.append(self._blocked + (max(sum(steps) - len(steps) * usual, 0) if steps else 0))
        self._cost = statistics.median(self._costs)
