"""Compare killed runs of a script with a run that nobody interrupted."""

import functools
import shutil
import signal
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from composer_ft.equality import first_difference
from composer_ft.testing.launch import Launch, Script, launch
from composer_ft.testing.probe import Kill


@dataclass(frozen=True)
class Outcome:
    """How a run ended, and the history that led there. Work that a kill has lost is not part of it."""

    steps: int
    samples: list[str]
    """A digest of each step's batch."""
    rates: list[list[float]]
    """Each step's learning rates."""
    events: list[str]
    weights: dict[str, Any]
    optimizer: dict[str, Any]
    returned: Any
    """What the script returned."""


_PARTS = tuple(field.name for field in fields(Outcome))


class KillTest:
    """Runs a script in forked processes, kills or signals them, and compares the result bit for bit.

    Example:
        >>> def script(folder, probe):
        ...     trainer = Trainer(model=build(), callbacks=[probe], save_folder=folder, autoresume=True, ...)
        ...     trainer.fit(...)
        >>> test = KillTest(script, tmp_path)
        >>> test.check(Kill("batch_end", 7), Kill("write", 2))
        >>> test.sweep()

    Args:
        script: Trains with ``folder`` as its ``save_folder`` and ``probe`` among its callbacks.
        scratch: Where to put the runs. Those that fail stay there.
        compare: The fields of ``Outcome`` that must match.
        timeout: The seconds that one launch may take.
        ranks: The number of processes in each launch, connected through gloo. Every rank is compared.
    """

    def __init__(
        self,
        script: Script,
        scratch: str | Path,
        compare: Collection[str] = _PARTS,
        timeout: float = 300,
        ranks: int = 1,
    ) -> None:
        if not compare or not set(compare) <= set(_PARTS):
            raise ValueError(f"compare takes one or more of {_PARTS}, not {compare!r}.")
        self._script, self._compare, self._timeout, self._ranks = script, compare, timeout, ranks
        self._scratch = Path(scratch).resolve()
        self._scratch.mkdir(parents=True, exist_ok=True)

    @property
    def reference(self) -> Outcome:
        """Rank 0's outcome without any kill."""
        return _outcome(self._reference[:1])

    def points(self) -> list[Kill]:
        """Every moment of the uninterrupted run, in order."""
        return [Kill(entry["moment"], entry["count"]) for entry in self._reference[0].journal if "moment" in entry]

    def check(self, *kills: Kill) -> Outcome:
        """Kill one launch after another at ``kills``, then let a last one finish.

        Raises:
            AssertionError: A restart failed, redid saved work, or ended unlike the reference; or a kill never came.
        """
        references, place = self._reference, Path(tempfile.mkdtemp(dir=self._scratch, prefix="killed-"))
        try:
            outcomes = [_outcome(of_rank) for of_rank in zip(*self._launch_in_turn(place, kills), strict=True)]
            for rank, outcome in enumerate(outcomes):
                reference, whose = _outcome([references[rank]]), f" of rank {rank}" if self._ranks > 1 else ""
                for part in (part for part in _PARTS if part in self._compare):
                    expected, found = getattr(reference, part), getattr(outcome, part)
                    if first_difference(expected, found) is not None:
                        raise AssertionError(f"The {part}{whose} differ from the reference's{_where(expected, found)}.")
        except AssertionError as error:
            raise AssertionError(f"After {', '.join(map(str, kills)) or 'no kill'}, in {place}: {error}") from None
        shutil.rmtree(place)
        return outcomes[0]

    def sweep(self, points: Iterable[Kill] | None = None) -> int:
        """Check one kill at each of ``points``, by default at every moment, and return their number."""
        kills = self.points() if points is None else list(points)
        failures = []
        for kill in kills:
            try:
                self.check(kill)
            except AssertionError as error:
                failures.append(str(error))
        if failures:
            raise AssertionError("\n".join([f"{len(failures)} of {len(kills)} points failed.", *failures[:5]]))
        return len(kills)

    @functools.cached_property
    def _reference(self) -> list[Launch]:
        (reference,) = self._launch_in_turn(Path(tempfile.mkdtemp(dir=self._scratch, prefix="reference-")), (), True)
        if not reference[0].values("saved"):
            raise AssertionError("The script saved no checkpoint. Its first argument must be the save_folder.")
        return reference

    def _launch_in_turn(self, place: Path, kills: Iterable[Kill], is_reference: bool = False) -> list[list[Launch]]:
        launches: list[list[Launch]] = []
        saved = 0
        for number, kill in enumerate([*kills, None], start=1):
            notes = place / f"launch-{number}"
            ranks = launch(self._script, place / "run", notes, kill, self._timeout, self._ranks, is_reference)
            if kill is not None and not any(each.values("signalled") for each in ranks):
                raise AssertionError(f"Launch {number} ended before it came to {kill}.")
            # A run that starts over also ends on the right weights, so look at where it began.
            steps = ranks[0].values("step")
            if (first := min(steps, default=saved)) < saved:
                raise AssertionError(f"Launch {number} began at step {first}, although {saved} steps were saved.")
            saved = max(ranks[0].values("saved"), default=saved)
            if kill is not None and kill.signal != signal.SIGKILL and steps:
                saved = max(steps) + 1
            launches.append(ranks)
        return launches


def _outcome(launches: Sequence[Launch]) -> Outcome:
    by_place = {entry["place"]: entry for each in launches for entry in each.journal if "place" in entry}
    history = [by_place[place] for place in range(launches[-1].values("length")[0])]
    steps = [entry for entry in history if "step" in entry]
    assert launches[-1].ending is not None
    return Outcome(
        steps=len(steps),
        samples=[step["samples"] for step in steps],
        rates=[step["rates"] for step in steps],
        events=[entry["event"] for entry in history],
        **launches[-1].ending,
    )


def _where(expected: Any, found: Any) -> str:
    if isinstance(expected, list) and isinstance(found, list):
        for index, (one, other) in enumerate(zip(expected, found, strict=False)):
            if first_difference(one, other) is not None:
                return f", first at index {index}: {other!r:.200} instead of {one!r:.200}"
    path = first_difference(expected, found)
    return f" at {path.strip()}" if path else f": {found!r:.200} instead of {expected!r:.200}"
