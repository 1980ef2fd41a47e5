"""Every refusal, and the one warning category."""


class ResumeError(RuntimeError):
    """Going on could give a wrong model. The message says what to do."""


class SetupChangedError(ResumeError):
    """The script differs from the saved run in what it would train."""


class CheckpointError(ResumeError):
    """A checkpoint cannot be written, read or trusted."""


class StaleWeightsError(ResumeError):
    """The model does not hold the weights that the caller expects."""


class ResumeWarning(UserWarning):
    """The run goes on, but not exactly as asked, or not bit for bit."""
