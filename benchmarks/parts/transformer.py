"""The language model and the data that every trainer gets where ranks matter. It has dropout and tied weights."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import Dataset

WORDS = 2048
LENGTH = 64


@dataclass(frozen=True)
class Size:
    width: int = 256
    layers: int = 6
    batch: int = 4
    """Of each rank."""

    def network(self) -> "Transformer":
        torch.manual_seed(0)
        return Transformer(self.width, self.layers)


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, width)
        nn.init.normal_(self.words.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.blocks(self.words(input_ids)) @ self.words.weight.T
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), input_ids.roll(-1, 1).flatten())}


class Sequences(Dataset):
    """More than any trial reads, at no cost."""

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"input_ids": (index + torch.arange(LENGTH) * (1 + index % 7)) % WORDS}


def optimizer_for(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
