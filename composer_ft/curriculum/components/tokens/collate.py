"""Make a Hugging Face model's batch from the rows of any dataset, so that datasets of all kinds can be mixed.

Every sample is cut or padded to ``max_seq_len``, so the tokens of a stage are known before it runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from composer_ft.curriculum.components.counts import RunningCounts, count_if_cut
from composer_ft.curriculum.components.tables.labels import class_of, legacy_class_of
from composer_ft.curriculum.components.tokens.documents import DocumentTokenizer, Piece
from composer_ft.curriculum.components.tokens.sequences import IGNORED

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class ForLanguage:
    """Collates token ids or texts for a language model.

    If a sample has ``position_ids``, so has the batch. A batch of preferences has two rows in each sample.
    """

    documents: DocumentTokenizer
    max_seq_len: int
    counts: RunningCounts = field(default_factory=RunningCounts)

    def __call__(self, rows: Sequence[Any]) -> Batch:
        rows = list(map(_as_mapping, rows))
        if isinstance(rows[0].get("chosen"), Mapping):
            both = self([row[side] for row in rows for side in ("chosen", "rejected")])
            return {key: values.unflatten(0, (-1, 2)) for key, values in both.items()}
        samples = list(map(self._sample_of, rows))
        batch = _empty(self.documents.tokenizer, len(rows), self.max_seq_len)
        batch["labels"] = torch.full_like(batch["input_ids"], IGNORED)
        if any("position_ids" in sample for sample in samples):
            batch["position_ids"] = torch.zeros_like(batch["input_ids"])
            samples = list(map(_with_positions, samples))
        for place, sample in enumerate(samples):
            self.counts.rows += 1
            count_if_cut(self.counts, len(sample["input_ids"]), self.max_seq_len)
            for key, values in sample.items():
                batch[key][place, : len(values)] = values[: self.max_seq_len]
        return batch

    def length_of(self, row: Any) -> int:
        """A row's tokens, before it is cut."""
        return len(self._ids_of(_as_mapping(row)))

    def _sample_of(self, row: Mapping[str, Any]) -> Batch:
        """A row's columns, at their whole length."""
        ids = self._ids_of(row)
        mask = _integers(row["attention_mask"])[: len(ids)] if "attention_mask" in row else torch.ones_like(ids)
        labels = _integers(row["labels"])[: len(ids)] if "labels" in row else ids.masked_fill(mask == 0, IGNORED)
        sample = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        if len(row.get("position_ids", ())) and not self.documents.is_legacy:
            sample["position_ids"] = _integers(row["position_ids"])
        return sample

    def _ids_of(self, row: Mapping[str, Any]) -> torch.Tensor:
        for key in ("input_ids", "tokens"):
            if key in row:
                return _integers(row[key])
        if "text" not in row:
            raise ValueError(f"a sample needs input_ids, tokens or text, but has {', '.join(row) or 'no keys'}")
        return _integers(self.documents.tokens_of([Piece(row["text"])]))


def _as_mapping(row: Any) -> Mapping[str, Any]:
    return row if isinstance(row, Mapping) else {"text" if isinstance(row, str) else "input_ids": row}


def _with_positions(sample: Batch) -> Batch:
    """Take out a sample's padding, and keep the first token of each sequence in it from being predicted."""
    is_real = sample["attention_mask"] != 0
    sample = {key: values[is_real] for key, values in sample.items()}
    positions = sample.setdefault("position_ids", torch.arange(len(sample["input_ids"])))
    sample["labels"][1:][positions.diff() <= 0] = IGNORED
    sample["labels"][:1] = IGNORED
    return sample


@dataclass(frozen=True)
class ForClasses:
    """Collates labelled token ids or texts for a classifier."""

    tokenizer: Any
    max_seq_len: int
    labels: Sequence[str]
    is_legacy: bool
    counts: RunningCounts = field(default_factory=RunningCounts)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        batch = _empty(self.tokenizer, len(rows), self.max_seq_len)
        for place, row in enumerate(rows):
            encoded = self._encoded(row)
            ids = _integers(encoded["input_ids"])[: self.max_seq_len]
            batch["attention_mask"][place, : len(ids)] = 1
            for key in {"input_ids", "attention_mask", "token_type_ids"} & encoded.keys():
                values = batch.setdefault(key, torch.zeros_like(batch["input_ids"]))
                values[place, : len(ids)] = _integers(encoded[key])[: len(ids)]
        batch["labels"] = torch.tensor(list(map(self._class_of, rows)))
        return batch

    def length_of(self, row: Mapping[str, Any]) -> int:
        """A row's tokens, before it is cut."""
        return len(self._whole(row)["input_ids"])

    def _encoded(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        encoded = self._whole(row)
        self.counts.rows += 1
        count_if_cut(self.counts, len(encoded["input_ids"]), self.max_seq_len)
        if "input_ids" in row or len(encoded["input_ids"]) <= self.max_seq_len:
            return encoded
        return dict(self.tokenizer(row["text"], row.get("text_pair"), truncation=True, max_length=self.max_seq_len))

    def _whole(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        keys = set(row) if isinstance(row, Mapping) else set()
        if not keys & {"label", "labels", "class"} or not keys & {"text", "input_ids"}:
            raise ValueError(f"a sample needs a label, and text or input_ids, but is {row!r:.80}")
        return row if "input_ids" in row else self.tokenizer(row["text"], row.get("text_pair"), verbose=False)

    def _class_of(self, row: Mapping[str, Any]) -> int:
        if not row.keys() & {"label", "labels"}:  # It is the number already, which may look like another's name.
            return int(row["class"][0])
        return (legacy_class_of if self.is_legacy else class_of)(row.get("label", row.get("labels")), self.labels)


def _empty(tokenizer: Any, rows: int, length: int) -> Batch:
    ids = torch.full((rows, length), tokenizer.pad_token_id or 0)
    return {"input_ids": ids, "attention_mask": torch.zeros_like(ids)}


def _integers(values: Any) -> torch.Tensor:
    if isinstance(values, bytes):  # As llm-foundry's older shards hold them.
        values = np.frombuffer(values, dtype=np.int64)
    if isinstance(values, torch.Tensor):
        return values.to(torch.int64, copy=True)
    return torch.from_numpy(np.array(values, dtype=np.int64))
