"""The types of a curriculum's values. Each accepts the usual spellings, and normalises them to one."""

import errno
import math
import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from composer_ft.ledger.time import Span
from composer_ft.storage.registry import is_url
from composer_ft.utils.parsing import seconds_in, training_time

_LONGEST_FILE_NAME = 255


def _time_in(*units: str, or_word: str | None = None) -> BeforeValidator:
    """Make a validator that turns a time into Composer's spelling, in one of ``units``."""

    def parse(value: Any) -> str:
        text = str(value)
        if text.strip().lower() == or_word:
            return or_word
        if (seconds := seconds_in(text)) is not None:
            if "sec" not in units:
                raise ValueError(
                    f"{value!r} is a time on the wall clock, which would give another model at each run. "
                    f"Use one of {', '.join(units)}; time_limit ends an attempt after so long"
                )
            time: str | None = f"{math.ceil(seconds)}sec"
        else:
            time = training_time(text)
        match = re.fullmatch(r"([\d.]+)([a-z]+)", time or "")
        if match is None or match[2] not in units:
            raise ValueError(f"{value!r} is not a number with a unit. {_time_hint(text, units)}")
        if not match[1].isdigit() or not int(match[1]):
            raise ValueError(f"{value!r} must be a whole number above 0")
        return match[0]

    return BeforeValidator(parse)


def _time_hint(text: str, units: tuple[str, ...]) -> str:
    if "," in text and (time := training_time(text.replace(",", "")) or seconds_in(text.replace(",", ""))):
        return f"A comma is ambiguous. Did you mean {time}?"
    number = re.match(r"\s*(\d[\d_]*)", text)
    examples = (f"{number[1] if number else 2}{'min' if unit == 'sec' else unit}" for unit in units)
    return f"Did you mean {' or '.join(examples)}?"


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text!r:.60} holds a NUL character. Between double quotes, a backslash is written twice")
    return text


def _possible_path(text: str) -> str:
    """Refuse a path at which nothing could ever be made. Whether it may be written shows when that is tried."""
    if is_url(text):
        return text
    try:
        Path(text).expanduser().stat()
    except RuntimeError:
        raise ValueError(f"{text!r:.60} begins with the home folder of an unknown user") from None
    except OSError as error:
        # The system stops at the first part that is missing, and so may not have seen a long one.
        if any(len(os.fsencode(part)) > _LONGEST_FILE_NAME for part in Path(text).parts):
            raise ValueError(f"{text!r:.60} has a part of more than {_LONGEST_FILE_NAME} bytes") from None
        if error.errno in (errno.ENAMETOOLONG, errno.ENOTDIR, errno.ELOOP):
            raise ValueError(f"{text!r:.60} cannot be written: {error.strerror}") from None
    return text


def _name(value: Any) -> Any:
    """Normalise a name, since an accent can be typed as one character or as two."""
    value = _text(value)
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def one_or_many(value: Any) -> Any:
    """Accept nothing, or a single string, where a list is expected."""
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _weight(value: Any) -> float:
    try:
        weight = float(value.removesuffix("%") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        weight = math.nan
    if isinstance(value, bool) or not math.isfinite(weight):
        raise ValueError(f"a weight is a number such as 0.3 or 30, or [first, last] for a ramp, not {value!r}")
    if weight < 0:
        raise ValueError(f"a weight cannot be negative. Did you mean {-weight:g}?")
    return weight


def _ramp(value: Any) -> tuple[float, float]:
    first, last = value if isinstance(value, list) and len(value) == 2 else (value, value)
    return _weight(first), _weight(last)


def _count_or_time(value: Any) -> Any:
    if isinstance(value, int) or (isinstance(value, str) and value.strip().isdigit()):
        return int(value)
    return _time_in("ep", "ba", "sp", "tok").func(value)  # type: ignore[call-arg]


def _step(value: Any) -> Any:
    if isinstance(value, bool) or (isinstance(value, str) and not value.strip().isdigit()):
        return _time_in("ba").func(value).removesuffix("ba")  # type: ignore[call-arg]
    return value


def _seconds_or_time(value: Any) -> Any:
    is_a_number = isinstance(value, int | float) and not isinstance(value, bool)
    return _time_in("sec").func(f"{value}s" if is_a_number else value)  # type: ignore[call-arg]


def _microbatch(value: Any) -> Any:
    if value in (None, "auto"):
        return value
    if not str(value).isdigit() or not int(value):
        raise ValueError(f"must be a whole number above 0, or auto, not {value!r}")
    return int(value)


Text = Annotated[
    str, Field(min_length=1), BeforeValidator(_text, json_schema_input_type=str | int), AfterValidator(_without_nul)
]
Location = Annotated[Text, AfterValidator(_possible_path)]
"""A path to write to, relative to the working directory, or an object store's URL."""
Name = Annotated[str, Field(min_length=1), BeforeValidator(_name, json_schema_input_type=str | int)]
Names = Annotated[list[Name], BeforeValidator(one_or_many, json_schema_input_type=list[str] | str)]
Duration = Annotated[str, _time_in("ep", "ba", "sp", "tok")]
Interval = Annotated[str, _time_in("ep", "ba", "sp", "tok", "sec")]
SaveInterval = Annotated[str, _time_in("ep", "ba", "sp", "tok", "sec", or_word="auto")]
WallTime = Annotated[str, _time_in("sec")]
Timeout = Annotated[str, BeforeValidator(_seconds_or_time, json_schema_input_type=float | str)]
CountOrTime = Annotated[int | str, BeforeValidator(_count_or_time, json_schema_input_type=int | str)]
Ramp = Annotated[tuple[float, float], BeforeValidator(_ramp, json_schema_input_type=float | str | list[float | str])]
Step = Annotated[int, Field(ge=0), BeforeValidator(_step, json_schema_input_type=int | str)]
Positive = Annotated[int, Field(gt=0)]
Microbatch = Annotated[Any, BeforeValidator(_microbatch, json_schema_input_type=int | Literal["auto"] | None)]


def parse_span(time: str) -> Span:
    """Parse a time that has been validated, such as ``10ep``."""
    unit = time.lstrip("0123456789")
    return Span(int(time.removesuffix(unit)), unit)
