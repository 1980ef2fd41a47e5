"""Every refusal, the one warning category, and the way out of a run that was asked to stop."""


class ResumeError(RuntimeError):
    """Going on could give a wrong model. The message says what to do."""


class SetupChangedError(ResumeError):
    """The script differs from the saved run in what it would train."""


class CheckpointError(ResumeError):
    """A checkpoint cannot be written, read or trusted."""


class StaleWeightsError(ResumeError):
    """The model does not hold the weights that the caller expects."""


class CurriculumError(ValueError):
    """A mistake in a curriculum. The message names the place and the cause."""


class ResumeWarning(UserWarning):
    """The run goes on, but not exactly as asked, or not bit for bit."""


class Preempted(SystemExit):
    """The run has stopped with nothing lost: run the same command again. Uncaught, it exits with code 75.

    Attributes:
        reason: What asked for the stop, such as ``"SIGTERM"``.
    """

    EXIT_CODE = 75
    """``EX_TEMPFAIL``."""

    def __init__(self, reason: str = "a request") -> None:
        super().__init__(reason)
        self.code, self.reason = self.EXIT_CODE, reason
