"""Find the class that a label means, whatever type its file or its reader has given it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from composer_ft.curriculum.components.tables.rows import ClassValue, folded
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import unknown

_TRUTHS = {"false": 0, "true": 1}
_SYNONYMS = {"false": "no", "true": "yes", "no": "false", "yes": "true"}


def class_of(label: Any, labels: Sequence[str]) -> int:
    """Find the number of a label, which is a class's name or else its number."""
    label = _plain(label)
    if isinstance(label, ClassValue):
        if goes_by_number(label, labels) and label.number in range(len(labels)):
            return label.number
        label = label.names[label.number]
    if (place := _by_name(label, labels)) is not None:
        return place
    if _meaning(label) in range(len(labels)) and _takes_numbers(labels):
        return int(_meaning(label))
    raise _unknown(label, labels)


def goes_by_number(label: ClassValue, labels: Sequence[str]) -> bool:
    """Whether the model lacks some of the file's names for its classes, and has the others in the same places."""
    return _matches_by_order(tuple(label.names), tuple(labels))


def how_it_is_matched(label: Any, labels: Sequence[str]) -> str | None:
    """Say which class each number becomes, if a label goes by its number and the user may expect another."""
    if isinstance(label, ClassValue):
        if not goes_by_number(label, labels):
            return None
        pairs = (f"{name} as {own}" for name, own in zip(label.names, labels, strict=False))
        return f"taken by their numbers, as the model's labels are not the file's: {first_few(pairs)}"
    if labels[0] == "LABEL_0" or _by_name(label, labels) is not None:
        return None
    return f"taken by their numbers: {first_few(f'{number} as {own}' for number, own in enumerate(labels))}"


def legacy_class_of(label: Any, labels: Sequence[str]) -> int:
    """As edition 1 finds it: by the exact name, or else by any number that the reader has made of it."""
    label = _plain(label)
    if str(label) in labels:
        return labels.index(str(label))
    if isinstance(label, int | float) and label in range(len(labels)):
        return int(label)
    raise _unknown(label, labels)


def _plain(label: Any) -> Any:
    return label.item() if isinstance(label, torch.Tensor | np.generic) else label


def _by_name(label: Any, labels: Sequence[str]) -> int | None:
    if str(label) in labels:
        return labels.index(str(label))
    meanings = _meanings(tuple(labels))
    word = folded(str(label))
    synonym = _SYNONYMS.get(word, word)
    readings = word, _meaning(word), synonym, _meaning(synonym)
    return next((meanings.index(reading) for reading in readings if meanings.count(reading) == 1), None)


@functools.lru_cache(maxsize=16)
def _matches_by_order(names: tuple[str, ...], labels: tuple[str, ...]) -> bool:
    places = [_by_name(name, labels) for name in names]
    return None in places and all(place in (None, number) for number, place in enumerate(places))


def _takes_numbers(labels: Sequence[str]) -> bool:
    """Whether no name can be mistaken for a number. Among classes that are named 1 to 5, a 0 is not the first."""
    meanings = _meanings(tuple(labels))
    numbers = {place: name for place, name in enumerate(meanings) if isinstance(name, float)}
    is_misplaced = any(name != place and name in range(len(labels)) for place, name in numbers.items())
    return len(numbers) < len(labels) and not is_misplaced


def _meaning(label: Any) -> Any:
    """What is equal for the spellings of one label, such as ``Pos `` and ``pos``, or ``1.0``, ``01`` and ``TRUE``."""
    text = folded(str(label))
    try:
        return float(_TRUTHS.get(text, text))
    except ValueError:
        return text


@functools.lru_cache(maxsize=16)
def _meanings(labels: tuple[str, ...]) -> list[Any]:
    """Beside a third class, true and false are names like any other, and not 1 and 0."""
    return [folded(name) if folded(name) in _TRUTHS and len(labels) > 2 else _meaning(name) for name in labels]


def _unknown(label: Any, labels: Sequence[str]) -> ValueError:
    return ValueError(f"{unknown('label', label, labels)} The model's labels or num_labels say which there are")
