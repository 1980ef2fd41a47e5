"""A configuration for each of Composer's algorithms and callbacks, in which it acts within two fits of two epochs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from composer import algorithms as a
from composer import callbacks as c
from composer.core import Algorithm, Callback, Event, Precision
from composer.optim import LinearScheduler

from composer_ft.schedulers import over_fit
from tests import parts
from tests.composer_adapter.builtins.hook_parts import LENGTH, Diary, bert, gpt2, pictures, vectors


@dataclass(frozen=True)
class Hook:
    build: Callable
    """Takes a folder for files. That the hook has acted shows in one of the next three, or else in the weights."""
    logs: str | None = None
    times: str | None = None
    """The prefix of what it logs, if that depends on the wall clock."""
    leaves: Callable | None = None
    """Takes the hook and the trainer, and gives something true that must also be the same after a kill."""


@dataclass(frozen=True)
class Case:
    """Hooks that can share a run, which saves launches."""

    setting: Callable
    hooks: dict[str, Hook]
    """By the class's name, and any remark after a space."""
    between: Callable = lambda trainer: {}
    """Runs between the fits, and gives more arguments for the second."""
    helpers: Callable = list

    def only(self, *names):
        return Case(self.setting, {name: self.hooks[name] for name in names}, self.between, self.helpers)

    def script(self, files, folder, *callbacks):
        net, (first, second) = self.setting()
        built = {name: hook.build(files) for name, hook in self.hooks.items()}
        specs = self.hooks.values()
        diary = Diary([spec.logs for spec in specs if spec.logs], [spec.times for spec in specs if spec.times])
        trainer = parts.trainer(
            folder,
            *self.helpers(),
            *(hook for hook in built.values() if isinstance(hook, Callback)),
            *callbacks,
            algorithms=[hook for hook in built.values() if isinstance(hook, Algorithm)],
            net=net,
            lr=0.01,
            loggers=diary,
        )
        trainer.fit(train_dataloader=first, duration="2ep", schedulers=over_fit(LinearScheduler(1, 0.5)))
        trainer.fit(train_dataloader=second, duration="2ep", **self.between(trainer))
        left = {name: hook.leaves(built[name], trainer) for name, hook in self.hooks.items() if hook.leaves}
        return {"logged": diary.entries, "left": left, "weights": parts.weights(trainer)}


def hook(kind, *args, logs=None, times=None, leaves=None, **kwargs):
    return Hook(lambda files: kind(*args, **kwargs), logs, times, leaves)


def has_layer(name):
    return lambda _, trainer: any(type(module).__name__ == name for module in trainer.state.model.modules())


def is_channels_last(_, trainer):
    return any(not parameter.is_contiguous() for parameter in trainer.state.model.parameters())


class ClaimsLowPrecision(Callback):
    """Composer offers it on GPUs only. With this the layers are replaced, though they compute in fp32."""

    def init(self, state, logger):
        state.precision = Precision.AMP_BF16


class KeepsItsSample(c.ExportForInferenceCallback):
    """Writing ONNX takes a package that the tests do without."""

    def export_model(self, state, logger):
        logger.log_metrics({"traced with": float(self.sample_input[0].sum())})


def average(ema, trainer):
    return ema.ema_started and (ema.state_dict()["ema_model"], trainer.state.eval_metric_values)


def new_optimizer(trainer):
    return {"optimizers": torch.optim.SGD(trainer.state.model.parameters(), 0.05, momentum=0.9)}


def with_evaluation(trainer):
    return {"eval_dataloader": parts.loader(4, 200), "eval_interval": "3ba"}


def loads(event):
    def build(files):
        torch.save({"state": {"model": parts.model(seed=5).state_dict()}}, files / "other.pt")
        return c.LoadCheckpoint(str(files / "other.pt"), load_weights_only=True, event=event)

    return Hook(build)


def exported(callback, trainer):
    return torch.jit.load(callback.save_path).state_dict()


class Scriptable(torch.nn.Module):
    """Composer's classifier holds metrics and takes any batch, which TorchScript refuses."""

    def __init__(self, model):
        super().__init__()
        self.first = model.module[0]

    def forward(self, inputs):
        return self.first(inputs)


def exports(files):
    return c.ExportForInferenceCallback("torchscript", str(files / "model.pt"), transforms=[Scriptable])


def without_metrics():
    """They would need the outputs."""
    net, loaders = vectors()
    net.get_metrics = lambda is_train: {}
    return net, loaders


