"""Write a checkpoint's weights for other tools."""

import contextlib
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from composer_ft.checkpoint.averaging import Mean
from composer_ft.checkpoint.weights import Weights, read_weights, refuse_overflow
from composer_ft.curriculum import destinations, editions, trained_with
from composer_ft.curriculum.config.schema import Curriculum, Export
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.dry_run import require_huggingface
from composer_ft.curriculum.plan import build_model
from composer_ft.curriculum.trained_template import saved_template
from composer_ft.errors import CheckpointError
from composer_ft.storage.backend import PARTIAL
from composer_ft.storage.registry import backend_for, is_url
from composer_ft.storage.retry import TransientError, checkpoint_error
from composer_ft.storage.store import Store
from composer_ft.utils.logging import first_few, log_info, warn

_CHUNK = 4 << 20
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_LOADED_IF_THERE = ("chat_template.jinja", "model.safetensors", "adapter_config.json", _ADAPTER_WEIGHTS)
"""What an earlier export may have left, which transformers would prefer to the new files, or add to them."""
_WRAPPERS = ("module.", "model.")
"""Where ``ComposerClassifier`` and ``HuggingFaceModel`` keep the network."""


def export_finished_run(source: Source, curriculum: Curriculum, asked: Export) -> None:
    """Write what the file's ``export`` asks for."""
    try:
        weights = read_weights(curriculum.run_folder, None, asked.averaged)
        if asked.safetensors is not None:
            write_safetensors(weights.tensors, asked.safetensors, asked.dtype)
        if asked.huggingface is not None:
            write_huggingface(source, curriculum, weights, asked.huggingface, asked.dtype)
    except TransientError:
        raise  # A restart finds the run finished, and exports again.
    except CheckpointError as error:
        raise source.error(("export",), f"the run has finished and is saved, but: {error}") from None


def write_safetensors(weights: dict[str, torch.Tensor], path: str, dtype: str | None = None) -> None:
    """Write one file, with the network's own names, so that it loads them without Composer."""
    if destinations.has_factors(weights):
        destinations.check_for_factors(path)
    prefix = next((wrapper for wrapper in _WRAPPERS if all(name.startswith(wrapper) for name in weights)), "")
    tensors = _for_safetensors({name.removeprefix(prefix): tensor for name, tensor in weights.items()}, dtype)
    folder, name = posixpath.split(path)
    if Path(path).expanduser().is_dir():
        raise CheckpointError(f"Cannot export to {path}, which is a folder.")
    with _whole_files_in(folder, name) as scratch:
        safetensors.torch.save_file(tensors, scratch / name, {"format": "pt"})
    log_info(f"Wrote {path}.")


def write_mean(mean: Mean, path: str, dtype: str | None = None) -> None:
    """Write the mean of several checkpoints as ``write_safetensors`` does."""
    if len(mean.singles) > 1 and destinations.has_factors(mean.shapes):
        warn(
            "This file has the means of LoRA's factors, whose product is not the mean of the checkpoints' updates. "
            "For that, export to a folder, with or without --adapter."
        )
    write_safetensors(mean.tensors(mean.shapes, getattr(torch, dtype) if dtype else None), path, dtype)


def write_huggingface(
    source: Source, curriculum: Curriculum, saved: Weights | Mean, folder: str, dtype: str | None = None
) -> None:
    """Build the curriculum's model, load the weights into it, and write a folder that transformers loads."""
    model = _model_for(source, curriculum, saved)
    from composer_ft.curriculum.components.models import adapters, for_export

    destinations.check_for_a_model(folder, curriculum, model)
    if isinstance(saved, Weights):
        model.load_state_dict(saved.tensors, strict=False)
        net = for_export.plain_network(model)
    elif model.using_peft:
        _load_mean(model.float(), saved)
        net = for_export.plain_network(model, lambda: adapters.merge_mean(model, saved))
    else:
        _load_mean(model if dtype is None else model.to(getattr(torch, dtype)), saved)  # So it is rounded only once.
        net = for_export.plain_network(model)
    _prepare_answers(curriculum, net, model.tokenizer, saved)
    if dtype is not None:
        for name, tensor in net.state_dict().items():
            refuse_overflow(name, tensor, getattr(torch, dtype))
        net.to(getattr(torch, dtype))
    with _replacing_an_export(folder) as scratch:
        for component in filter(None, (net, model.tokenizer)):
            component.save_pretrained(scratch)
    log_info(f"Wrote {folder}.")


