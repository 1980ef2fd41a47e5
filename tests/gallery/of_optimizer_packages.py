"""torch_optimizer and schedulefree."""

from functools import partial

import schedulefree
import torch
import torch_optimizer
from composer.core import Callback

from tests import parts
from tests.gallery.bench import case, optimizer_case


class Ranger(torch_optimizer.Ranger):
    """By itself it ignores Composer's closure, and so never gets a gradient."""

    def step(self, closure=None):
        loss = closure()
        super().step()
        return loss


optimizer_case(
    "torch_optimizer", "Lookahead", lambda params, lr: torch_optimizer.Lookahead(torch.optim.AdamW(params, lr), k=4)
)
optimizer_case("torch_optimizer", "Shampoo", partial(torch_optimizer.Shampoo, momentum=0.9, update_freq=4))
optimizer_case("torch_optimizer", "Ranger", partial(Ranger, k=4))


class SwitchesModes(Callback):
    """The weights are swapped for their average around each evaluation."""

    def batch_start(self, state, logger):
        state.optimizers[0].train()

    def eval_start(self, state, logger):
        state.optimizers[0].eval()


def with_evaluations(build, fit, is_used):
    held_out = {"eval_dataloader": parts.loader(4, shuffle=False), "eval_interval": "4ba"} if is_used else {}
    fit(SwitchesModes(), optimizer=build, **held_out)


case("schedulefree", "AdamWScheduleFree")(
    partial(with_evaluations, partial(schedulefree.AdamWScheduleFree, warmup_steps=3))
)
case("schedulefree", "ScheduleFreeWrapper")(
    partial(
        with_evaluations, lambda params, lr: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(params, lr, momentum=0.5))
    )
)
