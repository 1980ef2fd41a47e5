"""torchvision's classifiers, and folders of images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torchvision
from composer.models import ComposerClassifier
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.datasets import VisionDataset
from torchvision.datasets.folder import IMG_EXTENSIONS

from composer_ft.curriculum.components import BadArgument, Context, paths
from composer_ft.data.fingerprint import Digested
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import unknown

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def model(context: Context, arch: str, num_classes: int, pretrained: str | bool | None = None) -> ComposerClassifier:
    """A torchvision classifier.

    Args:
        arch: Its architecture, such as ``resnet18``.
        num_classes: The number of classes.
        pretrained: torchvision's name for the weights, such as ``DEFAULT``; a ``.safetensors`` or ``.pt`` file; or a
            Hugging Face repository with torchvision's layer names. A head of another size is initialized afresh.
    """
    if arch not in (known := torchvision.models.list_models(torchvision.models)):
        raise BadArgument("arch", unknown("architecture", arch, known))
    net = torchvision.models.get_model(arch, num_classes=num_classes)
    if pretrained:
        own = net.state_dict()
        given = _weights(context, arch, "DEFAULT" if pretrained is True else pretrained)
        matching = {key for key in own.keys() & given.keys() if given[key].shape == own[key].shape}
        # Only the head has the number of classes in its shape, and it keeps its fresh weights.
        if unfit := sorted(key for key in own.keys() - matching if key not in given or len(own[key]) != num_classes):
            raise BadArgument("pretrained", f"these weights are not those of {arch}: they lack {first_few(unfit)}")
        net.load_state_dict({key: given[key] for key in matching}, strict=False)
    return ComposerClassifier(net, num_classes=num_classes)


def _weights(context: Context, arch: str, name: str) -> dict[str, torch.Tensor]:
    path = paths.existing(context.folder, name)
    if path is None and "/" in name and Path(name).suffix not in (".pt", ".pth", ".safetensors"):
        import huggingface_hub

        path = Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    if path is not None:
        is_safetensors = path.suffix == ".safetensors"
        return safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    named = torchvision.models.get_model_weights(arch).__members__
    if name not in named:
        raise BadArgument("pretrained", f"no file in {context.folder}, and {unknown('weights', name, named)}")
    return dict(named[name].get_state_dict(check_hash=True, weights_only=True))


def image_folder(
    context: Context,
    path: str,
    image_size: int = 224,
    augment: bool = False,
    classes: Sequence[str] | None = None,
    mean: Sequence[float] = _IMAGENET_MEAN,
    std: Sequence[float] = _IMAGENET_STD,
) -> "Images":
    """Images, in a folder for each class.

    Args:
        path: The folder that holds those folders.
        image_size: The side of a sample, in pixels.
        augment: Crop and flip at random.
        classes: The classes in order; by default the folders, sorted. Paths with different classes need the same list.
        mean: Subtracted from each channel. The default is ImageNet's.
        std: What each channel is then divided by.
    """
    root = paths.require_folder(context.folder, path, "path")
    folders = {paths.composed(sub.name): sub for sub in root.iterdir() if sub.is_dir() and _is_content(sub.name)}
    names = sorted(folders) if classes is None else [paths.composed(str(name)) for name in classes]
    if unlisted := folders.keys() - set(names):
        raise BadArgument("classes", unknown("class", min(unlisted), names))
    if names != (first := context.first_classes(names)):
        cause = f"its classes ({first_few(names)}) would be numbered unlike another folder's"
        raise BadArgument("path", f"{cause} ({first_few(first)}). Give each folder the same list as classes")
    samples = [
        (file, number)
        for number, name in enumerate(names)
        if name in folders
        for file in sorted(folders[name].rglob("*"), key=lambda file: paths.composed(str(file)))
        if file.suffix.lower() in IMG_EXTENSIONS and all(map(_is_content, file.relative_to(root).parts))
    ]
    if not samples:
        raise BadArgument("path", f"{root} has no images in folders named for their classes")
    cut = [transforms.Resize(image_size), transforms.CenterCrop(image_size)]
    cut = [transforms.RandomResizedCrop(image_size, (0.35, 1)), transforms.RandomHorizontalFlip()] if augment else cut
    return Images(root, samples, transforms.Compose([*cut, transforms.ToTensor(), transforms.Normalize(mean, std)]))


def _is_content(name: str) -> bool:
    """Whether a name is not one that an editor or an archive leaves behind."""
    return not name.startswith(".") and name != "__MACOSX"


class Images(VisionDataset, Digested):
    """A ``VisionDataset``, so that algorithms such as RandAugment can add to its transform."""

    def __init__(self, root: Path, samples: list[tuple[Path, int]], transform: Any) -> None:
        super().__init__(str(root), transform=transform)
        self._samples = samples
        self.digest = paths.digest_of_sizes(root, (file for file, _ in samples))

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        file, label = self._samples[index]
        with Image.open(file) as image:
            return self.transform(ImageOps.exif_transpose(image).convert("RGB")), label
