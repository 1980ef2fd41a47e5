"""The models and datasets that a curriculum can name. A module is imported only if one of its parts is used."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class BadArgument(ValueError):
    """A mistake in one argument of a part, so that the message can name its line."""

    def __init__(self, argument: str, cause: str) -> None:
        super().__init__(cause)
        self.argument = argument


@dataclass
class Context:
    """What a part may need of the rest of the file. The model is built first, and fills in what it knows."""

    folder: Path
    """What paths are relative to."""
    cache: Path
    scratch: Path | None
    """If set, new cache entries go here, and are not kept."""
    seed: int
    tokenizer: Any = None
    max_seq_len: int | None = None
    collate: Callable[[list[Any]], Any] | None = None
    """Makes the model's batch from rows of any dataset."""
    labels: list[str] | None = None
    """The names of a text classifier's classes."""
    takes_pairs: bool = False
    """Whether the model wants ``(input, label)`` for a sample."""
    classes: list[str] | None = None
    """The classes of the first image folder."""

    def require_tokenizer(self) -> int:
        """Gives the length of a sample."""
        if self.tokenizer is None or self.max_seq_len is None:
            raise ValueError("text needs a Hugging Face model, or tokenizer and max_seq_len at the top of the file")
        return self.max_seq_len
