"""A run on a GPU says when it cannot be exact, and saves every random stream."""

import warnings
from unittest import mock

import pytest
import torch
from composer.core import Callback
from torch import nn

from composer_ft import ResumeWarning
from composer_ft.testing import Kill
from tests import parts, simulated_cuda
from tests.gpu.parts import Notes, check, data, in_a_fork, needs_gpus, on_gpu

pytestmark = pytest.mark.gpu


def warnings_of(function):
    def record():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function()
        return [str(warning.message) for warning in caught if warning.category is ResumeWarning]

    return in_a_fork(record)


@pytest.mark.parametrize(
    ("is_deterministic", "fix"), [(False, "set deterministic_mode=True"), (True, "cudnn.benchmark = False")]
)
def test_a_run_that_cannot_be_exact_says_so_once(folder, is_deterministic, fix):
    def script():
        trainer = on_gpu(folder, deterministic_mode=is_deterministic)
        torch.backends.cudnn.benchmark = True
        for first in (0, 100):
            trainer.fit(train_dataloader=data(first), duration="2ba")

    (message,) = warnings_of(script)
    assert fix in message


def test_a_restart_names_the_settings_that_change_the_bits(folder):
    def script(log, is_flipped=False):
        trainer = on_gpu(folder, log, deterministic_mode=not is_flipped)
        if is_flipped:
            torch.backends.cudnn.benchmark = True
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False
        trainer.fit(train_dataloader=data(), duration="5ba")

    assert warnings_of(lambda: parts.crash(script, after=3)) == []
    said = "\n".join(warnings_of(lambda: script(parts.Log(), is_flipped=True)))
    for label in ("deterministic algorithms", "cuDNN benchmark", "TF32 in cuDNN", "matmul precision"):
        assert label in said


class GradientNoise(Callback):
    def after_train_batch(self, state, logger):
        if state.timestamp.batch >= 2:
            for parameter in state.model.parameters():
                parameter.grad += 0.1 * torch.randn_like(parameter.grad)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_gpus(2))])
def test_dtensors_own_random_stream_is_saved(tmp_path, ranks):
    def script(folder, probe):
        on_gpu(folder, probe, GradientNoise(), **parts.fsdp2()).fit(train_dataloader=data(), duration="7ba")

    check(script, tmp_path, Kill("batch_end", 3), Kill("batch_end", 3), ranks=ranks)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(5, 5, num_layers=2, dropout=0.5)

    def forward(self, inputs):
        return self.layers(inputs[None].expand(3, -1, -1))[0][-1]


def test_the_dropout_of_cudnns_rnns_follows_the_saved_generator(tmp_path):
    """The stand-in has no cuDNN. There it shows only that each step begins by seeding the generator."""

    def script(folder, probe):
        net = parts.model()
        net.module.insert(1, Recurrent())
        if simulated_cuda.IS_ACTIVE:
            net.module[1].forward = torch.tanh
        with mock.patch("torch.cuda.set_rng_state", wraps=torch.cuda.set_rng_state) as seeding:
            seeded = Notes(lambda state: seeding.called)
            forgets = type("Forgets", (Callback,), {"after_dataloader": lambda *_: seeding.reset_mock()})()
            on_gpu(folder, probe, forgets, seeded, net=net).fit(train_dataloader=data(), duration="5ba")
        return seeded.values

    assert check(script, tmp_path, Kill("batch_end", 3)).returned == [True] * 5


@needs_gpus(2)
def test_ddp_with_an_auto_microbatch_resumes_exactly(tmp_path):
    def needs_too_much(module, inputs, outputs):
        if len(outputs) > 1:
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")

    def script(folder, probe):
        net = parts.model(hidden=33)
        net.module.register_forward_hook(needs_too_much)
        trainer = on_gpu(folder, probe, net=net, device_train_microbatch_size="auto")
        trainer.fit(train_dataloader=data(), duration="5ba")
        return trainer.state.device_train_microbatch_size

    assert check(script, tmp_path, Kill("batch_end", 3), ranks=2).returned == 1
