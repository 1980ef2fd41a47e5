"""A tiny model and tiny data that use every source of randomness."""

import datetime
import json
import os
import random
import signal
import warnings
from itertools import pairwise

import composer
import numpy as np
import torch
from composer.core import Callback
from composer.models import ComposerClassifier
from composer.utils.parallelism import FSDP2Config
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset

import composer_ft
from composer_ft.callbacks import FitTracker
from composer_ft.storage import background
from composer_ft.torch_utils.equality import first_difference

FEATURES, CLASSES = 4, 3
BOTH = ("ours", "stock")
A_MOMENT = datetime.timedelta(seconds=0.3)


class Noise(nn.Module):
    def forward(self, inputs):
        return inputs + 0.01 * (random.random() + np.random.rand()) if self.training else inputs


def model(seed=0, hidden=5, norm=nn.LayerNorm):
    torch.manual_seed(seed)
    layers = nn.Linear(FEATURES, hidden), norm(hidden), Noise(), nn.Dropout(0.3), nn.Linear(hidden, CLASSES)
    return ComposerClassifier(nn.Sequential(*layers), num_classes=CLASSES)


def large_model(layers=8, width=256):
    """Each of its ``layers`` has 256 kB of weights at the usual width, and is a unit of its own under FSDP."""
    net = model(hidden=width)
    net.module.insert(1, nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))))
    net.module.fsdp_wrap_fn = lambda module: isinstance(module, nn.Linear)
    return net


class Numbered(Dataset):
    """Sample ``i`` carries the id ``first + i`` in its first feature, in thousandths."""

    max_seq_len = 7

    def __init__(self, length=20, first=0, augment=False):
        self.ids = torch.arange(first, first + length)
        self.augment = augment

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        number = int(self.ids[index])
        features = torch.tensor([number / 1000, number % 2, number % 3, number % 5])
        if self.augment:
            features[1:] += torch.rand(3) + random.random() + np.random.rand()
        return features, number % CLASSES


def ids_in(batch):
    return [round(float(value) * 1000) for value in batch[0][:, 0]]


def loader(length=20, first=0, batch_size=4, augment=False, shuffle=True, **options):
    return DataLoader(Numbered(length, first, augment), batch_size=batch_size, shuffle=shuffle, **options)


def trainer(folder, *callbacks, kind="ours", lr=0.1, net=None, optimizer=torch.optim.AdamW, **options):
    net = net or model()
    options = {
        "model": net,
        "optimizers": optimizer(net.parameters(), lr=lr),
        "run_name": "test",
        "seed": 1,
        "progress_bar": False,
        "callbacks": list(callbacks),
        **({} if folder is None else {"save_folder": str(folder), "autoresume": True, "save_interval": "2ba"}),
        **options,
    }
    if kind == "ours":
        return composer_ft.Trainer(**options)
    if kind == "stock" and not any(isinstance(callback, FitTracker) for callback in callbacks):
        options["callbacks"].append(FitTracker(options.pop("total_duration", None)))
    return composer.Trainer(**options)


def adafactor(params, lr=None, **options):
    """That of transformers, which by itself runs Composer's closure without gradients."""
    from transformers import Adafactor

    class WithClosure(Adafactor):
        def step(self, closure=None):
            return super().step(closure and torch.enable_grad()(closure))

    return WithClosure(params, lr, **options)


def fsdp2():
    return {"parallelism_config": {"fsdp": FSDP2Config()}, "precision": "fp32"}


class Sends(Callback):
    """Signals its own process at the ``count``-th ``event``."""

    def __init__(self, signal, event, count):
        self.signal, self.event, self.left = signal, event, count

    def run_event(self, event, state, logger):
        self.left -= event.value == self.event
        if (event.value, self.left) == (self.event, 0):
            if self.signal == signal.SIGKILL:
                background.wait_for_all()
            os.kill(os.getpid(), self.signal)


class Spoils(Callback):
    """Multiplies the outputs of the given steps, which count from 1, on the given ranks."""

    def __init__(self, steps, factor=float("nan"), ranks=range(9)):
        self.steps, self.factor, self.ranks = steps, factor, ranks

    def before_loss(self, state, logger):
        if int(state.timestamp.batch) + 1 in self.steps and composer.utils.dist.get_global_rank() in self.ranks:
            state.outputs = state.outputs * self.factor


class At(Callback):
    """Calls ``action`` at the end of step ``batch``."""

    def __init__(self, batch, action):
        self.batch = batch
        self.action = action
        self.result = None

    def batch_end(self, state, logger):
        if state.timestamp.batch == self.batch:
            self.result = self.action()


class Crash(Exception):
    pass


class Log(Callback):
    """Notes the steps of this process, and raises at the end of step ``crash_at`` of them."""

    def __init__(self, crash_at=None):
        self.crash_at = crash_at
        self.batches, self.rates, self.steps, self.in_epoch = [], [], [], []

    @property
    def samples(self):
        return [sample for batch in self.batches for sample in batch]

    def batch_start(self, state, logger):
        self.steps.append(int(state.timestamp.batch))
        self.in_epoch.append(int(state.timestamp.batch_in_epoch))
        self.batches.append(ids_in(state.batch))
        self.rates.append(state.optimizers[0].param_groups[0]["lr"])

    def batch_end(self, state, logger):
        if len(self.steps) == self.crash_at:
            raise Crash


def crash(script, *args, after, **kwargs):
    """Run ``script(*args, log, **kwargs)`` until it fails at the end of its step number ``after``."""
    log = Log(crash_at=after)
    try:
        script(*args, log, **kwargs)
    except Crash:
        return log
    raise AssertionError(f"The script ended after {len(log.steps)} steps.")


def weights(a_trainer, whole=False):
    """Under FSDP2 these are this rank's shards, unless they are wanted ``whole``."""
    values = a_trainer.state.get_model_state_dict()
    unwrap = DTensor.full_tensor if whole else DTensor.to_local
    return {name: (unwrap(value) if isinstance(value, DTensor) else value).clone() for name, value in values.items()}


def assert_same(one, other):
    assert first_difference(one, other) is None


def warned(function, *arguments):
    """What ``function`` returns, and the texts of the ``ResumeWarning``s that it gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments)
    return result, [str(warning.message) for warning in caught if warning.category is composer_ft.ResumeWarning]


def files_in(folder):
    """All but what every start writes."""
    paths = (path for path in folder.rglob("*") if path.name != "lock" and path.parent.name != "attempts")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def records(folder):
    """What each start has left in ``attempts/``, oldest first."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("attempts/*.json"))]


def saved_steps(folder):
    """The batch of each committed checkpoint, oldest first."""
    manifests = (json.loads(path.read_text()) for path in sorted(folder.glob("manifests/*.json")))
    return [manifest["ledger"]["records"][-1]["now"]["batch"] for manifest in manifests]


def payloads(folder):
    """The checkpoints' payloads, oldest first."""
    return sorted(folder.glob("0*/*.pt"))


def after_each_save(kill_test):
    """The first moment after each run of file operations."""
    pairs = pairwise(kill_test.points())
    return [after for before, after in pairs if before.at == "file" and after.at not in ("file", "write")]
