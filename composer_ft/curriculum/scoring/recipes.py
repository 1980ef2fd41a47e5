"""Digest all that decides a score besides the checkpoint, so that a kept score is used only while it holds."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from composer.models import ComposerModel, HuggingFaceModel

from composer_ft.curriculum.config.schema import Component, Curriculum, Stage
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.curriculum.scoring import own_code
from composer_ft.curriculum.scoring.restored import build_algorithms
from composer_ft.data.identity import describe_data, length_of
from composer_ft.objects import fields
from composer_ft.storage.manifest import checksum_of
from composer_ft.torch_utils.equality import bytes_of


def recipe_of(curriculum: Curriculum, model: ComposerModel, loader: Any, imported: Iterable[str]) -> str:
    """That of one evaluation set. ``imported`` are the modules that building the model has imported.

    It reads the batches, as a dataset's own digest may go by sizes or by samples.
    """
    batches = xxhash.xxh3_128()
    for batch in islice(loader, curriculum.eval_subset_num_batches):
        for part in _parts_of(batch):
            batches.update(part)
    metrics = model.get_metrics(is_train=False)
    modules = [type(part).__module__ for holder in (model, *metrics.values()) for part in holder.modules()]
    code = own_code.digests_of(curriculum.model.name, [*modules, *imported])
    keys = curriculum.model_dump(include={"precision", "eval_subset_num_batches"})
    # On several ranks, a subset can reach further than the batches that were read.
    described = describe_data(loader, length_of(loader))["data"]
    return checksum_of([batches.hexdigest(), described, sorted(metrics), code, keys])


def code_of_algorithms(source: Source, curriculum: Curriculum, model: ComposerModel) -> dict[str, list[str]]:
    """By their names in the file. Each is built, as that imports its modules."""
    placed: dict[Keys, list[Component]] = {(): curriculum.algorithms}
    placed |= {("stages", index): stage.algorithms for index, stage in enumerate(curriculum.stages)}
    return {
        component.name: own_code.digests_of(component.name, [type(algorithm).__module__])
        for at, components in placed.items()
        for component, algorithm in zip(components, build_algorithms(source, at, components, model), strict=True)
    }


def configuration_of(model: ComposerModel) -> str | None:
    """That of a Hugging Face network, which comes from a file that no checkpoint describes."""
    return model.config.to_json_string() if isinstance(model, HuggingFaceModel) else None


def settings_of(curriculum: Curriculum, stage: Stage, code: Mapping[str, list[str]], configuration: str | None) -> str:
    """What may differ from stage to stage, or from machine to machine. Scores of other settings are comparable."""
    algorithms = [*curriculum.algorithms, *stage.algorithms]
    keys = curriculum.model_dump(include={"rank_invariant", "compile_config", "best_metric"})
    named = [[one.name, one.arguments, code[one.name]] for one in algorithms]
    return checksum_of(
        [repr([named, keys, configuration]), curriculum.microbatch_size_of(stage), torch.cuda.is_available()]
    )


def _parts_of(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield repr((value.dtype, value.shape))
        yield bytes_of(value).numpy().data
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield repr((value.dtype, value.shape))
        yield value.tobytes()
    elif isinstance(value, Mapping):
        yield from _parts_of(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple | np.ndarray):
        yield f"[{len(value)}]"
        for part in value:
            yield from _parts_of(part)
    elif dataclasses.is_dataclass(value):
        yield from _parts_of(fields.attributes_of(value))
    else:  # Any other object's text may hold its address.
        yield ascii(value if isinstance(value, str | bytes | int | float | np.generic) else type(value))
