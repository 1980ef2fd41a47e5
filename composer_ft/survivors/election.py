"""Let one survivor write at a time: that with the latest step, and the next if it dies or fails."""

import time
from collections.abc import Callable

from composer_ft.survivors.ring import News, Ring

_POLL_SECONDS = 0.5


def save_in_turn(
    ring: Ring, rank: int, step: int | None, save: Callable[[], bool], patience: float, waiting: Callable[[], None]
) -> int | None:
    """Return the step that a survivor has saved, or None if none could.

    Survivors that a gap in the ring keeps apart each choose their own writer. The commit then has one winner.

    Args:
        ring: This rank's.
        rank: Its number.
        step: The step that it can save, if any.
        save: Saves that step, and says whether it is safe now.
        patience: The seconds to wait for the other ranks' offers.
        waiting: Called now and then.
    """
    ring.tell(News.OFFERS, step)
    give_up = time.monotonic() + patience
    while time.monotonic() < give_up and not ring.wait(lambda: _all_have_offered(ring), _POLL_SECONDS):
        waiting()
    while not (saved := ring.heard(News.SAVED)):
        if (writer := _writer(ring)) is None:
            return None
        if writer == rank:
            ring.tell(News.SAVED if save() else News.GAVE_UP, step)
        else:
            ring.wait(lambda: ring.heard(News.SAVED) or _writer(ring) != writer, _POLL_SECONDS)
            waiting()
    return max(saved.values())


def _all_have_offered(ring: Ring) -> bool:
    return bool(ring.heard(News.SAVED)) or ring.reachable() <= ring.heard(News.OFFERS).keys()


def _writer(ring: Ring) -> int | None:
    ranks = ring.reachable() - ring.heard(News.GAVE_UP).keys()
    offers = {rank: step for rank, step in ring.heard(News.OFFERS).items() if rank in ranks and step is not None}
    return min(offers, key=lambda rank: (-offers[rank], rank), default=None)
