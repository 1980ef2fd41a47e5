"""Build and check all that a curriculum's stages need, so that a mistake in the last shows before the first trains."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from composer.core import Evaluator, Time, Timestamp
from composer.models import ComposerModel
from composer.optim import ConstantScheduler
from composer.utils import reproducibility
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from composer_ft.curriculum.build import build
from composer_ft.curriculum.schema import Curriculum, Part
from composer_ft.curriculum.source import Keys, Source
from composer_ft.data import ResumableLoader
from composer_ft.data.identity import length_of
from composer_ft.schedulers import over_fit, over_run


@dataclass(frozen=True)
class PlannedStage:
    name: str
    loader: ResumableLoader
    duration: str
    batches: int
    optimizer: Optimizer | None
    scheduler: Callable[..., float]


@dataclass(frozen=True)
class Plan:
    model: ComposerModel
    optimizer: Optimizer
    evaluators: list[Evaluator]
    stages: list[PlannedStage]

    @property
    def batches(self) -> int:
        return sum(stage.batches for stage in self.stages)


def make_plan(source: Source, curriculum: Curriculum) -> Plan:
    used = dict.fromkeys([*(stage.data for stage in curriculum.stages), *curriculum.eval_datasets])
    datasets = {name: _dataset(source, curriculum, name) for name in used}
    reproducibility.seed_all(curriculum.seed)
    model = build(source, ("model",), "model", curriculum.model)
    if not isinstance(model, ComposerModel):
        raise source.error(("model",), f"must build a ComposerModel, not a {type(model).__name__}")

    size = curriculum.global_train_batch_size
    lengths = _stage_lengths(curriculum, {name: len(dataset) for name, dataset in datasets.items()})
    stages = []
    run_scheduler: Callable[..., float] = over_fit(ConstantScheduler())
    for index, (stage, batches) in enumerate(zip(curriculum.stages, lengths, strict=True)):
        loader = ResumableLoader(datasets[stage.data], size, shuffle=True, seed=curriculum.seed)
        if index == 0 and curriculum.scheduler is not None:
            whole_run = Time.from_batch(sum(lengths))
            run_scheduler = over_run(_scheduler(source, ("scheduler",), curriculum.scheduler, whole_run, loader))
        optimizer, scheduler = None, run_scheduler
        if stage.optimizer is not None:
            optimizer = build(source, ("stages", index, "optimizer"), "optimizer", stage.optimizer, model.parameters())
        if stage.scheduler is not None:
            keys, length = ("stages", index, "scheduler"), Time.from_timestring(stage.duration)
            scheduler = over_fit(_scheduler(source, keys, stage.scheduler, length, loader))
        stages.append(PlannedStage(stage.name, loader, stage.duration, batches, optimizer, scheduler))

    evaluators = [
        Evaluator(
            label=name,
            dataloader=ResumableLoader(datasets[name], size),
            eval_interval=curriculum.eval_interval or _at_the_end_only,
            device_eval_microbatch_size=curriculum.device_train_microbatch_size,
        )
        for name in dict.fromkeys(curriculum.eval_datasets)
    ]
    optimizer = build(source, ("optimizer",), "optimizer", curriculum.optimizer, model.parameters())
    return Plan(model, optimizer, evaluators, stages)


def _at_the_end_only(state: Any, event: Any) -> bool:
    return bool(event.value == "fit_end")


def _dataset(source: Source, curriculum: Curriculum, name: str) -> Any:
    # Seeded anew for each, so that adding a dataset changes no other.
    reproducibility.seed_all(curriculum.seed + 1 if curriculum.seed < reproducibility.MAX_SEED else 0)
    dataset = build(source, ("datasets", name), "dataset", curriculum.datasets[name])
    if isinstance(dataset, IterableDataset) or not length_of(dataset):
        raise source.error(("datasets", name), "must build a map-style dataset with at least one sample")
    return dataset


def _stage_lengths(curriculum: Curriculum, samples_in: dict[str, int]) -> list[int]:
    """Count each stage's batches. A stage on the data of the one before goes on in the same epoch."""
    size, lengths, position, previous = curriculum.global_train_batch_size, [], 0, None
    for stage in curriculum.stages:
        samples, duration = samples_in[stage.data], Time.from_timestring(stage.duration)
        per_epoch = math.ceil(samples / size)
        position = position if stage.data == previous else 0
        if duration.unit.value == "sp":
            epochs, rest = divmod(position * size + duration.value, samples)
            end = epochs * per_epoch + math.ceil(rest / size)
        else:
            end = duration.value * per_epoch if duration.unit.value == "ep" else position + duration.value
        lengths.append(end - position)
        position, previous = end % per_epoch, stage.data
    return lengths


def _scheduler(source: Source, keys: Keys, part: Part, length: Time, loader: ResumableLoader) -> Callable[..., float]:
    scheduler: Callable[..., float] = build(source, keys, "scheduler", part)
    if "." not in part.name:
        # Composer's schedulers check their arguments only when called, and read no more of the state than this.
        state = SimpleNamespace(timestamp=Timestamp(), max_duration=length, dataloader_len=Time.from_batch(len(loader)))
        try:
            scheduler(state)
        except (ValueError, TypeError, AttributeError, ZeroDivisionError, RuntimeError) as error:
            raise source.error(keys, f"{part.name} does not work over {length}: {error}") from None
    return scheduler
