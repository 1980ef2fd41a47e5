"""Work out where a run stands, and what its interruptions have cost. The field names are the keys of ``--json``."""

import itertools
import json
import socket
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from composer_ft.attempts.record import HEARTBEAT_SECONDS, AttemptRecord, read_attempts, with_kept_steps, without_no_ops
from composer_ft.errors import CheckpointError
from composer_ft.ledger.records import Branch, FitRecord, Ledger
from composer_ft.ledger.time import Span, Stamp
from composer_ft.storage import lock
from composer_ft.storage.backend import Backend
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.store import Store
from composer_ft.utils.logging import first_few

_CHECKPOINTS_READ = 20
_ATTEMPTS_WITHOUT_PROGRESS = 3
_KEYS_OF_AN_ATTEMPT = (
    "name host status reason fit began updated first_step steps kept saves step_seconds startup_seconds eval_seconds "
    "save_seconds longest_save save_cost replaces_run resume_check resume_difference"
)
"""The fields of its record that ``status --json`` shows."""
_KEYS_OF_A_BRANCH = ("run", "checkpoint", "step", "stage", "weights_only")


@dataclass(frozen=True)
class FitProgress:
    """How far one fit has come, as of the newest checkpoint."""

    title: str
    name: str | None
    finished: bool
    stopped_early: bool
    duration: str
    first_step: int
    steps: int
    fraction: float
    """Of its duration."""
    inherited: bool
    """Whether the trunk has trained it, and not this branch."""


@dataclass(frozen=True)
class Checkpoint:
    """What the commands say of one checkpoint."""

    number: int
    step: int
    fit: str
    is_fit_end: bool
    bytes: int
    scores: dict[str, float]


@dataclass(frozen=True)
class Seconds:
    """The time for which the attempts have had a machine allocated, ``held``, and the parts that add up to it."""

    held: float
    kept_steps: float
    lost_steps: float
    starting: float
    saving: float
    evaluating: float
    other: float


@dataclass(frozen=True)
class Summary:
    """All that ``status`` and ``report`` show of a run."""

    folder: str
    state: str
    """``running`` or ``stalled`` while an attempt lives, how the last one has ended, or ``idle``."""
    step: int
    saved_step: int
    fits: list[FitProgress]
    checkpoint_count: int
    checkpoints: list[Checkpoint]
    """The newest, oldest first."""
    attempts: list[AttemptRecord]
    steps_redone: int
    goodput: float | None
    seconds: Seconds
    seconds_left: float | None
    seconds_left_of: str | None
    """``run`` if its total duration is known, else ``fit``."""
    warnings: list[str]
    decisions: list[dict[str, Any]]
    """Those of a ``SpikeGuard``, as of the newest checkpoint."""
    branch: Branch | None

    @property
    def first_step(self) -> int:
        """The step from which the run has trained by itself."""
        return 0 if self.branch is None or self.branch.weights_only else self.branch.step

    def to_json(self) -> str:
        """Return the output of ``status --json``, in which the attempts have the key ``starts``."""
        values = asdict(self)
        values["attempts"] = [{key: row[key] for key in _KEYS_OF_AN_ATTEMPT.split()} for row in values["attempts"]]
        values["branch"] = values["branch"] and {key: values["branch"][key] for key in _KEYS_OF_A_BRANCH}
        return json.dumps({"starts" if key == "attempts" else key: value for key, value in values.items()}, indent=1)


def summarize(backend: Backend) -> Summary:
    """Read a run's manifests and the records of its attempts. It changes nothing, so the run may be training."""
    return read_run(backend)[0]


