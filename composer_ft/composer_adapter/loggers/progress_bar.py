"""Give each fit a progress bar of its own, which begins where the clock stands.

Composer's keeps the first fit's total, and after a load takes all earlier steps for the work of a moment.
"""

from typing import Any

from composer.core import State, TimeUnit
from composer.loggers import Logger, ProgressBarLogger

from composer_ft._composer import loggers as insides


def follow_the_clock(bars: ProgressBarLogger) -> None:
    def build(state: State, is_train: bool) -> Any:
        return insides.build_bar(bars, state, is_train, _done(state) if is_train else 0)

    def close() -> None:
        for bar in filter(None, (bars.eval_pbar, bars.train_pbar)):
            bar.close()
        bars.eval_pbar = bars.train_pbar = None

    def fit_start(state: State, logger: Logger) -> None:
        close()
        insides.stock(bars, "fit_start")(state, logger)
        if bars.show_pbar and state.timestamp.batch_in_epoch > 0:  # No EPOCH_START will come to build it.
            bars.train_pbar = build(state, True)
            vars(bars)["after_dataloader"] = first_batch_has_come

    def first_batch_has_come(state: State, logger: Logger) -> None:
        """The time that it took to find the place in the data says nothing about the time left."""
        del vars(bars)["after_dataloader"]
        if bars.train_pbar is not None:
            bars.train_pbar.pbar.unpause()
        bars.after_dataloader(state, logger)

    def fit_end(state: State, logger: Logger) -> None:
        insides.stock(bars, "fit_end")(state, logger)
        close()

    insides.build_bars_by(bars, build)
    vars(bars).update(fit_start=fit_start, fit_end=fit_end, load_state_dict=lambda state: None)


def _done(state: State) -> int:
    unit = state.max_duration.unit
    return int(state.timestamp.batch_in_epoch if unit is TimeUnit.EPOCH else state.timestamp.get(unit))
