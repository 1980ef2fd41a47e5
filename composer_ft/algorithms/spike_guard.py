"""Skip bad steps, and rewind if that is not enough."""

from typing import Any

from composer.core import Event, State
from composer.loggers import Logger

from composer_ft.composer_adapter.guarding import GuardAlgorithm
from composer_ft.composer_adapter.ledger_tracker import tracker_among
from composer_ft.spikes.policy import Settings, SpikePolicy


class SpikeGuard(GuardAlgorithm):
    """Skips a step whose loss or gradient norm is not finite, or lies far outside the recent ones.

    If several steps in a row are bad, it goes back to an earlier checkpoint, and skips the batches around them. A
    guarded run is bitwise identical under kills, and one with no skip trains as it would without the guard. It needs
    ``composer_ft.Trainer``, and to rewind a ``save_folder``. It does not work with SAM or L-BFGS.

    Args:
        threshold: How far out a bad value lies: a loss by this many deviations, a gradient norm by this factor.
        window: How many of the last trained steps count as recent.
        patience: After how many skipped steps in a row it rewinds. It then gives up as many steps before them too.
        rewind_interval: The number of steps between the checkpoints that it can go back to. The last two are kept.
        max_rewinds: How often it rewinds in one fit. After that, it raises ``DivergedError``.

    Example:
        >>> trainer = Trainer(model=model, algorithms=[SpikeGuard()], save_folder="runs/demo", ...)
    """

    def __init__(
        self,
        threshold: float = 8.0,
        window: int = 64,
        patience: int = 8,
        rewind_interval: int = 200,
        max_rewinds: int = 5,
    ) -> None:
        self.threshold = threshold
        self.window = window
        self.patience = patience
        self.rewind_interval = rewind_interval
        self.max_rewinds = max_rewinds
        self._policy = SpikePolicy(Settings(threshold, window, patience, rewind_interval, max_rewinds))

    def match(self, event: Event, state: State) -> bool:
        return event is Event.INIT

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        tracker = tracker_among(state.callbacks)
        if tracker is None or not tracker.driven_by_trainer:
            raise ValueError("SpikeGuard needs composer_ft.Trainer. Write `from composer_ft import Trainer`.")

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "policy": self._policy.to_json()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._policy.load_json(state["policy"])
