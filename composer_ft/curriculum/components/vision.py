"""torchvision's classifiers, and folders of images."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torchvision
from composer.models import ComposerClassifier
from torchvision import transforms
from torchvision.datasets import VisionDataset
from torchvision.datasets.folder import IMG_EXTENSIONS

from composer_ft.curriculum.components import BadArgument, Context, images, paths
from composer_ft.curriculum.components.classifier import classifier
from composer_ft.curriculum.components.origins import HasOrigins, Origin
from composer_ft.data.fingerprint import Digested
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import unknown

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_MOST_BROKEN_FILES = 20
_OTHER_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".webp", ".jxl", ".svg", ".exr", ".dcm", ".dng", ".cr2", ".nef")
"""Formats that Pillow lacks, or may have been built without."""
_ALTERATIONS = {
    images.DEEP: "scaled from more than 8 bits to 8",
    images.STRETCHED: "stretched from the least value to the greatest, for want of a usual range",
    images.TRANSPARENT: "partly transparent, and put on white",
    images.MANY_FRAMES: "cut to the first frame or page",
    images.BAD_PROFILE: "read as sRGB, for want of a colour profile that fits",
    images.NOT_SQUARE: "cropped to the central square",
}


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
    if pretrained and context.needs_weights:
        own = net.state_dict()
        given = _weights(context, arch, "DEFAULT" if pretrained is True else pretrained)
        matching = {key for key in own.keys() & given.keys() if given[key].shape == own[key].shape}
        # Only the head has the number of classes in its shape, and it keeps its fresh weights.
        if unfit := sorted(key for key in own.keys() - matching if key not in given or len(own[key]) != num_classes):
            raise BadArgument("pretrained", f"these weights are not those of {arch}: they lack {first_few(unfit)}")
        net.load_state_dict({key: given[key] for key in matching}, strict=False)
    return classifier(context, net, num_classes)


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
    """Images, in a folder for each class, as a viewer shows them. Each is decoded once, to find the broken ones.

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
    found, left_out = _find_images(root, context.is_legacy)
    notes = [_note(root, files, "file", f"left out, {reason}") for reason, files in left_out.items()]
    samples = [(file, number) for number, name in enumerate(names) for file in found.get(folders.get(name, root), [])]
    if not samples:
        raise BadArgument("path", ". ".join([f"{root} has no images in folders named for their classes", *notes]))
    context.notes.extend([*notes, *_check_images(context, root, [file for file, _ in samples], augment)])
    cut = [transforms.Resize(image_size), transforms.CenterCrop(image_size)]
    cut = [transforms.RandomResizedCrop(image_size, (0.35, 1)), transforms.RandomHorizontalFlip()] if augment else cut
    transform = transforms.Compose([*cut, transforms.ToTensor(), transforms.Normalize(mean, std)])
    return Images(root, samples, transform, context.is_legacy)


def _find_images(root: Path, is_legacy: bool) -> tuple[dict[Path, list[Path]], dict[str, list[Path]]]:
    """Return the images of each class folder in order, and the other files by the reason to leave them out."""
    readable = images.suffixes()
    taken = set(IMG_EXTENSIONS) if is_legacy else readable
    found: dict[Path, list[Path]] = {}
    left_out: dict[str, list[Path]] = {}
    for file in sorted(_entries(root), key=lambda file: paths.composed(str(file))):
        parts = file.relative_to(root).parts
        is_taken = len(parts) > 1 and file.suffix.lower() in taken and all(map(_is_content, parts))
        if is_taken and (is_legacy or not file.is_dir()):
            found.setdefault(root / parts[0], []).append(file)
        elif reason := _why_left_out(file, parts, readable):
            left_out.setdefault(reason, []).append(file)
    return found, left_out


def _entries(root: Path) -> Iterator[Path]:
    """All below ``root``. A class folder may be a link, which ``rglob`` would not follow from above."""
    for entry in root.iterdir():
        yield entry
        if entry.is_dir():
            yield from entry.rglob("*")


def _why_left_out(file: Path, parts: tuple[str, ...], readable: set[str]) -> str | None:
    """Give the reason, or None for a folder whose files are counted themselves."""
    if file.is_dir():
        if file.is_symlink() and len(parts) > 1:
            return "being a link to a folder from within a class"
        return None if os.access(file, os.R_OK | os.X_OK) else "being a folder that cannot be read"
    if not all(map(_is_content, parts)):
        return "being hidden"
    if file.suffix.lower() in readable:
        return "being outside the class folders" if len(parts) == 1 else "being in a format that the run began without"
    if file.suffix.lower() in _OTHER_IMAGE_SUFFIXES:
        return "being in a format that this Pillow cannot decode (convert to PNG or JPEG)"
    return "having no image's suffix"


def _check_images(context: Context, root: Path, files: list[Path], augment: bool) -> list[str]:
    """Refuse broken files, and return notes on how the others are altered."""
    findings = images.survey(context, files)
    if broken := [files[index] for index in findings.get(images.BROKEN, [])]:
        lines = [f"{_counted(broken, 'image')} broken. Replace or remove:"]
        for file in broken[:_MOST_BROKEN_FILES]:
            lines.append(f"  {file}: {images.why_broken(file, context.is_legacy) or 'it could not be read'}")
        if len(broken) > _MOST_BROKEN_FILES:
            lines.append(f"  And {len(broken) - _MOST_BROKEN_FILES:,} more.")
        raise BadArgument("path", "\n".join(lines))
    return [
        _note(root, [files[index] for index in findings[trait]], "image", alteration)
        for trait, alteration in _ALTERATIONS.items()
        if trait in findings and not (trait == images.NOT_SQUARE and augment)
    ]


def _note(root: Path, files: list[Path], noun: str, fate: str) -> str:
    return f"{_counted(files, noun)} {fate}: {first_few((str(file.relative_to(root)) for file in files), 3)}"


def _counted(files: list[Path], noun: str) -> str:
    return f"1 {noun} is" if len(files) == 1 else f"{len(files):,} {noun}s are"


def _is_content(name: str) -> bool:
    """Whether a name is not one that an editor or an archive leaves behind."""
    return not name.startswith(".") and name != "__MACOSX"


class Images(VisionDataset, Digested, HasOrigins):
    """A ``VisionDataset``, so that algorithms such as RandAugment can add to its transform."""

    def __init__(self, root: Path, samples: list[tuple[Path, int]], transform: Any, is_legacy: bool) -> None:
        super().__init__(str(root), transform=transform)
        self._samples = samples
        self._is_legacy = is_legacy
        self.digest = paths.digest_of_sizes(root, (file for file, _ in samples))

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        file, label = self._samples[index]
        return self.transform(images.read(file, self._is_legacy)), label

    def origins_of(self, index: int) -> list[Origin]:
        return [Origin(str(self._samples[index][0]))]
