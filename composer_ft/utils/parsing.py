"""Values as people type them. It needs no torch."""

import difflib
import os
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from composer_ft.utils.logging import first_few

_SECONDS_IN = {
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
}
_PART = r"(\d[\d_]*(?:\.\d+)?)\s*([a-z]+)\s*"
_UNIT_OF_WORD = {
    **dict.fromkeys(("ep", "epoch", "epochs"), "ep"),
    **dict.fromkeys(("ba", "batch", "batches", "step", "steps"), "ba"),
    **dict.fromkeys(("sp", "sample", "samples"), "sp"),
    **dict.fromkeys(("tok", "token", "tokens"), "tok"),
    "dur": "dur",
}
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_TRAINING_TIME = re.compile(
    rf"((?:\d[\d_]{{0,30}}(?:\.\d*)?|\.\d+)(?:e[+-]?\d\d?)?)\s*([kmbt])??\s*({'|'.join(_UNIT_OF_WORD)})"
)


def seconds_in(text: str) -> float | None:
    """The seconds in a wall time such as ``90s``, ``10 min`` or ``1h30m``, or None if it is no such time."""
    text = text.strip().lower()
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    if not parts or any(unit not in _SECONDS_IN for _, unit in parts):
        return None
    return sum(float(amount.replace("_", "")) * _SECONDS_IN[unit] for amount, unit in parts)


def training_time(text: str) -> str | None:
    """Composer's spelling of a time such as ``10 epochs``, ``1e6tok`` or ``2B tok``, or None if it is no such time."""
    match = _TRAINING_TIME.fullmatch(text.strip().lower())
    if match is None:
        return None
    amount = Decimal(match[1].replace("_", "")) * _FACTORS[match[2] or ""]
    unit = _UNIT_OF_WORD[match[3]]
    return f"{amount.normalize():f}{unit}"


def common_prefix(one: Any, other: Any) -> Any:
    """What two texts, or two lists of numbers, both begin with."""
    return os.path.commonprefix([one, other])  # noqa: RUF071


def closest(name: object, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that ``name`` is most likely a slip for, or None if none is as similar as ``cutoff``."""
    known = list(choices)
    matches = [choice for choice in known if choice.strip().lower() == str(name).strip().lower()]
    matches = matches or difflib.get_close_matches(str(name), known, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """A sentence to append to an error, with a space before it. It is empty if no choice is close to ``name``."""
    match = closest(name, choices)
    return "" if match is None else f" Did you mean {match!r}?"


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """The error message for a ``name`` that is none of ``choices``."""
    known = sorted(choices)
    listed = f" Choose from: {first_few(known, 40)}." if known else " There are none."
    return f"unknown {what} {name!r}.{did_you_mean(name, known) or listed}"
