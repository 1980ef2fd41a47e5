"""What the cases share: their register, tiny models and data, and callbacks that hold a library's object."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from composer.core import Callback
from composer.loss import soft_cross_entropy
from composer.models import ComposerModel
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests import parts

SAMPLES, BATCH, STEPS = 24, 4, 14


@dataclass(frozen=True)
class Case:
    scenario: Callable
    """Gets ``fit`` and ``is_used``. Without ``is_used`` it leaves the part out, which must change the result."""
    ranks: int = 1
    warning: str | None = None
    """How the part is declared, if it cannot be exact."""

    def script(self, folder, probe, is_used=True):
        def fit(*callbacks, data=None, schedulers=None, **options):
            trainer = parts.trainer(folder, *filter(None, [probe, *callbacks]), **{"lr": 0.02, **options})
            data = parts.loader(SAMPLES) if data is None else data
            schedule = {"schedulers": schedulers, "step_schedulers_every_batch": True} if schedulers else {}
            trainer.fit(train_dataloader=data, duration=f"{STEPS}ba", **schedule)
            trainers.append(trainer)
            return trainer

        trainers = []
        torch.manual_seed(0)
        returned = self.scenario(fit, is_used)
        # By place, since a part that only renames them has not acted.
        return {"parameters": [value.detach() for value in trainers[0].state.model.parameters()], "more": returned}


CASES = {}
"""By library and part, as in the table."""


def case(library, part, **options):
    def register(scenario):
        assert (library, part) not in CASES
        CASES[library, part] = Case(scenario, **options)
        return scenario

    return register


def optimizer_case(library, part, build, net=parts.model, **options):
    """The run without it stands still, so an optimizer that never steps is found out."""

    @case(library, part, **options)
    def scenario(fit, is_used):
        trainer = fit(net=net(), optimizer=build if is_used else lambda params, lr: torch.optim.SGD(params, 0))
        optimizer = trainer.state.optimizers[0]
        assert optimizer.state or optimizer.state_dict()["state"] or not is_used


def scheduler_case(library, part, build):
    @case(library, part)
    def scenario(fit, is_used):
        net = parts.model()
        optimizer = torch.optim.AdamW(net.parameters(), 0.02)
        fit(net=net, optimizer=lambda *_, lr: optimizer, schedulers=build(optimizer) if is_used else None)


class Holds(Callback):
    """Saves a library's object by that object's own two methods, and calls the ``actions`` at their events."""

    def __init__(self, held, **actions):
        self.held, self.actions = held, actions

    def run_event(self, event, state, logger):
        if action := self.actions.get(event.value):
            action(state)

    def state_dict(self):
        return self.held.state_dict()

    def load_state_dict(self, state):
        self.held.load_state_dict(state)


def step_of(state):
    return int(state.timestamp.batch)


class Classifier(ComposerModel):
    """It has no metrics, so it takes mixed labels too."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, batch):
        return self.module(batch[0])

    def loss(self, outputs, batch):
        return soft_cross_entropy(outputs, batch[1])


def convnet():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 6, parts.CLASSES)
    return Classifier(nn.Sequential(*layers))


def bfloat16_model():
    net = parts.model(hidden=16).bfloat16()
    net.module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return net


class Images(Dataset):
    """The transform gets an array of bytes, 8 by 8 by 3."""

    def __init__(self, transform=None):
        noise = torch.Generator().manual_seed(0)
        self.images = torch.randint(256, (SAMPLES, 8, 8, 3), dtype=torch.uint8, generator=noise).numpy()
        self.transform = transform or as_tensor

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.transform(self.images[index]), index % parts.CLASSES


def as_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


def images(transform=None, **options):
    return DataLoader(Images(transform), BATCH, shuffle=True, **options)
