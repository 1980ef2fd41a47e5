"""timm."""

from functools import partial

import timm
import timm.data
import timm.optim
import timm.scheduler
import torch
from PIL import Image
from timm.data.distributed_sampler import RepeatAugSampler
from timm.data.random_erasing import RandomErasing
from timm.optim.kron import Kron
from timm.utils import ModelEmaV3
from torch.utils.data import DataLoader

from tests import parts
from tests.gallery.bench import (
    BATCH,
    SAMPLES,
    STEPS,
    Classifier,
    Holds,
    Images,
    bfloat16_model,
    case,
    convnet,
    images,
    optimizer_case,
    step_of,
)
from tests.objects.scenarios import on

case = partial(case, "timm")
optimizer_case = partial(optimizer_case, "timm")

optimizer_case("Lookahead", lambda params, lr: timm.optim.Lookahead(torch.optim.AdamW(params, lr), k=4))
optimizer_case("Muon", timm.optim.Muon)
optimizer_case("Adafactor", partial(timm.optim.Adafactor, min_dim_size_to_factor=2), bfloat16_model)
optimizer_case("AdafactorBigVision", partial(timm.optim.AdafactorBigVision, min_dim_size_to_factor=2))
optimizer_case("Mars", timm.optim.Mars)
optimizer_case("Adopt", timm.optim.Adopt)
optimizer_case("MADGRAD", timm.optim.MADGRAD)


@case("Kron")
def kron(fit, is_used):
    # A generator of its own decides when it updates its preconditioner.
    build = partial(Kron, preconditioner_update_probability=0.4, deterministic=True)
    with torch.compiler.set_stance("force_eager"):  # Or each launch would compile its kernels.
        fit(optimizer=build, lr=0.02 * is_used)


@case("CosineLRScheduler")
def cosine_with_noise(fit, is_used):
    net = parts.model()
    optimizer = torch.optim.AdamW(net.parameters(), 0.02)
    scheduler = timm.scheduler.CosineLRScheduler(
        optimizer, 5, cycle_limit=3, cycle_decay=0.5, warmup_t=2, t_in_epochs=False, noise_range_t=(3, STEPS)
    )
    steps = Holds(scheduler, batch_end=lambda state: scheduler.step_update(step_of(state)))
    fit(is_used and steps, net=net, optimizer=lambda *_, lr: optimizer)


@case("PlateauLRScheduler")
def plateau(fit, is_used):
    net = parts.model()
    optimizer = torch.optim.AdamW(net.parameters(), 0.02)
    scheduler = timm.scheduler.PlateauLRScheduler(optimizer, decay_rate=0.5, patience_t=2, mode="min")
    steps = Holds(scheduler, batch_end=lambda state: scheduler.step(step_of(state), state.loss.item()))
    fit(is_used and steps, net=net, optimizer=lambda *_, lr: optimizer)


@case("Mixup")
def mixup(fit, is_used):
    mix = timm.data.Mixup(0.8, 1.0, mode="elem", num_classes=parts.CLASSES)
    mixes = on("after_dataloader", lambda state: setattr(state, "batch", mix(*state.batch)))
    fit(is_used and mixes, net=convnet(), data=images())


@case("FastCollateMixup")
def mixup_that_is_turned_off(fit, is_used):
    mix = timm.data.FastCollateMixup(0.8, 1.0, num_classes=parts.CLASSES)
    net = convnet()
    net.module.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255)
    ends = on("epoch_end", lambda state: setattr(mix, "mixup_enabled", False))
    fit(is_used and ends, net=net, data=images(lambda image: image.transpose(2, 0, 1), collate_fn=mix, num_workers=1))


@case("RandomErasing")
def random_erasing(fit, is_used):
    erase = RandomErasing(0.7, mode="pixel", device="cpu")
    fit(is_used and on("after_dataloader", lambda state: erase(state.batch[0])), net=convnet(), data=images())


@case("create_transform")
def rand_augment(fit, is_used):
    transform = timm.data.create_transform(8, is_training=is_used, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5)
    data = images(lambda image: transform(Image.fromarray(image)), num_workers=2)
    fit(net=convnet(), data=data)


@case("RepeatAugSampler")
def repeat_aug_sampler(fit, is_used):
    sampler = RepeatAugSampler(range(SAMPLES), num_replicas=1, rank=0, selected_round=0)
    # Composer sets the epoch of a DistributedSampler only.
    sets_epoch = on("epoch_start", lambda state: sampler.set_epoch(int(state.timestamp.epoch)))
    fit(is_used and sets_epoch, net=convnet(), data=DataLoader(Images(), BATCH, sampler=sampler))


@case("ModelEmaV3")
def model_ema(fit, is_used):
    net = convnet()
    average = ModelEmaV3(net.module, decay=0.9, use_warmup=True)
    updates = Holds(average, batch_end=lambda state: average.update(net.module, step_of(state)))
    fit(is_used and updates, net=net, data=images())
    return average.state_dict()


@case("DropPath")
def drop_path(fit, is_used):
    vit = timm.models.VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=2, num_heads=2, drop_path_rate=0.1)
    layers = [layer for layer in vit.modules() if isinstance(layer, timm.layers.DropPath)]

    def raise_rates(state):
        for layer in layers:
            layer.drop_prob += 0.04

    fit(is_used and on("batch_end", raise_rates), net=Classifier(vit), data=images())
