"""Fine-tune timm's ResNet-18 on scikit-learn's digits. Kill it at any time, and run the same command again.

    python examples/timm_digits.py runs/timm-digits --duration 5ep

It is an ordinary Composer script: only the import of ``Trainer`` differs.
"""

import argparse
import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing albumentations asks the internet for a newer version.

import albumentations as A
import numpy as np
import timm
import torch
from composer.models import ComposerClassifier
from composer.optim import CosineAnnealingWithWarmupScheduler
from composer.utils.reproducibility import seed_all
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from timm.optim import Lookahead
from torch.utils.data import DataLoader, Dataset

from composer_ft import Trainer

SEED = 17


class Digits(Dataset):
    """Grey images of 8 by 8 pixels, as the colour images that the network expects."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, augmentations: list[A.BasicTransform]) -> None:
        self.images = (images / 16).astype(np.float32)
        self.labels = labels
        steps = [A.Resize(32, 32), *augmentations, A.ToRGB(), A.Normalize(max_pixel_value=1), A.ToTensorV2()]
        self.transform = A.Compose(steps, seed=SEED)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(image=self.images[index])["image"], int(self.labels[index])


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune ResNet-18 on the digits.")
    parser.add_argument("save_folder", help="where the checkpoints go")
    parser.add_argument("--duration", default="5ep", help="how long to train (default: %(default)s)")
    parser.add_argument("--save-interval", default="20ba", help="how often to save (default: %(default)s)")
    args = parser.parse_args()

    seed_all(SEED)
    digits = load_digits()
    train_images, test_images, train_labels, test_labels = train_test_split(
        digits.images, digits.target, test_size=0.2, stratify=digits.target, random_state=SEED
    )
    augmentations = [
        A.Affine(scale=(0.9, 1.1), rotate=(-10, 10), translate_percent=(-0.05, 0.05), p=0.7),
        A.OneOf([A.GaussNoise(std_range=(0.02, 0.1)), A.RandomBrightnessContrast()], p=0.5),
    ]
    train_data = Digits(train_images, train_labels, augmentations)
    test_data = Digits(test_images, test_labels, [])

    model = ComposerClassifier(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10), num_classes=10)
    trainer = Trainer(
        model=model,
        optimizers=Lookahead(torch.optim.AdamW(model.parameters(), lr=2e-3)),
        schedulers=CosineAnnealingWithWarmupScheduler(t_warmup="0.1dur"),
        train_dataloader=DataLoader(train_data, batch_size=64, shuffle=True, drop_last=True, num_workers=2),
        eval_dataloader=DataLoader(test_data, batch_size=120),
        max_duration=args.duration,
        seed=SEED,
        run_name="timm-digits",
        save_folder=args.save_folder,
        save_interval=args.save_interval,
        save_num_checkpoints_to_keep=2,
        autoresume=True,
    )
    trainer.fit()
    trainer.eval()
    accuracy = trainer.state.eval_metrics["eval"]["MulticlassAccuracy"].compute()
    print(f"Accuracy on {len(test_data)} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
