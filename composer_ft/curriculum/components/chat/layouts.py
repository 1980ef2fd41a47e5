"""Find the conversation in a row, in the layouts of TRL, OpenAI, ShareGPT and Alpaca."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from composer_ft.curriculum.components import BadArgument
from composer_ft.curriculum.components.chat.messages import (
    Message,
    Turns,
    decoded,
    to_function,
    to_history,
    to_messages,
    to_turns,
)
from composer_ft.curriculum.components.tables.rows import Row, folded
from composer_ft.curriculum.components.tables.table import Table
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import common_prefix, unknown

_OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction", "question"),
    "completion": ("output", "response", "answer"),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
    "input": ("context",),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "history": (),
    "chat_template_kwargs": (),
}
"""The fields of a row, each with the other columns that may hold it."""
_ROWS_TO_LOOK_AT = 200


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
        lacking = [[field for field in fields if not self._is_in(table, field)] for fields in alternatives]
        if all(lacking):
            wanted = ", or ".join(" and ".join(fields) for fields in alternatives)
            example = ", ".join(f"{field}: your_column" for field in lacking[-1])
            cause = f"its rows need {wanted}, but have {first_few(map(repr, table.columns), 12)}."
            raise table.error("data_files", f"{cause} Name other columns as in columns: {{{example}}}.")
        read = self.comparison if "chosen" in alternatives[0] else self.conversation
        if unused := _unused_columns(table, read):
            fix = " If one belongs to the request, name it as in columns: {input: your_column}."
            fix = "" if self._is_in(table, "messages") else fix
            table.notes.append(f"Columns that are not used: {first_few(map(repr, unused), 12)}.{fix}")

    def conversation(self, row: Row) -> Conversation | None:
        messages = None if "completion" in self.columns else self._messages_in(row)
        is_answered = messages and (messages[-1]["role"] == "assistant" or not self._field(row, "completion"))
        completion = messages if is_answered else self._turns_in(row, "completion")
        if not completion or _lacks_an_answer(completion):
            return None
        prompt = None if is_answered else self._prompt(row)
        if isinstance(completion, list) and (is_answered or _repeats(prompt, completion)):
            return Conversation([], self._with_system(row, completion), self._options(row))
        if not prompt:
            return None
        prompt, completion = self._of_one_kind(row, prompt, completion)
        return Conversation(prompt, completion, self._options(row))

    def comparison(self, row: Row) -> Comparison | None:
        if isinstance(request := row.get("input"), dict):  # OpenAI keeps the messages and the tools there.
            row = row._replace(values=request | row.values)
        chosen = self._turns_in(row, "chosen")
        rejected = self._turns_in(row, "rejected")
        if not chosen or not rejected:
            return None
        prompt = self._prompt(row)
        is_one_text = isinstance(chosen, str) and isinstance(rejected, str) and not self._has(row, "prompt")
        if (_repeats(prompt, chosen) and _repeats(prompt, rejected)) or (is_one_text and not prompt):
            if is_one_text and self.as_messages:
                raise ValueError("as_messages needs a prompt. Name its column, as in columns: {prompt: your_column}")
            prompt, chosen, rejected = _split_off_the_prompt(chosen, rejected)
        if not prompt:
            return None
        prompt, chosen, rejected = self._of_one_kind(row, prompt, chosen, rejected)
        return Comparison(prompt, chosen, rejected, self._options(row))

    def _names(self, field: str) -> tuple[str, ...]:
        return (self.columns[field],) if field in self.columns else (field, *_OTHER_NAMES[field])

    def _is_in(self, table: Table, field: str) -> bool:
        stand_ins = ("input", *self._names("messages")) if field == "prompt" else ()
        return any(map(table.has, (*self._names(field), *stand_ins)))

    def _has(self, row: Row, field: str) -> bool:
        """Whether a row has a column for a field, even an empty one."""
        return not set(map(folded, self._names(field))).isdisjoint(map(folded, row.values))

    def _field(self, row: Row, field: str) -> Any:
        value = next((value for value in map(row.get, self._names(field)) if value is not None), None)
        return None if value == "" or value != value else value

    def _messages_in(self, row: Row) -> list[Message]:
        return to_messages(decoded(self._field(row, "messages")) or [])

    def _turns_in(self, row: Row, field: str) -> Turns | None:
        return to_turns(self._field(row, field))

    def _prompt(self, row: Row) -> Turns | None:
        is_alpaca = self._is_alpaca(row)
        instruction = row.get("instruction") if is_alpaca and "prompt" not in self.columns else None
        prompt = to_turns(instruction or self._field(row, "prompt"))
        if isinstance(prompt, list):
            return prompt
        if (
            "prompt" not in self.columns
            and (messages := self._messages_in(row))
            and messages[-1]["role"] != "assistant"
        ):
            return messages
        earlier = to_history(decoded(self._field(row, "history")) or [])
        if not is_alpaca and not earlier:
            return prompt
        texts = [prompt, *(_texts(self._field(row, "input")) if is_alpaca else [])]
        request = "\n\n".join(filter(None, texts))
        return [*earlier, {"role": "user", "content": request}] if request else None

    def _is_alpaca(self, row: Row) -> bool:
        """Whether a row's texts are a request and its answer. A plain ``prompt`` is the exact text before the rest."""
        if "input" in self.columns or "prompt" in self.columns:
            return "input" in self.columns
        # Beside Alpaca's own columns, a prompt is what they were once formatted to, often with the answer in it.
        has_only_output = row.get("output") is not None and row.get("completion") is None
        return row.get("prompt") is None or (has_only_output and row.get("instruction") is not None)

    def _of_one_kind(self, row: Row, prompt: Turns, *completions: Turns) -> list[Turns]:
        parts = [prompt, *completions]
        if all(isinstance(part, str) for part in parts) and not self.as_messages and not self._has(row, "system"):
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
        options = decoded(self._field(row, "chat_template_kwargs")) or {}
        if not isinstance(options, dict):
            raise ValueError(f"chat_template_kwargs must have names with values, not {options!r:.60}")
        tools = decoded(self._field(row, "tools")) or []
        if not isinstance(tools, list):
            raise ValueError(f"tools must be a list, not {tools!r:.60}")
        return {"tools": list(map(to_function, tools)) or None, **options}


