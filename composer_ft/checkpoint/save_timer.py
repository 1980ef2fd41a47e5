"""Save by the wall clock: at a given interval, or at the one that wastes the least time. It needs no torch."""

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


class Pace:
    """``seconds`` is None for the best interval."""

    def __init__(self, seconds: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_automatic, self._seconds, self._clock = seconds is None, seconds, clock
        self._started = self._saved_at = self._stepped_at = clock()
        self._seconds_before, self._failures = 0.0, 0
        self._usual_steps: deque[float] = deque(maxlen=21)
        self._costs: deque[float] = deque(maxlen=5)
        self._cost = _FIRST_GUESS_OF_A_SAVE
        self._blocked = 0.0
        self._steps_beside_a_save: list[float] | None = None

    def learn(self, seconds: float, failures: int, save_cost: float | None) -> None:
        """What earlier starts have seen. A stop with notice loses nothing, so it is no failure."""
        self._seconds_before, self._failures, self._cost = seconds, failures, save_cost or self._cost

    @property
    def save_cost(self) -> float | None:
        """The training time that a save takes away: its pause, and the slowing of the steps beside it."""
        return self._cost if self._costs else None

    @property
    def interval(self) -> float:
        if self._seconds is not None:
            return self._seconds
        # As if the next failure came now. So a young run saves often, and a lucky one ever more rarely.
        held = self._seconds_before + self._clock() - self._started
        return best_interval(self._cost, max(held, 1e-3) / (self._failures + 1))

    def begin_fit(self) -> None:
        self._saved_at = self._stepped_at = self._clock()

    def is_due_after_step(self) -> bool:
        """Never while a save is in flight, as training would have to wait for that one."""
        now, before = self._clock(), self._stepped_at
        self._stepped_at = now
        if self._steps_beside_a_save is not None:
            self._steps_beside_a_save.append(now - before)
            return False
        self._usual_steps.append(now - before)
        return now - self._saved_at >= self.interval

    def save_began(self, blocked: float) -> None:
        self._saved_at = self._stepped_at = self._clock()
        self._blocked, self._steps_beside_a_save = blocked, []

    def save_ended(self) -> None:
        steps, self._steps_beside_a_save = self._steps_beside_a_save or [], None
        usual = statistics.median(self._usual_steps) if self._usual_steps else math.inf
        self._costs.append(self._blocked + (max(sum(steps) - len(steps) * usual, 0) if steps else 0))
        self._cost = statistics.median(self._costs)
