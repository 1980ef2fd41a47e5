"""Turn a row of a conversation, or of a preference, into tokens and targets."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from composer_ft.curriculum.components import BadArgument, Context
from composer_ft.curriculum.components.chat.layouts import Conversation, Layout
from composer_ft.curriculum.components.chat.messages import Message, Turns
from composer_ft.curriculum.components.chat.template import ChatTemplate, Tokens, find_template
from composer_ft.curriculum.components.counts import Counts
from composer_ft.curriculum.components.tables.rows import Row
from composer_ft.curriculum.components.tokens.documents import DocumentTokenizer, Piece, tokenise
from composer_ft.curriculum.components.tokens.sequences import (
    IGNORED,
    Example,
    sequence,
)
from composer_ft.utils.parsing import common_prefix


@dataclass(frozen=True)
class ChatEncoder:
    """Turns a row into tokens and targets."""

    layout: Layout
    template: ChatTemplate | None
    documents: DocumentTokenizer
    train_on: str

    @classmethod
    def of(
        cls, context: Context, name: str | None, columns: Any, as_messages: bool, train_on: str = "assistant"
    ) -> "ChatEncoder":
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
        tokens = self._completed(*found) if isinstance(found.prompt, str) else self._answers(found)
        self._count(row, found.prompt, tokens.is_whole, counts)
        ids = tokens.ids
        labels = [IGNORED] * len(ids)
        spans = {"assistant": tokens.answers, "last": tokens.answers[-1:], "all": [(0, len(ids))]}
        for start, stop in spans[self.train_on]:
            labels[start:stop] = ids[start:stop]
        example: Example | None = sequence(row, counts, ids, labels)
        return example

    def comparison(self, row: Row, counts: Counts) -> Example | None:
        if (found := self.layout.comparison(row)) is None:
            counts.add("left out, as they lack a prompt, a chosen or a rejected answer", row.place)
            return None
        chosen = self._completed(found.prompt, found.chosen, found.options)
        rejected = self._completed(found.prompt, found.rejected, found.options)
        self._count(row, found.prompt, chosen.is_whole and rejected.is_whole, counts)
        if chosen.ids == rejected.ids:
            counts.add("left out, as their two answers are the same", row.place)
            return None
        first = max(min(chosen.answers[0][0], rejected.answers[0][0]), 1)
        parting = max(len(common_prefix(chosen.ids, rejected.ids)), first)
        return {"chosen": chosen.ids, "rejected": rejected.ids, "first_target": [first], "first_difference": [parting]}

    def _answers(self, found: Conversation) -> Tokens:
        """Tokenise messages. The assistant's turns in the prompt, and those of weight 0, are no answers."""
        messages: list[Message] = [*found.prompt, *found.completion]
        template = self._require_template()
        if any("tool_calls" in message for message in messages) and "tool_calls" not in str(template.jinja):
            raise ValueError("it has tool calls, which the chat template leaves out. Give the dataset another template")
        tokens = template.tokens(messages, found.options)
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        is_wanted = [place >= len(found.prompt) and messages[place].get("weight", 1) != 0 for place in turns]
        if all(is_wanted):
            return tokens
        if len(tokens.answers) != len(turns):
            raise ValueError(
                f"the template marks {len(tokens.answers)} stretches in {len(turns)} turns of the assistant"
            )
        return tokens._replace(answers=list(compress(tokens.answers, is_wanted)))

    def _completed(self, prompt: Any, completion: Any, options: dict[str, Any]) -> Tokens:
        """Tokenise a prompt with its completion. The one answer is all after the tokens that the prompt has alone."""
        if isinstance(prompt, str):
            ids = self.documents.tokens_of([Piece(prompt + completion)])
            alone = self.documents.tokens_of([Piece(prompt)])[: -len(self.documents.closing) or None]
            return Tokens(ids, [(len(common_prefix(ids, alone)), len(ids))], is_whole=True)
        ids, answers, is_whole = self._answers(Conversation(prompt, completion, options))
        asked = self._require_template().render(prompt, options, to_answer=True)
        (alone,) = tokenise(self.documents.tokenizer, [asked])["input_ids"]
        start = max(len(common_prefix(ids, alone)), answers[0][0] if answers else 0)
        return Tokens(ids, [(start, len(ids))], is_whole)

    def _count(self, row: Row, prompt: Turns, is_whole: bool, counts: Counts) -> None:
        if isinstance(prompt, str) and self.template is not None:
            counts.add("plain text, which goes into no chat template unless as_messages is true", row.place)
        if not is_whole:
            counts.add("shortened or reworded by the chat template, as many do with reasoning or tools", row.place)

    def _require_template(self) -> ChatTemplate:
        if self.template is None:
            raise ValueError("the tokenizer has no chat template. Give the dataset one, such as template: chatml")
        return self.template


def _template_of(context: Context, template: str | None) -> ChatTemplate | None:
    """The template of a dataset. For a tokenizer without one, it is enough that one dataset of the file names it."""
    if template is None and context.tokenizer.chat_template is None and len(context.templates) == 1:
        template = context.templates[0]
    jinja = find_template(context, template)
    return None if jinja is None else ChatTemplate(context.tokenizer, jinja)
