"""Tokenise a conversation as the model sees it in use, and find the tokens that the assistant writes."""

import datetime
import functools
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from composer_ft.curriculum.components import BadArgument, Context, paths
from composer_ft.curriculum.components.chat.messages import Message
from composer_ft.curriculum.components.tokens.documents import tokenise
from composer_ft.utils.parsing import common_prefix

_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_TODAY = datetime.datetime(2025, 1, 1)
_DATE_CODES = [*(f"%{code}" for code in "aAbBdFHIjmMpSTwyYzZ"), "%-d", "%-m", "%e"]
_FIXED_DATE = (
    "{% macro strftime_now(pattern) %}{{ pattern"
    + "".join(f" | replace('{code}', '{_TODAY.strftime(code)}')" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)
"""For templates that print the date. With the real one, a restart on another day would find other tokens.

It is a macro, as transformers gives a template no function of the caller's.
"""
_MARKS_ITS_TURNS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_WORD = re.compile(r"[A-Za-z0-9_]+")
_MARK = "EndOfContent7f3a"
_EXCHANGE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]

Span = tuple[int, int]


class Tokens(NamedTuple):
    """A conversation as the model gets it."""

    ids: list[int]
    answers: list[Span]
    """The tokens of each of the assistant's turns, with its end token."""
    is_whole: bool
    """Whether the template has written all that the messages say. Some leave out the reasoning."""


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

    def tokens(self, messages: list[Message], options: dict[str, Any]) -> Tokens:
        """Write a conversation in the template, and tokenise it."""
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
        answers = [(start, stop + self._end_follows(ids, start, stop)) for start, stop in found]
        return Tokens(ids, answers, all(said.strip() in text for said in _texts_in(messages, options.get("tools"))))

    @functools.cached_property
    def lacks_an_end(self) -> bool:
        """Whether the template writes nothing after an answer. The end of text then follows, or no answer would end."""
        return self.tokenizer.eos_token_id is not None and not self._closing.strip()

    def end_token(self) -> int | None:
        """The special token that ends an answer, if there is one."""
        (ids,) = tokenise(self.tokenizer, [self._closing])["input_ids"]
        return next((token for token in ids if token in self._special_tokens), None)

    @functools.cached_property
    def _closing(self) -> str:
        """What the template writes after the last answer."""
        closing = self._after(1, _EXCHANGE, {})
        if closing is None:
            raise ValueError("the chat template leaves out an answer that is plain text. Give the dataset another")
        return closing

    @functools.cached_property
    def _unasked_prompt(self) -> str:
        """The prompt for one more answer, which some templates write after the end token whether asked to or not."""
        end = self.end_token()
        if end is None:
            return ""
        rest: str = self._closing.partition(self.tokenizer.added_tokens_decoder[end].content)[2].lstrip()
        is_a_prompt = self.render(_EXCHANGE[:1], {}, to_answer=True).endswith(rest)
        return rest if is_a_prompt else ""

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
        if not turn:  # Nothing has asked for it, so it is no answer.
            return 0, 0
        prompt = self.render(messages[:turn], options, to_answer=True)
        through = whole if turn == len(messages) - 1 else self.render(messages[: turn + 1], options)
        through = through.removesuffix(self._unasked_prompt)
        if whole.startswith(prompt) and whole.startswith(through):
            return len(prompt), len(through)
        # Many templates write a turn in another way once more follows. So compare only from a message's end on.
        parting = functools.partial(self._parting, messages, options, whole)
        starts = (parting(place, turn, to_answer=True) for place in reversed(range(turn)))
        start = next((found for found in starts if found is not None), len(common_prefix(prompt, whole)))
        stop = parting(turn, turn + 1, to_answer=False)
        if stop is None or self._holds_a_result(turn, messages, options, len(whole) - stop):
            # Beside a call of a tool, the content may be left out or moved. What is kept of a turn is its end.
            kept = _overlap(through[len(common_prefix(prompt, through)) :], whole[start:])
            stop = start + kept if kept else None
        if stop is None or stop < start:
            fix = "Give a template that has {% generation %} and {% endgeneration %} around them"
            raise ValueError(f"the assistant's turns cannot be told apart in what the template writes. {fix}")
        return start, stop

    def _holds_a_result(self, turn: int, messages: list[Message], options: dict[str, Any], left: int) -> bool:
        """Whether a tool's result lies within the turn that called it, which ends ``left`` characters from the end."""
        if turn == len(messages) - 1 or not messages[turn].get("tool_calls"):
            return False
        after_result = self._after(turn + 1, messages, options)
        return after_result is not None and len(after_result) > left

    def _parting(
        self, messages: list[Message], options: dict[str, Any], whole: str, place: int, count: int, to_answer: bool
    ) -> int | None:
        """Where ``whole`` parts from the first ``count`` messages' text, compared from the content at ``place`` on."""
        in_whole = self._after(place, messages, options)
        in_first = self._after(place, messages[:count], options, to_answer)
        if in_whole is None or in_first is None:
            return None
        shared = len(common_prefix(in_whole, in_first))
        # That an answer begins with "<", as a prompt's "<think>" does, does not make that a part of the prompt.
        (tokens,) = tokenise(self.tokenizer, [in_first], return_offsets_mapping=True)["offset_mapping"]
        rest = in_whole[next((start for start, stop in tokens if start < shared < stop), shared) :]
        return len(whole) - len(rest) if whole.endswith(rest) else None

    def _after(
        self, place: int, messages: list[Message], options: dict[str, Any], to_answer: bool = False
    ) -> str | None:
        """What the template writes after the content of one message, or None if it leaves that out."""
        marked = {**messages[place], "content": messages[place]["content"] + _MARK}
        text = self.render([*messages[:place], marked, *messages[place + 1 :]], options, to_answer)
        _, mark, after = text.rpartition(_MARK)
        return after if mark else None

    def _source(self, options: dict[str, Any]) -> str:
        if isinstance(self.jinja, str):
            return self.jinja
        name = "tool_use" if options.get("tools") and "tool_use" in self.jinja else "default"
        return str(self.jinja[name])

    def _rendered(self, messages: list[Message], options: dict[str, Any], **how: Any) -> tuple[str, list[Span]]:
        variables = {**self.tokenizer.special_tokens_map, **options, **how}
        source = _FIXED_DATE + self._source(options)
        try:
            rendered: Any = render_jinja_template([messages], chat_template=source, **variables)
        except (jinja2.TemplateError, TypeError, KeyError, IndexError) as error:
            raise ValueError(f"the chat template says: {error}") from None
        texts, spans = rendered
        return texts[0], spans[0] if spans else []


def _texts_in(messages: list[Message], tools: Any) -> Iterator[str]:
    """What a template should write as it is. It may respace a block of reasoning, and put the rest into JSON."""
    in_json = [tools, *(message.get("tool_calls") for message in messages)]
    for message in messages:
        yield from (str(message.get(key) or "") for key in ("reasoning_content", "reasoning", "thinking"))
        if message["role"] in ("system", "user", "assistant"):
            yield from re.split("</?think>", message["content"])
        else:
            yield max(_WORD.findall(message["content"]), key=len, default="")
    for function in (
        entry.get("function") for entries in in_json for entry in entries or () if isinstance(entry, dict)
    ):
        if isinstance(function, dict):
            arguments = function.get("arguments")
            values = arguments.values() if isinstance(arguments, dict) else ()
            yield from _WORD.findall(
                " ".join([str(function.get("name", "")), *(v for v in values if isinstance(v, str))])
            )


def _overlap(first: str, second: str) -> int:
    """The length of the longest end of ``first`` that ``second`` begins with."""
    return next(len(first) - start for start in range(len(first) + 1) if second.startswith(first[start:]))
