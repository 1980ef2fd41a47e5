"""Conversations to learn answers from, and pairs of a better and a worse answer."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from composer_ft.curriculum.components import BadArgument, Context
from composer_ft.curriculum.components.chat.encoder import ChatEncoder
from composer_ft.curriculum.components.origins import HasOrigins, Origin
from composer_ft.curriculum.components.tables.table import locate, open_table
from composer_ft.curriculum.components.tokens.sequences import (
    IGNORED,
    SEQUENCE_COLUMNS,
    Examples,
    Sequences,
    rows_that_fit,
)
from composer_ft.data.fingerprint import Digested
from composer_ft.utils.parsing import unknown

_TRAIN_ON = ("assistant", "last", "all")
_PAIR_COLUMNS = ("chosen", "rejected", "first_target", "first_difference")


def chat(
    context: Context,
    data_files: str | Sequence[str] | None = None,
    template: str | None = None,
    train_on: str = "assistant",
    pack: bool = False,
    as_messages: bool = False,
    columns: dict[str, str] | None = None,
    path: str | None = None,
    split: str = "train",
    config_name: str | None = None,
    load_arguments: dict[str, Any] | None = None,
) -> Sequences:
    """Conversations: ``messages``, ``prompt`` and ``completion``, or the layout of ShareGPT or Alpaca.

    Args:
        data_files: One or more paths or globs.
        template: The chat template: Jinja, its file, ``chatml``, or a model that has it. By default the tokenizer's.
        train_on: The turns of the ``assistant``, only the ``last`` of them, or ``all`` tokens.
        pack: Put several conversations into a sample. They do not attend to each other.
        as_messages: Take a ``prompt`` that is plain text as the user's message, and what follows as the assistant's.
        columns: The columns of fields that have other names, such as ``{prompt: query}``.
        path: As for ``hf``: a format, by default the files' suffix; a folder; or a name on the hub.
        split: The split to read.
        config_name: The dataset's configuration on the hub.
        load_arguments: More for ``load_dataset``, such as ``encoding``.
    """
    if train_on not in _TRAIN_ON:
        raise BadArgument("train_on", unknown("value", train_on, _TRAIN_ON))
    if pack and not context.has_a_built_in_collate:
        raise BadArgument("pack", "needs the model hf_causal_lm, which keeps packed conversations apart")
    table = open_table(context, locate(context, path, data_files, split, config_name, load_arguments))
    encoder = ChatEncoder.of(context, template, columns, as_messages, train_on)
    encoder.layout.check(table, ("messages",), ("prompt", "completion"))
    examples = Examples(context, table, ["chat", encoder.identity], encoder.conversation, SEQUENCE_COLUMNS)
    dataset = Sequences(context, examples, pack)
    dataset.chat_template = _template_in_use(
        context, encoder, template, map(encoder.layout.conversation, table.first_rows)
    )
    return dataset


def preferences(
    context: Context,
    data_files: str | Sequence[str] | None = None,
    template: str | None = None,
    as_messages: bool = False,
    columns: dict[str, str] | None = None,
    path: str | None = None,
    split: str = "train",
    config_name: str | None = None,
    load_arguments: dict[str, Any] | None = None,
) -> "Pairs":
    """A ``prompt`` with a ``chosen`` and a ``rejected`` answer, as texts or as messages, for ``loss: dpo``."""
    if not context.has_a_built_in_collate:
        raise ValueError("it needs the model hf_causal_lm")
    table = open_table(context, locate(context, path, data_files, split, config_name, load_arguments))
    encoder = ChatEncoder.of(context, template, columns, as_messages)
    encoder.layout.check(table, ("chosen", "rejected"))
    examples = Examples(context, table, ["pairs", encoder.identity], encoder.comparison, _PAIR_COLUMNS)
    return Pairs(
        context,
        examples,
        _template_in_use(context, encoder, template, map(encoder.layout.comparison, table.first_rows)),
    )


def _template_in_use(context: Context, encoder: ChatEncoder, named: str | None, first_rows: Iterable[Any]) -> Any:
    """The Jinja that a dataset's rows are written in. Plain texts are in none, unless the dataset names it."""
    template = encoder.template
    if template is None or (named is None and all(isinstance(row.prompt, str) for row in first_rows if row)):
        return None
    if template.end_token() is None and not template.lacks_an_end:
        context.notes.append(
            "The chat template ends an answer with text that is no token of its own, so generation will not stop "
            "there. List its markers in the model's add_tokens."
        )
    return template.jinja


class Pairs(Dataset[dict[str, Any]], Digested, HasOrigins):
    """Each sample is a prompt twice, with its chosen and with its rejected answer."""

    def __init__(self, context: Context, examples: Examples, chat_template: Any) -> None:
        self.chat_template = chat_template
        self._examples = examples
        self.digest = examples.digest
        self.max_seq_len = context.require_length()
        longer = np.maximum(examples.lengths("chosen"), examples.lengths("rejected"))
        self._rows = rows_that_fit(context, longer, examples.numbers("first_difference"))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._rows[index]
        return {side: self._side(side, row) for side in ("chosen", "rejected")}

    def origins_of(self, index: int) -> list[Origin]:
        return [Origin(self._examples.place_of(self._rows[index]))]

    def _side(self, side: str, row: int) -> dict[str, torch.Tensor]:
        ids = self._examples.get(side, row, self.max_seq_len)
        positions = torch.arange(len(ids))
        labels = ids.masked_fill(positions < self._examples.get("first_target", row), IGNORED)
        return {"input_ids": ids, "labels": labels, "position_ids": positions}
