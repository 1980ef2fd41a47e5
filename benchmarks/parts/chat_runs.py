"""Train one model on the same rows with composer-ft and with TRL, and note each step's loss and time."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from composer.core import Callback, State
from composer.loggers import Logger
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from composer_ft.curriculum.components.tokens.sequences import IGNORED
from composer_ft.curriculum.config.check import load
from composer_ft.curriculum.run import run
from parts.workload import Stopped

RATE = 1e-5
BETA = 0.1
Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What both sides must do alike."""

    model: str
    rows: list[Row]
    steps: int
    batch: int
    """The rows of a step. Only if it is all of them can they be packed."""
    threads: int

    @property
    def is_dpo(self) -> bool:
        return "chosen" in self.rows[0]


@dataclass(frozen=True)
class Settings:
    """What each side may choose for itself. Only TRL has the last two."""

    microbatch: int = 1
    pack: bool = False
    length: int = 1024
    fused: bool = True
    padding_free: bool = False
    by_length: bool = False

    def __str__(self) -> str:
        packed = [f"packed to {self.length}"] * self.pack
        others = ["padding-free"] * self.padding_free + ["by length"] * self.by_length
        return ", ".join([f"microbatch {self.microbatch}", *packed, *others, "fused" if self.fused else "not fused"])


@dataclass
class Steps:
    """What is known of each step when it ends."""

    losses: list[float] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)
    processor: list[float] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    """The text of all samples, in the order in which composer-ft trained on them."""

    def end(self, targets: int) -> None:
        self.targets.append(targets)
        self.wall.append(time.perf_counter())
        self.processor.append(time.process_time())


class _Recorder(Callback):
    """Ends the run at its last step, as there is no need to wait for a checkpoint."""

    def __init__(self, count: int) -> None:
        self.steps = Steps()
        self._count = count
        self._batch: dict[str, torch.Tensor] = {}

    def batch_start(self, state: State, logger: Logger) -> None:
        self._batch = state.batch

    def batch_end(self, state: State, logger: Logger) -> None:
        model: Any = state.model
        self.steps.samples += model.tokenizer.batch_decode(self._batch["input_ids"].flatten(1))
        self.steps.losses.append(state.total_loss_dict["loss/train/total"])
        self.steps.end(_targets_in(self._batch))
        if len(self.steps.losses) == self._count:
            raise Stopped


def with_composer_ft(job: Job, settings: Settings) -> Steps:
    recorder = _Recorder(job.steps)
    with _scratch(job) as place, contextlib.suppress(Stopped):
        (place / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in job.rows))
        (place / "run.yaml").write_text(json.dumps(_curriculum(job, settings, place)))
        run(*load(place / "run.yaml"), [recorder])
    return recorder.steps


def _curriculum(job: Job, settings: Settings, place: Path) -> dict[str, Any]:
    kind = {"name": "preferences"} if job.is_dpo else {"name": "chat", "pack": settings.pack}
    loss = {"name": "dpo", "beta": BETA} if job.is_dpo else None
    return {
        "run_name": "benchmark",
        "save_folder": str(place / "run"),
        "cache_dir": str(place / "cache"),
        "save_interval": "1000ba",
        "progress_bar": False,
        "precision": "fp32",
        "global_train_batch_size": job.batch,
        "device_train_microbatch_size": settings.microbatch,
        "model": {"name": "hf_causal_lm", "pretrained": job.model, "max_seq_len": settings.length},
        "optimizer": {"name": "adamw", "lr": RATE, "weight_decay": 0, "fused": settings.fused},
        "scheduler": "constant",
        "datasets": {"rows": {**kind, "data_files": "rows.jsonl"}},
        "stages": [{"name": "tune", "data": "rows", "duration": f"{job.steps}ba", "loss": loss}],
    }


class _TRLRecorder(transformers.TrainerCallback):
    """Counts the targets of the microbatches that ``trainer`` really trains on."""

    def __init__(self, trainer: Any) -> None:
        self.steps = Steps()
        self._targets = 0
        self._training_step = trainer.training_step
        trainer.training_step = self._counted_step
        trainer.add_callback(self)

    def _counted_step(self, model: Any, inputs: dict[str, Any], *more: Any) -> Any:
        self._targets += _targets_in(inputs) if "labels" in inputs else 0
        return self._training_step(model, inputs, *more)

    def on_step_end(self, *arguments: Any, **more: Any) -> None:
        self.steps.end(self._targets)
        self._targets = 0


def with_trl(job: Job, settings: Settings) -> Steps:
    with _scratch(job) as place:
        trainer = _trl_trainer(job, settings, place)
        steps = _TRLRecorder(trainer).steps
        trainer.train()
    steps.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return steps


def _trl_trainer(job: Job, settings: Settings, place: Path) -> Any:
    shared: dict[str, Any] = {
        "output_dir": str(place),
        "model_init_kwargs": {"dtype": torch.float32},
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "max_steps": job.steps,
        "max_length": settings.length,
        "per_device_train_batch_size": settings.microbatch,
        "gradient_accumulation_steps": -(-job.batch // settings.microbatch),
        "train_sampling_strategy": "group_by_length" if settings.by_length else "sequential",
        "optim": "adamw_torch_fused" if settings.fused else "adamw_torch",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    rows = datasets.Dataset.from_list(job.rows)
    if job.is_dpo:
        return DPOTrainer(job.model, args=DPOConfig(**shared, beta=BETA), train_dataset=rows)
    config = SFTConfig(**shared, assistant_only_loss=True, packing=settings.pack, padding_free=settings.padding_free)
    return SFTTrainer(job.model, config, train_dataset=rows)


@contextlib.contextmanager
def _scratch(job: Job) -> Iterator[Path]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(job.threads)
    with tempfile.TemporaryDirectory() as place:
        yield Path(place)


def _targets_in(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"][..., 1:] != IGNORED).sum())
