"""Find the mistakes that lie between a plan's parts, and would otherwise show only when their turn comes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from composer.algorithms import EMA, SWA
from composer.core import Algorithm
from composer.models import ComposerClassifier, ComposerModel, HuggingFaceModel
from torch.utils.data import TensorDataset

from composer_ft.algorithms import SkipBatches
from composer_ft.clock import span_of
from composer_ft.curriculum.curves import times_in
from composer_ft.curriculum.names import is_import_path
from composer_ft.curriculum.plan import Plan
from composer_ft.curriculum.schema import Part
from composer_ft.curriculum.source import Keys, Source
from composer_ft.data import randomness
from composer_ft.notices import some, warn

_MOST_PARAMETERS_TO_TRY = 500_000_000
"""A larger model takes too long on the CPU."""


def rehearse(plan: Plan) -> Plan:
    _check_times(plan)
    _check_layers(plan)
    _check_export(plan)
    _check_classes(plan)
    _try_the_data(plan)
    return plan


def require_huggingface(source: Source, model: ComposerModel, keys: Keys) -> None:
    if not isinstance(model, HuggingFaceModel):
        raise source.error(keys, "a Hugging Face folder needs a Hugging Face model. Export to safetensors instead")


def _check_times(plan: Plan) -> None:
    """A time that never comes is no error to Composer."""
    curriculum, source = plan.curriculum, plan.source
    for index, planned in enumerate(plan.stages):
        stage, at = planned.stage, ("stages", index)
        if planned.is_passed:
            continue
        for algorithm in planned.algorithms:
            if isinstance(algorithm, SkipBatches) and span_of(algorithm) == "fit" and planned.length is not None:
                unit = algorithm.start.unit.value
                if unit in ("ba", "sp", "tok") and int(algorithm.start) >= planned.length.count(unit):
                    cause = f"skip_batches starts at {algorithm.start} of the stage, past its end. For the run's time,"
                    raise source.error((*at, "algorithms"), f"{cause} add clock: run")
        counted: dict[Keys, list[Any]] = {
            (*at, "algorithms"): [time for part in stage.algorithms for time in times_in(part)],
            (*at, "freeze"): times_in(Part.of("freeze", patterns=stage.freeze)),
            (*at, "eval_interval"): [stage.eval_interval],
            (*at, "early_stop", "patience"): [stage.early_stop and stage.early_stop.patience],
        }
        for keys, times in counted.items():
            if any(str(time).endswith("tok") for time in times) and not plan.data.has_tokens(stage):
                raise source.error(keys, "counts tokens, but the stage's data has none")
    at_the_top: dict[str, list[Any]] = {
        "save_interval": [curriculum.save_interval],
        "eval_interval": [curriculum.eval_interval],
        "algorithms": [time for part in curriculum.algorithms for time in times_in(part)],
    }
    for key, times in at_the_top.items():
        ahead = (
            each.stage for each in plan.stages if not each.is_passed and any(str(t).endswith("tok") for t in times)
        )
        if without := [stage.name for stage in ahead if not plan.data.has_tokens(stage)]:
            warn(f"{source.place((key,))} counts tokens, but the data of {some(without)} has none.")


def _check_layers(plan: Plan) -> None:
    if any(isinstance(each, EMA | SWA) for each in plan.algorithms):
        for index, planned in enumerate(plan.stages):
            if changing := _changing_layers(planned.algorithms):
                cause = f"{changing} changes layers that the run's average holds already. Put it at the top of the file"
                raise plan.source.error(("stages", index, "algorithms"), cause)


def _check_export(plan: Plan) -> None:
    if (asked := plan.curriculum.export) is None:
        return
    if asked.huggingface is not None:
        require_huggingface(plan.source, plan.model, ("export", "huggingface"))
        if changing := _changing_layers([*plan.algorithms, *(one for each in plan.stages for one in each.algorithms)]):
            raise plan.source.error(("export", "huggingface"), f"{changing} makes a model that transformers lacks")
    if asked.averaged and not any(isinstance(each, EMA | SWA) for each in plan.algorithms + plan.stages[-1].algorithms):
        raise plan.source.error(("export", "averaged"), "needs ema or swa, at the top or in the last stage")
    for key, name in (("huggingface", asked.huggingface), ("safetensors", asked.safetensors)):
        if name is not None:
            path = Path(name).expanduser().absolute()
            folder = next(each for each in (path, *path.parents)[key == "safetensors" :] if each.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK) or (key == "safetensors" and path.is_dir()):
                raise plan.source.error(("export", key), f"{path} cannot be written")


def _changing_layers(algorithms: list[Algorithm]) -> str:
    """Low precision keeps the layers' names and shapes."""
    return some(
        name for each in algorithms if each.required_on_load() and "LowPrecision" not in (name := type(each).__name__)
    )


def _check_classes(plan: Plan) -> None:
    model = plan.model
    if not isinstance(model, ComposerClassifier) or model.num_classes is None:
        return
    counts = [len(plan.context.classes or ())]
    for name, dataset in plan.data.built.items():
        if isinstance(dataset, TensorDataset) and not is_import_path(plan.curriculum.datasets[name].name):
            counts.append(int(dataset.tensors[1].max()) + 1)
    if max(counts) > model.num_classes:
        raise plan.source.error(("model", "num_classes"), f"the data has {max(counts)} classes")


def _try_the_data(plan: Plan) -> None:
    """Put a sample of each dataset through the model. A model of the user's may need a GPU, so it is spared."""
    model, part = plan.model, plan.curriculum.model
    is_large = sum(parameter.numel() for parameter in model.parameters()) > _MOST_PARAMETERS_TO_TRY
    if is_large or not plan.keeps_words or is_import_path(part.name) or "load_arguments" in part.arguments:
        return
    uses: dict[tuple[str, ...], Keys] = {(name,): ("datasets", name) for name in plan.eval_loaders}
    for index, planned in enumerate(plan.stages):
        if not planned.is_passed:
            uses.setdefault(tuple(planned.stage.data), ("stages", index, "data"))
    for names, keys in uses.items():
        try:
            if (batch := plan.data.first_batch(list(names))) is not None:
                with _without_a_trace(model):
                    model.loss(model(batch), batch)
        except Exception as error:
            raise plan.source.error(keys, f"the model cannot take the samples of {some(names)}: {error}") from None


@contextlib.contextmanager
def _without_a_trace(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), randomness.preserved():
            model.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
