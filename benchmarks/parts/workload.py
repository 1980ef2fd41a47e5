"""The model, data and optimizer that every trainer gets: residual linear layers under AdamW."""

import contextlib
import inspect
import math
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import composer
import torch
from composer.core import Event, State
from composer.models import ComposerModel
from composer.utils import collect_env
from torch.utils.data import DataLoader, Dataset

import composer_ft

OURS, FOREGROUND, COMPOSER = "composer_ft", "composer_ft, foreground", "Composer"
BATCH = 4
ENDLESS = 1_000_000
"""More steps than any trial takes."""


@dataclass(frozen=True)
class Workload:
    megabytes: float
    """Of the weights and AdamW's two moments together."""
    device: str = "cpu"
    layers: int = 48

    def network(self, rows: int | None = None) -> "Network":
        torch.manual_seed(0)
        width = round(math.sqrt(self.megabytes * 1e6 / 12 / self.layers))
        # Enough rows that a forward and backward pass takes longer than a copy of the state.
        is_gpu = self.device == "gpu"
        return Network(width, self.layers, rows or (2048 if is_gpu else 8)).to("cuda" if is_gpu else "cpu")

    def now(self) -> float:
        """The time once the training stream is idle, so that a wait on the GPU counts too."""
        if self.device == "gpu":
            torch.cuda.current_stream().synchronize()
        return time.monotonic()


class Network(torch.nn.Module):
    """Makes ``rows`` inputs of each sample's index, so that loading data costs nothing."""

    def __init__(self, width: int, layers: int, rows: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(layers))
        self._shape = rows, width

    def fsdp_wrap_fn(self, module: torch.nn.Module) -> bool:
        """Composer asks this. Each layer is sharded by itself, as a transformer's blocks are."""
        return isinstance(module, torch.nn.Linear)

    def forward(self, index: torch.Tensor) -> dict[str, torch.Tensor]:
        grid = torch.arange(math.prod(self._shape), device=index.device).view(self._shape)
        hidden = inputs = torch.sin((index.view(-1, 1, 1) % 1000 + 1) * (grid % 997) / 100)
        for layer in self.layers:
            hidden = hidden + torch.tanh(layer(hidden)) / len(self.layers)
        return {"loss": (hidden - inputs.flip(-1)).square().mean()}


class Indices(Dataset):
    def __len__(self) -> int:
        return BATCH * ENDLESS

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"index": index}


class AdamW(torch.optim.AdamW):
    """Calls ``before_update`` when every hook, and the closure that Composer passes, has run."""

    def __init__(self, model: torch.nn.Module, before_update: Callable[[], object] = lambda: None) -> None:
        super().__init__(model.parameters(), lr=1e-4, fused=True)
        self._before_update = before_update

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._before_update()
        super().step()
        return loss


class ForComposer(ComposerModel):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self.network(**batch)

    def loss(self, outputs: dict[str, torch.Tensor], batch: object) -> torch.Tensor:
        return outputs["loss"]


class Stopped(Exception):
    """Leaves a fit before its end, which would be saved."""


def loader() -> DataLoader:
    return DataLoader(Indices(), BATCH)


def saving(folder: object, interval: str | Collection[int]) -> dict[str, Any]:
    """A trainer's arguments to save at an interval, or after the given batches."""

    def is_due(state: State, event: Event) -> bool:
        return event is Event.BATCH_CHECKPOINT and int(state.timestamp.batch) in interval

    return {
        "save_folder": str(folder),
        "save_interval": interval if isinstance(interval, str) else is_due,
        "save_num_checkpoints_to_keep": 2,
        "autoresume": True,
    }


def fit(way: str, workload: Workload, network: Network, optimizer: AdamW, **arguments: Any) -> None:
    """Build composer_ft's trainer or Composer's, fit until the end or ``Stopped``, and close it."""
    if not way.startswith(OURS):  # Composer as it ships: importing composer_ft spares its saves these scans.
        for name in ("get_composer_commit_hash", "get_cpu_count"):
            setattr(collect_env, name, inspect.unwrap(getattr(collect_env, name)))
    defaults = {"max_duration": f"{ENDLESS}ba", "train_dataloader": loader(), "precision": "fp32"}
    if way == FOREGROUND:
        defaults["save_in_background"] = False
    trainer = (composer_ft.Trainer if way.startswith(OURS) else composer.Trainer)(
        model=ForComposer(network),
        optimizers=optimizer,
        device=workload.device,
        run_name="benchmark",
        seed=0,
        progress_bar=False,
        **(defaults | arguments),
    )
    with contextlib.suppress(Stopped):
        trainer.fit()
    trainer.close()


def on_commit(note: Callable[[int], object]) -> None:
    """From now on, call ``note(batch)`` when composer_ft has made a checkpoint durable."""
    sys.addaudithook(lambda event, details: note(details[1]) if event == "composer_ft.commit" else None)
