"""What the run does with a step's batch: whether it skips it, and what may alter or move it."""

import contextlib
from bisect import bisect_right
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from composer.core import Event

from composer_ft.algorithms import SkipBatches, SpikeGuard
from composer_ft.composer_adapter import clock
from composer_ft.curriculum.algorithms import build_algorithm
from composer_ft.curriculum.batches.changes import differences, segment_at, segments_of
from composer_ft.curriculum.batches.seeking import moment_of
from composer_ft.curriculum.batches.timeline import Place, Timeline
from composer_ft.curriculum.config import names
from composer_ft.curriculum.config.schema import Component, Curriculum
from composer_ft.curriculum.config.source import Keys
from composer_ft.curriculum.layout import Layout
from composer_ft.curriculum.schedulers import unit_of
from composer_ft.data.implicit_state import generators_in
from composer_ft.ledger.time import Span
from composer_ft.spikes.policy import DECISIONS_KEPT
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.utils.logging import first_few

_ALTER_BATCHES = {
    *("alibi", "aug_mix", "col_out", "cut_mix", "cut_out", "label_smoothing", "mix_up", "progressive_resizing"),
    *("rand_augment", "selective_backprop", "seq_length_warmup"),
}
_STOPPERS = ("early_stopper", "threshold_stopper")


def why_skipped(layout: Layout, timeline: Timeline, place: Place, notes: list[str]) -> str | None:
    """Say why the model learns nothing from the step, if so. What cannot be told is added to ``notes``."""
    placed = _algorithms(layout.curriculum, place.index)
    trained_with = segment_at(segments_of(place.record, ["algorithms"]), place.batch).setup
    if place.is_trained and (changes := differences(trained_with, place.setup, ["algorithms"])):
        saved = "; ".join(f"{change.label}: {change.saved or 'none'}" for change in changes)
        notes.append(f"It was trained with other algorithms, which may have skipped or altered it. The run had {saved}")
        placed = {}
    for keys, component in placed.items():
        if _name_of(component) == "skip_batches":
            any_length = dict.fromkeys(("stage", "run"))
            algorithm: Any = build_algorithm(layout.source, keys, component, torch.nn.Module(), any_length)
            if _skips(algorithm, layout, timeline, place, notes):
                whose = "stage" if clock.span_of(algorithm) == "fit" else "run"
                return f"skip_batches passes over {algorithm.start} to {algorithm.end} of the {whose}"
    if place.is_trained and SpikeGuard.__name__ in str(trained_with["algorithms"].get("algorithms")):
        return _by_the_guard(layout.curriculum, place, notes)
    if not place.is_trained and "spike_guard" in map(_name_of, placed.values()):
        notes.append("No checkpoint has got past this step yet, so only the log tells whether SpikeGuard skips it.")
    return None


def doubts(layout: Layout, place: Place) -> Iterator[str]:
    """Say why the model may get something else than the loader's batch at that place."""
    curriculum = layout.curriculum
    used = list(map(_name_of, _algorithms(curriculum, place.index).values()))
    if altering := [name for name in used if name in _ALTER_BATCHES]:
        yield f"This is the batch before {first_few(altering)}, which may alter what the model gets."
    callbacks = [names.known_name("callback", one.name) for one in curriculum.callbacks]
    if own := list(filter(names.is_import_path, (*used, *callbacks))):
        yield f"Any change that {first_few(own)} makes to the batch or the dataset is not shown."
    for name in place.planned.stage.data:
        dataset = layout.data.dataset(name, place.planned.stage.max_seq_len)
        is_seeded = curriculum.rank_invariant or not names.is_import_path(curriculum.kind_of(name))
        if not is_seeded and generators_in(dataset):
            yield f"Dataset {name} has a random generator of its own, so the run draws other numbers for these samples."
    ended = sum(record.finished for record in layout.ledger.own_records)
    ahead = [] if place.is_trained else curriculum.stages[min(ended, place.index) : place.index + 1]
    has_a_stopper = any(name in _STOPPERS for name in callbacks)
    if stopping := [stage.name for stage in ahead if stage.early_stop is not None or has_a_stopper]:
        yield f"This holds unless {first_few(stopping)} stops early."


def _algorithms(curriculum: Curriculum, index: int) -> dict[Keys, Component]:
    """Those of the run and of that stage, by their places in the file."""
    owners: dict[Keys, Any] = {(): curriculum, ("stages", index): curriculum.stages[index]}
    return {(*at, "algorithms", n): one for at, owner in owners.items() for n, one in enumerate(owner.algorithms)}


def _name_of(algorithm: Component) -> str:
    return names.known_name("algorithm", algorithm.name)


def _skips(algorithm: SkipBatches, layout: Layout, timeline: Timeline, place: Place, notes: list[str]) -> bool:
    """Ask the algorithm itself, with the clock that it would be shown."""
    record = place.record
    moment = moment_of(place)
    unit = algorithm.start.unit.value
    if unit == "ep" and (place.uncounted is not None or record.epoch_length is None):
        notes.append("skip_batches counts epochs of a stream, so only training can tell whether it skips this step.")
        return False
    reading = clock.Reading(moment, record.target, record.epoch_length)
    if clock.span_of(algorithm) == "fit":
        reading = clock.fit_reading(record, moment)
    elif unit == "dur":
        of_the_run = unit_of(layout.curriculum.scheduler)
        horizon = record.horizon or Span(timeline.end().count(of_the_run), of_the_run)
        reading = clock.run_reading(record, moment, horizon, record.epoch_length)
    state: Any = SimpleNamespace(
        timestamp=reading.timestamp, max_duration=clock.to_time(reading.end), dataloader_len=reading.epoch_length
    )
    return SkipBatches.match(algorithm, Event.BEFORE_TRAIN_BATCH, state)


def _by_the_guard(curriculum: Curriculum, place: Place, notes: list[str]) -> str | None:
    number = place.step + 1  # The guard counts from 1.
    manifest = _first_manifest_after(curriculum, place.step)
    decisions = [] if manifest is None else manifest.decisions
    for made in reversed(decisions):
        if made["first_step"] <= number <= made["last_step"]:
            steps = f"steps {made['first_step']:,} to {made['last_step']:,}"
            if made["action"] == "rewind":
                return f"SpikeGuard has given up {steps}, as {made['reason']}"
            whose = "" if made["first_step"] == number else f"it follows step {made['first_step']:,}, where "
            return f"for SpikeGuard, {whose}{made['reason']}"
    is_the_stages = "spike_guard" not in map(_name_of, curriculum.algorithms)
    is_of_another_guard = manifest is None or (is_the_stages and manifest.record.name != place.record.name)
    if is_of_another_guard or (len(decisions) >= DECISIONS_KEPT and number < decisions[0]["first_step"]):
        notes.append("No checkpoint that is kept has SpikeGuard's decision on this step. The log has it.")
    return None


def _first_manifest_after(curriculum: Curriculum, step: int) -> Manifest | None:
    """It knows most of that time. A rewind over the step would have deleted it."""
    store = Store(backend_for(curriculum.run_folder))
    if (newest := store.newest_manifest()) is None:
        return None
    numbers = [number for number in store.numbers() if number not in newest.abandoned]
    for number in numbers[bisect_right(numbers, step, key=lambda number: store.facts(number).now.batch) :]:
        with contextlib.suppress(Damaged):  # A live run may also have pruned it meanwhile.
            return store.manifest(number)
    return None
