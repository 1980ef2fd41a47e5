"""Make a Hugging Face model's batch from the rows of any dataset, so that datasets of all kinds can be mixed.

Every sample is cut or padded to ``max_seq_len``, so the tokens of a stage are known before it runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from composer_ft.curriculum.components.text import tokenised
from composer_ft.utils.parsing import unknown

_IGNORED = -100


@dataclass(frozen=True)
class ForLanguage:
    """Collates token ids or texts for a language model."""

    tokenizer: Any
    max_seq_len: int

    def __call__(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        batch = _empty(self.tokenizer, len(rows), self.max_seq_len)
        batch["labels"] = torch.full_like(batch["input_ids"], _IGNORED)
        for place, row in enumerate(rows):
            row = row if isinstance(row, Mapping) else {"text" if isinstance(row, str) else "input_ids": row}
            ids = self._ids_of(row)[: self.max_seq_len]
            mask = _integers(row["attention_mask"])[: len(ids)] if "attention_mask" in row else torch.ones_like(ids)
            labels = _integers(row["labels"])[: len(ids)] if "labels" in row else ids.masked_fill(mask == 0, _IGNORED)
            for key, values in (("input_ids", ids), ("attention_mask", mask), ("labels", labels)):
                batch[key][place, : len(ids)] = values
        return batch

    def _ids_of(self, row: Mapping[str, Any]) -> torch.Tensor:
        for key in ("input_ids", "tokens"):
            if key in row:
                return _integers(row[key])
        if "text" not in row:
            raise ValueError(f"a sample needs input_ids, tokens or text, but has {', '.join(row) or 'no keys'}")
        return _integers(tokenised(self.tokenizer, [(row["text"], True)]))


@dataclass(frozen=True)
class ForClasses:
    """Collates labelled token ids or texts for a classifier."""

    tokenizer: Any
    max_seq_len: int
    labels: Sequence[str]

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        batch = _empty(self.tokenizer, len(rows), self.max_seq_len)
        for place, row in enumerate(rows):
            keys = set(row) if isinstance(row, Mapping) else set()
            if not keys & {"label", "labels"} or not keys & {"text", "input_ids"}:
                raise ValueError(f"a sample needs a label, and text or input_ids, but is {row!r:.80}")
            encoded = row
            if "input_ids" not in row:
                texts = row["text"], row.get("text_pair")
                encoded = self.tokenizer(*texts, truncation=True, max_length=self.max_seq_len)
            ids = _integers(encoded["input_ids"])[: self.max_seq_len]
            batch["attention_mask"][place, : len(ids)] = 1
            for key in {"input_ids", "attention_mask", "token_type_ids"} & encoded.keys():
                values = batch.setdefault(key, torch.zeros_like(batch["input_ids"]))
                values[place, : len(ids)] = _integers(encoded[key])[: len(ids)]
        batch["labels"] = torch.tensor([class_of(row.get("label", row.get("labels")), self.labels) for row in rows])
        return batch


def class_of(label: Any, labels: Sequence[str]) -> int:
    """Find the number of a label, which is a class's name or else its number."""
    label = label.item() if isinstance(label, torch.Tensor | np.generic) else label
    if str(label) in labels:
        return labels.index(str(label))
    if isinstance(label, int | float) and label in range(len(labels)):
        return int(label)
    raise ValueError(f"{unknown('label', label, labels)} The model's labels or num_labels say which there are")


def _empty(tokenizer: Any, rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.full((rows, length), tokenizer.pad_token_id or 0)
    return {"input_ids": ids, "attention_mask": torch.zeros_like(ids)}


def _integers(values: Any) -> torch.Tensor:
    if isinstance(values, bytes):  # As llm-foundry's older shards hold them.
        values = np.frombuffer(values, dtype=np.int64)
    return torch.from_numpy(np.array(values, dtype=np.int64))
