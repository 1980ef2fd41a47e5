"""Validate a curriculum: find all the mistakes that show without building anything."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from composer_ft.curriculum.config.names import known_name
from composer_ft.curriculum.config.schema import Curriculum, EarlyStop, Export, Loss, Stage, StartFrom
from composer_ft.curriculum.config.source import Keys, Source, read
from composer_ft.errors import CurriculumError
from composer_ft.storage.registry import SCHEMES, why_not_served
from composer_ft.utils.parsing import unknown

_MOST_MISTAKES = 20
_SECTIONS: dict[str, Any] = {"early_stop": EarlyStop, "export": Export, "loss": Loss, "start_from": StartFrom}
_Mistakes = Iterator[tuple[Keys, str]]
"""The place and the cause of each."""


def load(path: Path, overrides: Sequence[str] = ()) -> tuple[Source, Curriculum]:
    """Read and validate a file. The ``Source`` gives later errors their lines."""
    source = read(path, overrides)
    return source, validate(source)


def validate(source: Source) -> Curriculum:
    """Return the curriculum, or raise a ``CurriculumError`` that lists its mistakes with their lines."""
    try:
        curriculum = Curriculum.model_validate(source.values)
    except ValidationError as invalid:
        mistakes = list(_reworded(invalid.errors()))
    else:
        mistakes = list(_contradictions(curriculum))
    if not mistakes:
        return curriculum
    lines = [f"{source.place(keys)}: {cause}" for keys, cause in mistakes[:_MOST_MISTAKES]]
    if len(mistakes) > _MOST_MISTAKES:
        lines.append(f"And {len(mistakes) - _MOST_MISTAKES} more.")
    raise CurriculumError("\n".join(lines))


def _contradictions(curriculum: Curriculum) -> _Mistakes:
    """Find the values that are valid alone, but not together."""
    scheme, is_url, _ = curriculum.save_folder.partition("://")
    if is_url and scheme not in SCHEMES:
        yield ("save_folder",), unknown("object store", scheme, SCHEMES)
    export = {} if curriculum.export is None else curriculum.export.model_dump(include={"huggingface", "safetensors"})
    for key, place in export.items():
        if place is not None and (problem := why_not_served(place)) is not None:
            yield ("export", key), problem
    if (start := curriculum.start_from) is not None:
        if (problem := why_not_served(start.run)) is not None:
            yield ("start_from", "run"), problem
        if len(points := start.model_dump(include={"stage", "step", "checkpoint"}, exclude_none=True)) > 1:
            yield ("start_from",), f"takes one of stage, step and checkpoint, but has {' and '.join(points)}"
    try:
        curriculum.retention()
    except ValueError as error:
        yield (str(error).split()[0].removesuffix("=0"),), str(error)  # The message begins with the key.
    evaluated = curriculum.all_eval_datasets()
    if curriculum.best_metric and (label := curriculum.best_metric.rpartition("/")[0]) not in evaluated:
        hint = unknown("evaluation set", label, evaluated)
        yield ("best_metric",), f"takes an evaluation set and a metric, such as held_out/CrossEntropy: {hint}"
    if curriculum.export is not None and not (curriculum.export.huggingface or curriculum.export.safetensors):
        yield ("export",), "needs huggingface or safetensors, to say where to write"
    if curriculum.eval_first and not evaluated:
        yield ("eval_first",), "needs eval_datasets"
    if curriculum.rank_invariant:
        yield from _against_invariance(curriculum)
    yield from _unknown_datasets(curriculum, ("eval_datasets",), curriculum.eval_datasets)
    for index, stage in enumerate(curriculum.stages):
        if any(earlier.name == stage.name for earlier in curriculum.stages[:index]):
            yield ("stages", index, "name"), f"an earlier stage is named {stage.name!r} too"
        for keys, cause in _stage_contradictions(curriculum, stage):
            yield ("stages", index, *keys), cause


def _against_invariance(curriculum: Curriculum) -> _Mistakes:
    if not all(isinstance(curriculum.microbatch_size_of(stage), int) for stage in curriculum.stages):
        yield ("rank_invariant",), "needs a number as device_train_microbatch_size, at the top or in every stage"
    if curriculum.device_eval_batch_size is not None:
        yield ("device_eval_batch_size",), "cannot go with rank_invariant, which evaluates in the training's batches"


def _stage_contradictions(curriculum: Curriculum, stage: Stage) -> _Mistakes:
    for name, weight in stage.data.items():
        yield from _unknown_datasets(curriculum, ("data", name) if stage.is_mixture else ("data",), [name])
        if weight is None and len(stage.data) > 1:
            yield ("data", name), "needs a weight"
    # The first weights of all ramps, and then the last.
    if not all(map(any, zip(*filter(None, stage.data.values()), strict=True))):
        yield ("data",), "the weights are all 0"
    yield from _against_the_loss(curriculum, stage)
    yield from _unknown_datasets(curriculum, ("eval_datasets",), stage.eval_datasets or [])
    if (stop := stage.early_stop) is None:
        return
    yield from _unknown_datasets(curriculum, ("early_stop", "dataset"), [stop.dataset] if stop.dataset else [])
    if stop.patience is None and stop.target is None:
        yield ("early_stop",), "needs a patience, a target, or both"
    if stop.dataset is None and len(curriculum.interval_eval_datasets(stage)) != 1:
        yield ("early_stop",), "needs dataset, to say which evaluation set to watch"
    interval = curriculum.eval_interval_of(stage)
    if interval is None or interval.endswith("sec"):
        yield ("early_stop",), "needs an eval_interval in ep, ba, sp or tok, here or at the top"


def _against_the_loss(curriculum: Curriculum, stage: Stage) -> _Mistakes:
    for name in filter(curriculum.datasets.__contains__, stage.data):
        is_pairs = curriculum.kind_of(name) == "preferences"
        if is_pairs and not stage.is_dpo:
            yield ("data",), f"{name} has preferences, which need loss: dpo in the stage, and no other data"
        if stage.is_dpo and not is_pairs:
            yield ("loss",), f"dpo needs datasets of the kind preferences, but {name} is {curriculum.kind_of(name)}"
    if stage.is_dpo and "fsdp" in (curriculum.parallelism_config or {}):
        yield ("loss",), "the reference of dpo cannot be saved under fsdp. Use fsdp2"
    algorithms = (*curriculum.algorithms, *stage.algorithms)
    if stage.is_dpo and any(known_name("algorithm", one.name) == "seq_length_warmup" for one in algorithms):
        yield ("loss",), "dpo cannot go with seq_length_warmup. Put that into the other stages"


def _unknown_datasets(curriculum: Curriculum, keys: Keys, names: list[str]) -> _Mistakes:
    return ((keys, unknown("dataset", name, curriculum.datasets)) for name in names if name not in curriculum.datasets)


def _reworded(errors: list[Any]) -> _Mistakes:
    """Put pydantic's errors into plain words."""
    for error in errors:
        keys = tuple(key for key in error["loc"] if key != "[key]")
        if error["type"] == "extra_forbidden":
            section = _SECTIONS.get(str(keys[-2]), Stage) if len(keys) > 1 else Curriculum
            cause = unknown("key", keys[-1], section.model_fields)
        elif error["type"] == "missing":
            cause = "this key is required"
        elif error["type"] == "model_type":
            cause = f"must hold keys with values, such as {{name: ...}}, not {error['input']!r:.60}"
        elif error["type"] == "value_error":
            cause = str(error["ctx"]["error"])
        elif error["type"] == "literal_error":
            cause = unknown("value", error["input"], error["ctx"]["expected"].split("'")[1::2])
        else:
            cause = f"{error['msg']}, not {error['input']!r:.60}"
        yield keys, cause
