"""Find the checkpoint that ``start_from`` names, and copy it into the branch's folder. The trunk is only read."""

import contextlib
import functools
import json
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from posixpath import basename
from typing import Any, NamedTuple

from composer_ft.errors import CheckpointError, SetupChangedError
from composer_ft.ledger.branching import ledger_of_the_copy
from composer_ft.ledger.records import TRUNKS_CHECKPOINT, Branch, Ledger
from composer_ft.ledger.time import Span
from composer_ft.storage.backend import Backend, is_within
from composer_ft.storage.background import SaveFuture
from composer_ft.storage.commit import Commit, Part
from composer_ft.storage.listing import manifest_name
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import first_few, warn
from composer_ft.utils.parsing import unknown

_POINTS = ("stage", "step", "checkpoint")
_MOST_LISTED = 20


@dataclass(frozen=True)
class StartFrom:
    """A point of another run. Without a ``stage``, a ``step`` or a ``checkpoint``, it is the newest checkpoint."""

    run: str
    stage: str | None = None
    step: int | None = None
    checkpoint: int | None = None
    weights_only: bool = False

    def __post_init__(self) -> None:
        if len(given := [key for key in _POINTS if getattr(self, key) is not None]) > 1:
            raise ValueError(f"start_from takes one of stage, step and checkpoint, but has {' and '.join(given)}.")
        kinds = {"run": str, "stage": str, "step": int, "checkpoint": int, "weights_only": bool}
        for key in ("run", *given, "weights_only"):
            if type(value := getattr(self, key)) is not kinds[key] or value == "":
                raise ValueError(f"start_from needs a value of type {kinds[key].__name__} for {key}, not {value!r}.")

    @classmethod
    def parse(cls, given: str | os.PathLike[str] | Mapping[str, Any]) -> "StartFrom":
        """Read a mapping with these fields, or a folder alone."""
        values: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"run": given}
        keys = [member.name for member in fields(cls)]
        if wrong := [key for key in values if key not in keys]:
            raise ValueError(f"start_from: {unknown('key', wrong[0], keys)}")
        run = values.get("run")
        values["run"] = os.fspath(run) if isinstance(run, os.PathLike) else run
        if match := re.fullmatch(r"(\d+)ba", str(values.get("step"))):
            values["step"] = int(match[1])
        return cls(**values)

    def __str__(self) -> str:
        point = next((f"{key} {getattr(self, key)!r}" for key in _POINTS if getattr(self, key) is not None), None)
        return f"{'the weights of ' if self.weights_only else ''}{point or 'the newest checkpoint'} of {self.run}"


class Point(NamedTuple):
    """A checkpoint of the trunk, with the ledger that its copy gets."""

    trunk: Store
    manifest: Manifest
    ledger: Ledger


def check_apart(start: StartFrom, folder: str) -> None:
    """Call it before anything is written into the branch's ``folder``."""
    trunk = backend_for(start.run)
    branch = backend_for(folder)
    if is_within(branch, trunk) or is_within(trunk, branch):
        raise ValueError(f"A branch needs a save_folder apart from its trunk {start.run}, which {folder} is not.")


def is_replaced(start: StartFrom, saved: Ledger) -> bool:
    """Whether ``start`` corrects a branch that has saved nothing but its copy. ``saved`` is that manifest's ledger."""
    if saved.branch is None or saved.own_records:
        return False
    return asdict(start) | {"run": backend_for(start.run).location} != saved.branch.asked | {"run": saved.branch.run}


def check_unchanged(start: StartFrom, branch: Branch | None, folder: str) -> None:
    """Refuse to resume a run that began somewhere else. The trunk may be gone, or lie under another parent now."""
    if branch is None:
        raise SetupChangedError(
            f"{folder} holds a run that began without start_from. Leave that out, or choose another save_folder."
        )
    first = StartFrom(**branch.asked)
    location = backend_for(start.run).location
    if asdict(first) | {"run": basename(branch.run)} != asdict(start) | {"run": basename(location)}:
        raise SetupChangedError(
            f"{folder} began at {first}, and start_from now says {start}.\n"
            "Restore start_from or leave it out, to resume that branch. A new one needs another save_folder."
        )
    if location != branch.run:
        warn(f"{folder} began at checkpoint {branch.checkpoint} of {branch.run}, and does not read {location}.")


