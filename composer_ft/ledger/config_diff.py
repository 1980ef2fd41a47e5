"""Compare a fit's set-up with the saved one, and word the difference."""

import difflib
import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Setup = dict[str, dict[str, Any]]
"""JSON values by the key that ``allow_changes`` takes, then by the label that messages show."""

BITS = "bits"
"""The key of values that change the bits but not what is trained. These only warn."""

FINGERPRINT = "fingerprint"
"""How the labels of fingerprints end."""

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
    key: str
    label: str
    saved: Any
    now: Any


def allowed_keys(allow_changes: str | Iterable[str] | None) -> frozenset[str]:
    if isinstance(allow_changes, bool):
        raise TypeError(f"allow_changes takes a list of what may change, from: {', '.join(ALLOWABLE)}.")
    keys = frozenset([allow_changes] if isinstance(allow_changes, str) else allow_changes or ())
    for key in sorted(keys - set(ALLOWABLE)):
        hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(key, ALLOWABLE, n=1))
        raise ValueError(f"allow_changes does not know {key!r}.{hint} It takes: {', '.join(ALLOWABLE)}.")
    return keys


def same_fingerprint(saved: float, now: float) -> bool:
    # Preprocessing rounds differently on another processor, and that is still the same data.
    return math.isclose(saved, now, rel_tol=0, abs_tol=1e-5)


def compare(saved: Setup, now: Setup) -> list[Change]:
    """List the values that differ. A label on one side only is no change: it was unknown on the other."""
    changes = []
    for key, values in now.items():
        for label, value in values.items():
            before = saved.get(key, {}).get(label, value)
            if label.endswith(FINGERPRINT) and isinstance(before, float) and isinstance(value, float):
                same = same_fingerprint(before, value)
            else:
                same = json.dumps(before) == json.dumps(value)
            if not same:
                changes.append(Change(key, label, before, value))
    return changes


def side_by_side(changes: Sequence[Change]) -> str:
    label_width = max(len(change.label) for change in changes)
    saved_width = max(len(str(change.saved)) for change in changes)
    return "\n".join(
        f"  {change.label:{label_width}}   saved {change.saved!s:{saved_width}}   now {change.now}"
        for change in changes
    )


def option_for(keys: Collection[str]) -> str:
    return f"allow_changes={json.dumps(sorted(keys))}"
