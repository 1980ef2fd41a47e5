"""Write a checkpoint's weights for other tools."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from composer_ft.changes import compare, side_by_side
from composer_ft.checkpoint.files import PARTIAL
from composer_ft.checkpoint.weights import read_weights
from composer_ft.curriculum import edits
from composer_ft.curriculum.plan import build_model
from composer_ft.curriculum.rehearsal import require_huggingface
from composer_ft.curriculum.schema import Curriculum
from composer_ft.curriculum.source import Source
from composer_ft.errors import CheckpointError
from composer_ft.notices import say, some

_WRAPPERS = ("module.", "model.")
"""Where ``ComposerClassifier`` and ``HuggingFaceModel`` keep the network."""


def export_as_asked(source: Source, curriculum: Curriculum) -> None:
    asked = curriculum.export
    assert asked is not None
    try:
        weights = read_weights(edits.folder_of(curriculum), None, asked.averaged)
        if asked.safetensors is not None:
            write_safetensors(weights, Path(asked.safetensors).expanduser())
        if asked.huggingface is not None:
            write_huggingface(source, curriculum, weights, Path(asked.huggingface).expanduser())
    except CheckpointError as error:
        raise source.error(("export",), f"the run has finished and is saved, but: {error}") from None


def write_safetensors(weights: dict[str, torch.Tensor], path: Path) -> None:
    """Under the network's own names, so that it loads them without Composer."""
    prefix = next((each for each in _WRAPPERS if all(name.startswith(each) for name in weights)), "")
    seen: set[int] = set()
    tensors = {}
    for name, tensor in weights.items():
        if isinstance(tensor, torch.Tensor):
            place = tensor.untyped_storage().data_ptr()  # The format has no tied weights.
            tensors[name.removeprefix(prefix)] = (tensor.clone() if place in seen else tensor).contiguous()
            seen.add(place)
    with _whole_files_in(path.parent, path.name) as scratch:
        safetensors.torch.save_file(tensors, scratch / path.name, {"format": "pt"})
    say(f"Wrote {path}.")


def write_huggingface(source: Source, curriculum: Curriculum, weights: dict[str, torch.Tensor], folder: Path) -> None:
    last = edits.saved_ledger(curriculum).records[-1]
    trained_with = last.accepted_setup or last.setup
    if changes := compare(trained_with, edits.model_setup(curriculum)):
        raise source.error(("model",), f"is not what the run was trained with.\n{side_by_side(changes)}")
    model: Any = build_model(source, curriculum)[0]
    require_huggingface(source, model, ("model",))
    own = model.state_dict()
    unfit = [
        name
        for name in {**own, **weights}
        if name not in own or name not in weights or own[name].shape != weights[name].shape
    ]
    if unfit:
        raise CheckpointError(f"The checkpoint is not of the model in {source.path}: they differ in {some(unfit)}.")
    if trained_with.get("model", {}).get("frozen weights") != getattr(model, "base_digest", None):
        raise CheckpointError(
            f"The pretrained weights in {source.path} are not those that the adapters were trained on."
        )
    model.load_state_dict(weights, strict=False)
    net = model.model.merge_and_unload() if model.using_peft else model.model
    if hasattr(net.config, "use_cache"):
        net.config.use_cache = True
    with _whole_files_in(folder, "export") as scratch:
        for part in filter(None, (net, model.tokenizer)):
            part.save_pretrained(scratch)
    say(f"Wrote {folder}.")


@contextlib.contextmanager
def _whole_files_in(folder: Path, name: str) -> Iterator[Path]:
    """A place to write files, which appear in ``folder`` only once all are written."""
    scratch = folder / f".{name}{PARTIAL}"
    try:
        shutil.rmtree(scratch, ignore_errors=True)  # A killed export has left it.
        scratch.mkdir(parents=True)
        yield scratch
        for path in scratch.iterdir():
            path.replace(folder / path.name)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot export to {folder}: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
