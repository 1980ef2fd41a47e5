"""The registry of built-in components: for each kind, the import path that each name in a curriculum stands for.

The names are llm-foundry's where it has one, and otherwise the class's in lower case with underscores.
Nothing is imported here, so a misspelt name shows at once.
"""

import re

_COMPONENTS = "composer_ft.curriculum.components"


def _classes(module: str, names: str, suffix: str = "") -> dict[str, str]:
    """Register classes of ``module`` under their names in snake case."""
    word_boundary = r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    return {re.sub(word_boundary, "_", name).lower(): f"{module}.{name}{suffix}" for name in names.split()}


KNOWN: dict[str, dict[str, str]] = {
    "model": {
        "mlp": f"{_COMPONENTS}.toys.mlp",
        "hf_causal_lm": f"{_COMPONENTS}.models.builders.causal_lm",
        "hf_classifier": f"{_COMPONENTS}.models.builders.classifier",
        "torchvision": f"{_COMPONENTS}.vision.model",
    },
    "tokenizer": {"hf_tokenizer": f"{_COMPONENTS}.models.builders.tokenizer"},
    "parallelism": {name.lower(): f"composer.utils.parallelism.{name}Config" for name in ("FSDP", "FSDP2", "TP")},
    "dataset": {
        "digits": f"{_COMPONENTS}.toys.digits",
        "spirals": f"{_COMPONENTS}.toys.spirals",
        "text": f"{_COMPONENTS}.tokens.text.text",
        "hf": f"{_COMPONENTS}.hf_data.dataset",
        "tokens": f"{_COMPONENTS}.tokens.token_files.tokens",
        "chat": f"{_COMPONENTS}.chat.builders.chat",
        "preferences": f"{_COMPONENTS}.chat.builders.preferences",
        "image_folder": f"{_COMPONENTS}.vision.image_folder",
        "streaming": f"{_COMPONENTS}.shards.dataset",
    },
    "optimizer": {
        **{name.lower(): f"torch.optim.{name}" for name in ("Adafactor", "Adagrad", "Adam", "AdamW", "RMSprop", "SGD")},
        "decoupled_adamw": "composer.optim.DecoupledAdamW",
        "decoupled_sgdw": "composer.optim.DecoupledSGDW",
    },
    "scheduler": {
        **_classes(
            "composer.optim",
            "Constant ConstantWithWarmup Exponential MultiStep MultiStepWithWarmup Polynomial PolynomialWithWarmup "
            "Step",
            "Scheduler",
        ),
        "cosine": "composer.optim.CosineAnnealingScheduler",
        "cosine_with_warmup": "composer.optim.CosineAnnealingWithWarmupScheduler",
        "cosine_warm_restarts": "composer.optim.CosineAnnealingWarmRestartsScheduler",
        "linear_decay": "composer.optim.LinearScheduler",
        "linear_decay_with_warmup": "composer.optim.LinearWithWarmupScheduler",
        "warmup_stable_decay": "composer_ft.schedulers.WarmupStableDecayScheduler",
    },
    "algorithm": {
        **_classes(
            "composer.algorithms",
            "Alibi AugMix BlurPool ChannelsLast ColOut CutMix CutOut EMA Factorize GatedLinearUnits GhostBatchNorm "
            "GradientClipping GyroDropout LabelSmoothing LayerFreezing MixUp ProgressiveResizing RandAugment SAM "
            "SelectiveBackprop SeqLengthWarmup SqueezeExcite StochasticDepth SWA WeightStandardization",
        ),
        "low_precision_layernorm": "composer.algorithms.LowPrecisionLayerNorm",
        "low_precision_groupnorm": "composer.algorithms.LowPrecisionGroupNorm",
        **_classes("composer_ft.algorithms", "Freeze ResetOptimizer SkipBatches SpikeGuard"),
    },
    "callback": {
        **_classes(
            "composer.callbacks",
            "ActivationMonitor EarlyStopper FreeOutputs ImageVisualizer LRMonitor MemoryMonitor MemorySnapshot "
            "OOMObserver OptimizerMonitor RuntimeEstimator SpeedMonitor SystemMetricsMonitor ThresholdStopper",
        ),
        "nan_monitor": "composer.callbacks.NaNMonitor",
        "generate_callback": "composer.callbacks.Generate",
        "export_for_inference": "composer.callbacks.ExportForInferenceCallback",
    },
    "logger": {
        **{
            name.lower(): f"composer.loggers.{name}Logger"
            for name in ("CometML", "Console", "File", "InMemory", "MLFlow", "MosaicML", "Neptune", "Slack", "WandB")
        },
        "tensorboard": "composer.loggers.TensorboardLogger",
        "in_memory_logger": "composer.loggers.InMemoryLogger",
    },
}

_BY_LETTERS = {kind: {name.replace("_", ""): path for name, path in names.items()} for kind, names in KNOWN.items()}


def import_path(kind: str, name: str) -> str | None:
    """Look up a name, or return None. Case and underscores do not count, so ``mixup`` is ``mix_up``."""
    if is_import_path(name):
        return name
    return _BY_LETTERS[kind].get(name.lower().replace("_", ""))


def known_name(kind: str, name: str) -> str:
    """The usual spelling of a built-in name, or else an import path as it is."""
    path = str(import_path(kind, name))
    return next((known for known, own in KNOWN[kind].items() if own == path), path)


def is_import_path(name: str) -> bool:
    """Whether a component's name points to the user's own code."""
    return "." in name and all(piece.isidentifier() for piece in name.split("."))
