"""A small model and small datasets, with which a curriculum trains in seconds."""

import math
import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from composer.models import ComposerClassifier
from torch import nn
from torch.utils.data import TensorDataset

from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.classifier import classifier

_HELD_OUT_EVERY = 5
_DARKEST_PIXEL = 16
_ARMS = 3
_SCATTER = 0.08


def mlp(
    context: Context, in_features: int, num_classes: int, hidden: Sequence[int] = (128,), dropout: float = 0.0
) -> ComposerClassifier:
    """A classifier of fully connected layers.

    Args:
        in_features: How many numbers a sample has.
        num_classes: The number of classes.
        hidden: The widths of the hidden layers.
        dropout: The dropout after each of them.
    """
    widths = [in_features, *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
    return classifier(context, nn.Sequential(*layers, nn.Linear(widths[-1], num_classes)), num_classes)


def digits(split: Literal["train", "held_out"] = "train", classes: Sequence[int] = range(10)) -> TensorDataset:
    """scikit-learn's copy of the UCI handwritten digits: 1,797 images of 8 by 8 pixels.

    Args:
        split: ``train``, or ``held_out`` for every fifth image.
        classes: The digits to keep.
    """
    from sklearn.datasets import load_digits

    if split not in ("train", "held_out"):
        raise ValueError(f"split must be train or held_out, not {split!r}")
    if not isinstance(classes, list | tuple | range) or not classes or not set(classes) <= set(range(10)):
        raise ValueError(f"classes must be a list of digits from 0 to 9, not {classes!r}")
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    is_held_out = torch.arange(len(labels)) % _HELD_OUT_EVERY == 0
    chosen = (is_held_out == (split == "held_out")) & torch.isin(labels, torch.tensor(list(classes)))
    return TensorDataset(pixels[chosen].float() / _DARKEST_PIXEL, labels[chosen])


def spirals(turns: float = 1.5, samples: int = 1024, seed: int = 0) -> TensorDataset:
    """Generated points on three arms that wind around each other. The label is the arm.

    Args:
        turns: More turns are harder to learn.
        samples: The number of points.
        seed: Another seed gives a held-out set.
    """
    if not isinstance(turns, int | float) or not 0 < turns < math.inf:
        raise ValueError(f"turns must be a number above 0, not {turns!r}")
    if not isinstance(samples, int) or samples < 1:
        raise ValueError(f"samples must be a whole number above 0, not {samples!r}")
    draw = random.Random(seed)
    labels = torch.arange(samples) % _ARMS
    points = []
    for arm in labels.tolist():
        along = turns * draw.random()
        radius = 0.3 + 2 * along
        angle = math.tau * (along + arm / _ARMS)
        # Rounded, so that a restart on a machine with another sine finds the same data.
        points.append([round(radius * wave(angle) + draw.gauss(0, _SCATTER), 3) for wave in (math.cos, math.sin)])
    return TensorDataset(torch.tensor(points), labels)