def read_run(backend: Backend) -> tuple[Summary, Ledger]:
    """Return a run's summary, and the ledger that it is based on."""
    store = Store(backend)
    unreadable = list[str]()
    with store.reading():
        numbers = store.numbers()
        attempts = read_attempts(backend, unreadable=unreadable.append)
    if not numbers and not attempts:
        raise CheckpointError(f"There is no run in {backend.location}: it has no manifests/ and no attempts/.")
    manifests, warnings = _newest_manifests(store, numbers)
    if unreadable:
        names = first_few(sorted(unreadable))
        warnings.append(f"The figures leave out attempts whose records cannot be read: {names}.")
    ledger = Ledger()
    try:
        ledger = store.ledger(manifests[-1]) if manifests else ledger
    except Damaged as damage:
        warnings.append(f"Checkpoint {manifests[-1].number} is damaged: {damage}.")
    if ledger.branch is not None and ledger.branch.weights_only and ledger.inherited:
        ledger = replace(ledger, records=[], inherited=0)  # The copy's record only says what model the weights are of.
    saved = ledger.records[-1].step if ledger.records else 0
    attempts = [replace(one, status="killed") if _is_dead(one, attempts, backend) else one for one in attempts]
    live = next((attempt for attempt in reversed(attempts) if attempt.status == "running"), None)
    step = saved if live is None or live.last_step is None else max(saved, live.last_step)
    attempts = with_kept_steps(attempts, step)
    seconds = _seconds(without_no_ops(attempts))
    left, scope = _steps_left(ledger)
    kept = sum(attempt.kept for attempt in attempts)
    summary = Summary(
        folder=backend.location,
        state=_state(attempts, ledger) if live is None else "stalled" if live.stalled_since else "running",
        step=step,
        saved_step=saved,
        fits=[_progress(record, index, index < ledger.inherited) for index, record in enumerate(ledger.records)],
        checkpoint_count=len(numbers),
        checkpoints=list(map(describe, manifests)),
        attempts=attempts,
        steps_redone=sum(attempt.steps - attempt.kept for attempt in attempts),
        goodput=min(seconds.kept_steps / seconds.held, 1) if seconds.held else None,
        seconds=seconds,
        # At the pace so far, with its restarts.
        seconds_left=max(left - (step - saved), 0) * seconds.held / kept if left is not None and kept else None,
        seconds_left_of=scope,
        warnings=warnings + _stall(live) + _inexact_restarts(attempts) + _without_progress(attempts),
        decisions=manifests[-1].decisions if manifests else [],
        branch=ledger.branch,
    )
    return summary, ledger


def describe(manifest: Manifest) -> Checkpoint:
    """Sum up one checkpoint."""
    record = manifest.record
    size = sum(entry.size for entry in manifest.files)
    title = record.title(manifest.fit_index)
    return Checkpoint(manifest.number, record.step, title, record.finished, size, manifest.scores)


def batches_left(record: FitRecord) -> float | None:
    """The steps until a fit ends, or None if nothing tells yet."""
    return 0 if record.finished else _batches_until(record.now, record.stop_at, record, record.elapsed)


def _newest_manifests(store: Store, numbers: list[int]) -> tuple[list[Manifest], list[str]]:
    """Return the newest manifests of the run's history, and a warning for each damaged one."""

    def read(number: int) -> Manifest | str | None:
        try:
            return store.manifest(number)
        except Damaged as damage:  # Or a live run has pruned it meanwhile.
            return f"Checkpoint {number} is damaged: {damage}." if number in store.numbers() else None

    found = store.backend.map(read, numbers[-_CHECKPOINTS_READ:])
    manifests = [result for result in found if isinstance(result, Manifest)]
    current = [manifest for manifest in manifests if manifest.number not in manifests[-1].abandoned]
    return current, [result for result in found if isinstance(result, str)]


def _state(attempts: list[AttemptRecord], ledger: Ledger) -> str:
    """Name the state of a run that is not running. It is ``idle`` if the script ended without an error within a fit."""
    has_ended_early = not (ledger.own_records and ledger.records[-1].finished)
    return "idle" if not attempts or (attempts[-1].status == "finished" and has_ended_early) else attempts[-1].status


def _is_dead(attempt: AttemptRecord, attempts: list[AttemptRecord], backend: Backend) -> bool:
    """Say whether an attempt that claims to be running was killed: by its lock, by a successor, or by its silence."""
    if attempt.status != "running":
        return False
    if backend.root is not None and attempt.host == socket.gethostname():
        is_held = lock.is_held_by(backend.root, attempt.name)
        if is_held is not None:
            return not is_held
    successors = (other for other in attempts if other.name > attempt.name and other.first_step is not None)
    if any(other.began > attempt.updated for other in successors):
        return True
    step = attempt.step_seconds / attempt.steps if attempt.steps else 0
    return time.time() - attempt.updated > 12 * HEARTBEAT_SECONDS + 3 * (step + attempt.longest_save)


