"""One script for each trainer, set up to survive preemptions as well as its own features allow.

composer_ft and Composer: ``autoresume``. Composer exits on SIGTERM without a save, and gets ``save_overwrite`` so
    that a half-written file does not stop its restart.
Lightning: ``ModelCheckpoint(save_on_exception=True)``, which saves after SIGTERM, and a restart from the newest file.
Hugging Face: ``resume_from_checkpoint``. This version ignores SIGTERM, so a callback makes it save and stop. Gradient
    clipping and the schedule are off, as the others have none.

Each script calls ``note("step", n)`` after step n and before its save.
"""

import contextlib
import importlib
import re
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from composer.core import Callback, State
from composer.loggers import Logger
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from transformers import Trainer as HuggingFaceTrainer
from transformers.trainer_utils import get_last_checkpoint

from parts.workload import BATCH, COMPOSER, ENDLESS, OURS, AdamW, Indices, Workload, fit, loader, on_commit, saving

Note = Callable[[str, int], None]

# The peers import these when they start, and no trainer is to pay for imports.
for module in ("omegaconf", "torchdata.stateful_dataloader"):
    with contextlib.suppress(ImportError):
        importlib.import_module(module)


def newest_checkpoint(folder: Path) -> Path | None:
    """Of a peer, by the step in its name."""
    steps = {path: re.search(r"(?:-ba|step=|checkpoint-)(\d+)", path.name) for path in folder.glob("*")}
    return max((path for path in steps if steps[path]), key=lambda path: int(steps[path][1]), default=None)


class ComposerSteps(Callback):
    def __init__(self, note: Note) -> None:
        self._note = note

    def batch_end(self, state: State, logger: Logger) -> None:
        self._note("step", int(state.timestamp.batch))


def with_composer(way: str, workload: Workload, folder: Path, interval: int | str, note: Note) -> None:
    network = workload.network()
    arguments = saving(folder, f"{interval}ba" if isinstance(interval, int) else interval)
    if way == OURS:
        on_commit(partial(note, "commit"))
    else:
        arguments["save_overwrite"] = True
    fit(way, workload, network, AdamW(network), callbacks=[ComposerSteps(note)], **arguments)


class ForLightning(lightning.LightningModule):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.network = workload.network()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.network(**batch)["loss"]

    def configure_optimizers(self) -> AdamW:
        return AdamW(self)


def with_lightning(workload: Workload, folder: Path, interval: int, note: Note) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Importing Composer has set a handler.
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=ENDLESS,
        callbacks=[
            LambdaCallback(on_train_batch_end=lambda trainer, *_: note("step", trainer.global_step)),
            ModelCheckpoint(folder, "{step}", every_n_train_steps=interval, save_on_exception=True),
        ],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(ForLightning(workload), loader(), ckpt_path=newest_checkpoint(folder))


class HuggingFaceSteps(transformers.TrainerCallback):
    def __init__(self, note: Note) -> None:
        self._note, self._signals = note, []
        signal.signal(signal.SIGTERM, lambda number, frame: self._signals.append(number))

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._note("step", state.global_step)
        if self._signals:
            control.should_save = control.should_training_stop = True


class InOrder(HuggingFaceTrainer):
    """Reads the samples in order as the others do, and so spends no start-up on a shuffle."""

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        return self.accelerator.prepare(loader())


def with_hugging_face(workload: Workload, folder: Path, interval: int, note: Note) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Importing Composer has set a handler.
    network = workload.network()
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        max_steps=ENDLESS,
        per_device_train_batch_size=BATCH,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        save_steps=interval,
        save_total_limit=2,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    steps, optimizers = HuggingFaceSteps(note), (AdamW(network), None)
    trainer = InOrder(network, arguments, train_dataset=Indices(), callbacks=[steps], optimizers=optimizers)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))


SCRIPTS: dict[str, Callable[[Workload, Path, Any, Note], None]] = {
    OURS: partial(with_composer, OURS),
    COMPOSER: partial(with_composer, COMPOSER),
    "Lightning": with_lightning,
    "Hugging Face": with_hugging_face,
}
