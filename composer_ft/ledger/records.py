"""The ledger: a record of each of a run's fits. Every checkpoint's manifest holds one, or the end of one.

The field names are the storage format. ``_decode`` compares annotations by identity, so they must not become strings.
"""

import json
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from composer_ft.errors import CheckpointError
from composer_ft.ledger.config_diff import Config
from composer_ft.ledger.time import Span, Stamp

LEDGER_VERSION = 3
"""A ledger is written in the oldest version that holds it: 2 has archived records, and 3 has branches."""

TRUNKS_CHECKPOINT = 1
"""The number under which a branch has its copy of the trunk's checkpoint."""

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
    setup: Config = field(default_factory=dict)
    """The configuration that the fit was last trained with."""
    accepted_setup: Config | None = None
    """What the script says instead, if an allowed change came after the fit had finished."""
    accepted_changes: list[dict[str, Any]] = field(default_factory=list)
    groups_at_start: Groups = field(default_factory=list)
    """The optimizer's settings as the script gave them. ``groups`` has those at ``now``."""
    groups: Groups = field(default_factory=list)
    scheduler_steps: list[int] = field(default_factory=list)

    @property
    def elapsed(self) -> Stamp:
        return self.now.since(self.start)

    @property
    def step(self) -> int:
        """The batch that it has reached on the run's clock."""
        return self.on_run_clock(self.now).batch

    @property
    def has_ended_its_pass(self) -> bool:
        """Whether it stands at an epoch's edge, and so has left none of its data half read."""
        return self.now.batch_in_epoch in (0, self.epoch_length)

    def on_run_clock(self, moment: Stamp) -> Stamp:
        return moment.moved(self.start, to=self.run_start)

    def can_resume(self, is_last: bool) -> bool:
        """Whether the fit could train further: it is unfinished, or the last one and could be made longer."""
        return not self.finished or (is_last and not self.stopped_early)

    def title(self, index: int) -> str:
        return f"fit {index + 1}" + (f' ("{self.name}")' if self.name else "")


@dataclass(frozen=True)
class Branch:
    """Where a run with ``start_from`` came from."""

    run: str
    """The trunk's folder, as an absolute path or a URL."""
    checkpoint: int
    step: int
    """That checkpoint's batch on the trunk's run clock."""
    stage: str | None
    """The name of the fit that it is in, or at the end of."""
    is_within_a_fit: bool
    weights_only: bool
    """Whether the branch took the weights alone. Its clock then starts at 0, and it has none of the trunk's records."""
    asked: dict[str, Any]
    """The ``start_from`` that led there."""
    model: dict[str, Any] = field(default_factory=dict)
    """What the trunk's configuration says of its model, if it is a curriculum."""

    def __str__(self) -> str:
        stage = f", {'in' if self.is_within_a_fit else 'end of'} {self.stage!r}" if self.stage else ""
        whole = f"checkpoint {self.checkpoint} (step {self.step:,}{stage}) of {self.run}"
        return f"the weights of {whole}" if self.weights_only else whole


@dataclass
class Ledger:
    """The fits of a run so far, in the order of the script's calls, and what holds for all of them."""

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
    first_checkpoint: int = 0
    """The number of the run's first checkpoint, or 0 if it is not known. Lower ones are an earlier run's."""
    resumed_from: str | None = None
    """What ``load_path`` led to, if the run began among earlier checkpoints and keeps them.

    A path within the ``save_folder`` is relative to it.
    """
    archived: str | None = None
    """In a checkpoint of a run with many fits: the file in ``fits/`` that leads to the records before these."""

    branch: Branch | None = None
    inherited: int = 0
    """How many of the first records are the trunk's. The script calls only the fits after them."""

    @property
    def own_records(self) -> list[FitRecord]:
        """The records of the fits that the script calls."""
        return self.records[self.inherited :]

    @property
    def trunks_last(self) -> FitRecord | None:
        """The last of the inherited records, if there are any."""
        return self.records[self.inherited - 1] if self.inherited else None

    @property
    def budget(self) -> Span | None:
        return self.total_duration if self.has_budget else None

    def is_the_trunks(self, record: FitRecord) -> bool:
        """Whether a branch resumes this record of its trunk, and has saved no step of it."""
        return self.branch is not None and not self.branch.weights_only and record.step == self.branch.step

    def fit_ends(self) -> set[int]:
        """The numbers of the checkpoints that were taken at the ends of fits."""
        ends = {record.checkpoint for record in self.records if record.checkpoint is not None}
        return ends | {TRUNKS_CHECKPOINT} if self.branch is not None and self.branch.weights_only else ends

    def to_json(self) -> str:
        version = 1 if self.archived is None else 2
        return json.dumps({"version": version if self.branch is None else 3, **vars(self)}, default=_encode)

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
        elif member.type == Branch | None and value is not None:
            value = Branch(**value)
        decoded[member.name] = value
    return kind(**decoded)
