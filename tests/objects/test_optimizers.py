"""An optimizer comes back as it was saved, whatever its load_state_dict does."""

import random
from collections import deque

import composer
import pytest
import torch
from composer.optim import CosineAnnealingScheduler
from torch.optim import Optimizer, lr_scheduler

from tests import parts
from tests.objects.scenarios import assert_exact, at_batch


class Plain(Optimizer):
    """Calls ``update`` for each parameter."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    self.update(parameter, self.state[parameter], group["lr"])
        return loss


class Float64Master(Plain):
    def update(self, parameter, state, lr):
        master = state.setdefault("master", parameter.double())
        parameter.copy_(master.sub_(parameter.grad.double(), alpha=lr))


class OddState(Plain):
    """torch's load_state_dict fails on a range, garbles a string, and makes floats of counts."""

    def update(self, parameter, state, lr):
        if not state:
            state.update(window=deque(maxlen=2), span=range(3), mode="mean", count=torch.tensor(2**40 + 1))
        state["window"].append(parameter.grad.clone())
        state["count"] += 1
        assert (state["mode"], state["span"]) == ("mean", range(3))
        parameter.sub_(sum(state["window"]) * lr / (state["count"] % 3 + 1))


class Attributes(Plain):
    """Keeps nothing in ``state``."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.calls = 0
        self.momenta = {}
        self.noise = random.Random(1)

    def update(self, parameter, state, lr):
        self.calls += 1
        self.momenta[parameter] = self.momenta.get(parameter, 0) * 0.9 + parameter.grad
        parameter.sub_(self.momenta[parameter] * lr * self.noise.random() / self.calls**0.1)


class FlatBuffer(Plain):
    """Its state is views into one buffer, which it decays as a whole."""

    is_lazy = False

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.flat = None if self.is_lazy else torch.zeros(100)

    def update(self, parameter, state, lr):
        self.flat = torch.zeros(100) if self.flat is None else self.flat
        if not state:
            start = sum(entry["view"].numel() for entry in self.state.values() if entry)
            state["view"] = self.flat[start : start + parameter.numel()].view_as(parameter)
        self.flat.mul_(0.95)
        parameter.sub_(state["view"].add_(parameter.grad), alpha=lr)


class LazyFlatBuffer(FlatBuffer):
    is_lazy = True


class Preconditioner:
    def __init__(self, parameter):
        self.parameter = parameter
        self.squares = torch.ones_like(parameter, dtype=torch.float64)


class ObjectsInState(Plain):
    def update(self, parameter, state, lr):
        helper = state.setdefault("helper", Preconditioner(parameter))
        helper.squares += helper.parameter.grad**2
        helper.parameter.sub_((parameter.grad / helper.squares.sqrt()).float(), alpha=lr)


class ClosureInStateDict(Plain):
    """Only its own methods reach its count."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        count = [0]
        self.count = lambda: count

    def update(self, parameter, state, lr):
        self.count()[0] += 1
        parameter.sub_(parameter.grad, alpha=lr / self.count()[0])

    def state_dict(self):
        return {"base": super().state_dict(), "count": self.count()[0]}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["base"])
        self.count()[0] = state_dict["count"]


class Wrapper(Optimizer):
    """Shares the inner optimizer's groups, and links them again on loading."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner
        self.param_groups = inner.param_groups
        self.state = inner.state

    def step(self, closure=None):
        return self.inner.step(closure)

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)
        self.param_groups = self.inner.param_groups
        self.state = self.inner.state


class Several(Optimizer):
    def __init__(self, params, lr):
        params = list(params)
        self.parts = [Wrapper(torch.optim.Adam(params[:2], lr)), Wrapper(Wrapper(torch.optim.RMSprop(params[2:], lr)))]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure=None):
        loss = closure()
        for part in self.parts:
            part.step()
        return loss


class MasterCopies(Optimizer):
    """Its inner optimizer has parameters and groups of its own."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.masters = [parameter.detach().double().requires_grad_() for parameter in self.param_groups[0]["params"]]
        self.inner = torch.optim.Adam(self.masters, lr)

    def step(self, closure=None):
        loss = closure()
        pairs = list(zip(self.param_groups[0]["params"], self.masters, strict=True))
        for parameter, master in pairs:
            master.grad = parameter.grad.double()
        self.inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.inner.step()
        for parameter, master in pairs:
            parameter.data.copy_(master)
        return loss


