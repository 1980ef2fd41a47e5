"""A small transformer with dropout and tied weights, and texts of many lengths that a collate function pads."""

import torch
from composer.algorithms import GradientClipping
from composer.models import ComposerModel
from composer.optim import CosineAnnealingWithWarmupScheduler
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset
from torchmetrics import MeanMetric

from composer_ft.composer_adapter.state.payload import optimizers_entry
from composer_ft.data import ResumableLoader
from composer_ft.schedulers import over_fit
from tests import parts

WORDS, WIDTH, LONGEST = 29, 16, 9


class Transformer(ComposerModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 24, dropout=0.2, batch_first=True)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight

    def forward(self, batch):
        return self.head(self.block(self.words(batch["input_ids"])))

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs.flatten(0, 1).float(), batch["labels"].flatten())

    def eval_forward(self, batch, outputs=None):
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train=False):
        return {"loss": MeanMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(self.loss(outputs, batch))


class Texts(Dataset):
    def __init__(self, length=45, ragged=True):
        self.length = length
        self.ragged = ragged

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        length = 2 + index % (LONGEST - 1) if self.ragged else LONGEST
        words = (index + torch.arange(length + 1) * (1 + index % 3) + torch.randint(2, (length + 1,))) % WORDS
        return {"input_ids": words[:-1], "labels": words[1:]}


def padded(samples):
    pad = nn.utils.rnn.pad_sequence
    labels = pad([sample.pop("labels") for sample in samples], batch_first=True, padding_value=-100)
    return {"input_ids": pad([sample["input_ids"] for sample in samples], batch_first=True), "labels": labels}


def loader(dataset=None, size=14, **options):
    """In microbatches of 2, a batch has 7 and the epoch's last has 2, of which one is short."""
    return ResumableLoader(dataset or Texts(), size, shuffle=True, collate_fn=padded, **options)


def trainer(folder, *callbacks, net=None, algorithms=(), **options):
    defaults = {"rank_invariant": True, "device_train_microbatch_size": 2, "lr": 0.01}
    algorithms = [GradientClipping("norm", 0.5), *algorithms]
    return parts.trainer(folder, *callbacks, net=net or Transformer(), algorithms=algorithms, **defaults | options)


def train(folder, *callbacks, steps=6, **options):
    """Train one fit, and return all that must be equal afterwards."""
    a_trainer = trainer(folder, *callbacks, **options)
    schedule = over_fit(CosineAnnealingWithWarmupScheduler("1ba"))
    a_trainer.fit(train_dataloader=loader(), duration=f"{steps}ba", schedulers=schedule)
    return ending(a_trainer)


def ending(a_trainer):
    state = a_trainer.state
    clock = [int(getattr(state.timestamp, unit)) for unit in ("epoch", "batch", "sample", "token")]
    scores = state.eval_metric_values, state.train_metric_values
    result = parts.weights(a_trainer), optimizers_entry(state), clock, state.total_loss_dict, scores
    a_trainer.close()
    return result