def find(start: StartFrom, total_duration: Span | None = None, damaged: Mapping[int, str] = {}) -> Point:
    """Read the trunk's manifests, but none of its files. Checkpoints that are known to be ``damaged`` are passed over.

    Raises:
        CheckpointError: The point was not kept. The message lists those that were.
    """
    trunk = Store(_open(start.run))
    kept = _kept(trunk, damaged)
    while not any(map(functools.partial(_is_at, start), kept)) and trunk.has_moved_on():  # It is live, and prunes.
        trunk = Store(trunk.backend)
        kept = _kept(trunk, damaged)
    manifest = next((manifest for manifest in kept if _is_at(start, manifest)), None)
    if manifest is None:
        raise CheckpointError(_not_kept(start, kept, damaged))
    try:
        ledger = trunk.ledger(manifest)
    except Damaged as damage:
        return find(start, total_duration, {**damaged, manifest.number: str(damage)})
    if start.stage is not None and [record.name for record in ledger.own_records].count(start.stage) > 1:
        raise CheckpointError(f"Several fits of {start.run} are named {start.stage!r}. Start from a step instead.")
    record = manifest.record
    is_weights_alone = ledger.branch is not None and ledger.branch.weights_only and not ledger.own_records
    branch = Branch(
        run=trunk.backend.location,
        checkpoint=manifest.number,
        step=record.step,
        stage=record.name,
        is_within_a_fit=not record.finished,
        weights_only=start.weights_only or is_weights_alone,
        asked=asdict(start),
        model=record.setup.get("model", {}),
    )
    return Point(trunk, manifest, ledger_of_the_copy(ledger, branch, total_duration))


def copy(start: StartFrom, backend: Backend, total_duration: Span | None, replaced: Manifest | None) -> None:
    """Commit the trunk's checkpoint as a folder's first, in place of the ``replaced`` copy. It verifies the files."""
    if replaced is not None:
        find(start)  # A slip must not cost the copy, as its trunk may be gone.
        backend.delete(manifest_name(replaced.number))
        backend.delete(replaced.folder)
    damaged: dict[int, str] = {}
    while True:
        point = find(start, total_duration, damaged)
        number = point.manifest.number
        try:
            _commit(point, backend)
        except Damaged as damage:
            if number in point.trunk.numbers():  # Or a live trunk has pruned it meanwhile.
                damaged[number] = str(damage)
        else:
            break
    for other, cause in damaged.items():
        warn(f"The branch begins at checkpoint {number} of {start.run}, as checkpoint {other} is damaged: {cause}.")


def _commit(point: Point, backend: Backend) -> None:
    store = Store(backend)
    manifest = point.manifest
    parts = [
        Part(entry.role, entry.path.partition("/")[2], functools.partial(point.trunk.copy_file, entry), entry.size)
        for entry in manifest.files
    ]
    ledger = json.loads(store.archive.compact(point.ledger).to_json())
    notes = {"nonfinite": manifest.nonfinite}
    commit = Commit(store, TRUNKS_CHECKPOINT, secrets.token_hex(4), ledger, notes, SaveFuture(), store.delete_leftovers)
    commit.run(Coordinator(), lambda: parts, is_intact=lambda: True)


def _open(run: str) -> Backend:
    backend = backend_for(run)
    if backend.root is not None and not backend.root.is_dir():
        raise CheckpointError(
            f"Cannot start from {run}: {backend.location} is no folder. Give the trunk's save_folder."
        )
    return backend


def _kept(trunk: Store, damaged: Mapping[int, str]) -> list[Manifest]:
    """The checkpoints that lead up to the trunk's newest, newest first."""

    def read(number: int) -> Manifest | None:
        with contextlib.suppress(Damaged):
            return trunk.manifest(number)
        return None

    with trunk.reading():
        manifests = [manifest for manifest in trunk.backend.map(read, reversed(trunk.numbers())) if manifest]
    left_out = {*damaged, *(manifests[0].abandoned if manifests else ())}
    return [manifest for manifest in manifests if manifest.number not in left_out]


def _is_at(start: StartFrom, manifest: Manifest) -> bool:
    if start.stage is not None:
        return manifest.record.finished and manifest.record.name == start.stage
    return start.step in (None, manifest.record.step) and start.checkpoint in (None, manifest.number)


def _not_kept(start: StartFrom, kept: list[Manifest], damaged: Mapping[int, str]) -> str:
    lines = [f"Cannot start from {start}: the run has not kept that, or has not got there yet."]
    lines += [f"Checkpoint {number} is damaged: {cause}." for number, cause in damaged.items()]
    if not kept:
        return "\n".join([*lines, "It has no checkpoint."])
    by_nearness = sorted(kept, key=lambda manifest: abs(manifest.record.step - (start.step or kept[0].record.step)))
    shown = sorted(by_nearness, key=lambda manifest: not manifest.record.finished)[:_MOST_LISTED]
    lines += ["It has kept:", *(f"  {_title(manifest)}" for manifest in reversed(kept) if manifest in shown)]
    if others := [str(manifest.record.step) for manifest in by_nearness if manifest not in shown]:
        lines.append(f"  and steps {first_few(others, _MOST_LISTED)}")
    return "\n".join(lines)


def _title(manifest: Manifest) -> str:
    record = manifest.record
    stage = f", {'end of' if record.finished else 'in'} stage {record.name!r}" if record.name else ""
    return f"checkpoint {manifest.number}: step {record.step}{stage}"
