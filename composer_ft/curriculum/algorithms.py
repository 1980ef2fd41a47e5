"""Build a curriculum's algorithms, and count each one's times from the start of its stage or of the run."""

import torch
from composer.algorithms import GradientClipping
from composer.core import Algorithm
from composer.models import HuggingFaceModel

from composer_ft.algorithms import Freeze
from composer_ft.curriculum.build import build
from composer_ft.curriculum.config import names
from composer_ft.curriculum.config.schema import Component
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.curriculum.schedulers import units_in
from composer_ft.schedulers import over_fit, over_run
from composer_ft.utils.parsing import unknown

_CLIPPING_TYPES = ("adaptive", "norm", "value")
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
    source: Source, keys: Keys, component: Component, model: torch.nn.Module, no_length: dict[str, str | None]
) -> Algorithm:
    """Build one algorithm. ``no_length`` says, for the ``stage`` and the ``run``, why the length is unknown."""
    name = component.name
    arguments = component.arguments
    is_in_a_stage = keys[0] == "stages"
    clock = arguments.pop("clock", "stage" if is_in_a_stage else "run")
    if not isinstance(clock, str) or clock not in _CLOCKS:
        raise source.error((*keys, "clock"), unknown("clock", clock, _CLOCKS))
    algorithm = build(source, keys, "algorithm", Component.of(name, **arguments))
    kind = type(algorithm).__name__
    if is_in_a_stage and kind in _OUTLAST_A_STAGE:
        raise source.error(keys, f"{name} {_OUTLAST_A_STAGE[kind]} for good, so it belongs at the top of the file")
    if getattr(algorithm, "schedule_swa_lr", False):
        raise source.error((*keys, "schedule_swa_lr"), "the scheduler sets the learning rate: give the stage one")
    if isinstance(algorithm, GradientClipping) and algorithm.clipping_type not in _CLIPPING_TYPES:
        raise source.error((*keys, "clipping_type"), unknown("type", algorithm.clipping_type, _CLIPPING_TYPES))
    takes_pairs = any(isinstance(getattr(algorithm, key, None), int) for key in ("input_key", "target_key"))
    if takes_pairs and isinstance(model, HuggingFaceModel):
        raise source.error(keys, f"{name} is for batches of (input, target), and this model's are dicts of tokens")
    if isinstance(algorithm, Freeze):
        try:
            algorithm.check(model)
        except ValueError as error:
            raise source.error(keys, str(error)) from None

    needs_length = kind in _READ_THE_DURATION or names.is_import_path(name) or "dur" in units_in(component.arguments)
    if needs_length and no_length[clock] is not None:
        raise source.error(keys, f"{name} needs the length of the {clock}, but {no_length[clock]}")
    # Without a length, the run's clock is the trainer's own.
    return _CLOCKS[clock](algorithm) if needs_length or clock == "stage" else algorithm
