"""Find the first place at which a launch parts from the straight run. It needs no torch."""

import fnmatch
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from composer_ft.drill.journal import Look, Moment

COURSE = "course"
"""In place of a part: the launch came to another moment."""
# Causes come before their symptoms. Within a step, the weights are the last to change.
_WITHIN_A_STEP = ("RNG", "loss", "buffer", "optimizer", "weights", "rate")
_BETWEEN_STEPS = ("data", "weights", "optimizer", "buffer", "rate", "RNG")


@dataclass(frozen=True)
class Difference:
    moment: Moment
    part: str
    """One of a look's parts, ``COURSE``, or the kind of what was forgotten: ``callback``, ``module``, ..."""
    names: tuple[str, ...]
    expected: str | None
    found: str | None
    is_forgotten: bool = False
    effect: "Difference | None" = None


def first_difference(straight: Sequence[Look], looks: Sequence[Look], ignored: Collection[str]) -> Difference | None:
    """``ignored`` has patterns for the memory that does not count."""
    stale: dict[str, Difference] = {}
    used: dict[str, Difference] = {}
    for expected, found in _aligned(straight, looks):
        if expected is None or expected.moment != found.moment:
            due = None if expected is None else expected.moment.event
            course = Difference(found.moment, COURSE, (), due, found.moment.event)
            return _blamed(course, used)
        effect = _in_parts(expected, found)
        for name, before in stale.items():
            is_read = any(name == each or name.startswith(f"{each}.") for each in found.read)
            if is_read or (before.part == "buffer" and found.moment.event == "batch_end"):
                used[name] = before
                if _has_mattered(before, expected.memory.get(name), found.memory.get(name)):
                    return replace(before, effect=effect)
        if effect is not None:
            # Reads of a module's attributes are not seen, so any of them may have been used.
            return _blamed(effect, used | {name: each for name, each in stale.items() if each.part == "module"})
        if "weights" in found.parts:
            used = {}
        # Only a look at the tensors says anything of buffers.
        stale = {name: each for name, each in stale.items() if each.part == "buffer" and "weights" not in found.parts}
        stale |= _in_memory(expected, found, ignored)
    return None


def unsteady(one: Sequence[Look], other: Sequence[Look]) -> set[str]:
    """Patterns for the memory in which two straight runs differ, such as timers."""
    names = {name for pair in zip(one, other, strict=False) for name in _differing(pair[0].memory, pair[1].memory)}
    return {name.partition(" ")[2].replace("[", "[[]") for name in names}


def _aligned(straight: Sequence[Look], looks: Sequence[Look]) -> Iterator[tuple[Look | None, Look]]:
    """A launch may enter a fit anywhere, and has to keep in step from there."""
    for fit, group in itertools.groupby(looks, lambda look: look.moment.fit):
        found, expected = list(group), [look for look in straight if look.moment.fit == fit]
        start = next((index for index, look in enumerate(expected) if look.moment == found[0].moment), len(expected))
        yield from zip(itertools.chain(expected[start:], itertools.repeat(None)), found, strict=False)


def _in_parts(expected: Look, found: Look) -> Difference | None:
    for part in _WITHIN_A_STEP if found.moment.event == "batch_end" else _BETWEEN_STEPS:
        one, other = expected.parts.get(part, {}), found.parts.get(part, {})
        if names := _differing(one, other):
            return Difference(found.moment, part, tuple(names), one.get(names[0]), other.get(names[0]))
    return None


def _in_memory(expected: Look, found: Look, ignored: Collection[str]) -> dict[str, Difference]:
    stale = {}
    for name in _differing(expected.memory, found.memory):
        kind, _, title = name.partition(" ")
        if not any(fnmatch.fnmatchcase(title, each) or title.startswith(f"{each}.") for each in ignored):
            stale[name] = Difference(
                found.moment, kind, (title,), expected.memory.get(name), found.memory.get(name), True
            )
    return stale


def _has_mattered(before: Difference, expected: str | None, found: str | None) -> bool:
    """For a lost value that was read. A cache is filled again as it was; a best score so far moves on."""
    is_a_number = expected is not None and not expected.startswith("#")
    return expected != found or (is_a_number and expected != before.expected)


def _blamed(effect: Difference, suspects: dict[str, Difference]) -> Difference:
    if not suspects or effect.part == "data":
        return effect
    first = next(iter(suspects.values()))
    return replace(first, names=tuple(each.names[0] for each in suspects.values()), effect=effect)


def _differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]
