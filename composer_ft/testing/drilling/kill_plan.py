"""Choose a drill's kill points, from the moments of the uninterrupted run."""

import itertools
import signal
from collections.abc import Callable, Sequence

from composer_ft.testing.drilling.snapshots import RETURNED, Moment
from composer_ft.testing.harness.recorder import KillPoint, Timing

_MOST_FITS = 8


def plan_kills(moments: Sequence[Moment]) -> list[KillPoint]:
    """List the kill points in order. One run takes them all, so each resume but the first follows a resume."""

    def at(event: str, where: Callable[[Moment], bool] = lambda moment: True) -> frozenset[Moment]:
        """The first such moment and all later ones, as a stop may have taken the run past a kill's own."""
        return frozenset(itertools.dropwhile(lambda moment: moment.event != event or not where(moment), moments))

    def at_step(fit: int, step: int) -> frozenset[Moment]:
        return at("batch_end", lambda moment: (moment.fit, moment.step) == (fit, min(step, steps[fit])))

    steps = {moment.fit: moment.step for moment in moments if moment.step}
    fits = list(steps)
    longest = max(fits, key=steps.__getitem__)
    killed_fits = dict.fromkeys(fits[: _MOST_FITS - 1] + fits[-1:])
    kills = [
        *(KillPoint("a kill in mid-epoch", at_step(fit, 2 if fit == fits[0] else 3)) for fit in killed_fits),
        KillPoint("a kill within a save", at_step(longest, 3), Timing.BEFORE_NEXT_COMMIT),
        KillPoint("a kill within an evaluation", at("eval_batch_end")),
        KillPoint("a kill after an epoch's last batch", at("epoch_end")),
        KillPoint("a kill at the next epoch's start", at("epoch_start", lambda moment: moment.step > 0)),
        KillPoint("SIGTERM", at_step(longest, steps[longest] - 1), signal=signal.SIGTERM),
        KillPoint("a kill before a fit's end is saved", at("fit_end")),
        KillPoint("a kill between two fits", at(RETURNED, lambda moment: moment.fit < fits[-1])),
        KillPoint("a kill after the last fit", frozenset(moments[-1:])),
    ]
    return sorted((kill for kill in kills if kill.moments), key=lambda kill: min(map(moments.index, kill.moments)))
