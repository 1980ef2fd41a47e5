"""Values as people type them. It needs no torch."""

import re

_SECONDS_IN = {
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
}
_PART = r"(\d[\d_]*(?:\.\d+)?)\s*([a-z]+)\s*"


def seconds_in(text: str) -> float | None:
    """The seconds in a wall time such as ``90s``, ``10 min`` or ``1h30m``, or None if it is no such time."""
    text = text.strip().lower()
    parts = re.findall(_PART, text) if re.fullmatch(f"(?:{_PART})+", text) else []
    if not parts or any(unit not in _SECONDS_IN for _, unit in parts):
        return None
    return sum(float(amount.replace("_", "")) * _SECONDS_IN[unit] for amount, unit in parts)
