"""Conversations to learn answers from, and pairs of a better and a worse answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from composer_ft.curriculum.components import BadArgument, Context, tables
from composer_ft.curriculum.components.chat_template import ChatTemplate, find_template
from composer_ft.curriculum.components.conversations import Conversation, Layout, Message, Turns
from composer_ft.curriculum.components.counts import Counts
from composer_ft.curriculum.components.documents import DocumentTokenizer, Piece, tokenise
from composer_ft.curriculum.components.readers import Row
from composer_ft.curriculum.components.sequences import (
    IGNORED,
    SEQUENCE_COLUMNS,
    Example,
    Examples,
    Sequences,
    rows_that_fit,
    sequence,
)
from composer_ft.data.fingerprint import Digested
from composer_ft.utils.parsing import common_prefix, unknown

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
    table = tables.open_table(context, tables.locate(context, path, data_files, split, config_name, load_arguments))
    encoder = _Encoder.of(context, template, columns, as_messages, train_on)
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
    table = tables.open_table(context, tables.locate(context, path, data_files, split, config_name, load_arguments))
    encoder = _Encoder.of(context, template, columns, as_messages)
    encoder.layout.check(table, ("chosen", "rejected"))
    examples = Examples(context, table, ["pairs", encoder.identity], encoder.comparison, _PAIR_COLUMNS)
    return Pairs(
        context,
        examples,
        _template_in_use(context, encoder, template, map(encoder.layout.comparison, table.first_rows)),
    )


def _template_in_use(context: Context, encoder: "_Encoder", named: str | None, first_rows: Iterable[Any]) -> Any:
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


def _template_of(context: Context, template: str | None) -> ChatTemplate | None:
    """The template of a dataset. For a tokenizer without one, it is enough that one dataset of the file names it."""
    if template is None and context.tokenizer.chat_template is None and len(context.templates) == 1:
        template = context.templates[0]
    jinja = find_template(context, template)
    return None if jinja is None else ChatTemplate(context.tokenizer, jinja)


@dataclass(frozen=True)
class _Encoder:
    """Turns a row into tokens and targets."""

    layout: Layout
    template: ChatTemplate | None
    documents: DocumentTokenizer
    train_on: str

    @classmethod
    def of(
        cls, context: Context, name: str | None, columns: Any, as_messages: bool, train_on: str = "assistant"
    ) -> "_Encoder":
        context.require_tokenizer()
        if context.labels is not None:
            raise ValueError("conversations have no labels for a classifier")
        if not context.tokenizer.is_fast:
            raise ValueError("it needs a fast tokenizer, which says where in the text each token lies")
        if not isinstance(columns, dict | None):
            raise BadArgument("columns", f"takes fields with their columns, as in {{prompt: query}}, not {columns!r}")
        if name is None and context.tokenizer.chat_template is not None and context.templates:
            context.notes.append("It has the tokenizer's chat template, while another dataset names its own.")
        layout = Layout({field: str(column) for field, column in (columns or {}).items()}, as_messages)
        return cls(
            layout, _template_of(context, name), DocumentTokenizer.of(replace(context, is_legacy=False)), train_on
        )

    @property
    def identity(self) -> Any:
        return [self.layout.columns, self.layout.as_messages, self.template and self.template.jinja, self.train_on]

    def conversation(self, row: Row, counts: Counts) -> Example | None:
        if (found := self.layout.conversation(row)) is None:
            counts.add("left out, as they lack a request or an answer", row.place)
            return None
        self._count_plain_text(row, found.prompt, counts)
        if isinstance(found.prompt, str):
            ids, first = self._completed(found.prompt, found.completion, found.options)
            spans = [(first, len(ids))]
        else:
            ids, spans = self._answers(found)
        labels = [IGNORED] * len(ids)
        for start, stop in {"assistant": spans, "last": spans[-1:], "all": [(0, len(ids))]}[self.train_on]:
            labels[start:stop] = ids[start:stop]
        example: Example | None = sequence(row, counts, ids, labels)
        return example

    def comparison(self, row: Row, counts: Counts) -> Example | None:
        if (found := self.layout.comparison(row)) is None:
            counts.add("left out, as they lack a prompt, a chosen or a rejected answer", row.place)
            return None
        self._count_plain_text(row, found.prompt, counts)
        chosen, chosen_start = self._completed(found.prompt, found.chosen, found.options)
        rejected, rejected_start = self._completed(found.prompt, found.rejected, found.options)
        if chosen == rejected:
            counts.add("left out, as their two answers are the same", row.place)
            return None
        first = max(min(chosen_start, rejected_start), 1)
        parting = max(len(common_prefix(chosen, rejected)), first)
        return {"chosen": chosen, "rejected": rejected, "first_target": [first], "first_difference": [parting]}

    def _answers(self, found: Conversation) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens of messages, and the spans of the assistant's turns that are not the prompt's or of weight 0."""
        messages: list[Message] = [*found.prompt, *found.completion]
        template = self._require_template()
        if any("tool_calls" in message for message in messages) and "tool_calls" not in str(template.jinja):
            raise ValueError("it has tool calls, which the chat template leaves out. Give the dataset another template")
        ids, spans = template.tokens(messages, found.options)
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        is_wanted = [place >= len(found.prompt) and messages[place].get("weight", 1) != 0 for place in turns]
        if all(is_wanted):
            return ids, spans
        if len(spans) != len(turns):
            raise ValueError(f"the template marks {len(spans)} stretches in {len(turns)} turns of the assistant")
        return ids, [span for span, wanted in zip(spans, is_wanted, strict=True) if wanted]

    def _completed(self, prompt: Any, completion: Any, options: dict[str, Any]) -> tuple[list[int], int]:
        """The tokens of a prompt with its completion, and how many of them the prompt has by itself too."""
        if isinstance(prompt, str):
            ids = self.documents.tokens_of([Piece(prompt + completion)])
            alone = self.documents.tokens_of([Piece(prompt)])[: -len(self.documents.closing) or None]
            return ids, len(common_prefix(ids, alone))
        ids, spans = self._answers(Conversation(prompt, completion, options))
        asked = self._require_template().render(prompt, options, to_answer=True)
        (alone,) = tokenise(self.documents.tokenizer, [asked])["input_ids"]
        return ids, max(len(common_prefix(ids, alone)), spans[0][0] if spans else 0)

    def _count_plain_text(self, row: Row, prompt: Turns, counts: Counts) -> None:
        if isinstance(prompt, str) and self.template is not None:
            counts.add("plain text, which goes into no chat template unless as_messages is true", row.place)

    def _require_template(self) -> ChatTemplate:
        if self.template is None:
            raise ValueError("the tokenizer has no chat template. Give the dataset one, such as template: chatml")
        return self.template


class Pairs(Dataset[dict[str, Any]], Digested):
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

    def _side(self, side: str, row: int) -> dict[str, torch.Tensor]:
        ids = self._examples.get(side, row, self.max_seq_len)
        positions = torch.arange(len(ids))
        labels = ids.masked_fill(positions < self._examples.get("first_target", row), IGNORED)
        return {"input_ids": ids, "labels": labels, "position_ids": positions}
