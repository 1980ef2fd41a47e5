"""Where a run stands, and what its interruptions have cost."""

import itertools
import json
import socket
import time
from dataclasses import dataclass, replace

from composer_ft.checkpoint import lock
from composer_ft.checkpoint.attempts import HEARTBEAT_SECONDS
from composer_ft.checkpoint.files import Files
from composer_ft.checkpoint.manifest import Damaged, Manifest
from composer_ft.checkpoint.store import Store
from composer_ft.counters import Span, Stamp
from composer_ft.errors import CheckpointError
from composer_ft.history.starts import Start, read_each, read_starts, that_held_the_run, with_kept_steps
from composer_ft.ledger import FitRecord, Ledger
from composer_ft.notices import some

_CHECKPOINTS_READ = 20
_STARTS_WITHOUT_PROGRESS = 3


@dataclass(frozen=True)
class FitProgress:
    title: str
    name: str | None
    finished: bool
    stopped_early: bool
    duration: str
    first_step: int
    steps: int
    fraction: float
    """Of its duration, as of the newest checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    number: int
    step: int
    fit: str
    is_fit_end: bool
    bytes: int
    scores: dict[str, float]


@dataclass(frozen=True)
class Seconds:
    """Where the time has gone for which the starts have held a machine."""

    held: float
    kept_steps: float
    lost_steps: float
    starting: float
    saving: float
    evaluating: float
    other: float


@dataclass(frozen=True)
class Summary:
    folder: str
    state: str
    """``running``, or how the last start has ended."""
    step: int
    saved_step: int
    fits: list[FitProgress]
    checkpoint_count: int
    checkpoints: list[Checkpoint]
    """The newest, oldest first."""
    starts: list[Start]
    steps_redone: int
    goodput: float | None
    seconds: Seconds
    seconds_left: float | None
    seconds_left_of: str | None
    """``run`` if its total duration is known, else ``fit``."""
    warnings: list[str]


def summarize(files: Files) -> Summary:
    store, unreadable = Store(files), list[str]()
    with store.reading():
        numbers, starts = store.numbers(), read_starts(files, unreadable=unreadable.append)
    if not numbers and not starts:
        raise CheckpointError(f"There is no run in {files.location}: it has no manifests/ and no attempts/.")
    manifests, warnings = _newest_manifests(store, numbers)
    if unreadable:
        warnings.append(f"The figures leave out starts whose records cannot be read: {some(sorted(unreadable))}.")
    ledger = ledger_of(manifests[-1]) if manifests else Ledger()
    saved = step = _step_of(ledger.records[-1]) if ledger.records else 0
    starts = [replace(each, status="killed") if _is_dead(each, starts, files) else each for each in starts]
    live = next((each for each in reversed(starts) if each.status == "running"), None)
    if live is not None and live.first_step is not None:
        step = max(saved, live.first_step + live.steps)
    starts = with_kept_steps(starts, step)
    seconds = _seconds(that_held_the_run(starts))
    left, scope = _steps_left(ledger)
    kept = sum(each.kept for each in starts)
    return Summary(
        folder=files.location,
        state="running" if live else _state(starts, ledger),
        step=step,
        saved_step=saved,
        fits=[_progress(record, index) for index, record in enumerate(ledger.records)],
        checkpoint_count=len(numbers),
        checkpoints=list(map(describe, manifests)),
        starts=starts,
        steps_redone=sum(each.steps - each.kept for each in starts),
        goodput=min(seconds.kept_steps / seconds.held, 1) if seconds.held else None,
        seconds=seconds,
        # At the pace so far, with its restarts.
        seconds_left=max(left - (step - saved), 0) * seconds.held / kept if left is not None and kept else None,
        seconds_left_of=scope,
        warnings=warnings + _without_progress(starts),
    )


def ledger_of(manifest: Manifest) -> Ledger:
    return Ledger.from_json(json.dumps(manifest.ledger))


def describe(manifest: Manifest) -> Checkpoint:
    """It decodes the last record only, as a ledger can have a thousand."""
    records = manifest.ledger["records"]
    record = Ledger.from_json(json.dumps({**manifest.ledger, "records": records[-1:]})).records[0]
    size = sum(entry.size for entry in manifest.files)
    title = record.title(len(records) - 1)
    return Checkpoint(manifest.number, _step_of(record), title, record.finished, size, manifest.scores)


def _newest_manifests(store: Store, numbers: list[int]) -> tuple[list[Manifest], list[str]]:
    def read(number: int) -> Manifest | str | None:
        try:
            return store.manifest(number)
        except Damaged as damage:  # Or a live run has pruned it meanwhile.
            return f"Checkpoint {number} is damaged: {damage}." if number in store.numbers() else None

    found = read_each(store.files, read, numbers[-_CHECKPOINTS_READ:])
    manifests = [each for each in found if isinstance(each, Manifest)]
    current = [each for each in manifests if each.number not in manifests[-1].abandoned]
    return current, [each for each in found if isinstance(each, str)]


def _state(starts: list[Start], ledger: Ledger) -> str:
    """A script can end without an error before its run has."""
    has_ended_early = not (ledger.records and ledger.records[-1].finished)
    return "idle" if not starts or (starts[-1].status == "finished" and has_ended_early) else starts[-1].status


def _step_of(record: FitRecord) -> int:
    return record.on_run_clock(record.now).batch


def _is_dead(start: Start, starts: list[Start], files: Files) -> bool:
    """A killed start cannot say so."""
    if start.status != "running":
        return False
    if files.root is not None and start.host == socket.gethostname():
        is_held = lock.is_held_by(files.root, start.name)
        if is_held is not None:
            return not is_held
    if any(each.first_step is not None and each.began > start.updated for each in starts):
        return True
    step = start.step_seconds / start.steps if start.steps else 0
    return time.time() - start.updated > 12 * HEARTBEAT_SECONDS + 3 * (step + start.longest_save)


def _seconds(starts: list[Start]) -> Seconds:
    held, kept = sum(each.held for each in starts), sum(each.kept_seconds for each in starts)
    parts = (
        sum(each.step_seconds for each in starts) - kept,
        sum(each.startup_seconds if each.steps else each.held for each in starts),
        sum(each.save_seconds for each in starts if each.steps),
        sum(each.eval_seconds for each in starts if each.steps),
    )
    return Seconds(held, kept, *parts, max(held - kept - sum(parts), 0))


def _progress(record: FitRecord, index: int) -> FitProgress:
    length, done = record.start.until(record.target), record.elapsed.batch
    left = _batches_until(record.now, record.target, record, record.elapsed)
    fraction = done / (done + left) if left else record.elapsed.count(length.unit) / max(length.value, 1)
    return FitProgress(
        record.title(index),
        record.name,
        record.finished,
        record.stopped_early,
        str(length),
        record.run_start.batch,
        done,
        min(fraction, 1),
    )


def _steps_left(ledger: Ledger) -> tuple[float | None, str | None]:
    if not ledger.records:
        return None, None
    record = ledger.records[-1]
    if ledger.total_duration is not None:
        now = record.on_run_clock(record.now)
        return _batches_until(now, ledger.total_duration, record, now), "run"
    return 0 if record.finished else _batches_until(record.now, record.stop_at, record, record.elapsed), "fit"


def _batches_until(now: Stamp, end: Span, record: FitRecord, so_far: Stamp) -> float | None:
    """Where only training can tell, as many to a sample or a token as there have been ``so_far``."""
    exact = now.batches_until(end, record.epoch_length)
    if exact is None and so_far.count(end.unit):
        return max(now.until(end).value * so_far.batch / so_far.count(end.unit), 0)
    return None if exact is None else max(exact, 0)


def _without_progress(starts: list[Start]) -> list[str]:
    ended = [each for each in starts if each.status != "running" or each.kept]
    stuck = list(itertools.takewhile(lambda each: not each.kept and each.status != "finished", reversed(ended)))
    if len(stuck) < _STARTS_WITHOUT_PROGRESS:
        return []
    if stuck[0].status == "failed":
        cure = f"The last one failed with: {stuck[0].reason}"
    elif any(each.steps for each in stuck):
        cure = 'They were killed before a save. Shorten save_interval, or set it to "auto".'
    else:
        cure = "They ended before their first step." + (f" The last by: {stuck[0].reason}" if stuck[0].reason else "")
    return [f"The last {len(stuck)} starts have made no progress. {cure}"]
