"""Find where a launch first differs from the uninterrupted run, and which lost state is to blame."""

import fnmatch
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from composer_ft.testing.drilling.snapshots import Moment, Snapshot
from composer_ft.testing.harness.digests import HASHED

EVENTS = "events"
"""In place of a component: the launch came to another moment than the uninterrupted run."""
# Causes come before their symptoms. Within a step, the weights are the last to change.
_WITHIN_A_STEP = ("RNG", "loss", "buffer", "optimizer", "weights", "learning rate")
_BETWEEN_STEPS = ("data", "weights", "optimizer", "buffer", "learning rate", "RNG")


@dataclass(frozen=True)
class Difference:
    """What differs at one moment. ``expected`` and ``found`` are the digests for the first of ``names``."""

    moment: Moment
    component: str
    """One of a snapshot's components, ``EVENTS``, or the owner of a lost attribute: ``callback``, ``module``, ..."""
    names: tuple[str, ...]
    expected: str | None
    found: str | None
    is_lost_attribute: bool = False
    effect: "Difference | None" = None
    """How a lost attribute has changed the training."""


def first_difference(
    reference: Sequence[Snapshot], snapshots: Sequence[Snapshot], ignored: Collection[str]
) -> Difference | None:
    """Compare one rank's snapshots with the reference's. ``ignored`` has patterns for attributes that do not count."""
    lost: dict[str, Difference] = {}
    used: dict[str, Difference] = {}
    for expected, found in _aligned(reference, snapshots):
        if expected is None or expected.moment != found.moment:
            due = None if expected is None else expected.moment.event
            return _blamed(Difference(found.moment, EVENTS, (), due, found.moment.event), used)
        effect = _in_components(expected, found)
        for name, loss in lost.items():
            is_read = any(name == read or name.startswith(f"{read}.") for read in found.read)
            if is_read or (loss.component == "buffer" and found.moment.event == "batch_end"):
                used[name] = loss
                if _has_mattered(loss, expected.attributes.get(name), found.attributes.get(name)):
                    return replace(loss, effect=effect)
        if effect is not None:
            # Reads of a module's attributes are not seen, so any of them may have been used.
            return _blamed(effect, used | {name: loss for name, loss in lost.items() if loss.component == "module"})
        if "weights" in found.components:
            used = {}
            lost = {}
        # Only a snapshot with the tensors says anything of buffers, so they are carried over the others.
        lost = {name: loss for name, loss in lost.items() if loss.component == "buffer"}
        lost |= _in_attributes(expected, found, ignored)
    return None


def unsteady_attributes(one: Sequence[Snapshot], other: Sequence[Snapshot]) -> set[str]:
    """Make patterns for the attributes in which two uninterrupted runs differ, such as timers."""
    pairs = zip(one, other, strict=False)
    names = {name for first, second in pairs for name in _differing(first.attributes, second.attributes)}
    return {name.partition(" ")[2].replace("[", "[[]") for name in names}


def _aligned(
    reference: Sequence[Snapshot], snapshots: Sequence[Snapshot]
) -> Iterator[tuple[Snapshot | None, Snapshot]]:
    """Pair each snapshot with the reference's. A launch may enter a fit anywhere, and must keep in step from there."""
    for fit, group in itertools.groupby(snapshots, lambda snapshot: snapshot.moment.fit):
        found = list(group)
        expected = [snapshot for snapshot in reference if snapshot.moment.fit == fit]
        while expected and expected[0].moment != found[0].moment:
            del expected[0]
        yield from zip(itertools.chain(expected, itertools.repeat(None)), found, strict=False)


def _in_components(expected: Snapshot, found: Snapshot) -> Difference | None:
    components = _WITHIN_A_STEP if found.moment.event == "batch_end" else _BETWEEN_STEPS
    for component in components:
        one = expected.components.get(component, {})
        other = found.components.get(component, {})
        if names := _differing(one, other):
            return Difference(found.moment, component, tuple(names), one.get(names[0]), other.get(names[0]))
    return None


def _in_attributes(expected: Snapshot, found: Snapshot, ignored: Collection[str]) -> dict[str, Difference]:
    lost = {}
    for name in _differing(expected.attributes, found.attributes):
        kind, _, title = name.partition(" ")
        if not any(fnmatch.fnmatchcase(title, pattern) or title.startswith(f"{pattern}.") for pattern in ignored):
            values = (expected.attributes.get(name), found.attributes.get(name))
            lost[name] = Difference(found.moment, kind, (title,), *values, is_lost_attribute=True)
    return lost


def _has_mattered(loss: Difference, expected: str | None, found: str | None) -> bool:
    """Whether a lost value that was read is a fault. A cache is filled again as it was; a best score moves on."""
    is_a_number = expected is not None and not expected.startswith(HASHED)
    return expected != found or (is_a_number and expected != loss.expected)


def _blamed(effect: Difference, suspects: dict[str, Difference]) -> Difference:
    """Name the lost attributes that may have caused ``effect``, if there are any."""
    if not suspects or effect.component == "data":
        return effect
    first = next(iter(suspects.values()))
    return replace(first, names=tuple(suspect.names[0] for suspect in suspects.values()), effect=effect)


def _differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]
