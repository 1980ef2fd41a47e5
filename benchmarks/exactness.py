"""Does a killed run end on the same weights, here and in the peers? python benchmarks/exactness.py

Each trainer gets a small model with dropout, a shuffled loader and 3 epochs of 10 batches, and saves every 4 steps. One
run is left alone. The others get one SIGKILL each, three steps after a save, and are started again. Their
final weights are compared with the first run's bit for bit, and so is their number of steps.
"""

import os
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import composer
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from parts.forks import PATIENCE, forked, in_fork
from parts.trainers import newest_checkpoint
from parts.workload import ForComposer
from torch.utils.data import DataLoader
from transformers.trainer_utils import get_last_checkpoint

import composer_ft

BATCH, BATCHES, EPOCHS, INTERVAL = 4, 10, 3, 4
KILLS = (7, 11, 15, 19, 23, 27)
DATA = [{"index": index} for index in range(BATCH * BATCHES)]


class Network(torch.nn.Module):
    """It counts its steps in a buffer, so the count is saved and restored with the weights."""

    def __init__(self, kill_in: int | None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Embedding(len(DATA), 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
        )
        self.steps, self._kill_in = torch.nn.Buffer(torch.zeros(())), kill_in

    def forward(self, index: torch.Tensor) -> dict[str, torch.Tensor]:
        self.steps += 1
        if self.steps == self._kill_in:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": (self.layers(index)[:, 0] - index / 10).square().mean()}


def with_composer(kind: type, length_in_fit: bool, network: Network, folder: Path) -> None:
    length, loader = f"{EPOCHS}ep", DataLoader(DATA, BATCH, shuffle=True)
    trainer = kind(
        model=ForComposer(network),
        optimizers=torch.optim.AdamW(network.parameters(), 0.01),
        train_dataloader=loader,
        max_duration=None if length_in_fit else length,
        seed=0,
        run_name="exactness",
        save_folder=str(folder),
        save_interval=f"{INTERVAL}ba",
        save_overwrite=kind is composer.Trainer,
        autoresume=True,
    )
    trainer.fit(duration=length if length_in_fit else None)


class ForLightning(lightning.LightningModule):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.network(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def with_lightning(network: Network, folder: Path) -> None:
    lightning.seed_everything(0)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=INTERVAL)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=[saver], logger=False)
    trainer.fit(ForLightning(network), DataLoader(DATA, BATCH, shuffle=True), ckpt_path=newest_checkpoint(folder))


def with_hugging_face(network: Network, folder: Path) -> None:
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=0.01,
        save_steps=INTERVAL,
        report_to="none",
    )
    trainer = transformers.Trainer(network, arguments, train_dataset=DATA)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))


SCRIPTS: dict[str, Callable[[Network, Path], None]] = {
    "composer_ft": partial(with_composer, composer_ft.Trainer, True),
    "Composer, fit(duration=)": partial(with_composer, composer.Trainer, True),
    "Composer, max_duration=": partial(with_composer, composer.Trainer, False),
    "Lightning": with_lightning,
    "Hugging Face": with_hugging_face,
}


def ending(script: Callable[[Network, Path], None], kill_in: int | None) -> tuple[int, bytes]:
    """The steps that went into the final weights, and their bytes."""

    def train(kill_in: int | None) -> tuple[int, bytes]:
        script(network := Network(kill_in), folder)
        return int(network.steps), b"".join(each.detach().numpy().tobytes() for each in network.parameters())

    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "run")).mkdir()
        if kill_in is not None:
            with forked(partial(train, kill_in), Path(scratch, "output")) as process:
                process.join(PATIENCE)
            assert process.exitcode == -signal.SIGKILL, Path(scratch, "output").read_text()
        return in_fork(train, None)


if __name__ == "__main__":
    print(f"{'':26} same weights  right length  steps after a kill in step {', '.join(map(str, KILLS))}")
    for name, script in SCRIPTS.items():
        steps, weights = ending(script, None)
        assert ending(script, None) == (BATCHES * EPOCHS, weights), f"{name} is not deterministic."
        found = [ending(script, step) for step in KILLS]
        same, right = (sum(each[part] == value for each in found) for part, value in ((1, weights), (0, steps)))
        print(f"{name:26} {same:7} of {len(KILLS)} {right:8} of {len(KILLS)}  {[each[0] for each in found]}")
