"""Refuse an export that would spoil a pretrained model. A checkpoint of LoRA lacks the frozen weights."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors

from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.errors import CheckpointError
from composer_ft.storage.registry import backend_for

_WEIGHTS_OF_A_WHOLE_MODEL = ("model.safetensors", "model.safetensors.index.json")
_LOADED_AS_A_MODEL = re.compile(r"(model(\.\w+)?|.*-\d+-of-\d+)\.safetensors")


def check_for_a_model(folder: str, curriculum: Curriculum, model: Any) -> None:
    """A whole model may replace any but that on which ``model``'s adapters sit."""
    if not (model.using_peft and (pretrained := model.model.get_base_model().name_or_path)):
        return
    subfolder = (curriculum.model.arguments.get("load_arguments") or {}).get("subfolder") or ""
    path = _resolved(folder)
    if path.is_dir() and path in (_resolved(pretrained), _resolved(Path(pretrained, subfolder))):
        raise CheckpointError(f"{folder} holds the pretrained model, which the run still needs. Choose another folder.")


def check_for_an_adapter(folder: str) -> None:
    """transformers would load the adapter onto a model in its folder, and not onto the pretrained one."""
    if _has_a_whole_model(folder):
        raise CheckpointError(f"{folder} holds a whole model. Give the adapter another folder.")


def check_for_factors(path: str, of_a_model: str | None = None) -> None:
    """A file of LoRA's factors must not take the place of any model's weights, nor be preferred to its shards.

    ``of_a_model`` is a folder that a whole model is going to be written to.
    """
    folder, name = posixpath.split(path)
    gets_a_model = of_a_model is not None and _resolved(folder) == _resolved(of_a_model)
    is_loaded = _LOADED_AS_A_MODEL.fullmatch(name) and (gets_a_model or _has_a_configuration(folder))
    if is_loaded or _has_other_weights(_resolved(path)):
        raise CheckpointError(
            f"{path} would take the place of a whole model's weights, but would have only LoRA's factors. "
            "Choose another name or folder."
        )


def has_factors(names: Iterable[str]) -> bool:
    return any(".lora_" in name for name in names)


def _has_other_weights(file: Path) -> bool:
    with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(file, "pt") as opened:
        return not has_factors(opened.keys())
    return False


def _has_a_whole_model(folder: str) -> bool:
    with contextlib.suppress(OSError):  # The write says what is wrong with the folder.
        return any(map(backend_for(folder or ".").exists, _WEIGHTS_OF_A_WHOLE_MODEL)) or _has_a_configuration(folder)
    return False


def _has_a_configuration(folder: str) -> bool:
    """Other programs have a ``config.json`` too."""
    with contextlib.suppress(OSError, TypeError, ValueError), backend_for(folder or ".").read("config.json") as file:
        return "model_type" in json.load(file)
    return False


def _resolved(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()
