"""A model comes back with the structure and the attributes that training has given it."""

import tempfile
import weakref

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune

from composer_ft import ResumeWarning, SetupChangedError
from composer_ft.testing import Kill
from tests import parts
from tests.objects.scenarios import assert_exact, at_batch, fit, on
from tests.parts import Crash, Log


def with_layer(layer):
    net = parts.model()
    net.module.insert(2, layer)
    return net


class Bank(nn.Module):
    """A buffer that grows, one that appears, and one that is not persistent."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.empty(0, 5))
        self.register_buffer("first", None)
        self.register_buffer("mean", torch.zeros(5), persistent=False)

    def forward(self, inputs):
        self.rows = torch.cat([self.rows, inputs.detach()])
        self.first = inputs.detach().double().sum(0) if self.first is None else self.first
        self.mean.lerp_(inputs.detach().mean(0), 0.5)
        return inputs + self.rows.mean(0) + self.first.float() / 9 + self.mean


class Remembers(nn.Module):
    _calls = 0
    is_odd = False
    hidden = None

    def __init__(self):
        super().__init__()
        self.norms = []

    def forward(self, inputs):
        self._calls += 1
        self.is_odd = not self.is_odd
        self.norms.append(float(inputs.norm()))
        self.hidden = inputs if self.hidden is None else inputs + self.hidden.detach() / 2
        return self.hidden * (1 + self.is_odd + self._calls / sum(self.norms))


class Rounds(nn.Linear):
    """Its state_dict is for export: it has half the precision, and no bias."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}weight"] = self.weight.detach().half()


class Forgets(nn.Linear):
    def _load_from_state_dict(self, state_dict, prefix, *more):
        self.weight.data.copy_(state_dict[f"{prefix}weight"].half())


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.rand(()) + 1)
        self.activation = nn.functional.gelu

    def forward(self, inputs):
        return self.activation(inputs * self.factor)


@pytest.mark.quick
@pytest.mark.parametrize("layer", [Bank, Remembers, lambda: Rounds(5, 5), lambda: Forgets(5, 5)])
def test_what_a_layer_holds_comes_back(tmp_path, layer):
    def scenario(fit):
        torch.manual_seed(0)
        return [parameter.detach() for parameter in fit(net=with_layer(layer())).state.model.parameters()]

    assert_exact(scenario, tmp_path)


def follow_new_parameters(state):
    optimizer = state.optimizers[0]
    known = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if new := [parameter for parameter in state.model.parameters() if id(parameter) not in known]:
        optimizer.add_param_group({"params": new})


def widen(net):
    net[-1].weight = nn.Parameter(torch.cat([net[-1].weight.detach(), torch.rand(3, 2)], dim=1))
    net.insert(4, nn.ConstantPad1d((0, 2), 0.5))


def quantise(net):
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(net, inplace=True)


def tie(net):
    net.insert(1, nn.Linear(5, 5))
    net.insert(1, nn.Linear(5, 5))
    net[2].weight = net[1].weight


SURGERY = {
    "prune": lambda net: prune.l1_unstructured(net[0], "weight", 0.4),
    "weight norm": lambda net: parametrizations.weight_norm(net[0]),
    "spectral norm": lambda net: parametrizations.spectral_norm(net[0]),
    "spectral norm by hook": lambda net: nn.utils.spectral_norm(net[0]),
    "own parametrization": lambda net: parametrize.register_parametrization(net[0], "weight", Scale()),
    "new layer": lambda net: net.insert(1, Scale()),
    "removed layer": lambda net: net.__setitem__(1, nn.Identity()),
    "wider": widen,
    "quantised": quantise,
    "tied": tie,
}


@pytest.mark.quick
@pytest.mark.parametrize("surgery", SURGERY)
def test_a_callback_changes_the_structure_within_a_fit(tmp_path, surgery):
    def operate(state):
        SURGERY[surgery](state.model.module)
        follow_new_parameters(state)

    assert_exact(lambda fit: fit(at_batch(2, operate)) and None, tmp_path)


@pytest.mark.parametrize("is_new", [True, False])
def test_a_weight_comes_back_with_its_strides(tmp_path, is_new):
    def transpose(state):
        layer = state.model.module[0]
        by_columns = layer.weight.detach().T.contiguous().T
        if is_new:
            layer.weight = nn.Parameter(by_columns)
            follow_new_parameters(state)
        else:
            layer.weight.data = by_columns

    outcome = assert_exact(lambda fit: fit(at_batch(2, transpose)).state.model.module[0].weight.stride(), tmp_path)
    assert outcome.returned == (1, 5)


