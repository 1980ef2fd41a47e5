"""What SpikeGuard does for a small language model on poisoned data: python benchmarks/spike_guard.py [picture.png]

A two-layer transformer learns the bytes of Python's own reference text, with SGD and momentum. In the poisoned runs, a
stretch of batches is replaced by what a corrupt shard might hold: long runs of one byte. The three runs differ in
nothing else. The loss is on the last twentieth of the text, which none of them trains on.
"""

import sys
import tempfile
from pydoc_data.topics import topics

import torch
from composer.core import Callback, State
from composer.loggers import Logger
from composer.models import ComposerModel
from composer.optim import CosineAnnealingWithWarmupScheduler
from parts.figures import verdict
from parts.forks import in_fork
from torch import nn

from composer_ft import DivergedError, Trainer
from composer_ft.algorithms import SpikeGuard

STEPS, BATCH, LENGTH, WIDTH = 1500, 16, 64, 64
POISONED = range(600, 630)
EVALUATE_EVERY = 10
TEXT = torch.tensor(list("".join(topics[name] for name in sorted(topics)).encode()))
HELD_OUT = len(TEXT) // 20


class LanguageModel(ComposerModel):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.layers(self.bytes(batch[:, :-1]) + self.places, mask, is_causal=True))

    def loss(self, outputs: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs.flatten(0, 1), batch[:, 1:].flatten())


class Passages(torch.utils.data.Dataset):
    def __init__(self, is_poisoned: bool) -> None:
        self._is_poisoned = is_poisoned
        seeded = torch.Generator().manual_seed(0)
        self._starts = torch.randint(len(TEXT) - HELD_OUT - LENGTH, (STEPS * BATCH,), generator=seeded)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> torch.Tensor:
        if self._is_poisoned and index // BATCH in POISONED:
            return torch.full((LENGTH + 1,), 255 * (index // BATCH % 2))
        return TEXT[self._starts[index] :][: LENGTH + 1]


class HeldOutLoss(Callback):
    """By step. After a rewind, the steps that are kept replace those that were given up."""

    def __init__(self) -> None:
        self.curve: dict[int, float] = {}

    def batch_end(self, state: State, logger: Logger) -> None:
        if not (step := int(state.timestamp.batch)) % EVALUATE_EVERY or step - 1 in POISONED:
            batch = TEXT[-HELD_OUT:].unfold(0, LENGTH + 1, LENGTH * (1 if step == STEPS else 8))
            with torch.no_grad():
                self.curve[step] = state.model.loss(state.model(batch), batch).item()


def train(is_poisoned: bool, is_guarded: bool) -> dict[int, float]:
    torch.manual_seed(0)
    model = LanguageModel()
    losses = HeldOutLoss()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model=model,
            optimizers=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
            schedulers=CosineAnnealingWithWarmupScheduler("50ba"),
            train_dataloader=torch.utils.data.DataLoader(Passages(is_poisoned), BATCH),
            max_duration=f"{STEPS}ba",
            algorithms=[SpikeGuard()] if is_guarded else [],
            callbacks=[losses],
            run_name="poisoned",
            save_folder=folder,
            progress_bar=False,
        )
        try:
            trainer.fit()
        except DivergedError:
            losses.curve[int(trainer.state.timestamp.batch)] = float("nan")
        trainer.close()
    return losses.curve


def draw(curves: dict[str, dict[int, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(POISONED.start, POISONED.stop, color="0.88", label="poisoned batches")
    styles = ({"color": "0.45", "linewidth": 4, "alpha": 0.5}, {"color": "#e0711a"}, {"color": "#1f6fd0"})
    for (name, curve), style in zip(curves.items(), styles, strict=True):
        axes.plot(*zip(*sorted(curve.items())[:-1], strict=True), label=name, **style)
    axes.set(xlabel="step", ylabel="held-out loss", ylim=(1, 6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    runs = {"clean data": (False, False), "poisoned": (True, False), "poisoned, with SpikeGuard": (True, True)}
    curves = {name: in_fork(train, *options) for name, options in runs.items()}
    ends = {name: max(curve.items()) for name, curve in curves.items()}
    for name, (step, loss) in ends.items():
        print(f"  {name:28} held-out loss {loss:.4f} at step {step:,}")
    gap = ends["poisoned, with SpikeGuard"][1] / ends["clean data"][1] - 1
    verdict("the guarded run against the clean one", f"{gap:+.2%}", "within 2%", abs(gap) <= 0.02)
    if len(sys.argv) > 1:
        draw(curves, sys.argv[1])


if __name__ == "__main__":
    main()