def _unused_columns(table: Table, read: Callable[[Row], Any]) -> list[str]:
    """The columns that have values in the first rows, but without which those rows read the same."""
    is_used: dict[str, bool] = {}
    for row in table.first_rows[:_ROWS_TO_LOOK_AT]:
        if (whole := _tried(read, row)) is None:
            continue
        for column, value in row.values.items():
            if value not in (None, "", []) and not is_used.get(column):
                rest = {name: other for name, other in row.values.items() if name != column}
                is_used[column] = _tried(read, row._replace(values=rest)) != whole
    return [column for column, used in is_used.items() if not used]


def _tried(read: Callable[[Row], Any], row: Row) -> Any:
    with contextlib.suppress(ValueError):  # Tokenising raises it again, with the row's place.
        return read(row)
    return None


def _repeats(prompt: Turns | None, completion: Turns) -> bool:
    """Whether a completion is a whole conversation, with the request in it."""
    if isinstance(completion, str) or completion[0]["role"] == "assistant":
        return False
    return not prompt or isinstance(prompt, str) or prompt[-1] in completion


def _lacks_an_answer(turns: Turns) -> bool:
    """Whether the assistant says nothing in one of its turns, which would teach it to stay silent."""
    return not isinstance(turns, str) and {"role": "assistant", "content": ""} in turns


def _split_off_the_prompt(chosen: Any, rejected: Any) -> tuple[Turns, Turns, Turns]:
    """Take what both begin with as the prompt."""
    if isinstance(chosen, str):
        length = len(common_prefix(chosen, rejected).rstrip(" "))  # A space belongs to the token after it.
    else:
        pairs = enumerate(zip(chosen, rejected, strict=False))
        length = next((place for place, (one, other) in pairs if one != other), min(len(chosen), len(rejected)) - 1)
    return chosen[:length], chosen[length:], rejected[length:]


def _texts(value: Any) -> list[str]:
    """A text, or several passages. Anything else is not used."""
    values = value if isinstance(value, list) else [value]
    return [str(text) for text in values if isinstance(text, str | int | float)]
