"""How a drill can fail. Exit code 2 is left to click, for a mistake in the command line."""


class DrillFailure(AssertionError):
    """A drill has failed. Its text is the report: the class's headline, and then each argument on a line."""

    EXIT_CODE: int
    HEADLINE: str

    def __str__(self) -> str:
        return "\n".join([self.HEADLINE, *self.args])


class ResumesWrongly(DrillFailure):
    EXIT_CODE = 1
    HEADLINE = "The job does not resume exactly."


class NotDeterministic(DrillFailure):
    EXIT_CODE = 3
    HEADLINE = "The job is not deterministic, so its resume cannot be judged."


class CannotBeDrilled(DrillFailure):
    EXIT_CODE = 4
    HEADLINE = "The job cannot be drilled."
