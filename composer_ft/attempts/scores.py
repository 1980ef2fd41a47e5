"""The scores that ``composer-ft eval`` keeps in ``scores/``: a file for each checkpoint and evaluation set.

A *recipe* is a digest of what a set measures: its samples and its metrics. Only scores of one recipe can be compared.
*Settings* are a digest of how a checkpoint is run, such as the microbatch size. Files are named by the checkpoint's
folder, which no other checkpoint ever has, and by the recipe. So two writers of one file agree, and need no lock.
"""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from composer_ft.attempts.record import AttemptRecord, read_attempts, read_json
from composer_ft.storage.backend import Backend
from composer_ft.storage.manifest import Damaged, Manifest, checksum_of
from composer_ft.storage.store import Store

SCORES = "scores"
_RECIPES = f"{SCORES}/recipes"
"""The recipe that each set was last asked for with."""


@dataclass(frozen=True)
class Score:
    """All that is known of how one checkpoint scores."""

    checkpoint: int
    step: int
    """On the run's clock."""
    stage: str | None
    values: dict[str, float]
    """By ``dataset/Metric``. They may be NaN or infinite."""
    is_kept: bool = True
    """False once the checkpoint has been pruned."""


@dataclass(frozen=True)
class _Entry:
    """One checkpoint's scores on one set. The field names are the keys in its file."""

    checkpoint: int
    folder: str
    step: int
    stage: str | None
    dataset: str
    recipe: str
    settings: str
    values: dict[str, float]
    attempt: str | None
    """The last attempt that had trained when it was scored."""
    rewinds: list[list[int]]
    """The stretches of steps that a ``SpikeGuard`` had given up before the checkpoint."""

    def encode(self) -> bytes:
        values = {name: value if math.isfinite(value) else str(value) for name, value in self.values.items()}
        body = asdict(self) | {"values": values}
        return json.dumps({"checksum": checksum_of(body), **body}).encode() + b"\n"


def keep_scores(
    backend: Backend, manifest: Manifest, dataset: str, recipe: str, values: Mapping[str, float], settings: str = ""
) -> None:
    """Keep a checkpoint's scores on one set, by the metrics' names, or raise ``OSError``."""
    trained = _trained(backend)
    entry = _Entry(
        checkpoint=manifest.number,
        folder=manifest.folder,
        step=manifest.record.step,
        stage=manifest.record.name,
        dataset=dataset,
        recipe=recipe,
        settings=settings,
        values=dict(values),
        attempt=trained[-1].name if trained else None,
        rewinds=_rewinds(manifest),
    )
    path = _path(manifest, dataset, recipe)
    try:
        backend.publish(path, entry.encode())
    except FileExistsError:
        if kept_scores(backend, manifest, dataset, recipe, settings) is None:
            backend.overwrite(path, entry.encode())


def kept_scores(
    backend: Backend, manifest: Manifest, dataset: str, recipe: str, settings: str = ""
) -> dict[str, float] | None:
    """Return what ``keep_scores`` was given for this very checkpoint, recipe and settings, or None."""
    entry = _read_entry(backend, _path(manifest, dataset, recipe))
    return None if entry is None or entry.settings != settings else entry.values


def choose_recipes(backend: Backend, recipes: Mapping[str, str]) -> None:
    """Have ``read_scores`` leave out what other recipes of these sets have given, or raise ``OSError``."""
    chosen = read_json(backend, _RECIPES) or {}
    if not recipes.items() <= chosen.items():
        backend.overwrite(_RECIPES, json.dumps({**chosen, **recipes}).encode() + b"\n")


def read_scores(backend: Backend, recipes: Mapping[str, str] | None = None) -> list[Score]:
    """Read the kept scores of the run's history, oldest first, also of checkpoints that have been pruned since.

    ``recipes`` names the sets to read. By default that is all, each by the recipe that was last chosen for it.
    """
    store = Store(backend)
    with store.reading():
        paths = [f"{SCORES}/{name}" for name in backend.names(SCORES) if name.endswith(".json")]
        entries = list(filter(None, backend.map(lambda path: _read_entry(backend, path), paths)))
        if not entries or (newest := store.newest_manifest()) is None:
            return []
        trained = _trained(backend)
        listed = store.listing.known & {entry.checkpoint for entry in entries}
        folders = dict(zip(listed, backend.map(lambda number: _folder_of(store, number), listed), strict=True))
    chosen = (read_json(backend, _RECIPES) or {}) if recipes is None else recipes
    scores: dict[int, Score] = {}
    for entry in sorted(entries, key=lambda entry: (entry.checkpoint, entry.dataset)):
        number = entry.checkpoint
        folder = folders.get(number)
        is_ours = entry.folder == folder if folder else _was_pruned(entry, newest, trained)
        is_wanted = chosen.get(entry.dataset, entry.recipe if recipes is None else None) == entry.recipe
        if is_ours and is_wanted and number not in newest.abandoned:
            score = scores.setdefault(number, Score(number, entry.step, entry.stage, {}, number in listed))
            score.values.update({f"{entry.dataset}/{name}": value for name, value in entry.values.items()})
    return list(scores.values())


def _was_pruned(entry: _Entry, newest: Manifest, trained: Sequence[AttemptRecord]) -> bool:
    """Whether a checkpoint that is gone led up to ``newest``, and was not given up or another run's."""
    ledger = newest.ledger
    first = ledger.get("first_checkpoint", 0) if ledger.get("resumed_from") is None else 0
    if not first <= entry.checkpoint < newest.number or entry.step > newest.record.step:
        return False
    if entry.attempt is not None and all(attempt.name != entry.attempt for attempt in trained):
        return False
    restarts = [attempt.first_step or 0 for attempt in trained if attempt.name > (entry.attempt or "")]
    rewinds = [stretch[0] - 1 for stretch in _rewinds(newest) if stretch not in entry.rewinds]
    return all(entry.step <= step for step in (*restarts, *rewinds))


def _trained(backend: Backend) -> list[AttemptRecord]:
    return [attempt for attempt in read_attempts(backend) if attempt.first_step is not None]


def _rewinds(manifest: Manifest) -> list[list[int]]:
    return [[made["first_step"], made["last_step"]] for made in manifest.decisions if made["action"] == "rewind"]


def _folder_of(store: Store, number: int) -> str | None:
    with contextlib.suppress(Damaged):
        return store.manifest(number).folder
    return None


def _path(manifest: Manifest, dataset: str, recipe: str) -> str:
    return f"{SCORES}/{manifest.folder}-{checksum_of([dataset, recipe])[:16]}.json"


def _read_entry(backend: Backend, path: str) -> _Entry | None:
    """Return None for a file that is missing or not as it was written. Its scores are then computed again."""
    body: dict[str, Any] = read_json(backend, path) or {}
    if body.pop("checksum", None) == checksum_of(body):
        with contextlib.suppress(TypeError, KeyError, ValueError, AttributeError):
            body["values"] = {name: float(value) for name, value in body["values"].items()}
            return _Entry(**body)
    return None
