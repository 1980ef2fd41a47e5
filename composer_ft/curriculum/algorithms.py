"""Build a curriculum's algorithms, and put each on its clock."""

from typing import Any

import torch
from composer.algorithms import GradientClipping
from composer.core import Algorithm
from composer.models import HuggingFaceModel

from composer_ft.algorithms import Freeze
from composer_ft.curriculum import names
from composer_ft.curriculum.build import build
from composer_ft.curriculum.curves import times_in
from composer_ft.curriculum.schema import Part
from composer_ft.curriculum.source import Keys, Source
from composer_ft.schedulers import over_fit, over_run
from composer_ft.spelling import unknown

_CLIPPING_TYPES = ("adaptive", "norm", "value")
_BATCH_KEYS = ("input_key", "target_key")
_CLOCKS = {"stage": over_fit, "run": over_run}
_READ_THE_DURATION = (
    "EMA",
    "LayerFreezing",
    "ProgressiveResizing",
    "SelectiveBackprop",
    "SeqLengthWarmup",
    "StochasticDepth",
    "SWA",
)
_OUTLAST_A_STAGE = {
    "SAM": "replaces the optimizer",
    "LayerFreezing": "freezes layers",
    **dict.fromkeys(("AugMix", "ColOut", "RandAugment"), "changes the dataset's transform"),
}


def build_algorithm(
    source: Source, keys: Keys, part: Part, model: torch.nn.Module, no_length: dict[str, str | None]
) -> Algorithm:
    """``no_length`` says for the ``stage`` and the ``run`` why its length is not known, if it is not."""
    arguments, is_in_a_stage = part.arguments, keys[0] == "stages"
    clock = arguments.pop("clock", "stage" if is_in_a_stage else "run")
    if not isinstance(clock, str) or clock not in _CLOCKS:
        raise source.error((*keys, "clock"), unknown("clock", clock, _CLOCKS))
    algorithm: Any = build(source, keys, "algorithm", Part.of(part.name, **arguments))
    if not isinstance(algorithm, Algorithm):
        raise source.error(keys, f"must build an Algorithm, not a {type(algorithm).__name__}")
    kind, times = type(algorithm).__name__, times_in(part)
    if is_in_a_stage and kind in _OUTLAST_A_STAGE:
        raise source.error(keys, f"{part.name} {_OUTLAST_A_STAGE[kind]} for good, so it belongs at the top of the file")
    if getattr(algorithm, "schedule_swa_lr", False):
        raise source.error((*keys, "schedule_swa_lr"), "the curriculum's scheduler sets the rate: give the stage one")
    if isinstance(algorithm, GradientClipping) and algorithm.clipping_type not in _CLIPPING_TYPES:
        raise source.error((*keys, "clipping_type"), unknown("type", algorithm.clipping_type, _CLIPPING_TYPES))
    if isinstance(model, HuggingFaceModel) and any(
        isinstance(getattr(algorithm, key, None), int) for key in _BATCH_KEYS
    ):
        raise source.error(keys, f"{part.name} is for batches of (input, target), and this model's are dicts of tokens")
    if isinstance(algorithm, Freeze):
        try:
            algorithm.check(model)
        except ValueError as error:
            raise source.error(keys, str(error)) from None

    needs_length = kind in _READ_THE_DURATION or names.is_import_path(part.name) or any("dur" in each for each in times)
    if needs_length and no_length[clock] is not None:
        raise source.error(keys, f"{part.name} needs the length of the {clock}, but {no_length[clock]}")
    # Without a length, the run's clock is the trainer's own.
    return _CLOCKS[clock](algorithm) if needs_length or clock == "stage" else algorithm
