"""torch.ao, torch.nn.utils and torch.optim."""

from functools import partial

import torch
from torch import nn
from torch.ao import pruning, quantization
from torch.ao.nn.intrinsic.qat import freeze_bn_stats
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

from composer_ft.data import ResumableLoader
from tests import parts
from tests.gallery.bench import (
    BATCH,
    SAMPLES,
    STEPS,
    Classifier,
    Holds,
    case,
    convnet,
    images,
    optimizer_case,
    scheduler_case,
    step_of,
)
from tests.objects.scenarios import at_batch, on


def prepare_eager(module):
    module.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.fuse_modules_qat(module, [["0", "1", "2"]], inplace=True)
    quantization.prepare_qat(module, inplace=True)


def prepare_fx(net):
    example = (torch.zeros(1, 3, 8, 8),)
    net.module = prepare_qat_fx(net.module, quantization.get_default_qat_qconfig_mapping("x86"), example)


def freeze(state):
    state.model.apply(quantization.disable_observer)
    state.model.apply(freeze_bn_stats)


@case("torch.ao", "prepare_qat")
def eager_qat_from_mid_fit(fit, is_used):
    prepares = at_batch(3, lambda state: prepare_eager(state.model.module))
    fit(is_used and prepares, net=convnet(), data=images())


@case("torch.ao", "disable_observer")
def eager_qat_that_is_frozen(fit, is_used):
    net = convnet()
    prepare_eager(net.module)
    fit(is_used and at_batch(8, freeze), net=net, data=images())


@case("torch.ao", "prepare_qat_fx")
def fx_qat_that_is_frozen(fit, is_used):
    net = convnet()
    prepare_fx(net)
    fit(is_used and at_batch(8, freeze), net=net, data=images())


@case("torch.ao", "prepare_qat_fx in mid-fit", warning="added a GraphModule to the model")
def fx_qat_from_mid_fit(fit, is_used):
    fit(is_used and at_batch(3, lambda state: prepare_fx(state.model)), net=convnet(), data=images())


@case("torch.ao", "WeightNormSparsifier")
def sparsifier(fit, is_used):
    net = parts.model(hidden=8)
    sparsifier = pruning.WeightNormSparsifier(0.7, sparse_block_shape=(1, 1))
    sparsifier.prepare(net, [{"tensor_fqn": "module.0.weight"}])
    schedule = pruning.CubicSL(sparsifier, init_t=1, delta_t=1, total_t=STEPS)

    def sparsify(state):
        if step_of(state) % 3 == 0:
            sparsifier.step()
        schedule.step()

    fit(*[Holds(sparsifier), Holds(schedule, batch_end=sparsify)] if is_used else (), net=net)


@case("torch.nn.utils", "prune.global_unstructured")
def iterative_pruning(fit, is_used):
    net = parts.model(hidden=8)
    weights = [(net.module[0], "weight"), (net.module[-1], "weight")]
    prunes = on("epoch_end", lambda state: prune.global_unstructured(weights, prune.L1Unstructured, amount=0.3))
    removes = at_batch(13, lambda state: [prune.remove(*weight) for weight in weights])
    fit(*[prunes, removes] if is_used else (), net=net)


@case("torch.nn.utils", "parametrizations.spectral_norm")
def spectral_norm_from_mid_fit(fit, is_used):
    fit(is_used and at_batch(3, lambda state: parametrizations.spectral_norm(state.model.module[0])))


@case("torch.nn.utils", "parametrizations.orthogonal")
def orthogonal_from_mid_fit(fit, is_used):
    fit(is_used and at_batch(3, lambda state: parametrizations.orthogonal(state.model.module[0])))


@case("torch.nn.utils", "parametrizations.weight_norm")
def weight_norm(fit, is_used):
    net = parts.model()
    parametrizations.weight_norm(net.module[0])
    fit(net=net, lr=0.02 * is_used)


optimizer_case("torch.optim", "LBFGS", partial(torch.optim.LBFGS, max_iter=3, history_size=4))
optimizer_case("torch.optim", "Adagrad", partial(torch.optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1))
optimizer_case("torch.optim", "NAdam", torch.optim.NAdam, lambda: float64_model())


def float64_model():
    """NAdam keeps a float32 product for each weight, which loading casts to the weight's type."""
    net = parts.model().double()
    net.module.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    return net


@case("torch.optim", "SparseAdam")
def sparse_adam(fit, is_used):
    rows = [(torch.tensor([row % 7, row % 11]), row % parts.CLASSES) for row in range(SAMPLES)]
    net = Classifier(nn.EmbeddingBag(11, parts.CLASSES, sparse=True))
    build = torch.optim.SparseAdam if is_used else lambda params, lr: torch.optim.SGD(params, 0)
    fit(net=net, optimizer=build, data=DataLoader(rows, BATCH, shuffle=True))


@case("torch.optim", "ZeroRedundancyOptimizer", ranks=2)
def zero(fit, is_used):
    def build(params, lr):
        return ZeroRedundancyOptimizer(list(params), torch.optim.AdamW, lr=lr * is_used)

    trainer = fit(optimizer=build, data=ResumableLoader(parts.Numbered(SAMPLES), BATCH, shuffle=True))
    return trainer.state.optimizers[0].optim.state_dict()["state"]


@case("torch.optim", "swa_utils.AveragedModel")
def averaged_model(fit, is_used):
    net = convnet()
    average = swa_utils.AveragedModel(net.module, use_buffers=False)
    fit(
        is_used and Holds(average, batch_end=lambda state: average.update_parameters(net.module)),
        net=net,
        data=images(),
    )
    return average.state_dict()


def warmup_then_restarts(optimizer):
    stages = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=7),
        lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    ]
    return lr_scheduler.SequentialLR(optimizer, stages, [7])


scheduler_case("torch.optim", "SequentialLR", warmup_then_restarts)
scheduler_case(
    "torch.optim", "CyclicLR", lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.05, 2, mode="triangular2")
)
scheduler_case("torch.optim", "OneCycleLR", lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, STEPS + 1))


@case("torch.optim", "ReduceLROnPlateau")
def plateau(fit, is_used):
    net = parts.model()
    optimizer = torch.optim.AdamW(net.parameters(), 0.02)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
    steps = Holds(scheduler, batch_end=lambda state: scheduler.step(state.loss.item()))
    fit(is_used and steps, net=net, optimizer=lambda *_, lr: optimizer)
