"""Tokenise a conversation as the model sees it in use, and find the tokens that the assistant writes."""

import datetime
import functools
import re
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import jinja2
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from composer_ft.curriculum.components import BadArgument, Context, paths
from composer_ft.curriculum.components.conversations import Message
from composer_ft.curriculum.components.documents import tokenise
from composer_ft.utils.parsing import common_prefix

_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_TODAY = datetime.datetime(2025, 1, 1)
"""For templates that print the date. With the real one, a restart on another day would find other tokens."""
_MARKS_ITS_TURNS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_MARK = "\ue000"
_EXCHANGE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]

Span = tuple[int, int]


def find_template(context: Context, template: str | None) -> Any:
    """Return the Jinja that a dataset's ``template`` stands for, or the tokenizer's. Some have several by name."""
    if template is None:
        return context.tokenizer.chat_template
    if not isinstance(template, str):
        raise BadArgument("template", f"takes Jinja, its file, chatml, or a model's name; not {template!r:.60}")
    if "{{" in template or "{%" in template:
        return template
    if template == "chatml":
        return _CHATML
    path = paths.existing(context.folder, template)
    if path is not None and path.is_file():
        return path.read_text(encoding="utf-8-sig")
    try:
        found = transformers.AutoTokenizer.from_pretrained(str(path or template)).chat_template
    except (OSError, ValueError):
        raise BadArgument("template", f"{template!r} is no file in {context.folder}, nor a model's name") from None
    if found is None:
        raise BadArgument("template", f"{template} has no chat template")
    return found


@dataclass(frozen=True)
class ChatTemplate:
    """A template with the tokenizer that it is used with."""

    tokenizer: Any
    jinja: Any

    def render(self, messages: list[Message], options: dict[str, Any], to_answer: bool = False) -> str:
        """The conversation as one text. ``to_answer`` adds what makes the assistant answer."""
        return self._rendered(messages, options, add_generation_prompt=to_answer)[0]

    def tokens(self, messages: list[Message], options: dict[str, Any]) -> tuple[list[int], list[Span]]:
        """A conversation's tokens, and those of each of the assistant's turns, with its end token."""
        if _MARKS_ITS_TURNS.search(self._source(options)):
            text, spans = self._rendered(messages, options, return_assistant_tokens_mask=True)
        else:
            text = self.render(messages, options)
            turns = (place for place, message in enumerate(messages) if message["role"] == "assistant")
            spans = [self._span_of(turn, messages, options, text) for turn in turns]
        encoded = tokenise(self.tokenizer, [text], return_offsets_mapping=True)
        ids: list[int] = encoded["input_ids"][0]
        ends = [end for _, end in encoded["offset_mapping"][0]]
        found = [(bisect_right(ends, start), bisect_right(ends, stop)) for start, stop in spans]
        if self.lacks_an_end and messages[-1]["role"] == "assistant":
            ids.append(self.tokenizer.eos_token_id)
        return ids, [(start, stop + self._end_follows(ids, start, stop)) for start, stop in found]

    @functools.cached_property
    def lacks_an_end(self) -> bool:
        """Whether the template writes nothing after an answer. The end of text then follows, or no answer would end."""
        return self.tokenizer.eos_token_id is not None and not self._after(1, _EXCHANGE, {}).strip()

    def end_token(self) -> int | None:
        """The special token that ends an answer, if there is one."""
        (ids,) = tokenise(self.tokenizer, [self._after(1, _EXCHANGE, {})])["input_ids"]
        return next((token for token in ids if token in self._special_tokens), None)

    @functools.cached_property
    def _special_tokens(self) -> set[int]:
        added = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}
        return added - ({self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id})

    def _end_follows(self, ids: list[int], start: int, stop: int) -> bool:
        """Whether a turn's end token is the one after it: left outside the marks, or the beginning of the next turn."""
        special = self._special_tokens
        last = next((token for token in reversed(ids[start:stop]) if self.tokenizer.decode([token]).strip()), None)
        return stop < len(ids) and ids[stop] in special and last not in special and self._ends_with_one

    @functools.cached_property
    def _ends_with_one(self) -> bool:
        return self.lacks_an_end or self.end_token() is not None

    def _span_of(self, turn: int, messages: list[Message], options: dict[str, Any], whole: str) -> Span:
        """Find the characters of a turn: what the template adds for it, beyond its prompt for an answer."""
        through = whole if turn == len(messages) - 1 else self.render(messages[: turn + 1], options)
        if not turn:  # Nothing has asked for it, so it is no answer.
            return 0, 0
        prompt = self.render(messages[:turn], options, to_answer=True)
        if whole.startswith(prompt) and whole.startswith(through):
            return len(prompt), len(through)
        # Many templates write a turn in another way once more follows. So compare only from a message's end on.
        after_request = self._after(turn - 1, messages, options)
        opening = common_prefix(after_request, self._after(turn - 1, messages[:turn], options, to_answer=True))
        after_answer = self._after(turn, messages, options)
        closing = common_prefix(after_answer, self._after(turn, messages[: turn + 1], options))
        start = len(whole) - len(after_request) + len(opening)
        stop = len(whole) - len(after_answer) + len(closing)
        if stop < start:
            fix = "Give a template that has {% generation %} and {% endgeneration %} around them"
            raise ValueError(f"the assistant's turns cannot be told apart in what the template writes. {fix}")
        return start, stop

    def _after(self, place: int, messages: list[Message], options: dict[str, Any], to_answer: bool = False) -> str:
        """What the template writes after the content of one message, which is what stays if that gets longer."""
        longer = {**messages[place], "content": messages[place]["content"] + _MARK}
        text = self.render(messages, options, to_answer)
        marked = self.render([*messages[:place], longer, *messages[place + 1 :]], options, to_answer)
        return common_prefix(text[::-1], marked[::-1])[::-1]

    def _source(self, options: dict[str, Any]) -> str:
        if isinstance(self.jinja, str):
            return self.jinja
        name = "tool_use" if options.get("tools") and "tool_use" in self.jinja else "default"
        return str(self.jinja[name])

    def _rendered(self, messages: list[Message], options: dict[str, Any], **how: Any) -> tuple[str, list[Span]]:
        variables = {**self.tokenizer.special_tokens_map, "strftime_now": _TODAY.strftime, **options, **how}
        try:
            rendered: Any = render_jinja_template([messages], chat_template=self._source(options), **variables)
        except (jinja2.TemplateError, TypeError, KeyError, IndexError) as error:
            raise ValueError(f"the chat template says: {error}") from None
        texts, spans = rendered
        return texts[0], spans[0] if spans else []