@pytest.mark.parametrize("surgery", ["own parametrization", "new layer", "prune"])
@pytest.mark.parametrize("keep_fit_ends", [True, False])
def test_surgery_at_the_start_of_each_fit_is_done_once(tmp_path, surgery, keep_fit_ends):
    def operate(state):
        SURGERY[surgery](state.model.module)
        follow_new_parameters(state)

    def scenario(fit):
        fit(on("fit_start", operate), duration="5ba", keep_fit_ends=keep_fit_ends).fit(duration="6ba")

    assert_exact(scenario, tmp_path)


def test_pruning_goes_on_from_epoch_to_epoch_and_is_made_permanent(tmp_path):
    def scenario(fit):
        net = parts.model()
        prunes = on("epoch_start", lambda state: prune.l1_unstructured(net.module[0], "weight", 0.2))
        fit(
            prunes,
            at_batch(12, lambda state: prune.remove(net.module[0], "weight")),
            net=net,
            duration="15ba",
            save_interval="1ep",
        )

    outcome = assert_exact(scenario, tmp_path, [Kill("batch_end", 7), Kill("batch_end", 9), Kill("exit")])
    assert "module.0.weight" in outcome.weights


def test_observers_that_size_their_buffers_resume_and_load_for_inference(tmp_path):
    def quantised():
        net = parts.model()
        quantise(net.module)
        return net

    assert_exact(lambda fit: fit(net=quantised()) and None, tmp_path)
    trained = parts.weights(fit(tmp_path / "run", Log(), net=quantised()))
    reader = parts.trainer(tmp_path / "run", net=quantised())
    reader.load_latest()
    parts.assert_same(parts.weights(reader), trained)


def test_a_run_of_composers_with_such_observers_is_taken_over(folder):
    def script(kind, log):
        net = parts.model()
        quantise(net.module)
        parts.trainer(folder, log, kind=kind, net=net, max_duration="2ep", save_interval="1ep").fit(
            train_dataloader=parts.loader()
        )

    parts.crash(script, "plain", after=7)
    script("ours", log := Log())
    assert log.steps == [5, 6, 7, 8, 9]


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return self.function(inputs) + self.bias


def add_a_function(state):
    state.model.module.insert(1, Applies(lambda inputs: inputs * 2))
    follow_new_parameters(state)


def test_a_layer_that_no_checkpoint_can_hold_is_named_at_its_first_save_and_at_the_restart(folder):
    with pytest.warns(ResumeWarning, match="added the function <lambda> to the model.*FIT_START"), pytest.raises(Crash):
        fit(folder, Log(crash_at=5), at_batch(2, add_a_function))
    with pytest.raises(SetupChangedError, match="a checkpoint cannot hold: the function <lambda>"):
        fit(folder, Log(), at_batch(2, add_a_function))


@pytest.mark.filterwarnings("ignore:Training has added")
def test_the_advice_to_build_such_a_layer_at_fit_start_works(tmp_path):
    def scenario(fit):
        again = on("fit_start", lambda state: add_a_function(state) if int(state.timestamp.batch) >= 2 else None)
        fit(at_batch(2, add_a_function), again)

    assert_exact(scenario, tmp_path)


@pytest.mark.filterwarnings("ignore:Resuming fit 1 with allowed changes")
def test_a_script_that_builds_another_model_is_still_refused(folder):
    prunes = at_batch(1, lambda state: SURGERY["prune"](state.model.module))
    with pytest.raises(Crash):
        fit(folder, Log(crash_at=5), prunes)
    with pytest.raises(SetupChangedError, match=r"weight_orig \(saved \(5, 4\), now \(6, 4\)\)"):
        fit(folder, Log(), prunes, net=parts.model(hidden=6), allow_changes=["trainable"])


def test_a_layer_that_the_script_now_adds_between_fits_is_not_dropped(folder):
    def script(log, layers):
        trainer = fit(folder, log, duration="2ba", allow_changes=["trainable"] if layers > 1 else None)
        trainer.state.model.module.extend(Scale() for _ in range(layers))
        trainer.fit(duration="9ba")

    with pytest.raises(Crash):
        script(Log(crash_at=7), layers=1)
    with pytest.raises(SetupChangedError, match=r"not in the checkpoint: module.6.factor"), pytest.warns(ResumeWarning):
        script(Log(), layers=2)


