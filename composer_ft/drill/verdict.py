"""How a drill can fail."""

import enum


class Verdict(enum.IntEnum):
    """The values are the command's exit codes. 2 is click's, for a mistake in the command line."""

    RESUMES_WRONGLY = 1
    NOT_DETERMINISTIC = 3
    CANNOT_BE_DRILLED = 4


_HEADLINES = {
    Verdict.RESUMES_WRONGLY: "The job does not resume exactly.",
    Verdict.NOT_DETERMINISTIC: "The job is not deterministic, so its resume cannot be judged.",
    Verdict.CANNOT_BE_DRILLED: "The job cannot be drilled.",
}


class Failure(AssertionError):
    def __init__(self, verdict: Verdict, finding: str) -> None:
        super().__init__(verdict, finding)
        self.verdict, self.finding = verdict, finding

    def __str__(self) -> str:
        return f"{_HEADLINES[self.verdict]}\n{self.finding}"
