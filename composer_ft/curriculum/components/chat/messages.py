"""Bring messages, tools and their calls into the form that chat templates take."""

import ast
import contextlib
import json
from typing import Any

from composer_ft.curriculum.components.tables.rows import folded
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import unknown

Message = dict[str, Any]
Turns = str | list[Message]
"""Messages, or a plain text that goes into no template."""
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", "function_call"), "assistant"),
    "observation": "tool",
}


def decoded(value: Any) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(value)
    raise ValueError(f"this should be a list, but is the text {value!r:.60}")


def to_turns(value: Any) -> Turns | None:
    if isinstance(value, str) and value.startswith("[{"):
        with contextlib.suppress(ValueError):  # It may be an answer in JSON, and no messages.
            return to_messages(decoded(value))
    if value is None or isinstance(value, str | int | float):
        return None if value is None else str(value)
    return to_messages([value] if isinstance(value, dict) else value)


def to_history(value: Any) -> list[Message]:
    """Earlier turns, as messages or as pairs of a request and its answer."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        roles = "user", "assistant"
        value = [{"role": role, "content": text} for pair in value for role, text in zip(roles, pair, strict=True)]
    return to_messages(value)


def to_messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError(f'messages are a list such as [{{"role": "user", "content": "Hi"}}], not {value!r:.60}')
    return list(map(_message, value))


def _message(given: Message) -> Message:
    # Parquet gives each message the keys of all, and a template may ask only whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if role is None or not (given.keys() & {"content", "value", "tool_calls", "function_call"}):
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
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if folded(str(role)) == "function_call":
        calls = content
        content = ""
    if calls := decoded(calls or None):
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    return {"role": _ROLES[folded(str(role))], "content": str(content), **message}


def to_function(value: Any) -> Any:
    """Give a bare function, or a call of one, the form that chat templates take."""
    is_bare = isinstance(value, dict) and "name" in value and "function" not in value
    return {"type": "function", "function": value} if is_bare else value


def _tool_call(given: Any) -> Any:
    call = to_function(given)
    # OpenAI writes the arguments as a text of JSON, which a template would put in quotes once more.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
