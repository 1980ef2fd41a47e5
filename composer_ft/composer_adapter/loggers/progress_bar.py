"""Give each fit a progress bar of its own, which begins where the clock stands.

Composer's keeps the first fit's total, and after a load takes all earlier steps for the work of a moment.
"""

from composer.core import State, TimeUnit
from composer.loggers import Logger, ProgressBarLogger

from composer_ft.composer_adapter.internals import loggers


def follow_the_clock(bars: ProgressBarLogger) -> None:
    """Patch the logger, so that it opens a bar when a fit starts and closes it when the fit ends."""
    build = loggers.start_bars_at(bars, _done)

    def close() -> None:
        for bar in filter(None, (bars.eval_pbar, bars.train_pbar)):
            bar.close()
        bars.eval_pbar = None
        bars.train_pbar = None

    def fit_start(state: State, logger: Logger) -> None:
        close()
        loggers.original(bars, "fit_start")(state, logger)
        if bars.show_pbar and state.timestamp.batch_in_epoch > 0:  # No EPOCH_START will come to build it.
            bars.train_pbar = build(state, True)
            vars(bars)["after_dataloader"] = first_batch_has_come

    def first_batch_has_come(state: State, logger: Logger) -> None:
        """Restart the bar's timer. Seeking in the data says nothing about the time left."""
        del vars(bars)["after_dataloader"]
        if bars.train_pbar is not None:
            bars.train_pbar.pbar.unpause()
        bars.after_dataloader(state, logger)

    def fit_end(state: State, logger: Logger) -> None:
        loggers.original(bars, "fit_end")(state, logger)
        close()

    vars(bars).update(fit_start=fit_start, fit_end=fit_end, load_state_dict=lambda state: None)


def _done(state: State) -> int:
    unit = state.max_duration.unit
    return int(state.timestamp.batch_in_epoch if unit is TimeUnit.EPOCH else state.timestamp.get(unit))
