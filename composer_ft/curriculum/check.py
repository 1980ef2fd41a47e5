"""Find the mistakes in a curriculum that show without building anything. It needs no torch."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from composer_ft.checkpoint.files import SCHEMES
from composer_ft.curriculum.schema import Curriculum, EarlyStop, Export, Stage
from composer_ft.curriculum.source import Keys, Source
from composer_ft.errors import CurriculumError
from composer_ft.spelling import unknown

_MOST_MISTAKES = 20


def validate(source: Source) -> Curriculum:
    try:
        curriculum = Curriculum.model_validate(source.values)
    except ValidationError as invalid:
        mistakes = list(_causes(invalid.errors()))
    else:
        mistakes = list(_contradictions(curriculum))
    if mistakes:
        lines = [str(source.error(*each)) for each in mistakes[:_MOST_MISTAKES]]
        raise CurriculumError(
            "\n".join(lines + [f"And {len(mistakes) - len(lines)} more."] * (len(mistakes) > len(lines)))
        )
    return curriculum


def _contradictions(curriculum: Curriculum) -> Iterator[tuple[Keys, str]]:
    def unknown_datasets(keys: Keys, used: list[str]) -> Iterator[tuple[Keys, str]]:
        for name in used:
            if name not in curriculum.datasets:
                yield keys, unknown("dataset", name, curriculum.datasets)

    if (scheme := curriculum.save_folder.partition("://"))[1] and scheme[0] not in SCHEMES:
        yield ("save_folder",), unknown("object store", scheme[0], SCHEMES)
    try:
        curriculum.retention()
    except ValueError as error:
        yield (str(error).split()[0].removesuffix("=0"),), str(error)
    if curriculum.best_metric and (label := curriculum.best_metric.rpartition("/")[0]) not in curriculum.all_scored():
        hint = unknown("evaluation set", label, curriculum.all_scored())
        yield ("best_metric",), f"takes an evaluation set and a metric, such as held_out/CrossEntropy: {hint}"
    if curriculum.export is not None and not (curriculum.export.huggingface or curriculum.export.safetensors):
        yield ("export",), "needs huggingface or safetensors, to say where to write"
    yield from unknown_datasets(("eval_datasets",), curriculum.eval_datasets)
    seen: set[str] = set()
    for index, stage in enumerate(curriculum.stages):
        at: Keys = ("stages", index)
        if stage.name in seen:
            yield (*at, "name"), f"an earlier stage is named {stage.name!r} too"
        seen.add(stage.name)
        for name, weight in stage.data.items():
            yield from unknown_datasets((*at, "data", name) if stage.is_mixture else (*at, "data"), [name])
            if weight is None and len(stage.data) > 1:
                yield (*at, "data", name), "needs a weight"
        for end in (0, 1) if stage.is_mixture else ():
            if not any(weight and weight[end] for weight in stage.data.values()):
                yield (*at, "data"), "the weights are all 0"
                break
        yield from unknown_datasets((*at, "eval_datasets"), stage.eval_datasets or [])
        if (stop := stage.early_stop) is None:
            continue
        yield from unknown_datasets((*at, "early_stop", "dataset"), [stop.dataset] if stop.dataset else [])
        if stop.patience is None and stop.target is None:
            yield (*at, "early_stop"), "needs a patience, a target, or both"
        if stop.dataset is None and len(curriculum.often_scored_in(stage)) != 1:
            yield (*at, "early_stop"), "needs dataset, to say which evaluation set to watch"
        if (stage.eval_interval or curriculum.eval_interval or "sec").endswith("sec"):
            yield (*at, "early_stop"), "needs an eval_interval in ep, ba, sp or tok, here or at the top"


def _causes(errors: list[Any]) -> Iterator[tuple[Keys, str]]:
    for error in errors:
        keys = tuple(key for key in error["loc"] if key != "[key]")
        if error["type"] == "extra_forbidden":
            section: Any = (
                {"early_stop": EarlyStop, "export": Export}.get(str(keys[-2]), Stage) if keys[1:] else Curriculum
            )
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
