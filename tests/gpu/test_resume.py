"""Resumes on a GPU: ``make test-gpu``."""

import os
import signal
from functools import partial
from itertools import pairwise
from unittest import mock

import composer
import pytest
import torch
from composer.algorithms import EMA, GradientClipping
from composer.core import Callback
from composer.optim import DecoupledAdamW, LinearScheduler
from torch import nn

from composer_ft import ResumeWarning
from composer_ft.checkpoint.staging import Arena
from composer_ft.schedulers import over_fit
from composer_ft.testing import Kill
from tests import parts
from tests.checkpoint.test_async_writer import saved
from tests.curriculum.files import YAMLS, as_script
from tests.gpu.parts import FUSED_ADAMW, ON_A_GPU, STRATEGIES, Notes, check, data, in_a_fork, on_gpu
from tests.objects import test_models as models
from tests.objects import test_optimizers as optimizers
from tests.objects.scenarios import assert_exact, at_batch
from tests.test_session import Fails

pytestmark = pytest.mark.gpu


def two_fits(folder, probe, **options):
    trainer = on_gpu(folder, probe, net=parts.model(hidden=64, norm=nn.BatchNorm1d), **options)
    trainer.fit(train_dataloader=data(), duration="1ep", schedulers=over_fit(LinearScheduler()))
    drawn = torch.rand(3, device="cuda")
    trainer.fit(train_dataloader=data(100, num_workers=2, pin_memory=True), duration="6ba")
    return drawn, trainer.state.loss.detach(), trainer.state.train_metric_values


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("fp32", torch.optim.AdamW), ("amp_bf16", DecoupledAdamW), ("amp_bf16", FUSED_ADAMW)]
)
def test_dropout_on_the_device_resumes_exactly(tmp_path, precision, optimizer):
    script = partial(two_fits, precision=precision, optimizer=optimizer)
    check(script, tmp_path, Kill("after_backward", 4), Kill("batch_end", 7))


def test_a_resume_without_the_cuda_stream_would_be_noticed(tmp_path):
    def script(folder, probe):
        with mock.patch("torch.cuda.set_rng_state"):
            two_fits(folder, probe)

    with pytest.raises(AssertionError, match="the RNG state of torch differed"):
        check(script, tmp_path, Kill("after_backward", 4))


@pytest.mark.parametrize("optimizer", [pytest.param(torch.optim.AdamW, marks=pytest.mark.slow), FUSED_ADAMW])
def test_a_loss_scale_that_falls_and_grows(tmp_path, optimizer):
    def script(folder, probe):
        scales = Notes(lambda state: state.scaler.get_scale())
        clipping = GradientClipping("norm", 1.0)
        trainer = on_gpu(folder, probe, scales, precision="amp_fp16", optimizer=optimizer, algorithms=clipping)
        trainer.state.scaler = torch.amp.GradScaler(init_scale=2.0**20, growth_interval=3)
        trainer.fit(train_dataloader=data(), duration="3ep")
        trainer.fit(duration="2ep")
        return scales.values

    scales = check(script, tmp_path, Kill("batch_end", 3), Kill("after_forward", 17, signal.SIGTERM)).returned
    assert {after / before for before, after in pairwise(scales)} == {0.5, 1, 2}


def test_sigterm_within_a_step_and_within_an_evaluation_of_averaged_weights(tmp_path):
    def script(folder, probe):
        ema = EMA("2ba", update_interval="1ba")
        trainer = on_gpu(folder, probe, algorithms=ema, eval_dataloader=parts.loader(12), eval_interval="3ba")
        trainer.fit(train_dataloader=data(), duration="4ba", device_train_microbatch_size=4)
        trainer.fit(duration="5ba")
        return ema.state_dict()["ema_model"], trainer.state.eval_metric_values

    moments = ("after_forward", 3), ("eval_batch_end", 2), ("after_backward", 5)
    check(script, tmp_path, *(Kill(*moment, signal.SIGTERM) for moment in moments))


def test_a_callbacks_tensors_come_back_where_they_were(tmp_path):
    class Sums(Callback):
        on_the_device = on_the_host = 0

        def state_dict(self):
            return {"sums": [self.on_the_device, self.on_the_host]}

        def load_state_dict(self, state):
            self.on_the_device, self.on_the_host = state["sums"]

        def batch_end(self, state, logger):
            self.on_the_device += state.outputs.detach().sum(0)
            self.on_the_host += state.outputs.detach().sum(0).cpu()

    def script(folder, probe):
        sums = Sums()
        trainer = on_gpu(folder, probe, sums)
        trainer.fit(train_dataloader=data(), duration="3ba")
        trainer.fit(duration="3ba")
        return sums.state_dict(), trainer.state.loss.device.type

    check(script, tmp_path, Kill("batch_end", 3), Kill("exit"))


@pytest.mark.parametrize(("precision", "optimizer"), [("amp_bf16", FUSED_ADAMW), ("amp_fp16", torch.optim.AdamW)])
def test_an_error_saves_the_last_completed_step(tmp_path, precision, optimizer):
    def train(folder, fails):
        options = {"precision": precision, "optimizer": optimizer, "algorithms": EMA("2ba", update_interval="1ba")}
        log, net = parts.Log(), parts.model(norm=nn.BatchNorm1d)
        trainer = on_gpu(folder, fails, log, net=net, save_interval="100ba", save_on_exception=True, **options)
        try:
            trainer.fit(train_dataloader=data(), duration="2ep")
        except parts.Crash as error:
            return error.__notes__[-1]
        return (parts.weights(trainer), trainer.state.scaler.state_dict(), torch.cuda.get_rng_state()), log.steps

    reference, _ = in_a_fork(lambda: train(tmp_path / "reference", Fails()))
    assert "saved batch 7" in in_a_fork(lambda: train(tmp_path / "run", Fails("after_backward", batch=7)))
    parts.assert_same(in_a_fork(lambda: train(tmp_path / "run", Fails())), (reference, [7, 8, 9]))


