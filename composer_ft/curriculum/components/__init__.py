"""The built-in models and datasets. A module is imported only when a curriculum names one of its components.

To add one, write a function that returns it, and give that a name in ``config/names.py``. Its parameters are the YAML
arguments, except ``context``, which receives the ``Context``. It raises ``BadArgument`` for a mistake in one of them.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from composer.models import ComposerClassifier, HuggingFaceModel


class BadArgument(ValueError):
    """A mistake in one argument of a component, so that the message can name its line."""

    def __init__(self, argument: str, cause: str) -> None:
        super().__init__(cause)
        self.argument = argument


@dataclass
class Context:
    """What a component may need of the rest of the file. The model is built first, and fills in what it knows."""

    folder: Path
    """What paths are relative to."""
    cache: Path
    seed: int
    max_seq_len: int | None
    will_be_sharded: bool = False
    """Whether FSDP takes the model next, so that it may be built without weights."""
    needs_weights: bool = True
    """False if the model is built only for what the datasets learn from it."""
    scratch: Path | None = None
    """Where to fetch shards in place of the file's folder for them, which a live run may hold."""
    is_legacy: bool = False
    """Whether the run began in edition 1, and so must read its data and build its model as that did."""
    title: str = "text"
    """What the log calls the dataset that is being built."""
    notes: list[str] = field(default_factory=list)
    """What ``plan`` and the log say of the component: all that it drops, cuts or alters, with counts."""
    shows_progress: bool = False
    templates: Sequence[Any] = ()
    """The different chat templates that the file's datasets name."""
    tokenizer: Any = None
    vocabulary: int | None = None
    """The number of tokens that the model has."""
    most_positions: int | None = None
    """The longest sample that the model can take."""
    loss_is_per_token: bool = False
    """Whether the model's loss is a mean over the tokens that it predicts."""
    collate: Any = None
    """Makes the model's batch from rows of any dataset."""
    labels: list[str] | None = None
    """The names of a text classifier's classes."""
    takes_pairs: bool = False
    """Whether the model wants ``(input, label)`` for a sample."""
    classes: list[str] = field(default_factory=list)
    """The classes of the first dataset that numbers its own. All copies of a context share the list."""

    @property
    def has_a_built_in_collate(self) -> bool:
        """Whether the model is one of our Hugging Face models, which take samples of any length."""
        return self.collate is not None

    def learn_from(self, model: Any) -> None:
        """Add what a built model knows. The file's values come first."""
        self.tokenizer = self.tokenizer or getattr(model, "tokenizer", None)
        self.max_seq_len = self.max_seq_len or getattr(model, "max_seq_len", None)
        self.takes_pairs = isinstance(model, ComposerClassifier)
        if isinstance(model, HuggingFaceModel):
            has_a_loss_of_its_own = not self.has_a_built_in_collate and type(model).loss is not HuggingFaceModel.loss
            self.loss_is_per_token = bool(model.shift_labels) and not has_a_loss_of_its_own
            with contextlib.suppress(AttributeError, NotImplementedError):  # The user's network may have none.
                embedding: Any = model.model.get_input_embeddings()
                self.vocabulary = len(embedding.weight)

    def use_tokenizer(self, tokenizer: Any, max_seq_len: int, most_positions: int | None) -> None:
        """Note how the model that is being built reads text."""
        self.most_positions = most_positions
        self.tokenizer = tokenizer
        self.max_seq_len = max_seq_len

    def use_collate(self, collate: Any, labels: list[str] | None = None) -> None:
        """Note how that model's batches are made."""
        self.collate = collate
        self.labels = labels

    def first_classes(self, names: list[str]) -> list[str]:
        """Note a dataset's classes, and return those of the first."""
        self.classes[:] = self.classes or names
        return self.classes

    def require_tokenizer(self) -> int:
        """Check that text can be tokenised, and return the number of tokens in a sample."""
        if self.tokenizer is None or self.max_seq_len is None:
            raise ValueError("text needs a Hugging Face model, or tokenizer and max_seq_len at the top of the file")
        return self.max_seq_len

    def require_length(self) -> int:
        """Return the number of tokens in a sample."""
        if self.max_seq_len is None:
            raise ValueError("tokens need a Hugging Face model, or max_seq_len at the top of the file")
        return self.max_seq_len
