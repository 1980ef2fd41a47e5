"""Find the conversation in a row, in the layouts of TRL, OpenAI, ShareGPT and Alpaca."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from composer_ft.curriculum.components import BadArgument
from composer_ft.curriculum.components.readers import Row, folded
from composer_ft.curriculum.components.tables import Table
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import common_prefix, unknown

Message = dict[str, Any]
Turns = str | list[Message]
"""Messages, or a plain text that goes into no template."""

_OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction", "question"),
    "completion": ("output", "response", "answer"),
    **dict.fromkeys(("chosen", "rejected", "input", "history", "system", "tools", "chat_template_kwargs"), ()),
}
"""The fields of a row, each with the other columns that may hold it."""
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", "function_call"), "assistant"),
    "observation": "tool",
}


class Conversation(NamedTuple):
    """What comes first and is not trained on, and what follows."""

    prompt: Turns
    completion: Turns
    options: dict[str, Any]
    """For the template, such as ``tools``."""


class Comparison(NamedTuple):
    """A prompt with a better and a worse completion."""

    prompt: Turns
    chosen: Turns
    rejected: Turns
    options: dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """Reads rows. ``columns`` names the columns of fields that have unusual names."""

    columns: Mapping[str, str]
    as_messages: bool

    def check(self, table: Table, *alternatives: tuple[str, ...]) -> None:
        """Raise an error unless the table has all the fields of one of the ``alternatives``."""
        for field, column in self.columns.items():
            if field not in _OTHER_NAMES:
                raise BadArgument("columns", unknown("field", field, _OTHER_NAMES))
            table.require("columns", column)
        if not any(all(any(map(table.has, self._names(field))) for field in fields) for fields in alternatives):
            wanted = ", or ".join(" and ".join(fields) for fields in alternatives)
            example = f"columns: {{{alternatives[-1][-1]}: your_column}}"
            cause = f"its rows need {wanted}, but have {first_few(map(repr, table.columns), 12)}."
            raise table.error("data_files", f"{cause} Name other columns as in {example}.")

    def conversation(self, row: Row) -> Conversation | None:
        prefers_prompt = "completion" in self.columns
        if not prefers_prompt and (messages := self._field(row, "messages")):
            return Conversation([], self._with_system(row, _messages(_decoded(messages))), self._options(row))
        prompt = self._prompt(row)
        completion = self._turns(row, "completion")
        if prompt is None or not completion:
            return None
        prompt, completion = self._of_one_kind(row, prompt, completion)
        return Conversation(prompt, completion, self._options(row))

    def comparison(self, row: Row) -> Comparison | None:
        chosen = self._turns(row, "chosen")
        rejected = self._turns(row, "rejected")
        if not chosen or not rejected:
            return None
        prompt = self._prompt(row) or self._turns(row, "messages")
        is_whole = isinstance(chosen, list) and chosen[0]["role"] != "assistant"
        if type(chosen) is type(rejected) and (is_whole or not prompt):
            prompt, chosen, rejected = _with_the_prompt_apart(chosen, rejected)
        if not prompt:
            return None
        prompt, chosen, rejected = self._of_one_kind(row, prompt, chosen, rejected)
        return Comparison(prompt, chosen, rejected, self._options(row))

    def _names(self, field: str) -> tuple[str, ...]:
        return (self.columns[field],) if field in self.columns else (field, *_OTHER_NAMES[field])

    def _field(self, row: Row, field: str) -> Any:
        return next((value for value in map(row.get, self._names(field)) if value not in (None, "")), None)

    def _turns(self, row: Row, field: str) -> Turns | None:
        value = self._field(row, field)
        if value is None or isinstance(value, str | int | float):
            return None if value is None else str(value)
        return _messages([value] if isinstance(value, dict) else value)

    def _prompt(self, row: Row) -> Turns | None:
        prompt = self._turns(row, "prompt")
        if isinstance(prompt, list) or not self._is_alpaca(row):
            return prompt
        request = "\n\n".join(str(text) for text in (prompt, self._field(row, "input")) if text)
        earlier = (
            zip(("user", "assistant"), pair, strict=True) for pair in _decoded(self._field(row, "history")) or []
        )
        messages = [{"role": role, "content": text} for pair in earlier for role, text in pair]
        return [*messages, {"role": "user", "content": request}] if request else None

    def _is_alpaca(self, row: Row) -> bool:
        """Whether a row's texts are a request and its answer. A plain ``prompt`` is the exact text before the rest."""
        if "input" in self.columns:
            return True
        return "prompt" not in self.columns and row.get("prompt") is None

    def _of_one_kind(self, row: Row, prompt: Turns, *completions: Turns) -> list[Turns]:
        parts = [prompt, *completions]
        if all(isinstance(part, str) for part in parts) and not self.as_messages and not self._field(row, "system"):
            return parts
        roles = ["user", *["assistant"] * len(completions)]
        first, *rest = (
            [{"role": role, "content": part}] if isinstance(part, str) else part
            for role, part in zip(roles, parts, strict=True)
        )
        return [self._with_system(row, first), *rest]

    def _with_system(self, row: Row, messages: list[Message]) -> list[Message]:
        system = self._field(row, "system")
        has_one = bool(messages) and messages[0]["role"] == "system"
        return messages if has_one or not system else [{"role": "system", "content": str(system)}, *messages]

    def _options(self, row: Row) -> dict[str, Any]:
        options = _decoded(self._field(row, "chat_template_kwargs")) or {}
        if not isinstance(options, dict):
            raise ValueError(f"chat_template_kwargs must have names with values, not {options!r:.60}")
        return {"tools": _decoded(self._field(row, "tools")) or None, **options}


def _with_the_prompt_apart(chosen: Any, rejected: Any) -> tuple[Turns, Turns, Turns]:
    """Take what both begin with as the prompt."""
    if isinstance(chosen, str):
        length = len(common_prefix(chosen, rejected).rstrip(" "))  # A space belongs to the token after it.
    else:
        pairs = enumerate(zip(chosen, rejected, strict=False))
        length = next((place for place, (one, other) in pairs if one != other), min(len(chosen), len(rejected)) - 1)
    return chosen[:length], chosen[length:], rejected[length:]


def _decoded(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError(f"this should be a list, but is the text {value!r:.60}") from None


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError(f'messages are a list such as [{{"role": "user", "content": "Hi"}}], not {value!r:.60}')
    return list(map(_message, value))


def _message(given: Message) -> Message:
    # Parquet gives each message the keys of all, and a template may ask only whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if role is None or not (given.keys() & {"content", "value", "tool_calls"}):
        raise ValueError(
            f"a message needs role and content, or from and value, but has {first_few(given) or 'nothing'}"
        )
    content = message.pop("content", message.pop("value", ""))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"only text can be trained on, but a message holds {content!r:.60}")
        content = "".join(part["text"] for part in content)
    if isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if folded(str(role)) not in _ROLES:
        raise ValueError(unknown("role", role, _ROLES))
    return {"role": _ROLES[folded(str(role))], "content": str(content), **message}
