"""Check that a plan's components fit together. Such mistakes would otherwise show only when their turn comes."""

import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from composer.algorithms import EMA, SWA
from composer.core import Algorithm
from composer.models import ComposerClassifier, ComposerModel, HuggingFaceModel
from torch.utils.data import TensorDataset

from composer_ft.algorithms import SkipBatches
from composer_ft.composer_adapter.clock import span_of
from composer_ft.curriculum import destinations
from composer_ft.curriculum.config.names import is_import_path
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.curriculum.plan import Plan, is_built_empty
from composer_ft.curriculum.schedulers import units_in
from composer_ft.errors import CheckpointError
from composer_ft.objects.fields import count_of
from composer_ft.storage.retry import TransientError
from composer_ft.torch_utils.evaluating import without_side_effects
from composer_ft.utils.logging import first_few, warn

_MOST_PARAMETERS_TO_TRY = 500_000_000
"""A larger model takes too long on the CPU."""


def dry_run(plan: Plan) -> Plan:
    """Return the plan, or raise a ``CurriculumError`` for its first mistake."""
    _check_stage_times(plan)
    _check_run_times(plan)
    _check_layers(plan)
    _check_adapters(plan)
    _check_compiling(plan)
    _check_export(plan)
    _check_the_pretrained_is_spared(plan)
    _check_classes(plan)
    _try_the_data(plan)
    return plan


def require_huggingface(source: Source, model: ComposerModel, keys: Keys) -> None:
    if not isinstance(model, HuggingFaceModel):
        raise source.error(keys, "a Hugging Face folder needs a Hugging Face model. Export to safetensors instead")


def _check_stage_times(plan: Plan) -> None:
    """Refuse a time that never comes, which is no error to Composer."""
    for index, planned in enumerate(plan.stages):
        if planned.is_passed:
            continue
        stage = planned.stage
        for algorithm in planned.algorithms:
            if isinstance(algorithm, SkipBatches) and span_of(algorithm) == "fit" and planned.length is not None:
                unit = algorithm.start.unit.value
                if unit in ("ba", "sp", "tok") and int(algorithm.start) >= planned.length.count(unit):
                    cause = f"skip_batches starts at {algorithm.start} of the stage, past its end. For the run's time,"
                    raise plan.source.error(("stages", index, "algorithms"), f"{cause} add clock: run")
        timed: dict[Keys, object] = {
            ("algorithms",): [component.arguments for component in stage.algorithms],
            ("freeze",): stage.freeze,
            ("eval_interval",): stage.eval_interval,
            ("early_stop", "patience"): stage.early_stop and stage.early_stop.patience,
        }
        for keys, value in timed.items():
            if "tok" in units_in(value) and not plan.data.has_tokens(stage):
                raise plan.source.error(("stages", index, *keys), "counts tokens, but the stage's data has none")


def _check_run_times(plan: Plan) -> None:
    """Warn of a time in tokens at the top of the file, which stands still in a stage without tokens."""
    ahead = [planned.stage for planned in plan.stages if not planned.is_passed]
    timed = {
        "save_interval": plan.curriculum.save_interval,
        "eval_interval": plan.curriculum.eval_interval,
        "algorithms": [component.arguments for component in plan.curriculum.algorithms],
    }
    for key, value in timed.items():
        if "tok" in units_in(value) and (without := [stage.name for stage in ahead if not plan.data.has_tokens(stage)]):
            warn(f"{plan.source.place((key,))} counts tokens, but the data of {first_few(without)} has none.")


def _check_adapters(plan: Plan) -> None:
    """FSDP shards weights of one type together. Only linear adapters can be set apart from their block."""
    spec = plan.curriculum.model
    if plan.parallelism is None or not spec.arguments.get("lora") or is_import_path(spec.name):
        return
    others = (module for module in plan.model.modules() if not isinstance(module, torch.nn.Linear))
    trained = {weight.dtype for module in others for weight in module.parameters(False) if weight.requires_grad}
    if trained - {weight.dtype for weight in plan.model.parameters() if not weight.requires_grad}:
        raise plan.source.error(("model", "lora"), "with DoRA or on embeddings, FSDP needs the model in dtype: float32")


def _check_compiling(plan: Plan) -> None:
    if (config := plan.curriculum.compile_config) is not None:
        try:
            torch.compile(torch.nn.Identity(), **config)
        except (TypeError, RuntimeError, AttributeError) as error:
            raise plan.source.error(("compile_config",), str(error)) from None