def _seconds(attempts: list[AttemptRecord]) -> Seconds:
    held = sum(attempt.allocated_seconds for attempt in attempts)
    kept = sum(attempt.kept_seconds for attempt in attempts)
    lost = sum(attempt.step_seconds for attempt in attempts) - kept
    starting = sum(attempt.startup_seconds if attempt.steps else attempt.allocated_seconds for attempt in attempts)
    saving = sum(attempt.save_seconds for attempt in attempts if attempt.steps)
    evaluating = sum(attempt.eval_seconds for attempt in attempts if attempt.steps)
    other = max(held - kept - (lost + starting + saving + evaluating), 0)
    return Seconds(held, kept, lost, starting, saving, evaluating, other)


def _progress(record: FitRecord, index: int, is_inherited: bool) -> FitProgress:
    length = record.start.until(record.target)
    done = record.elapsed.batch
    left = _batches_until(record.now, record.target, record, record.elapsed)
    fraction = done / (done + left) if left else record.elapsed.count(length.unit) / max(length.value, 1)
    return FitProgress(
        title=record.title(index),
        name=record.name,
        finished=record.finished,
        stopped_early=record.stopped_early,
        duration=str(length),
        first_step=record.run_start.batch,
        steps=done,
        fraction=min(fraction, 1),
        inherited=is_inherited,
    )


def _steps_left(ledger: Ledger) -> tuple[float | None, str | None]:
    """Return the steps after the newest checkpoint, and whether those are of the ``run`` or of its last ``fit``."""
    if not ledger.own_records:
        return None, None
    record = ledger.records[-1]
    if ledger.total_duration is not None:
        now = record.on_run_clock(record.now)
        return _batches_until(now, ledger.total_duration, record, now), "run"
    return batches_left(record), "fit"


def _batches_until(now: Stamp, end: Span, record: FitRecord, so_far: Stamp) -> float | None:
    """Count the batches from ``now`` to ``end``. Where only training can tell, estimate them from those ``so_far``."""
    exact = now.batches_until(end, record.epoch_length)
    if exact is None and so_far.count(end.unit):
        return max(now.until(end).value * so_far.batch / so_far.count(end.unit), 0)
    return None if exact is None else max(exact, 0)


def _stall(live: AttemptRecord | None) -> list[str]:
    if live is None or live.stalled_since is None:
        return []
    seconds = max(time.time() - live.stalled_since, 0)
    return [f"Process {live.pid} on {live.host} has stood still for {seconds:,.0f} s. hang_timeout ends such a run."]


def _inexact_restarts(attempts: list[AttemptRecord]) -> list[str]:
    differed = [index for index, attempt in enumerate(attempts) if attempt.resume_check == "differed"]
    if not differed:
        return []
    difference = attempts[differed[0]].resume_difference
    others = f" So did {len(differed) - 1} of the later ones." if len(differed) > 1 else ""
    return [f"Attempt {differed[0] + 1} differed from the run that it resumed. {difference}{others}"]


def _without_progress(attempts: list[AttemptRecord]) -> list[str]:
    ended = (attempt for attempt in reversed(attempts) if attempt.status != "running" or attempt.kept)
    stuck = list(itertools.takewhile(lambda attempt: not attempt.kept and attempt.status != "finished", ended))
    if len(stuck) < _ATTEMPTS_WITHOUT_PROGRESS:
        return []
    if stuck[0].status in ("failed", "stalled"):
        fix = f"The last one {stuck[0].status} with: {stuck[0].reason}"
    elif any(attempt.steps for attempt in stuck):
        fix = 'They were killed before a save. Shorten save_interval, or set it to "auto".'
    else:
        fix = "They ended before their first step." + (f" The last by: {stuck[0].reason}" if stuck[0].reason else "")
    return [f"The last {len(stuck)} attempts have made no progress. {fix}"]