def test_an_auto_microbatch_size_is_not_searched_again(tmp_path):
    def needs_too_much(module, inputs, outputs):
        """After the dropout, so that each failed try draws random numbers."""
        if len(outputs) > 2:
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")

    def script(folder, probe):
        net, sizes = parts.model(), Notes(lambda state: state.device_train_microbatch_size)
        net.module.register_forward_hook(needs_too_much)
        trainer = on_gpu(folder, probe, sizes, net=net)
        for first in (0, 100):
            trainer.fit(train_dataloader=data(first), duration="4ba", device_train_microbatch_size="auto")
        return sizes.values

    assert check(script, tmp_path, Kill("batch_end", 3), Kill("batch_end", 3, signal.SIGTERM)).returned == [2] * 8


@pytest.mark.slow
def test_the_digits_curriculum(tmp_path):
    short = "stages.0.duration=2ep", "stages.1.duration=40ba", "stages.2.duration=3ep", "save_interval=25ba"
    train = as_script(YAMLS / "digits.yaml", *short, "deterministic_mode=true", f"cache_dir={tmp_path / 'cache'}")

    def script(folder, probe):
        train(folder, probe)
        return probe.state.device.name, probe.state.precision.value, probe.state.eval_metric_values

    kills = Kill("batch_end", 60), Kill("after_forward", 70, signal.SIGTERM)
    device, precision, scores = check(script, tmp_path, *kills).returned
    assert (device, precision) == ("gpu", "amp_fp16")
    assert scores["MulticlassAccuracy"] > 0.7


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2"], ids=["unsharded", "fsdp1", "fsdp2"])
def test_a_machine_without_a_gpu_reads_the_checkpoint_and_goes_on(folder, strategy):
    def first():
        trainer = on_gpu(folder, **{"precision": "amp_fp16", **STRATEGIES[strategy]()})
        trainer.fit(train_dataloader=data(), duration="6ba")
        with pytest.raises(parts.Crash):
            trainer.state.callbacks.append(parts.Log(crash_at=3))
            trainer.fit(duration="5ba")
        trainer.close()
        reader = on_gpu(folder)
        reader.load_latest()
        return parts.weights(reader)

    def second():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if strategy == "ddp":
            path = str(folder / "latest-rank0.pt")
            parts.assert_same(
                parts.weights(composer.Trainer(model=parts.model(1), load_path=path, load_weights_only=True)), saved
            )
        reader = parts.trainer(folder, net=parts.model(1))
        reader.load_latest()
        parts.assert_same(parts.weights(reader), saved)
        reader.close()
        log = parts.Log()
        trainer = parts.trainer(folder, log, lr=0.01)
        with pytest.warns(ResumeWarning, match="device"):
            trainer.fit(train_dataloader=data(), duration="6ba")
            trainer.fit(duration="5ba")
        assert not torch.cuda.is_available()
        return log.steps

    saved = in_a_fork(first)
    assert in_a_fork(second) == [8, 9, 10]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, FUSED_ADAMW])
def test_a_snapshot_is_pinned_and_whole_though_its_copy_is_slower_than_a_step(tmp_path, optimizer):
    def slow_stream(arena, device):
        stream = side_stream(arena, device)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)  # noqa: SLF001
        return stream

    def reserve_and_look(arena, *arguments):
        block = reserve(arena, *arguments)
        are_pinned.append(torch.frombuffer(block, dtype=torch.uint8).is_pinned())
        return block

    def script():
        for name in ("foreground", "background"):
            trainer = on_gpu(tmp_path / name, optimizer=optimizer, save_in_background=name == "background")
            with mock.patch.multiple(Arena, side_stream=slow_stream, reserve=reserve_and_look):
                trainer.fit(train_dataloader=data(), duration="7ba")
            trainer.close()
        return are_pinned

    are_pinned, side_stream, reserve = [], Arena.side_stream, Arena.reserve
    assert in_a_fork(script) == [True] * 3
    parts.assert_same(*(list(map(saved, parts.payloads(tmp_path / name))) for name in ("foreground", "background")))


def on_the_gpu(fit):
    return partial(fit, **ON_A_GPU)


@pytest.mark.parametrize(
    "optimizer", [optimizers.OddState, optimizers.Attributes, optimizers.Several, optimizers.Float64Master]
)
def test_other_peoples_optimizers_get_their_state_back_on_its_device(tmp_path, optimizer):
    assert_exact(lambda fit: on_the_gpu(fit)(optimizer=optimizer) and None, tmp_path)


@pytest.mark.parametrize("surgery", ["prune", "spectral norm"])
def test_tensors_that_training_adds_come_back_on_the_device(tmp_path, surgery):
    def scenario(fit):
        operates = at_batch(2, lambda state: models.SURGERY[surgery](state.model.module))
        on_the_gpu(fit)(operates, net=models.with_layer(models.Bank()))

    assert_exact(scenario, tmp_path)
