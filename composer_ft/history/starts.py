"""Read the records of a run's starts, and work out which of their steps were kept."""

import contextlib
import datetime
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from composer_ft.checkpoint.attempts import ATTEMPTS, read_json
from composer_ft.checkpoint.files import Files

Result = TypeVar("Result")

LOSING = ("running", "killed", "failed")
"""How a start can have ended with steps that are not saved. A killed one may still say that it is running."""
_ONLOOKERS = ("read", "refused")


@dataclass(frozen=True)
class Start:
    name: str
    host: str
    status: str
    reason: str | None
    fit: str | None
    began: float
    """In seconds since the epoch. The process's own start, where that is known."""
    updated: float
    first_step: int | None
    """On the run's clock. None if no fit has trained."""
    steps: int
    kept: int
    """How many of its steps are part of the model."""
    saves: int
    step_seconds: float
    startup_seconds: float
    eval_seconds: float
    save_seconds: float
    longest_save: float
    save_cost: float | None
    replaces_run: bool

    @property
    def held(self) -> float:
        return max(self.updated - self.began, 0)

    @property
    def kept_seconds(self) -> float:
        return self.step_seconds * self.kept / self.steps if self.steps else 0.0

    @classmethod
    def of(cls, name: str, record: dict[str, Any]) -> "Start":
        def number(key: str) -> float:
            value = float(record.get(key) or 0)
            return value if math.isfinite(value) else 0

        def moment(key: str) -> float:
            return datetime.datetime.fromisoformat(record.get(key) or record["started"]).timestamp()

        began, updated, first = moment("began"), moment("updated"), record.get("first_step", record["first_batch"])
        steps, saves, saving = int(record["steps"]), int(record["saves"]), number("save_seconds")
        # The first release did not time its steps.
        stepping = (
            number("step_seconds") if "step_seconds" in record else max(updated - began - saving, 0) * bool(steps)
        )
        return cls(
            name=name,
            host=str(record["host"]),
            status="refused" if record.get("refused") else str(record["status"]),
            reason=record["reason"] and str(record["reason"]),
            fit=record["fit"] and str(record["fit"]),
            began=began,
            updated=updated,
            first_step=None if first is None else int(first),
            steps=steps,
            kept=steps,
            saves=saves,
            step_seconds=stepping,
            startup_seconds=number("startup_seconds"),
            eval_seconds=number("eval_seconds"),
            save_seconds=saving,
            longest_save=number("longest_save") or saving / max(saves, 1),
            save_cost=number("save_cost") or None,
            replaces_run=bool(record.get("replaces_run")),
        )


def read_starts(
    files: Files, but: str | None = None, unreadable: Callable[[str], None] = lambda name: None
) -> list[Start]:
    """Oldest first, without those that only read the run, found it taken, or were of a run that it has replaced."""

    def read(name: str) -> Start | None:
        with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError):
            return Start.of(name, read_json(files, f"{ATTEMPTS}/{name}.json") or {})
        unreadable(f"{ATTEMPTS}/{name}.json")
        return None

    names = [name.removesuffix(".json") for name in files.names(ATTEMPTS) if name.endswith(".json")]
    starts = [
        each for each in read_each(files, read, names) if each and each.status not in _ONLOOKERS and each.name != but
    ]
    return starts[max((place for place, each in enumerate(starts) if each.replaces_run), default=0) :]


def read_trace(files: Files, start: Start) -> dict[str, Any]:
    return read_json(files, f"{ATTEMPTS}/{start.name}.trace") or {}


def read_each(files: Files, read: Callable[[Any], Result], names: Iterable[Any]) -> list[Result]:
    """At once, in an object store, where each takes a round trip."""
    if files.root is not None:
        return list(map(read, names))
    with ThreadPoolExecutor(32) as threads:
        return list(threads.map(read, names))


def with_kept_steps(starts: Sequence[Start], goes_on_from: int) -> list[Start]:
    """A start's steps are kept up to where any later one began, or to the step that the run ``goes_on_from``."""
    settled: list[Start] = []
    for start in reversed(starts):
        if start.first_step is not None:
            kept = max(goes_on_from - start.first_step, 0)
            goes_on_from = min(goes_on_from, start.first_step)
            if kept > start.steps and start.status in LOSING:  # Its record was behind when it was killed.
                seconds = start.step_seconds * kept / start.steps if start.steps else 0
                start = replace(
                    start, steps=kept, step_seconds=seconds, updated=start.updated + seconds - start.step_seconds
                )
            start = replace(start, kept=min(kept, start.steps))
        settled.append(start)
    return settled[::-1]


def that_held_the_run(starts: Sequence[Start]) -> list[Start]:
    """Not those that found it finished, which are no cost of it."""
    return [each for each in starts if each.first_step is not None or each.status != "finished"]


def points(trace: dict[str, Any], key: str, width: int) -> list[list[Any]]:
    """The rows of a trace that are what they should be."""
    rows = trace.get(key)
    return [
        row
        for row in (rows if isinstance(rows, list) else ())
        if isinstance(row, list) and len(row) == width and isinstance(row[0], int)
        if all(each is None or (isinstance(each, int | float) and math.isfinite(each)) for each in row)
    ]
