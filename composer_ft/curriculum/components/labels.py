"""Find the class that a label means, whatever type its file or its reader has given it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from composer_ft.curriculum.components.readers import ClassValue, folded
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import unknown

_TRUTHS = {"false": 0, "true": 1}


def class_of(label: Any, labels: Sequence[str]) -> int:
    """Find the number of a label, which is a class's name or else its number."""
    label = _plain(label)
    if isinstance(label, ClassValue):
        label = label.names[label.number] if label.number >= 0 and not goes_by_number(label, labels) else label.number
    if str(label) in labels:
        return labels.index(str(label))
    meaning = _meaning(label)
    meanings = _meanings(tuple(labels))
    if meanings.count(meaning) == 1:
        return meanings.index(meaning)
    # Among classes that are named 1 to 5, a 0 is a mistake and not the first.
    if meaning in range(len(labels)) and not all(isinstance(name, float) for name in meanings):
        return int(meaning)
    raise _unknown(label, labels)


def goes_by_number(label: ClassValue, labels: Sequence[str]) -> bool:
    """Whether the model has none of the file's names for its classes, so that only their order can match them."""
    return set(_meanings(tuple(label.names))).isdisjoint(_meanings(tuple(labels)))


def matched_by_order(label: ClassValue, labels: Sequence[str]) -> str:
    pairs = (f"{name} as {own}" for name, own in zip(label.names, labels, strict=False))
    return f"taken by their numbers, as the model's labels are not the file's: {first_few(pairs)}"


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


def _meaning(label: Any) -> Any:
    """What is equal for the spellings of one label, such as ``Pos `` and ``pos``, or ``1.0``, ``01`` and ``TRUE``."""
    text = folded(str(label))
    try:
        return float(_TRUTHS.get(text, text))
    except ValueError:
        return text


@functools.lru_cache(maxsize=16)
def _meanings(labels: tuple[str, ...]) -> list[Any]:
    return list(map(_meaning, labels))


def _unknown(label: Any, labels: Sequence[str]) -> ValueError:
    return ValueError(f"{unknown('label', label, labels)} The model's labels or num_labels say which there are")
