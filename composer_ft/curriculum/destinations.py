"""Refuse an export that would spoil a pretrained model. A checkpoint of LoRA lacks the frozen weights."""

import contextlib
import json
import posixpath
import re
from pathlib import Path
from typing import Any

from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.errors import CheckpointError
from composer_ft.storage.registry import backend_for
from composer_ft.utils.logging import first_few

_OF_A_WHOLE_MODEL = ("config.json", "model.safetensors", "model.safetensors.index.json")
_DESCRIBES_A_MODEL = re.compile(r"(config|.*\.safetensors\.index.*)\.json")
_LOADED_AS_A_MODEL = re.compile(r"(model(\.\w+)?|.*-\d+-of-\d+)\.safetensors")


def check_for_a_model(folder: str, curriculum: Curriculum, model: Any) -> None:
    """A whole model may replace any but that on which ``model``'s adapters sit."""
    if not (model.using_peft and (pretrained := model.model.get_base_model().name_or_path)):
        return
    subfolder = (curriculum.model.arguments.get("load_arguments") or {}).get("subfolder") or ""
    path = Path(folder).expanduser()
    if path.is_dir() and path.resolve() in (Path(pretrained).resolve(), Path(pretrained, subfolder).resolve()):
        raise CheckpointError(f"{folder} holds the pretrained model, which the run still needs. Choose another folder.")


def check_for_an_adapter(folder: str) -> None:
    """transformers would load the adapter onto a model in its folder, and not onto the pretrained one."""
    if found := [name for name in _names_in(folder) if name in _OF_A_WHOLE_MODEL]:
        raise CheckpointError(f"{folder} holds a whole model ({first_few(found)}). Give the adapter another folder.")


def check_for_factors(path: str, of_a_model: str | None = None) -> None:
    """A file of LoRA's factors must not take the place of any model's weights, nor be preferred to its shards.

    ``of_a_model`` is a folder that a whole model is going to be written to.
    """
    folder, name = posixpath.split(path)
    descriptions = _descriptions_in(folder)
    has_a_model = b'"model_type"' in descriptions or (of_a_model is not None and _is_the_same(folder, of_a_model))
    if json.dumps(name).encode() in descriptions or (has_a_model and _LOADED_AS_A_MODEL.fullmatch(name)):
        raise CheckpointError(
            f"{path} would be loaded as the weights of the model in that folder, but would have only LoRA's factors. "
            "Choose another name or folder."
        )


def _descriptions_in(folder: str) -> bytes:
    """A model's configuration and indexes, any of which may name a file of its weights."""
    backend = backend_for(folder or ".")
    contents = []
    for name in filter(_DESCRIBES_A_MODEL.fullmatch, _names_in(folder)):
        with contextlib.suppress(OSError), backend.read(name) as file:
            contents.append(file.read())
    return b"".join(contents)


def _names_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):  # The write says what is wrong with the folder.
        return backend_for(folder or ".").names()
    return []


def _is_the_same(one: str, other: str) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()
