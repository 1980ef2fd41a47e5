"""The errors that this package raises, its one warning category, and the way out of a run that was asked to stop."""


class ResumeError(RuntimeError):
    """Continuing could give a wrong model. The message says what to do. It is the base of the next four.

    Example:
        >>> try:
        ...     trainer.fit()
        ... except ResumeError as error:
        ...     page_someone(error)  # A restart would fail in the same way.
    """


class SetupChangedError(ResumeError):
    """The script differs from the saved run in what it would train. ``allow_changes`` accepts a difference."""


class CheckpointError(ResumeError):
    """A checkpoint cannot be written, read or trusted."""


class DivergedError(ResumeError):
    """The weights are no longer finite. They were not saved, and the message names the last good checkpoint."""


class StaleWeightsError(ResumeError):
    """A call such as ``eval()`` would see other weights than it did before the restart."""


class CurriculumError(ValueError):
    """A mistake in a curriculum. The message names the place and the cause."""


class ResumeWarning(UserWarning):
    """The run continues, but not exactly as asked, or not bit for bit.

    Example:
        >>> warnings.simplefilter("error", ResumeWarning)  # Stop instead.
    """


class Preempted(SystemExit):
    """The run has stopped, and a restart resumes it: run the same command again. Uncaught, it exits with code 75.

    It is a ``SystemExit``, so ``except Exception`` lets it pass.

    Example:
        >>> try:
        ...     trainer.fit()
        ... except Preempted as stop:
        ...     print(stop.reason)
        ...     raise

    Args:
        reason: What asked for the stop, such as ``"SIGTERM"``. It is kept as the attribute ``reason``.
    """

    EXIT_CODE = 75
    """``EX_TEMPFAIL``."""

    def __init__(self, reason: str = "a request") -> None:
        super().__init__(reason)
        self.code = self.EXIT_CODE
        self.reason = reason