def wrapped_adam(params, lr):
    return Wrapper(torch.optim.AdamW(params, lr))


OPTIMIZERS = [
    *(Float64Master, OddState, Attributes, FlatBuffer, LazyFlatBuffer, ObjectsInState, ClosureInStateDict),
    *(wrapped_adam, Several, MasterCopies),
]


@pytest.mark.quick
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer_resumes_exactly(tmp_path, optimizer):
    def scenario(fit):
        trainer = fit(optimizer=optimizer, schedulers=CosineAnnealingScheduler())
        trainer.state.optimizers[0].state.clear()  # The harness cannot compare objects.

    assert_exact(scenario, tmp_path)


def test_float32_state_over_bfloat16_weights_keeps_its_type(tmp_path):
    class Master(Plain):
        def update(self, parameter, state, lr):
            parameter.copy_(state.setdefault("master", parameter.float()).sub_(parameter.grad.float(), alpha=lr))

    def scenario(fit):
        net = parts.model().bfloat16()
        net.module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        fit(net=net, optimizer=Master)

    state = assert_exact(scenario, tmp_path).optimizer[Master.__qualname__]["state"]
    assert {entry["master"].dtype for entry in state.values()} == {torch.float32}


@pytest.mark.parametrize("keep_fit_ends", [True, False])
def test_a_wrapper_goes_through_several_fits_and_gains_a_group(tmp_path, keep_fit_ends):
    def scenario(fit):
        net = parts.model()
        head = list(net.module[-1].parameters())
        adds = at_batch(2, lambda state: state.optimizers[0].add_param_group({"params": head, "lr": 0.02}))
        build = lambda params, lr: wrapped_adam(list(params)[:-2], lr)  # noqa: E731
        trainer = fit(adds, net=net, optimizer=build, duration="3ba", keep_fit_ends=keep_fit_ends)
        trainer.fit(duration="8ba", schedulers=composer.optim.LinearScheduler())

    assert_exact(scenario, tmp_path)


def test_the_state_of_a_wrapper_is_written_once(folder):
    trainer = parts.trainer(folder, net=parts.model(hidden=20_000), optimizer=wrapped_adam)
    trainer.fit(train_dataloader=parts.loader(), duration="1ba")
    (payload,) = parts.payloads(folder)
    assert payload.with_name("resume.state").stat().st_size < payload.stat().st_size / 20


class Warmup(lr_scheduler.LRScheduler):
    """Its state holds a function and another scheduler."""

    def __init__(self, optimizer, after):
        self.after = after
        self.ramp = lambda step: (step + 1) / 3
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [base * self.ramp(self.last_epoch) for base in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


class Forgetful(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.history = deque([1.0], maxlen=3)
        super().__init__(optimizer)

    def get_lr(self):
        self.history.append(sum(self.history) / 3.5)
        return [base * self.history[-1] for base in self.base_lrs]

    def state_dict(self):
        return {"last_epoch": self.last_epoch}


@pytest.mark.parametrize("build", [lambda inner: Warmup(inner, lr_scheduler.StepLR(inner, 2, 0.5)), Forgetful])
def test_a_scheduler_resumes_exactly(tmp_path, build):
    def scenario(fit):
        trainer = fit(duration="1ba")
        trainer.fit(duration="10ba", schedulers=build(trainer.state.optimizers[0]), step_schedulers_every_batch=True)

    assert len({rates[0] for rates in assert_exact(scenario, tmp_path).rates}) > 3
