"""Look up one step of a curriculum."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from composer_ft.curriculum import editions
from composer_ft.curriculum.batches import fate, seeking, streams
from composer_ft.curriculum.batches.changes import OF_THE_DATA, differences, segment_at, segments_of
from composer_ft.curriculum.batches.samples import Drawn, Sample, Unreadable, describe, described_error
from composer_ft.curriculum.batches.timeline import Place, Timeline, other_data
from composer_ft.curriculum.batches.weightless import context_of
from composer_ft.curriculum.branch import starting_ledger, with_its_seed
from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.tokens.collate import ForLanguage
from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.data import Data
from composer_ft.curriculum.layout import Layout
from composer_ft.errors import CurriculumError
from composer_ft.ledger.records import Ledger
from composer_ft.utils.logging import log_info


@dataclass(frozen=True)
class Step:
    """A step with its global batch. The fields are the keys of ``batch --json``."""

    step: int
    stage: str
    step_in_stage: int
    is_pairs: bool
    skipped: str | None
    """Why the model learns nothing from it."""
    notes: list[str]
    samples: list[Sample]


def look_up(source: Source, curriculum: Curriculum, step: int) -> Step:
    """Find the step that begins when the run's clock reads ``step`` batches, or raise a ``CurriculumError``."""
    ledger = starting_ledger(source, curriculum)
    _refuse_the_trunks(ledger, step)
    if not ledger.own_records:  # The folder may be mistyped, and then nothing would show other values than the run's.
        log_info(f"{curriculum.save_folder} has saved no step, so this goes by the file.")
    curriculum = with_its_seed(curriculum, ledger)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        context = replace(context_of(source, curriculum, editions.edition_of(ledger)), scratch=Path(scratch))
        return _step(Layout(source, curriculum, Data(source, curriculum, context), ledger), context, step)


def _step(layout: Layout, context: Context, step: int) -> Step:
    timeline = Timeline(layout)
    place = timeline.place_of(step)
    keys = (*OF_THE_DATA, "model")  # The model has the tokenizer, and says how long a sample is.
    if changes := differences(segment_at(segments_of(place.record, keys), place.batch).setup, place.setup, keys):
        raise other_data(layout, place.index, changes, f"To see step {step:,}, give the saved values, as KEY=VALUE.")
    notes = list(fate.doubts(layout, place))
    is_stream = isinstance(place.planned.loader.dataset, IterableDataset)
    drawn = streams.read(layout, place, context.max_seq_len, notes) if is_stream else seeking.read(layout, place)
    skipped = fate.why_skipped(layout, timeline, place, notes)
    stage = place.planned.stage
    samples = _described(context, place, drawn, notes)
    return Step(step, stage.name, place.batch - place.record.start.batch, stage.is_dpo, skipped, notes, samples)


def _refuse_the_trunks(ledger: Ledger, step: int) -> None:
    branch = ledger.branch
    if branch is not None and not branch.weights_only and step < branch.step:
        raise CurriculumError(
            f"This run is a branch that begins at step {branch.step:,}, so step {step:,} is its trunk's. "
            f"Ask with the file whose save_folder is {branch.run}."
        )


def _described(context: Context, place: Place, drawn: list[Drawn], notes: list[str]) -> list[Sample]:
    collate = place.planned.loader.collate_fn
    values: list[Any] = [sample.value for sample in drawn]
    try:
        batch = collate(values)
    except Exception as error:  # It may be the very reason for asking.
        is_unreadable = any(isinstance(value, Unreadable) for value in values)
        cause = "One cannot be read." if is_unreadable else described_error(error)
        notes.append(f"These samples make no batch, so they are shown as they were read. {cause}")
    else:
        if collate is not default_collate:  # That one only stacks them.
            values = [{key: column[number] for key, column in batch.items()} for number in range(len(drawn))]
    predicts_next = isinstance(collate, ForLanguage) or context.loss_is_per_token
    return [describe(sample, value, context, predicts_next) for sample, value in zip(drawn, values, strict=True)]
