"""The record that each attempt leaves in ``attempts/<name>.json``, and which of its steps were kept."""

import contextlib
import datetime
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from composer_ft.ledger.config_diff import Config
from composer_ft.storage.backend import Backend

ATTEMPTS = "attempts"
HEARTBEAT_SECONDS = 10
"""The longest that an attempt trains without rewriting its record."""
MAY_LOSE_STEPS = ("running", "killed", "failed", "stalled")
"""The statuses of attempts that can have ended with unsaved steps. A killed one may still say that it is running."""
ACTIVITIES = ("startup_seconds", "step_seconds", "eval_seconds", "save_seconds")
"""The fields among which an attempt's time is divided."""
_TIMES = ("began", "started", "updated")


@dataclass(frozen=True)
class AttemptRecord:
    """What one attempt has done. The field names are the keys in its file. Times are Unix times, and ISO text there."""

    name: str
    """The name of its file, which sorts by age."""
    host: str
    """Rank 0's machine, on which ``pid`` runs ``script``."""
    began: float
    """When the job took the machine: the start of the process, where that is known."""
    started: float
    """When the trainer was built."""
    updated: float
    """When this record was written."""
    pid: int | None = None
    world_size: int | None = None
    script: str | None = None
    job: dict[str, str] = field(default_factory=dict)
    """SLURM's or SkyPilot's ids, by environment variable."""
    status: str = "running"
    """``running``, ``finished``, ``stopped``, ``failed``, ``stalled``, ``killed``, or ``read`` after a mere load."""
    reason: str | None = None
    """What asked for the stop, or the first line of the error."""
    restartable: bool = False
    """Whether its failure was the storage's, and may be over by the next attempt."""
    stalled_since: float | None = None
    """The Unix time since which a running attempt has stood still, if that is unusually long ago."""
    refused: bool = False
    """Whether it trained nothing because another copy of the job had the run."""
    replaces_run: bool = False
    """Whether it has overwritten an older run, whose attempts then no longer count."""
    resumed_from: int | None = None
    """The number of the checkpoint."""
    resume_check: str | None = None
    """``matched`` or ``differed``, or None if no step could be compared with an earlier attempt's."""
    resume_difference: str | None = None
    """What differed first."""
    fit: str | None = None
    """The title of the last fit that has trained."""
    setup: Config | None = None
    """That fit's configuration."""
    first_batch: int | None = None
    """Where it began to train, on the trainer's clock. None if no fit has trained."""
    first_step: int | None = None
    """The same on the run's clock, which ``reset_time`` leaves alone."""
    last_batch: int | None = None
    """How far it has trained, on the trainer's clock."""
    steps: int = 0
    rewound: int = 0
    """By how many steps it has gone back, for a ``SpikeGuard`` or because the script called a failed fit again."""
    kept: int = 0
    """How many of its steps are part of the model. It is not in the file: ``with_kept_steps`` works it out."""
    saves: int = 0
    saved_batch: int | None = None
    """The batch of its last commit."""
    startup_seconds: float = 0.0
    """The time before its first step: imports, replay, loading, and finding the place in the data."""
    step_seconds: float = 0.0
    eval_seconds: float = 0.0
    save_seconds: float = 0.0
    """The time for which saves have paused the training."""
    longest_save: float = 0.0
    """The most seconds from the beginning of a save to its commit."""
    quickest_save: float | None = None
    """The fewest, without those that a process spends once, on reserving memory."""
    save_cost: float | None = None
    """The seconds that ``save_interval="auto"`` takes a save to cost."""

    @property
    def allocated_seconds(self) -> float:
        return max(self.updated - self.began, 0)

    @property
    def last_step(self) -> int | None:
        """How far it has trained, on the run's clock."""
        return None if self.first_step is None else self.first_step + self.steps - self.rewound

    @property
    def kept_seconds(self) -> float:
        return self.step_seconds * self.kept / self.steps if self.steps else 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the file."""
        rare = ("refused", "replaces_run", "restartable", "stalled_since", "rewound")
        omitted = ["name", "kept", *(key for key in rare if not getattr(self, key))]
        values = {key: value for key, value in vars(self).items() if key not in omitted}
        return values | {key: _iso_time(values[key]) for key in _TIMES} | {"longest_save": self.longest_save or None}

    @classmethod
    def from_dict(cls, name: str, saved: dict[str, Any]) -> "AttemptRecord":
        """Read the content of a file of any release. What the reports calculate with is forced into its type."""
        values = {member.name: saved[member.name] for member in fields(cls) if member.name in saved}
        for key in _TIMES:
            values[key] = datetime.datetime.fromisoformat(saved.get(key) or saved["started"]).timestamp()
        for key in ("reason", "fit", "resume_check", "resume_difference"):
            values[key] = saved.get(key) and str(saved[key])
        for key in (*ACTIVITIES, "longest_save"):
            values[key] = _finite(saved.get(key))
        steps = int(saved["steps"])
        first_step = saved.get("first_step", saved["first_batch"])
        values.update(name=name, host=str(saved["host"]), status=str(saved["status"]), saves=int(saved["saves"]))
        values.update(steps=steps, kept=steps, first_step=None if first_step is None else int(first_step))
        values["world_size"] = int(saved.get("world_size") or 0) or None
        values["rewound"] = int(saved.get("rewound", 0))
        values["replaces_run"] = bool(saved.get("replaces_run"))
        for key in ("save_cost", "stalled_since"):
            values[key] = _finite(saved.get(key)) or None
        values["longest_save"] = values["longest_save"] or values["save_seconds"] / max(values["saves"], 1)
        if steps and "step_seconds" not in saved:  # The first release did not time its steps.
            values["step_seconds"] = max(values["updated"] - values["began"] - values["save_seconds"], 0)
        return cls(**values)


def read_attempts(
    backend: Backend, but: str | None = None, unreadable: Callable[[str], None] = lambda path: None
) -> list[AttemptRecord]:
    """Read a run's attempts, oldest first, except the one named ``but``. ``unreadable`` hears of each broken file.

    Those that only read the run, found it in use, or belong to a run that it has replaced are left out.
    """

    def read(name: str) -> AttemptRecord | None:
        with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError):
            return AttemptRecord.from_dict(name, read_json(backend, record_path(name)) or {})
        unreadable(record_path(name))
        return None

    names = [name.removesuffix(".json") for name in backend.names(ATTEMPTS) if name.endswith(".json")]
    found = filter(None, backend.map(read, names))
    attempts = [record for record in found if not (record.refused or record.status == "read" or record.name == but)]
    return attempts[max((index for index, attempt in enumerate(attempts) if attempt.replaces_run), default=0) :]


def with_kept_steps(attempts: Sequence[AttemptRecord], resumes_from: int) -> list[AttemptRecord]:
    """Fill in ``kept``: steps are kept up to where a later attempt began, or to the step that the run resumes from."""
    result: list[AttemptRecord] = []
    for attempt in reversed(attempts):
        if attempt.first_step is not None:
            kept = max(resumes_from - attempt.first_step, 0)
            resumes_from = min(resumes_from, attempt.first_step)
            if kept > attempt.steps and attempt.status in MAY_LOSE_STEPS:  # Its record was behind when it was killed.
                seconds = attempt.step_seconds * kept / attempt.steps if attempt.steps else 0
                updated = attempt.updated + seconds - attempt.step_seconds
                attempt = replace(attempt, steps=kept, step_seconds=seconds, updated=updated)
            attempt = replace(attempt, kept=min(kept, attempt.steps))
        result.append(attempt)
    return result[::-1]


def without_no_ops(attempts: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """Leave out the attempts that found the run finished, whose time is no cost of it."""
    return [attempt for attempt in attempts if attempt.first_step is not None or attempt.status != "finished"]


def record_path(name: str) -> str:
    return f"{ATTEMPTS}/{name}.json"


def read_json(backend: Backend, path: str) -> dict[str, Any] | None:
    """Read a JSON object, or return None if the file is missing, unreadable or torn."""
    with contextlib.suppress(OSError, ValueError, TypeError), backend.read(path) as file:
        return dict(json.load(file))
    return None


def _iso_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="milliseconds")


def _finite(value: Any) -> float:
    number = float(value or 0)
    return number if math.isfinite(number) else 0
