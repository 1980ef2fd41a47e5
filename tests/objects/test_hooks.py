"""A callback gets its saved state back, and stays linked to what it shares."""

import itertools

import pytest
import torch
from composer.core import Callback
from torch.utils.data import DataLoader, WeightedRandomSampler

from tests import parts
from tests.objects.scenarios import assert_exact, fit
from tests.parts import Crash, Log

pytestmark = pytest.mark.quick


class Keeps(Callback):
    """Loads as most callbacks do: by taking what it is given."""

    names = ()

    def state_dict(self):
        return {name: getattr(self, name) for name in self.names}

    def load_state_dict(self, state):
        vars(self).update(state)


def shares_a_tensor_with_the_sampler(fit):
    class Reweighs(Keeps):
        names = ("weights",)

        def batch_end(self, state, logger):
            self.weights[int(state.timestamp.batch)] *= 9

    sampler = WeightedRandomSampler(torch.ones(20), 20)
    callback = Reweighs()
    callback.weights = sampler.weights
    fit(callback, data=DataLoader(parts.Numbered(), 4, sampler=sampler), duration="16ba")


def shares_a_list_with_the_script(fit):
    class Notes(Keeps):
        names = ("losses",)

        def batch_end(self, state, logger):
            self.losses.append(float(state.loss))

    losses = []
    callback = Notes()
    callback.losses = losses
    fit(callback)
    return losses


def casts_and_leaves_out(fit):
    class Careless(Keeps):
        names = ("total", "count", "seen")

        def __init__(self):
            self.total = torch.zeros((), dtype=torch.float64)
            self.count = 0
            self.seen = ()

        def batch_end(self, state, logger):
            self.total = self.total + state.loss.double() / 3
            self.count = self.count + 1
            self.seen = (*self.seen, self.count)

        def load_state_dict(self, state):
            self.total = state["total"].detach().float()
            self.seen = list(state["seen"])

        def state_dict(self):
            return {**super().state_dict(), "total": self.total.detach()}

    fit(callback := Careless())
    return callback.state_dict(), type(callback.seen)


def has_an_optimizer_of_its_own(fit):
    class Averages(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                mean = self.state[parameter].setdefault("mean", parameter.detach().double())
                parameter.data.copy_(mean.lerp_(parameter.detach().double(), 0.3))

    class Steps(Callback):
        def init(self, state, logger):
            self.optimizer = Averages(state.model.parameters())

        def batch_end(self, state, logger):
            self.optimizer.step()

        def state_dict(self):
            return {"optimizer": self.optimizer.state_dict()}

        def load_state_dict(self, state):
            self.optimizer.load_state_dict(state["optimizer"])

    fit(Steps())


def makes_its_iterator_anew(fit):
    class Counts(Callback):
        def __init__(self):
            self.counter = itertools.count(1)
            self.count = 0

        def batch_end(self, state, logger):
            self.count = next(self.counter)

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.counter = itertools.count(state["count"] + 1)
            self.count = state["count"]

    fit(callback := Counts())
    return callback.count


@pytest.mark.parametrize(
    "scenario",
    [
        shares_a_tensor_with_the_sampler,
        shares_a_list_with_the_script,
        casts_and_leaves_out,
        has_an_optimizer_of_its_own,
        makes_its_iterator_anew,
    ],
)
def test_a_callback_resumes_exactly(tmp_path, scenario):
    assert_exact(scenario, tmp_path)


def test_what_a_callback_does_on_purpose_holds(folder):
    class Counts(Keeps):
        names = ("patience", "restarts", "steps")

        def __init__(self, patience):
            self.patience = patience
            self.restarts = 0
            self.steps = 0

        def batch_end(self, state, logger):
            self.steps += 1

        def load_state_dict(self, state):
            self.restarts = state["restarts"] + 1
            self.steps = state["steps"] + 100

    with pytest.raises(Crash):
        fit(folder, Counts(patience=3), Log(crash_at=4))
    fit(folder, callback := Counts(patience=5))
    assert callback.state_dict() == {"patience": 5, "restarts": 1, "steps": 111}
