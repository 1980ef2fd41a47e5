"""Compare a fit's configuration with the saved one, and format the differences."""

import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from composer_ft.utils.parsing import did_you_mean

Config = dict[str, dict[str, Any]]
"""JSON values by the key that ``allow_changes`` takes, then by the label that messages show."""

BITWISE = "bits"
"""The key of values that can make results differ bitwise, but leave what is trained alone. These only warn."""

RANK_INVARIANT = "rank_invariant"
"""A label under ``BITWISE``. It is true only for a fit whose bits do not depend on the number of ranks."""

FINGERPRINT = "fingerprint"
"""The suffix of the labels of data fingerprints."""

SUBSET = "train_subset_num_batches"
"""A label under ``data``. It says where an epoch ends, and not what is in it."""

DATASET_ARGUMENT = "dataset."
"""The prefix of labels under ``BITWISE``."""

STREAM = "stream"
"""The key of what tells two streams apart for a branch. It is too unsure for a restart, so ``compare`` passes it."""

ATTRIBUTE = " (attribute)"
"""The suffix of the labels of an optimizer's or a scheduler's attributes that are named after no argument."""

OF_ALL_RANKS = " of all ranks"
"""The suffix of a second label for a count. Under FSDP1, format 2 has one rank's part under the first."""

ALLOWABLE = (
    "algorithms",
    "batch_size",
    "data",
    "duration",
    "early_stop",
    "lr",
    "model",
    "name",
    "optimizer",
    "order",
    "scheduler",
    "seed",
    "total_duration",
    "trainable",
    "workers",
    "world_size",
)


@dataclass(frozen=True)
class Change:
    """One value that differs between the saved configuration and the present one."""

    key: str
    label: str
    saved: Any
    now: Any


def allowed_keys(allow_changes: str | Iterable[str] | None) -> frozenset[str]:
    """Check the ``allow_changes`` argument, and return its keys."""
    if isinstance(allow_changes, bool):
        raise TypeError(f"allow_changes takes a list of what may change, from: {', '.join(ALLOWABLE)}.")
    keys = frozenset([allow_changes] if isinstance(allow_changes, str) else allow_changes or ())
    if unknown := sorted(keys - set(ALLOWABLE)):
        hint = did_you_mean(unknown[0], ALLOWABLE)
        raise ValueError(f"allow_changes does not know {unknown[0]!r}.{hint} It takes: {', '.join(ALLOWABLE)}.")
    return keys


def same_fingerprint(saved: float, now: float) -> bool:
    """Whether two fingerprints are of the same data. Preprocessing rounds differently on another processor."""
    return math.isclose(saved, now, rel_tol=0, abs_tol=1e-5)


def compare(saved: Config, now: Config) -> list[Change]:
    """List the values that differ. A label on one side only is no change: it was unknown on the other."""
    changes = []
    if BITWISE in saved:  # A release without the option has not used it.
        saved = {**saved, BITWISE: {RANK_INVARIANT: False, **saved[BITWISE]}}
    if all(config.get(BITWISE, {}).get(RANK_INVARIANT) is True for config in (saved, now)):
        now = {key: values for key, values in now.items() if key != "world_size"}
    for key, values in now.items():
        if key == STREAM:
            continue
        for label, value in values.items():
            before = saved.get(key, {}).get(label, value)
            if label.endswith(FINGERPRINT) and isinstance(before, float) and isinstance(value, float):
                same = same_fingerprint(before, value)
            else:
                same = json.dumps(before) == json.dumps(value)
            if not same:
                changes.append(Change(key, label, before, value))
    # An argument can have two labels, "StepLR gamma" from older runs and "StepLR.gamma".
    unique: dict[tuple[str, str], Change] = {}
    for change in changes:
        label = change.label.removesuffix(OF_ALL_RANKS).replace(" ", ".")
        unique.setdefault((change.key, label), _by_its_cause(change, changes))
    return list(unique.values())


def _by_its_cause(change: Change, changes: Sequence[Change]) -> Change:
    """File a changed attribute under ``lr`` or ``world_size``, if it may be computed from one that changed too."""
    if not change.label.endswith(ATTRIBUTE):
        return change
    for other in changes:
        is_copy = (str(other.saved), str(other.now)) == (str(change.saved).strip("[]"), str(change.now).strip("[]"))
        is_lr = is_copy or re.search(r"(?<![a-z])lrs?(?![a-z])", change.label) is not None
        if other.key == "world_size" or (other.key == "lr" and is_lr):
            return replace(change, key=other.key)
    return change


def side_by_side(changes: Sequence[Change]) -> str:
    """Format changes as a table, with the saved and the present value of each."""
    label_width = max(len(change.label) for change in changes)
    saved_width = max(len(str(change.saved)) for change in changes)
    return "\n".join(
        f"  {change.label:{label_width}}   saved {change.saved!s:{saved_width}}   now {change.now}"
        for change in changes
    )


def option_for(keys: Collection[str]) -> str:
    return f"allow_changes={json.dumps(sorted(keys))}"
