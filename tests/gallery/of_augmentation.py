"""albumentations and torchvision's transforms."""

import albumentations as A
import torch
from torch.utils.data import default_collate
from torchvision.transforms import v2

from tests import parts
from tests.gallery.bench import as_tensor, case, convnet, images
from tests.objects.scenarios import at_batch, on


class Augments:
    def __init__(self, compose):
        self.compose = compose

    def __call__(self, image):
        return as_tensor(self.compose(image=image)["image"].copy())


def nested():
    colours = A.SomeOf([A.RandomBrightnessContrast(), A.ChannelShuffle(), A.GaussNoise()], 2)
    shapes = A.OneOf([A.Affine(rotate=(-30, 30)), A.Sequential([A.HorizontalFlip(), A.CoarseDropout()], p=1)], p=0.9)
    return A.Compose([colours, shapes], seed=3)


@case("albumentations", "SomeOf")
def nested_in_the_main_process(fit, is_used):
    fit(net=convnet(), data=images(is_used and Augments(nested())))


@case("albumentations", "Compose")
def in_workers(fit, is_used):
    fit(net=convnet(), data=images(is_used and Augments(nested()), num_workers=2))


@case("albumentations", "ReplayCompose")
def with_a_rising_probability(fit, is_used):
    compose = A.ReplayCompose([noise := A.GaussNoise(p=0.1), A.RandomRotate90()])
    compose.set_random_seed(3)
    rises = on("batch_end", lambda state: setattr(noise, "p", noise.p + 0.06))
    fit(is_used and rises, net=convnet(), data=images(Augments(compose)))


@case("torchvision", "v2.RandAugment")
def rising_magnitude(fit, is_used):
    augment = v2.RandAugment(magnitude=1)
    transform = v2.Compose([v2.ToImage(), augment, v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])
    rises = on("epoch_end", lambda state: setattr(augment, "magnitude", augment.magnitude + 10))
    fit(is_used and rises, net=convnet(), data=images(transform, num_workers=2))


@case("torchvision", "v2.RandomResizedCrop")
def shrinking_crops(fit, is_used):
    crop = v2.RandomResizedCrop(8, scale=(0.9, 1.0))
    shrinks = on("batch_end", lambda state: setattr(crop, "scale", (crop.scale[0] * 0.85, 1.0)))
    fit(is_used and shrinks, net=convnet(), data=images(v2.Compose([as_tensor, crop])))


@case("torchvision", "v2.ColorJitter")
def appended_transform(fit, is_used):
    transform = v2.Compose([as_tensor, v2.RandomHorizontalFlip()])
    appends = at_batch(3, lambda state: transform.transforms.append(v2.ColorJitter(0.5, 0.5, 0.5)))
    fit(is_used and appends, net=convnet(), data=images(transform))


@case("torchvision", "v2.CutMix")
def cutmix_or_mixup(fit, is_used):
    mix = v2.RandomChoice([v2.CutMix(num_classes=parts.CLASSES), v2.MixUp(num_classes=parts.CLASSES)])
    collate = (lambda samples: mix(*default_collate(samples))) if is_used else None
    fit(net=convnet(), data=images(collate_fn=collate, num_workers=1))
