"""The record of a run's fits. It needs no torch, so tools can read it at once."""

import json
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from composer_ft.changes import Setup
from composer_ft.counters import Span, Stamp
from composer_ft.errors import CheckpointError

LEDGER_VERSION = 1

Groups = list[dict[str, Any]]
"""The settings of an optimizer's parameter groups, as JSON values."""


@dataclass(frozen=True)
class FitRecord:
    """One call of ``fit()``."""

    name: str | None
    start: Stamp
    """The trainer's clock at the fit's first batch."""
    run_start: Stamp
    """The run's clock at that moment. Unlike the trainer's, ``reset_time`` leaves it alone."""
    now: Stamp
    last_step: Stamp
    """The clock before the latest batch: Composer steps schedulers before it advances time."""
    target: Span
    """Where the fit is planned to end, and so the horizon of ``over_fit``."""
    stop_at: Span
    """The trainer's ``max_duration``. Callbacks move it away from the target to stop early."""
    horizon: Span | None = None
    """The horizon of ``over_run`` in this fit."""
    epoch_length: int | None = None
    finished: bool = False
    stopped_early: bool = False
    checkpoint: int | None = None
    """The number of the checkpoint taken at the fit's end."""
    setup: Setup = field(default_factory=dict)
    """What the fit was last trained with."""
    accepted_setup: Setup | None = None
    """What the script says instead, if an allowed change came after the fit had finished."""
    accepted_changes: list[dict[str, Any]] = field(default_factory=list)
    groups_at_start: Groups = field(default_factory=list)
    groups: Groups = field(default_factory=list)
    scheduler_steps: list[int] = field(default_factory=list)

    @property
    def elapsed(self) -> Stamp:
        return self.now.since(self.start)

    def on_run_clock(self, moment: Stamp) -> Stamp:
        return moment.moved(self.start, to=self.run_start)

    def can_go_on(self, is_last: bool) -> bool:
        """Whether a longer duration could still be trained."""
        return not self.finished or (is_last and not self.stopped_early)

    def title(self, index: int) -> str:
        return f"fit {index + 1}" + (f' ("{self.name}")' if self.name else "")


@dataclass
class Ledger:
    records: list[FitRecord] = field(default_factory=list)
    total_duration: Span | None = None
    seed: int | None = None
    origin: Stamp = field(default_factory=Stamp)
    """The trainer's clock before the first fit. It is not zero after a ``load_path``."""
    load_path: str | None = None
    calls_before_fit: list[str] = field(default_factory=list)
    """Methods such as ``eval`` that the script called on the untrained model."""
    has_budget: bool = True
    """Whether ``total_duration`` also cuts fits short. A curriculum's is only the horizon of ``over_run``."""

    @property
    def budget(self) -> Span | None:
        return self.total_duration if self.has_budget else None

    def fit_ends(self) -> set[int]:
        return {record.checkpoint for record in self.records if record.checkpoint is not None}

    def to_json(self) -> str:
        return json.dumps({"version": LEDGER_VERSION, **vars(self)}, default=_encode)

    @classmethod
    def from_json(cls, text: str) -> "Ledger":
        values = json.loads(text)
        if (version := values.pop("version")) > LEDGER_VERSION:
            raise CheckpointError(
                f"The run's ledger has version {version}, and this composer_ft reads up to {LEDGER_VERSION}. "
                "Upgrade composer_ft."
            )
        values["records"] = [_decode(FitRecord, record) for record in values["records"]]
        ledger: Ledger = _decode(cls, values)
        return ledger


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, FitRecord):
        return {**vars(value), "elapsed": value.elapsed}
    if is_dataclass(value):
        return vars(value)
    raise TypeError(f"{type(value).__name__} cannot be kept in the ledger")


def _decode(kind: Any, values: dict[str, Any]) -> Any:
    decoded = {}
    for member in fields(kind):
        if member.name not in values:
            continue
        value = values[member.name]
        if member.type is Stamp:
            value = Stamp(**value)
        elif member.type in (Span, Span | None) and value is not None:
            value = Span(**value)
        decoded[member.name] = value
    return kind(**decoded)
