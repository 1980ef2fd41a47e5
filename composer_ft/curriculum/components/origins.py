"""Where in the user's files a sample comes from."""

from typing import NamedTuple


class Origin(NamedTuple):
    """A row, a document or a file that a sample holds, whole or in part."""

    place: str
    """Such as ``talks.jsonl:12``."""
    start: int | None = None
    """Where its tokens begin in the sample. This and ``stop`` are None if it is all of the sample."""
    stop: int | None = None
    offset: int = 0
    """How many of its tokens come before those in the sample."""


class HasOrigins:
    """A dataset that can say where its samples come from."""

    def origins_of(self, index: int) -> list[Origin]:
        raise NotImplementedError
