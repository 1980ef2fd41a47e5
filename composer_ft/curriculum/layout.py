"""How each stage of a curriculum reads its data. This needs no model, so ``batch`` shares it with ``run``."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from composer.core import Algorithm

from composer_ft.curriculum import branch, editions, edits, sources
from composer_ft.curriculum.config.schema import Curriculum, Stage
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.config.values import parse_span
from composer_ft.curriculum.data import Data
from composer_ft.curriculum.lengths import Amount, Shape
from composer_ft.curriculum.schedulers import Scheduler, unit_of
from composer_ft.data.cursors.finished import FinishedData
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.ledger.time import Span


@dataclass(frozen=True)
class PlannedStage:
    """A stage of the file, with what was built and worked out for it."""

    stage: Stage
    """As it trains: one dataset that continues an earlier stage's pass is a mixture of one."""
    record: FitRecord | None
    """The ledger's record of it, if an earlier attempt began it."""
    loader: Any
    shape: Shape
    duration: Span
    start: Amount | None = None
    """The training before it. This and ``length`` are None where only training can tell."""
    length: Amount | None = None
    scheduler: Scheduler | None = None
    algorithms: Sequence[Algorithm] = ()

    @property
    def is_passed(self) -> bool:
        """Whether it has finished, so that a restart skips it without building its data."""
        return isinstance(self.loader, FinishedData)

    @property
    def why_no_length(self) -> str | None:
        cause = (
            f"{self.stage.name!r} lasts {self.duration} of a stream, which has no length. Give that in ba, sp or tok"
        )
        return cause if self.length is None else None


class Layout:
    """The data of the stages, for a run that has got as far as ``ledger``."""

    def __init__(self, source: Source, curriculum: Curriculum, data: Data, ledger: Ledger) -> None:
        self.source = source
        self.curriculum = curriculum
        self.data = data
        self.ledger = ledger
        self.edition = editions.edition_of(ledger)
        self._as_trained: list[Stage] = []
        for index in range(len(curriculum.stages)):
            self._as_trained.append(self._as_it_trains(index))

    def _as_it_trains(self, index: int) -> Stage:
        """Call it for each stage in turn."""
        stages = self.curriculum.stages
        stage = stages[index]
        records = self.ledger.own_records
        if index < len(records):
            return sources.as_a_mixture(stage) if _is_a_mixture_of(stage, records[index]) else stage
        of_the_trunk = map(sources.Use.of_record, self.ledger.records[: self.ledger.inherited])
        earlier = [*of_the_trunk, *map(sources.Use.of_stage, stages[:index])]
        in_a_row = list(itertools.takewhile(functools.partial(self._is_alike, stage), stages[index:]))
        if not (editions.continues_sources(self.edition) and sources.finds_a_pass_open(in_a_row, earlier)):
            return stage
        goes_on_by_itself = self._continues_epoch(index, stage) or self.data.is_stream(*stage.data)
        return stage if goes_on_by_itself else sources.as_a_mixture(stage)

    def plan_stage(self, index: int, needs_data: bool = False) -> PlannedStage:
        """Build a stage's data and loader. One that has finished gets them only if it ``needs_data``."""
        records = self.ledger.own_records
        stage = self._as_trained[index]
        record = records[index] if index < len(records) else None
        if record is not None and record.finished and edits.describes_file(self.ledger) and not needs_data:
            durations = (record.accepted_setup or record.setup)["duration"]
            if edits.duration_of(record) == stage.duration or not record.can_resume(record is records[-1]):
                size = record.setup["batch_size"]["global batch size"]
                batches = record.epoch_length
                shape = Shape(size, batches and batches * size, record.elapsed.token // max(record.elapsed.sample, 1))
                loader = FinishedData(batches, self.continues_epoch(index + 1))
                return PlannedStage(stage, record, loader, shape, parse_span(durations["duration"]))
        timed = [*self.curriculum.algorithms, *stage.algorithms, self.curriculum.scheduler, stage.scheduler]
        shape = self.data.shape_of(index, stage, needs_tokens="tok" in map(unit_of, timed))
        duration = Span(shape.epoch_batches or 0, "ba") if stage.ramps else parse_span(stage.duration)
        return PlannedStage(stage, record, self.data.train_loader(stage, shape), shape, duration)

    def continues_epoch(self, index: int) -> bool:
        """Whether there is such a stage, and it continues the epoch that it finds."""
        return index < len(self._as_trained) and self._continues_epoch(index, self._as_trained[index])

    def _continues_epoch(self, index: int, stage: Stage) -> bool:
        """Whether the ``stage`` at ``index`` begins within the last epoch of the stage before, or of the trunk's."""
        if index == 0:
            last = self.ledger.trunks_last
            if last is None or not branch.continues_data(self.curriculum, self.ledger):
                return False
            was_cut = self.ledger.branch is not None and self.ledger.branch.is_within_a_fit
            return was_cut if stage.is_mixture else not sources.was_a_mixture(last)
        return self._is_alike(self._as_trained[index - 1], stage) and not stage.is_mixture

    def _is_alike(self, before: Stage, stage: Stage) -> bool:
        """Whether two stages make the same batches of the same data."""
        size_of = self.curriculum.batch_size_of
        titles = [[self.data.title(name, one.max_seq_len) for name in one.data] for one in (before, stage)]
        return before.data == stage.data and titles[0] == titles[1] and size_of(before) == size_of(stage)


def _is_a_mixture_of(stage: Stage, record: FitRecord) -> bool:
    """Whether a stage began as a mixture of the datasets that it has now."""
    return sources.was_a_mixture(record) and edits.datasets_of(record) == list(stage.data)
