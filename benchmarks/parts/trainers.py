"""One script for each trainer, set up to survive faults as well as its own features allow.

All save on SIGTERM, keep two checkpoints, and sync each to the disk before they count on it, as composer_ft does.
composer_ft: ``rank_invariant``. No fault of the trace costs it a step, so its best interval is never to save.
Plain DDP: a loop of torch's alone, with ``torch.save`` on rank 0 and a rename.
Lightning: ``ModelCheckpoint(save_on_exception=True)``, which saves after SIGTERM, and a restart from the newest file.
Hugging Face: ``resume_from_checkpoint``. This version ignores SIGTERM, so a callback makes it save and stop. Gradient
    clipping and the schedule are off, as the others have none.

Each script calls ``note(n)`` after step n and before its save.
"""

import contextlib
import importlib
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from composer.core import Callback, State
from composer.loggers import Logger
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, default_collate
from transformers import Trainer as HuggingFaceTrainer
from transformers.trainer_utils import get_last_checkpoint

import composer_ft
from composer_ft.data import ResumableLoader
from parts.trace import RANKS
from parts.transformer import Sequences, Size, optimizer_for
from parts.workload import ENDLESS, OURS, ForComposer

Note = Callable[[int], None]
PLAIN = "Plain DDP"

# The peers import these when they start, and no trainer is to pay for imports.
for module in ("omegaconf", "torchdata.stateful_dataloader"):
    with contextlib.suppress(ImportError):
        importlib.import_module(module)


def newest_checkpoint(folder: Path) -> Path | None:
    """Of a peer, by the step in its name."""
    steps = {path: re.search(r"(?:-ba|step=|checkpoint-)(\d+)", path.name) for path in folder.glob("*")}
    return max((path for path in steps if steps[path]), key=lambda path: int(steps[path][1]), default=None)


def sync(path: Path) -> None:
    """Make a file or a folder of files durable, with its name."""
    for part in (*(path.iterdir() if path.is_dir() else ()), path, path.parent):
        descriptor = os.open(part, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class Notice:
    """Whether any rank has had a SIGTERM. All ranks ask together."""

    def __init__(self) -> None:
        self._has_come = False
        signal.signal(signal.SIGTERM, lambda number, frame: setattr(self, "_has_come", True))

    def has_come(self) -> bool:
        flag = torch.tensor(int(self._has_come))
        dist.all_reduce(flag)
        return bool(flag)


class ComposerSteps(Callback):
    def __init__(self, note: Note) -> None:
        self._note = note

    def batch_end(self, state: State, logger: Logger) -> None:
        self._note(int(state.timestamp.batch))


def with_ours(size: Size, folder: Path, interval: int, note: Note) -> None:
    network = size.network()
    trainer = composer_ft.Trainer(
        model=ForComposer(network),
        optimizers=optimizer_for(network),
        rank_invariant=True,
        device_train_microbatch_size=size.batch,
        callbacks=[ComposerSteps(note)],
        run_name="benchmark",
        seed=0,
        progress_bar=False,
        save_folder=folder,
        save_interval=f"{ENDLESS}ba",
        save_num_checkpoints_to_keep=2,
        autoresume=True,
    )
    trainer.fit(train_dataloader=ResumableLoader(Sequences(), size.batch * RANKS), duration=f"{ENDLESS}ba")


def batch_of(size: Size, step: int, rank: int) -> dict[str, torch.Tensor]:
    return default_collate([Sequences()[(step * RANKS + rank) * size.batch + place] for place in range(size.batch)])


def save_plainly(folder: Path, step: int, state: dict[str, Any]) -> None:
    older = sorted(folder.glob("step=*"), key=lambda path: int(path.name[5:]))[:-1]
    torch.save(state, folder / "partial")
    sync(folder / "partial")
    sync((folder / "partial").rename(folder / f"step={step}"))
    for path in older:
        path.unlink()


def with_plain_ddp(size: Size, folder: Path, interval: int, note: Note) -> None:
    notice = Notice()
    dist.init_process_group("gloo")
    network = size.network()
    optimizer = optimizer_for(network)
    done = 0
    if (newest := newest_checkpoint(folder)) is not None:
        saved = torch.load(newest)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    model = DistributedDataParallel(network)
    for step in range(done + 1, ENDLESS):
        optimizer.zero_grad()
        model(**batch_of(size, step, dist.get_rank()))["loss"].backward()
        optimizer.step()
        note(step)
        stops = notice.has_come()
        if (stops or not step % interval) and not dist.get_rank():
            save_plainly(
                folder, step, {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            )
        if stops:
            return


class ForLightning(lightning.LightningModule):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.network = size.network()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.network(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer_for(self)


class SyncedFiles(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint, path, storage_options)
        sync(Path(path))


def with_lightning(size: Size, folder: Path, interval: int, note: Note) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Importing Composer has set a handler.
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=RANKS,
        max_steps=ENDLESS,
        callbacks=[
            LambdaCallback(on_train_batch_end=lambda trainer, *_: note(trainer.global_step)),
            ModelCheckpoint(folder, "{step}", every_n_train_steps=interval, save_on_exception=True),
        ],
        plugins=[SyncedFiles()],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(ForLightning(size), DataLoader(Sequences(), size.batch), ckpt_path=newest_checkpoint(folder))


class HuggingFaceSteps(transformers.TrainerCallback):
    def __init__(self, note: Note) -> None:
        self._note = note
        self._notice = Notice()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._note(state.global_step)
        if self._notice.has_come():
            control.should_save = control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.is_world_process_zero:
            sync(Path(args.output_dir, f"checkpoint-{state.global_step}"))


class InOrder(HuggingFaceTrainer):
    """Reads the samples in order, and so spends no start-up on a shuffle."""

    def get_train_dataloader(self) -> DataLoader:
        return self.accelerator.prepare(DataLoader(Sequences(), self.args.per_device_train_batch_size))


def with_hugging_face(size: Size, folder: Path, interval: int, note: Note) -> None:
    # On several CPU ranks it resumes onto the device "cpu:0", which torch.load does not know.
    torch.serialization.register_package(0, lambda storage: None, lambda storage, place: storage)
    steps = HuggingFaceSteps(note)
    network = size.network()
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=ENDLESS,
        per_device_train_batch_size=size.batch,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        save_steps=interval,
        save_total_limit=2,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    torch.set_num_threads(1)
    optimizers = optimizer_for(network), None
    trainer = InOrder(network, arguments, train_dataset=Sequences(), callbacks=[steps], optimizers=optimizers)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))


SCRIPTS: dict[str, Callable[[Size, Path, int, Note], None]] = {
    OURS: with_ours,
    PLAIN: with_plain_ddp,
    "Lightning": with_lightning,
    "Hugging Face": with_hugging_face,
}
