"""Build the parts that a curriculum names."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from composer import optim

from composer_ft.curriculum import builtins
from composer_ft.curriculum.schema import Part
from composer_ft.curriculum.source import Keys, Source, unknown
from composer_ft.schedulers import WarmupStableDecayScheduler

# The names are llm-foundry's, where it has one.
_KNOWN: dict[str, dict[str, Callable[..., Any]]] = {
    "model": {"mlp": builtins.mlp},
    "dataset": {"digits": builtins.digits},
    "optimizer": {
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
        "decoupled_adamw": optim.DecoupledAdamW,
        "decoupled_sgdw": optim.DecoupledSGDW,
        "sgd": torch.optim.SGD,
    },
    "scheduler": {
        "constant": optim.ConstantScheduler,
        "constant_with_warmup": optim.ConstantWithWarmupScheduler,
        "cosine": optim.CosineAnnealingScheduler,
        "cosine_with_warmup": optim.CosineAnnealingWithWarmupScheduler,
        "linear_decay": optim.LinearScheduler,
        "linear_decay_with_warmup": optim.LinearWithWarmupScheduler,
        "warmup_stable_decay": WarmupStableDecayScheduler,
    },
}


def build(source: Source, keys: Keys, kind: str, part: Part, *leading: Any) -> Any:
    """Call what ``part`` names with ``leading`` and the part's own arguments. ``keys`` is its place in the file."""
    factory, arguments = _factory(source, (*keys, "name"), kind, part.name), part.model_extra or {}
    parameters = inspect.signature(factory).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        accepted = list(parameters)[len(leading) :]
        for name in arguments:
            if name not in accepted:
                raise source.error((*keys, name), unknown(f"argument of {part.name}", name, accepted))
    try:
        return factory(*leading, **arguments)
    except Exception as error:
        if part.name not in _KNOWN[kind]:
            error.add_note(str(source.error(keys, f"while building {part.name}")))
            raise  # The user's own code, for which a traceback helps.
        raise source.error(keys, f"cannot build {part.name}: {error}") from None


def _factory(source: Source, keys: Keys, kind: str, name: str) -> Callable[..., Any]:
    if name in _KNOWN[kind]:
        return _KNOWN[kind][name]
    module_name, _, attribute = name.rpartition(".")
    if not all(piece.isidentifier() for piece in module_name.split(".")):
        raise source.error(keys, f"{unknown(kind, name, _KNOWN[kind])} An import path works too.")
    if (beside_the_file := str(source.path.resolve().parent)) not in sys.path:
        sys.path.insert(0, beside_the_file)
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise source.error(keys, f"cannot import {module_name}: {error}") from None
    factory: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(factory):
        public = (each for each in dir(module) if not each.startswith("_"))
        raise source.error(keys, unknown(f"function or class of {module_name}", attribute, public))
    return factory
