"""How each stage of a curriculum reads its data. This needs no model, so ``batch`` shares it with ``run``."""

from collections.abc import Iterator, Sequence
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
        for stage in curriculum.stages:
            is_continued = not stage.is_mixture and self._continues_a_source(stage, self._as_trained)
            self._as_trained.append(sources.as_a_mixture(stage) if is_continued else stage)
        self._last_loader: tuple[int, Any] = (-1, None)
        """The last that was built, after the index of its stage."""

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
        return PlannedStage(stage, record, self._loader(index, stage, shape), shape, duration)

    def continues_epoch(self, index: int) -> bool:
        """Whether there is such a stage, and it begins within the last epoch of the stage before, or of the trunk's."""
        stages = self.curriculum.stages
        if index == len(stages):
            return False
        stage = stages[index]
        if index == 0:
            was_cut = self.ledger.branch is not None and self.ledger.branch.is_within_a_fit
            return branch.continues_data(self.curriculum, self.ledger) and (was_cut or not stage.is_mixture)
        before = stages[index - 1]
        size_of = self.curriculum.batch_size_of
        titles = [[self.data.title(name, one.max_seq_len) for name in one.data] for one in (before, stage)]
        is_alike = before.data == stage.data and titles[0] == titles[1] and size_of(before) == size_of(stage)
        return is_alike and not stage.is_mixture

    def passes_begun_anew(self) -> Iterator[tuple[str, str]]:
        """Yield each dataset that the trunk left within a pass and that begins another, with the stage that does."""
        trunks = self.ledger.records[: self.ledger.inherited]
        left_by = {name: record for record in trunks for name in edits.datasets_of(record)}
        for index, stage in enumerate(self._as_trained):
            for name in [name for name in stage.data if name in left_by]:
                is_continued = self.continues_epoch(index) or self._takes_up_the_pass(stage, name, left_by[name])
                if not is_continued:
                    yield name, stage.name
                if not (is_continued and sources.Use.of_stage(stage).may_leave_a_pass_open):
                    del left_by[name]

    def _takes_up_the_pass(self, stage: Stage, name: str, record: FitRecord) -> bool:
        """Whether a stage with an epoch of its own reads what the trunk's ``record`` has left of a dataset, if any."""
        if sources.was_a_mixture(record):
            return stage.is_mixture
        if self.curriculum.kind_of(name) == "hf" and self.curriculum.is_a_built_in_stream(name):
            return True
        is_counted = editions.continues_sources(self.edition) and sources.plain_use(record) is not None
        return record.has_ended_its_pass or (stage.is_mixture and is_counted)

    def _continues_a_source(self, stage: Stage, before: Sequence[Stage]) -> bool:
        """Whether a stage on one dataset takes up a pass that those ``before`` it, as they train, have left open."""
        index = len(before)
        ledger = self.ledger
        if index < len(ledger.own_records):
            return _is_a_mixture_of(stage, ledger.own_records[index])
        if self.continues_epoch(index):
            return before[-1].is_mixture if before else sources.was_a_mixture(ledger.records[ledger.inherited - 1])
        earlier = [*map(sources.Use.of_record, ledger.records[: ledger.inherited]), *map(sources.Use.of_stage, before)]
        is_open = editions.continues_sources(self.edition) and sources.finds_a_pass_open(stage, earlier)
        return is_open and not self.data.is_stream(*stage.data)

    def _loader(self, index: int, stage: Stage, shape: Shape) -> Any:
        """The trainer continues an epoch only on the same dataset object, so a mixture of one is handed on."""
        before, loader = self._last_loader
        if not (stage.is_mixture and index == before + 1 > 0 and self.continues_epoch(index)):
            loader = self.data.train_loader(stage, shape)
        self._last_loader = index, loader
        return loader


def _is_a_mixture_of(stage: Stage, record: FitRecord) -> bool:
    """Whether a stage began as a mixture of the datasets that it has now."""
    return sources.was_a_mixture(record) and edits.datasets_of(record) == list(stage.data)