def test_a_large_cache_stays_with_the_flag_that_says_it_is_full(tmp_path):
    class Caches(nn.Module):
        is_full = False

        def forward(self, inputs):
            if not self.is_full:
                self.is_full = True
                self.table = torch.ones(3_000_000)
            return inputs * self.table[0]

    def scenario(fit):
        trainer = fit(net=with_layer(Caches()))
        assert max(path.stat().st_size for path in tmp_path.rglob("*.state")) < 1e6, trainer

    assert_exact(scenario, tmp_path)


def test_a_teacher_that_is_kept_out_of_the_state_dict_comes_back(tmp_path):
    class Distils(nn.Linear):
        def __init__(self):
            super().__init__(5, 5)
            self.teacher = [nn.Linear(5, 5).requires_grad_(False)]

        def forward(self, inputs):
            self.teacher[0].weight.data.lerp_(self.weight.data, 0.3)
            return super().forward(inputs) + self.teacher[0](inputs).detach()

    def scenario(fit):
        torch.manual_seed(0)
        fit(net=with_layer(Distils()))

    assert_exact(scenario, tmp_path)


def test_a_scratch_folder_that_a_hook_makes_belongs_to_the_process(folder):
    def script(log):
        net = parts.model()
        with tempfile.TemporaryDirectory() as scratch:
            fit(folder, log, on("fit_start", lambda state: setattr(net, "scratch", scratch)), net=net)
            assert net.scratch == scratch

    parts.crash(script, after=5)
    script(Log())


def test_objects_that_cannot_be_looked_at_do_not_stop_a_run(tmp_path):
    class Proxy:
        def __getattribute__(self, name):
            raise KeyError(name)

    class Unreadable(dict):
        def __iter__(self):
            raise OSError

    def scenario(fit):
        net = parts.model()
        vars(net).update(proxy=[Proxy()], table=Unreadable(a=1), gone=weakref.proxy(nn.Linear(1, 1)), chain=None)
        for _ in range(3000):
            net.chain = [net.chain]
        fit(net=net)

    assert_exact(scenario, tmp_path)


class HooksItselfOnce(nn.Linear):
    is_hooked = False

    def forward(self, inputs):
        if not self.is_hooked:
            self.weight.register_hook(torch.triu)
            self.is_hooked = True
        return super().forward(inputs)


class MeanBesideAFunction(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.mean = torch.zeros(5)

    def forward(self, inputs):
        self.last = lambda: inputs
        self.mean = self.mean.lerp(inputs.detach().mean(0), 0.5)
        return inputs - self.mean


class Prototypes(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.of_class = {label: torch.zeros(5) for label in range(100)}

    def forward(self, inputs):
        self.of_class[77].lerp_(inputs.detach().mean(0), 0.5)
        return inputs - self.of_class[77]


class DrawsFromLibraries(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.sobol = torch.quasirandom.SobolEngine(5)
        self.beta = scipy.stats.beta(1, 1)
        self.beta.random_state = np.random.default_rng(0)

    def forward(self, inputs):
        self.posterior = torch.distributions.Normal(inputs, 1.0)
        return self.posterior.rsample() * float(self.beta.rvs()) + self.sobol.draw()


@pytest.mark.parametrize("layer", [HooksItselfOnce, MeanBesideAFunction, Prototypes, DrawsFromLibraries])
def test_what_a_layer_keeps_beside_its_weights_resumes_exactly(tmp_path, layer):
    def scenario(fit):
        torch.manual_seed(0)
        fit(net=with_layer(layer(5, 5)))

    assert_exact(scenario, tmp_path)


def test_a_flag_that_a_callback_sets_comes_back_beside_a_hook(tmp_path):
    class Phases(HooksItselfOnce):
        is_late = False

        def forward(self, inputs):
            return super().forward(inputs) * (1 + self.is_late)

    def scenario(fit):
        torch.manual_seed(0)
        layer = Phases(5, 5)
        fit(at_batch(2, lambda state: setattr(layer, "is_late", True)), net=with_layer(layer))

    assert_exact(scenario, tmp_path)


def test_a_lazy_layer_resumes_exactly(tmp_path):
    assert_exact(
        lambda fit: fit(net=with_layer(nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()))) and None, tmp_path
    )


def test_a_restart_names_what_a_checkpoint_cannot_hold(folder, caplog):
    def script(log):
        torch.manual_seed(0)
        fit(folder, log, net=with_layer(MeanBesideAFunction(5, 5)))

    parts.crash(script, after=4)
    script(Log())
    assert "cannot hold them: MeanBesideAFunction.last (the function <lambda>)" in caplog.text
