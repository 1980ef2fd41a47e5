"""Build and check all that a curriculum's stages need, so that a mistake in the last shows before the first trains."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from composer.core import Algorithm, Callback
from composer.loggers import LoggerDestination
from composer.models import ComposerClassifier, ComposerModel
from composer.utils import ParallelismConfig, reproducibility
from torch.optim import Optimizer

from composer_ft.counters import Span
from composer_ft.curriculum import curves, early_stop, edits
from composer_ft.curriculum.build import build
from composer_ft.curriculum.data import Data
from composer_ft.curriculum.hooks import build_algorithm
from composer_ft.curriculum.lengths import Amount, Shape
from composer_ft.curriculum.parts import Context
from composer_ft.curriculum.schema import Curriculum, Part, Stage
from composer_ft.curriculum.source import Keys, Source
from composer_ft.curriculum.values import parse_span
from composer_ft.data.finished import FinishedData
from composer_ft.ledger import FitRecord, Ledger
from composer_ft.notices import some, warn


@dataclass
class PlannedStage:
    stage: Stage
    record: FitRecord | None
    """What the ledger had of it at this start."""
    loader: Any
    shape: Shape
    duration: Span
    goes_on: bool
    """Whether it goes on in the epoch of the stage before."""
    start: Amount | None = None
    length: Amount | None = None
    scheduler: curves.Scheduler | None = None
    """Its own, not yet on any clock."""
    algorithms: list[Algorithm] = field(default_factory=list)

    @property
    def is_passed(self) -> bool:
        return isinstance(self.loader, FinishedData)


def build_model(source: Source, curriculum: Curriculum, scratch: Path | None = None) -> tuple[ComposerModel, Context]:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "composer_ft")
    cache = Path(curriculum.cache_dir or usual).expanduser().absolute()
    context = Context(source.folder, cache, scratch, curriculum.seed, max_seq_len=curriculum.max_seq_len)
    if curriculum.tokenizer is not None:
        part = Part.of("hf_tokenizer", name=curriculum.tokenizer)
        context.tokenizer = build(source, ("tokenizer",), "tokenizer", part, context=context)
    reproducibility.seed_all(curriculum.seed)
    model = build(source, ("model",), "model", curriculum.model, context=context)
    if not isinstance(model, ComposerModel):
        raise source.error(("model",), f"must build a ComposerModel, not a {type(model).__name__}")
    context.tokenizer = context.tokenizer or getattr(model, "tokenizer", None)
    context.max_seq_len = context.max_seq_len or getattr(model, "max_seq_len", None)
    context.takes_pairs = isinstance(model, ComposerClassifier)
    return model, context


class Plan:
    def __init__(self, source: Source, curriculum: Curriculum, ledger: Ledger, scratch: Path | None = None) -> None:
        """With a ``scratch`` folder, nothing is added to the cache."""
        self.source, self.curriculum = source, curriculum
        edits.check(source, curriculum, ledger)
        self.model, self.context = build_model(source, curriculum, scratch)
        self.data = Data(source, curriculum, self.context)
        self.unit = curves.unit_of(curriculum.scheduler)
        self.horizon: Span | None = None
        """The length of the run, where it is known."""
        self.stages: list[PlannedStage] = []
        self.follow(ledger)

        self.scheduler = self._run_scheduler()
        self.algorithms = self._algorithms(
            (), curriculum.algorithms, next(filter(None, map(_why_unknown, self.stages)), None)
        )
        self.callbacks = self._all("callback", curriculum.callbacks, Callback)
        self.loggers = self._all("logger", curriculum.loggers, LoggerDestination)
        self.stop_rules = [early_stop.rule_of(source, curriculum, n, self.model) for n in range(len(self.stages))]
        self.eval_loaders = {name: self.data.eval_loader(name) for name in curriculum.all_scored()}
        if self.eval_loaders and not self.model.get_metrics(is_train=False):
            raise source.error(("eval_datasets",), "the model has no evaluation metrics")
        self.optimizer = self.optimizer_of(None, self.model)
        self.base_rates = self._base_rates()
        self.parallelism = _parallelism(source, curriculum)

    def follow(self, ledger: Ledger) -> None:
        """Plan the stages for a run that has got as far as ``ledger``. Those that it has finished need no data."""
        stages, records = self.curriculum.stages, ledger.records
        self.keeps_words = edits.holds_the_files_words(ledger)
        self.stages = []
        for index, stage in enumerate(stages):
            record = records[index] if index < len(records) else None
            goes_on = bool(index) and self._shares_an_epoch(stages[index - 1], stage)
            if record is not None and self._can_pass(stage, record, is_last=index == len(records) - 1):
                next_goes_on = index + 1 < len(stages) and self._shares_an_epoch(stage, stages[index + 1])
                self.stages.append(_passed(stage, record, goes_on, next_goes_on))
            else:
                self.stages.append(self._planned(index, record, goes_on))
        self.lay_out(0, Amount(), 0)
        for index, planned in enumerate(self.stages):
            at, stage = ("stages", index), planned.stage
            if stage.scheduler is not None:
                if reason := _why_unknown(planned):
                    raise self.source.error((*at, "scheduler"), f"needs the length of the stage, but {reason}")
                keys = (*at, "scheduler")
                planned.scheduler = curves.build_scheduler(
                    self.source, keys, stage.scheduler, planned.duration, planned.shape
                )
            planned.algorithms = self._algorithms(at, stage.algorithms, _why_unknown(planned), stage.freeze)

    def lay_out(self, first: int, start: Amount | None, position: int) -> None:
        """Work out the stages from ``first`` on, which begins at ``start``, at batch ``position`` of an epoch."""
        for planned in self.stages[first:]:
            position, record = position if planned.goes_on else 0, planned.record
            planned.start, planned.length = start, planned.shape.length_of(planned.duration, position)
            position += planned.length.batches if planned.length else 0
            position %= planned.shape.epoch_batches or 1
            if record is not None and (planned.is_passed or record.stopped_early):
                planned.length, position = Amount.of(record.elapsed), record.now.batch_in_epoch
            start = start and planned.length and start + planned.length
        self.total = start
        self.horizon = None if start is None else Span(start.count(self.unit), self.unit)

    def optimizer_of(self, index: int | None, model: torch.nn.Module) -> Optimizer:
        """A new optimizer for a stage that has one, or for the run."""
        keys: Keys = ("optimizer",) if index is None else ("stages", index, "optimizer")
        part: Any = self.curriculum.optimizer if index is None else self.curriculum.stages[index].optimizer
        optimizer = build(self.source, keys, "optimizer", part, model.parameters())
        if not isinstance(optimizer, Optimizer):
            raise self.source.error(keys, f"must build a torch optimizer, not a {type(optimizer).__name__}")
        return optimizer

    def _can_pass(self, stage: Stage, record: FitRecord, is_last: bool) -> bool:
        saved = (record.accepted_setup or record.setup)["duration"].get("duration in the file")
        return self.keeps_words and record.finished and (saved == stage.duration or not record.can_go_on(is_last))

    def _shares_an_epoch(self, before: Stage, stage: Stage) -> bool:
        size_of = self.curriculum.batch_size_of
        return not stage.is_mixture and before.data == stage.data and size_of(before) == size_of(stage)

    def _planned(self, index: int, record: FitRecord | None, goes_on: bool) -> PlannedStage:
        stage = self.curriculum.stages[index]
        parts = [*self.curriculum.algorithms, *stage.algorithms, self.curriculum.scheduler, stage.scheduler]
        counts_tokens = any(curves.unit_of(part) == "tok" for part in parts)
        shape = self.data.shape_of(index, counts_tokens)
        duration = Span(shape.epoch_batches or 0, "ba") if stage.ramps else parse_span(stage.duration)
        return PlannedStage(stage, record, self.data.train_loader(stage, shape), shape, duration, goes_on)

    def _run_scheduler(self) -> curves.Scheduler | None:
        part, keys = self.curriculum.scheduler, ("scheduler",)
        if part is None or all(planned.scheduler for planned in self.stages):
            return None
        if self.horizon is None:
            raise self.source.error(
                keys,
                f"one curve needs the length of the run, but {self._why_no_horizon()}, or give each stage a scheduler",
            )
        if without := [each.stage.name for each in self.stages if each.length and not each.length.count(self.unit)]:
            raise self.source.error(keys, f"it counts {self.unit}, but the data of {some(without)} has none")
        return curves.build_scheduler(self.source, keys, part, self.horizon, self.stages[0].shape)

    def _why_no_horizon(self) -> str | None:
        return None if self.horizon else next(filter(None, map(_why_unknown, self.stages)))

    def _algorithms(
        self, at: Keys, parts: list[Part], no_stage_length: str | None, freeze: Any = None
    ) -> list[Algorithm]:
        placed = [((*at, "algorithms", number), part) for number, part in enumerate(parts)]
        placed += [((*at, "freeze"), Part.of("freeze", patterns=freeze))] if freeze else []
        no_length = {"stage": no_stage_length, "run": self._why_no_horizon() if placed else None}
        return [build_algorithm(self.source, keys, part, self.model, no_length) for keys, part in placed]

    def _all(self, kind: str, parts: list[Part], expected: type) -> list[Any]:
        built = [build(self.source, (f"{kind}s", number), kind, part) for number, part in enumerate(parts)]
        for number, each in enumerate(built):
            if not isinstance(each, expected):
                raise self.source.error(
                    (f"{kind}s", number), f"must build a {expected.__name__}, not a {type(each).__name__}"
                )
        return built

    def _base_rates(self) -> list[float]:
        """Each stage's. This also tries out the stages' optimizers, which have to be built when they begin."""
        rates, rate = [], float(self.optimizer.param_groups[0]["lr"])
        has_sam = any(type(algorithm).__name__ == "SAM" for algorithm in self.algorithms)
        for index, stage in enumerate(self.curriculum.stages):
            if stage.optimizer is not None:
                if has_sam:
                    raise self.source.error(
                        ("stages", index, "optimizer"), "SAM works only with the run's first optimizer"
                    )
                rate = float(self.optimizer_of(index, self.model).param_groups[0]["lr"])
            rates.append(rate if stage.lr is None else stage.lr)
        return rates


def _parallelism(source: Source, curriculum: Curriculum) -> ParallelismConfig | None:
    given = curriculum.parallelism_config or {}
    if {"fsdp", "fsdp2"} <= given.keys():
        raise source.error(("parallelism_config",), "takes fsdp or fsdp2, not both")
    if "fsdp" in given and not torch.cuda.is_available():
        warn("fsdp needs a GPU, and this machine has none. fsdp2 also runs on the CPU.")
    configs = {
        name: build(source, ("parallelism_config", name), "parallelism", Part.of(name, **(arguments or {})))
        for name, arguments in given.items()
    }
    return ParallelismConfig(**configs) if configs else None


def _passed(stage: Stage, record: FitRecord, goes_on: bool, next_goes_on: bool) -> PlannedStage:
    setup, done = record.accepted_setup or record.setup, record.elapsed
    size, batches = record.setup["batch_size"]["global batch size"], record.epoch_length
    shape = Shape(size, batches and batches * size, done.token // max(done.sample, 1))
    loader = FinishedData(batches, next_goes_on)
    return PlannedStage(stage, record, loader, shape, parse_span(setup["duration"]["duration"]), goes_on)


def _why_unknown(planned: PlannedStage) -> str | None:
    if planned.length is not None:
        return None
    return (
        f"{planned.stage.name!r} lasts {planned.duration} of a stream, which has no length. Give that in ba, sp or tok"
    )