def write_adapter(
    source: Source, curriculum: Curriculum, saved: Weights | Mean, folder: str, dtype: str | None = None
) -> None:
    """Write a folder that peft loads onto the pretrained model."""
    destinations.check_for_an_adapter(folder)
    model = _model_for(source, curriculum, saved)
    if not model.using_peft:
        raise source.error(("model",), "has no lora, so there is no adapter. Leave --adapter out to export the model")
    from composer_ft.curriculum.components.models import adapters

    net = model.model
    base = net.get_base_model()
    if isinstance(saved, Weights):
        model.load_state_dict(saved.tensors, strict=False)
    else:
        _load_mean(model, saved)
        adapters.join_factors(model, saved)
    arguments = curriculum.model.arguments
    tensors = _for_safetensors(adapters.tensors_of(net, arguments.get("load_arguments") or {}), dtype)
    if overrides := arguments.get("config_overrides"):
        warn(f"Load the pretrained model with the file's config_overrides, which an adapter cannot hold: {overrides}.")
    _prepare_answers(curriculum, base, model.tokenizer, saved)
    settings = base.generation_config if base.can_generate() else None
    with _replacing_an_export(folder) as scratch:
        safetensors.torch.save_file(tensors, scratch / _ADAPTER_WEIGHTS, {"format": "pt"})
        for component in filter(None, (adapters.config_of(net), settings, model.tokenizer)):
            component.save_pretrained(scratch)
    log_info(f"Wrote {folder}.")


def _model_for(source: Source, curriculum: Curriculum, saved: Weights | Mean) -> Any:
    """Build the curriculum's model, and check that it is the one whose weights were saved."""
    shapes = saved.shapes if isinstance(saved, Mean) else {name: one.shape for name, one in saved.tensors.items()}
    store = Store(backend_for(curriculum.run_folder))
    manifests = saved.manifests if isinstance(saved, Mean) else [saved.manifest]
    for manifest in manifests:
        ledger = store.ledger(manifest)
        if (doubt := trained_with.doubt(source, curriculum, manifest.number, ledger, ["model"])) is not None:
            warn(doubt)
    edition = editions.edition_of(trained_with.as_begun(curriculum, ledger))
    model: Any = build_model(source, trained_with.with_the_saved_seed(curriculum, ledger), edition)[0]
    require_huggingface(source, model, ("model",))
    own = {name: tensor.shape for name, tensor in model.state_dict().items()}
    if differing := [name for name in {**own, **shapes} if own.get(name) != shapes.get(name)]:
        raise CheckpointError(f"The checkpoint is not of the model in {source.path}: {first_few(differing)} differ.")
    if ledger.records[-1].setup.get("model", {}).get("frozen weights") != getattr(model, "base_digest", None):
        raise CheckpointError(f"{source.path}: the pretrained weights are not those that the adapters were trained on.")
    return model


def _load_mean(model: torch.nn.Module, mean: Mean) -> None:
    """Work it out in the model's own memory."""
    mean.fill(own := model.state_dict())
    model.load_state_dict(own, strict=False)  # For a layer whose state_dict gives copies.


def _prepare_answers(curriculum: Curriculum, net: Any, tokenizer: Any, saved: Weights | Mean) -> None:
    from composer_ft.curriculum.components.models import for_export

    if net.can_generate():
        for_export.load_generation_settings(net, curriculum.model.arguments.get("from_scratch", False))
    if (template := saved_template(saved.callbacks)) is not None:
        for_export.use_chat_template(net, tokenizer, template)


def _for_safetensors(weights: dict[str, torch.Tensor], dtype: str | None) -> dict[str, torch.Tensor]:
    seen: set[int] = set()
    tensors = {}
    for name, tensor in weights.items():
        if isinstance(tensor, torch.Tensor):
            place = tensor.untyped_storage().data_ptr()  # The format has no tied weights.
            kind = getattr(torch, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
            refuse_overflow(name, tensor, kind)
            tensors[name] = tensor.to(kind, copy=place in seen).contiguous()
            seen.add(place)
    return tensors


@contextlib.contextmanager
def _replacing_an_export(folder: str) -> Iterator[Path]:
    """As ``_whole_files_in``, and then remove what an earlier export has left that would be loaded too."""
    with _whole_files_in(folder, "export") as scratch:
        yield scratch
        stale = {name for name in _LOADED_IF_THERE if not (scratch / name).exists()}
    backend = backend_for(folder)
    try:
        for name in sorted(stale.intersection(backend.names())):
            backend.delete(name)
    except OSError as error:
        warn(f"If an earlier export has left any of {', '.join(sorted(stale))} in {folder}, delete them: {error}")


@contextlib.contextmanager
def _whole_files_in(place: str, name: str) -> Iterator[Path]:
    """Give a folder to write files to, which appear at ``place``, a path or a URL, only once all are written."""
    try:
        with _uploading_to(place) if is_url(place) else _moving_to(Path(place).expanduser(), name) as scratch:
            yield scratch
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"Cannot export to {place or '.'}: {error}") from None
    except OSError as error:
        raise checkpoint_error(f"Cannot export to {place or '.'}: {error}", error) from None


@contextlib.contextmanager
def _moving_to(folder: Path, name: str) -> Iterator[Path]:
    scratch = folder / f".{name}{PARTIAL}"
    try:
        shutil.rmtree(scratch, ignore_errors=True)  # A killed export has left it.
        scratch.mkdir(parents=True)
        yield scratch
        for path in scratch.iterdir():
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _uploading_to(url: str) -> Iterator[Path]:
    backend = backend_for(url)
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        for path in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
            name = path.relative_to(scratch).as_posix()
            with path.open("rb") as file, backend.create(name, path.stat().st_size) as upload:
                shutil.copyfileobj(file, upload, _CHUNK)
