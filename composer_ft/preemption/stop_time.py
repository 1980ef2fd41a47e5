"""Learn how long a stop takes, and compare that with the notice that the platform gives."""

import math
from collections.abc import Callable

USUAL_NOTICE = 30.0
"""That of Kubernetes, SLURM, GCP and Azure, and of the launchers ``composer`` and ``torchrun``."""
_ASSUMED_BYTES_A_SECOND = 100e6


class StopTime:
    """A stop waits for the step to end, and then saves. ``notice`` is the seconds that it has for both."""

    def __init__(self, notice: float) -> None:
        self._notice = notice
        self._guess = 0.0
        self._longest = 0.0
        self._quickest = math.inf
        self._step = 0.0
        self._has_said_so = False

    @property
    def longest_save(self) -> float:
        """What a time limit has to leave room for."""
        return self._longest or self._guess

    @property
    def needs_measuring(self) -> bool:
        """Whether the state is so large that a stop may not fit, and nobody knows."""
        return not self._longest and self._guess > self._notice

    @property
    def is_too_slow(self) -> bool:
        """Whether a stop is known to outlast the notice. The quickest save counts, as others may have met an outage."""
        return self._notice < self._step + self._quickest < math.inf

    @property
    def has_time_for_two_saves(self) -> bool:
        return self._step + 2 * self.longest_save <= self._notice

    def guess_from(self, size: Callable[[], int]) -> None:
        """Go by the bytes that this rank writes, until a save has been timed."""
        if not self._longest:
            self._guess = size() / _ASSUMED_BYTES_A_SECOND

    def note_saves(self, longest: float, quickest: float | None) -> None:
        """Learn from the seconds of this attempt's saves, or of an earlier one's."""
        self._longest = max(self._longest, longest)
        self._quickest = min(self._quickest, quickest or math.inf)

    def note_step(self, seconds: float) -> None:
        """Learn how long a step usually takes."""
        self._step = seconds

    def take_warning(self) -> str | None:
        """The warning that a stop is too slow. It is given once."""
        if self._has_said_so or not self.is_too_slow:
            return None
        self._has_said_so = True
        return (
            f"A stop may take {self._step + self._quickest:,.1f} s: a step takes {self._step:,.1f} s, and the quickest "
            f"save so far took {self._quickest:,.1f} s. With a notice of {self._notice:,g} s, a preemption can lose "
            "the unsaved steps.\n"
            "Have the platform give more time, and say how much with Preemption(notice=) or the YAML key notice. Or "
            'save to faster storage, or from more machines. Until then, save_interval="auto" loses the least.'
        )
