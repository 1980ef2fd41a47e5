"""What the GPU tests share. Only forks touch CUDA, and each takes seconds to start it."""

from functools import partial

import pytest
import torch
from composer.core import Callback

from composer_ft.data import ResumableLoader
from composer_ft.testing import KillTest
from tests import parts
from tests.ranks import on_ranks

TIMEOUT = 90
ON_A_GPU = {"device": "gpu", "precision": "fp32", "lr": 0.01, "deterministic_mode": True}
FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)
STRATEGIES = {
    "ddp": dict,
    "fsdp1": lambda: {"parallelism_config": {"fsdp": {}}, "precision": "amp_bf16"},
    "fsdp2": parts.fsdp2,
}


def on_gpu(folder, *callbacks, **options):
    return parts.trainer(folder, *callbacks, **ON_A_GPU | options)


def data(first=0, **options):
    return ResumableLoader(parts.Numbered(40, first, augment=True), 8, shuffle=True, **options)


def check(script, scratch, *kills, ranks=1):
    return KillTest(script, scratch, timeout=TIMEOUT, ranks=ranks).check(*kills)


def in_a_fork(function):
    return on_ranks(1, function, TIMEOUT)[0]


class Notes(Callback):
    """What ``read`` gives after each step, over all launches."""

    def __init__(self, read):
        self.read, self.values = read, []

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]

    def batch_end(self, state, logger):
        self.values.append(self.read(state))


def on_gpus(count, function):
    return on_ranks(count, function, TIMEOUT, connected=False)


def needs_gpus(count):
    return pytest.mark.gpu(count=count)