CASES = {
    "batches": Case(
        pictures,
        {
            "ColOut": hook(a.ColOut),
            "CutMix": hook(a.CutMix),
            "CutOut": hook(a.CutOut),
            "GradientClipping": hook(a.GradientClipping, "norm", 0.01),
            "LabelSmoothing": hook(a.LabelSmoothing),
            "MixUp": hook(a.MixUp),
            "ProgressiveResizing": hook(a.ProgressiveResizing, initial_scale=0.7, size_increment=1),
            "SelectiveBackprop": hook(a.SelectiveBackprop, start=0.2, keep=0.75, interrupt=4),
        },
    ),
    "transforms": Case(
        pictures,
        {
            "AugMix": hook(a.AugMix, width=1, depth=1),
            "ColOut of each sample": hook(a.ColOut, batch=False),
            "RandAugment": hook(a.RandAugment),
        },
    ),
    "layers": Case(
        pictures,
        {
            "BlurPool": hook(a.BlurPool, min_channels=1),
            "Factorize": hook(a.Factorize, factorize_convs=False, min_features=8, latent_features=2),
            "GhostBatchNorm": hook(a.GhostBatchNorm, 2),
            "SqueezeExcite": hook(a.SqueezeExcite, 2, min_channels=2),
            "WeightStandardization": hook(a.WeightStandardization),
            "ChannelsLast": hook(a.ChannelsLast, leaves=is_channels_last),
        },
    ),
    "low precision": Case(
        pictures,
        {
            "LowPrecisionGroupNorm": hook(a.LowPrecisionGroupNorm, leaves=has_layer("LPGroupNorm")),
            "LowPrecisionLayerNorm": hook(a.LowPrecisionLayerNorm, Event.AFTER_LOAD, leaves=has_layer("LPLayerNorm")),
        },
        between=new_optimizer,
        helpers=lambda: [ClaimsLowPrecision()],
    ),
    "dropping": Case(
        pictures,
        {
            "GyroDropout": hook(a.GyroDropout, sigma=4, tau=2),
            "StochasticDepth": hook(a.StochasticDepth, "ResNetBottleneck", drop_rate=0.9, drop_warmup="0.3dur"),
        },
    ),
    "no model": Case(pictures, {"NoOpModel": hook(a.NoOpModel)}),
    "bert": Case(
        bert,
        {
            "GatedLinearUnits": hook(a.GatedLinearUnits),
            "SeqLengthWarmup": hook(a.SeqLengthWarmup, 1.0, min_seq_length=2, max_seq_length=LENGTH, step_size=2),
        },
    ),
    "alibi": Case(gpt2, {"Alibi": hook(a.Alibi, LENGTH, train_sequence_length_scaling=0.5)}),
    "averages": Case(
        vectors,
        {
            "EMA": hook(a.EMA, "2ba", ema_start="0.2dur", leaves=average),
            "LayerFreezing": hook(a.LayerFreezing, 0.1),
            "SWA": hook(a.SWA, "1ep", "3ep", "2ba", schedule_swa_lr=True, anneal_steps=3),
        },
        between=with_evaluation,
    ),
    "new optimizer": Case(
        vectors,
        {
            "SAM": hook(a.SAM, interval=3),
            "SWA in a later fit": hook(a.SWA, "2ep", "3ep", "1ba", schedule_swa_lr=True),
        },
        between=new_optimizer,
    ),
    "generation": Case(
        gpt2,
        {"Generate": hook(c.Generate, ["w2"], "4ba", do_sample=True, max_new_tokens=2, logs="generations")},
    ),
    "monitors": Case(
        pictures,
        {
            "ActivationMonitor": hook(
                c.ActivationMonitor, "1ep", only_log_wandb=False, logs="activations/max/module.0"
            ),
            "ExportForInferenceCallback to ONNX": hook(KeepsItsSample, "onnx", "", logs="traced with"),
            "ImageVisualizer": hook(c.ImageVisualizer, "1ep", logs="Images"),
            "LRMonitor": hook(c.LRMonitor, logs="lr-"),
            "NaNMonitor": hook(c.NaNMonitor, leaves=lambda monitor, trainer: objects_to_nan(monitor, trainer.state)),
            "OptimizerMonitor": hook(c.OptimizerMonitor, batch_log_interval=3, logs="l2_norm/grad/global"),
            "RuntimeEstimator": hook(c.RuntimeEstimator, skip_batches=0, times="time/remaining_estimate"),
            "SpeedMonitor": hook(c.SpeedMonitor, window_size=3, times="throughput/batches"),
            "SystemMetricsMonitor": hook(c.SystemMetricsMonitor, times="cpu_percentage"),
        },
    ),
    "files": Case(
        without_metrics,
        {
            "FreeOutputs": hook(c.FreeOutputs, leaves=lambda _, trainer: not trainer.state.outputs.numel()),
            "ExportForInferenceCallback": Hook(exports, leaves=exported),
            "LoadCheckpoint at each fit's start": loads("fit_start"),
        },
    ),
    "patience": Case(
        vectors,
        {
            "EarlyStopper": hook(c.EarlyStopper, "MulticlassAccuracy", "train", min_delta=2, patience="12ba"),
            "LoadCheckpoint": loads("before_load"),
        },
    ),
    "threshold": Case(
        vectors,
        {"ThresholdStopper": hook(c.ThresholdStopper, "CrossEntropy", "eval", threshold=100, comp="lt")},
        between=lambda trainer: {"eval_dataloader": parts.loader(4, 200), "eval_interval": "7ba"},
    ),
}


def objects_to_nan(monitor, state):
    state.loss = torch.tensor(torch.nan)
    try:
        monitor.after_loss(state, None)
    except RuntimeError:
        return True
    return False