def _check_layers(plan: Plan) -> None:
    replacing = [type(algorithm).__name__ for algorithm in plan.algorithms if algorithm.required_on_load()]
    if replacing and is_built_empty(plan.curriculum):
        raise plan.source.error(("model", "init_device"), f"must be cpu, as {first_few(replacing)} replaces layers")
    if _has_average(plan.algorithms):
        for index, planned in enumerate(plan.stages):
            if changing := _changing_layers(planned.algorithms):
                cause = f"{changing} changes layers that the run's average holds already. Put it at the top of the file"
                raise plan.source.error(("stages", index, "algorithms"), cause)


def _check_export(plan: Plan) -> None:
    if (asked := plan.curriculum.export) is None:
        return
    if asked.huggingface is not None:
        require_huggingface(plan.source, plan.model, ("export", "huggingface"))
        if changing := _changing_layers(chain(plan.algorithms, *(planned.algorithms for planned in plan.stages))):
            raise plan.source.error(("export", "huggingface"), f"{changing} makes a model that transformers lacks")
    if asked.averaged and not _has_average([*plan.algorithms, *plan.stages[-1].algorithms]):
        raise plan.source.error(("export", "averaged"), "needs ema or swa, at the top or in the last stage")
    for key, name in (("huggingface", asked.huggingface), ("safetensors", asked.safetensors)):
        if name is not None:
            path = Path(name).expanduser().absolute()
            existing = next(place for place in (path, *path.parents) if place.exists())
            is_the_file = key == "safetensors" and existing == path
            folder = path.parent if is_the_file else existing
            if not folder.is_dir() or not os.access(folder, os.W_OK) or (is_the_file and path.is_dir()):
                raise plan.source.error(("export", key), f"{path} cannot be written")


def _check_the_pretrained_is_spared(plan: Plan) -> None:
    if (asked := plan.curriculum.export) is None or not getattr(plan.model, "using_peft", False):
        return
    try:
        if asked.huggingface is not None:
            destinations.check_for_a_model(asked.huggingface, plan.curriculum, plan.model)
        if asked.safetensors is not None:
            destinations.check_for_factors(asked.safetensors, asked.huggingface)
    except TransientError:
        raise
    except CheckpointError as error:
        raise plan.source.error(("export",), str(error)) from None


def _has_average(algorithms: Iterable[Algorithm]) -> bool:
    return any(isinstance(algorithm, EMA | SWA) for algorithm in algorithms)


def _changing_layers(algorithms: Iterable[Algorithm]) -> str:
    """Name the algorithms that change the model's layers. Low precision keeps their names and shapes."""
    names = (type(algorithm).__name__ for algorithm in algorithms if algorithm.required_on_load())
    return first_few(name for name in names if "LowPrecision" not in name)


def _check_classes(plan: Plan) -> None:
    model = plan.model
    if not isinstance(model, ComposerClassifier) or model.num_classes is None:
        return
    counts = [len(plan.context.classes)]
    for name, dataset in plan.data.built.items():
        if isinstance(dataset, TensorDataset) and not is_import_path(plan.curriculum.datasets[name].name):
            counts.append(int(dataset.tensors[1].max()) + 1)
    if max(counts) > model.num_classes:
        raise plan.source.error(("model", "num_classes"), f"the data has {max(counts)} classes")


def _try_the_data(plan: Plan) -> None:
    """Put a sample of each dataset through the model. A model of the user's may need a GPU, so it is spared."""
    model = plan.model
    spec = plan.curriculum.model
    is_large = sum(count_of(parameter) for parameter in model.parameters()) > _MOST_PARAMETERS_TO_TRY
    is_large |= any(parameter.is_meta for parameter in model.parameters())
    if is_large or not plan.ledger_describes_file or is_import_path(spec.name) or "load_arguments" in spec.arguments:
        return
    uses: dict[tuple[Any, ...], Keys] = {(None, name): ("datasets", name) for name in plan.eval_loaders}
    for index, planned in enumerate(plan.stages):
        if not planned.is_passed:
            uses.setdefault((planned.stage.max_seq_len, *planned.stage.data), ("stages", index, "data"))
    for (length, *names), keys in uses.items():
        try:
            if (batch := plan.data.first_batch(names, length)) is not None:
                with without_side_effects(model):
                    model.loss(model(batch), batch)
        except Exception as error:
            raise plan.source.error(keys, f"the model cannot take the samples of {first_few(names)}: {error}") from None
