"""The tiniest models and data that Composer's algorithms and callbacks act on."""

import numpy as np
import peft  # noqa: F401  Composer's model imports it, which would cost each fork a second.
import torch
import transformers
from composer.loggers import LoggerDestination
from composer.models import ComposerClassifier, HuggingFaceModel
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import VisionDataset
from torchvision.models.resnet import Bottleneck
from transformers import BertForMaskedLM, GPT2LMHeadModel, PreTrainedTokenizerFast

from tests import parts

SAMPLES = 16
BATCH = 4
WORDS = 12
LENGTH = 8


def vectors():
    return parts.model(), [parts.loader(SAMPLES, first, augment=True) for first in (0, 100)]


class Pictures(VisionDataset):
    def __init__(self, seed, transform):
        super().__init__(transform=transform)
        self.pixels = np.random.default_rng(seed).integers(0, 256, (SAMPLES, 8, 8, 3), dtype=np.uint8)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), index % 2


def pictures():
    """The two datasets share one transform, as they do in most scripts."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.GroupNorm(2, 8), Bottleneck(8, 2), nn.AdaptiveAvgPool2d(1)]
    layers += [nn.Flatten(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.3), nn.Linear(8, 2)]
    transform = transforms.Compose([transforms.ToTensor()])
    loaders = [DataLoader(Pictures(seed, transform), BATCH, shuffle=True) for seed in (0, 1)]
    return ComposerClassifier(nn.Sequential(*layers), num_classes=2), loaders


def _texts():
    texts = (torch.randint(WORDS, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(seed)) for seed in (0, 1))
    rows = ([{"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)} for ids in one] for one in texts)
    return [DataLoader(dataset, BATCH, shuffle=True) for dataset in rows]


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=WORDS, **sizes, max_position_embeddings=LENGTH, attn_implementation="eager"
    )
    return HuggingFaceModel(BertForMaskedLM(config)), _texts()


def gpt2():
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    config = transformers.GPT2Config(
        vocab_size=WORDS, n_positions=LENGTH, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return HuggingFaceModel(GPT2LMHeadModel(config), tokenizer), _texts()


class Diary(LoggerDestination):
    """What was logged under some prefixes in the history that survives, each with its batch."""

    def __init__(self, exact=(), timed=()):
        """Of what is ``timed``, only the name can be the same in two runs."""
        self.exact = tuple(exact)
        self.timed = tuple(timed)
        self.entries = []

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            if name.startswith(self.exact + self.timed):
                self.entries.append((step, name, repr(value) if name.startswith(self.exact) else None))

    def log_table(self, columns, rows, name="Table", step=None):
        self.log_metrics({name: rows}, step)

    def log_images(self, images, name="Images", channels_last=False, step=None, *more, **options):
        self.log_metrics({name: float(images.sum())}, step)
