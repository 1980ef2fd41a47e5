"""Run a language model on conversations: without their padding, each by itself, and with logits only for targets."""

import contextlib
import enum
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from composer_ft.curriculum.components.tokens.sequences import IGNORED

_PROBE = [[1, 2, 3, 4, 5, 6], [7, 8, 9, 4, 5, 6]]
_ROUNDING = 1e-4


class Packing(enum.Enum):
    """How the sequences of packed samples are given to the model."""

    UNPACKED = enum.auto()
    """Each in a row of its own. That is right for any model, but it pads them again."""
    IN_ROWS = enum.auto()
    """As they are. Most models of transformers begin a new sequence where the positions do."""
    IN_ONE_ROW = enum.auto()
    """Flash attention does that only for a batch of one row."""


class _Grid(NamedTuple):
    """A batch's tokens, as the model gets them."""

    inputs: dict[str, torch.Tensor]
    is_real: torch.Tensor
    """Read row by row, the real tokens are in the batch's order."""


def target_logits(net: Any, batch: Mapping[str, torch.Tensor], packing: Packing) -> dict[str, Any]:
    """Return the ``logits`` that predict the batch's ``targets``, which lie where ``is_target`` is true.

    ``router_loss`` is what a mixture of experts adds to its loss, or 0.
    """
    is_real = batch["attention_mask"].bool()
    is_target = is_real & (batch["labels"] != IGNORED)
    grid = _grid_of(
        batch["input_ids"].flatten(0, -2), batch["position_ids"].flatten(0, -2), is_real.flatten(0, -2), packing
    )
    predicts = torch.zeros_like(grid.is_real).masked_scatter(grid.is_real, is_target[is_real].roll(-1))
    with _head_only_on(net, predicts) as calls:
        outputs = net(**grid.inputs, use_cache=False, return_dict=True)
    router_loss = outputs.get("aux_loss")
    return {
        "logits": outputs.logits[0] if calls else outputs.logits[predicts],
        "targets": batch["labels"][is_target],
        "is_target": is_target,
        "router_loss": 0 if router_loss is None else router_loss * getattr(net, "router_aux_loss_coef", 0),
    }


def mean_loss(outputs: Mapping[str, Any]) -> torch.Tensor:
    """The cross entropy of ``target_logits``, which is 0 without a target."""
    total = functional.cross_entropy(outputs["logits"].float(), outputs["targets"], reduction="sum")
    loss: torch.Tensor = total / max(len(outputs["targets"]), 1) + outputs["router_loss"]
    return loss


def log_probabilities(outputs: Mapping[str, Any]) -> torch.Tensor:
    """That of each row's targets together, from ``target_logits``."""
    losses = functional.cross_entropy(outputs["logits"].float(), outputs["targets"], reduction="none")
    is_target = outputs["is_target"]
    return -losses.new_zeros(is_target.shape).masked_scatter(is_target, losses).sum(dim=-1)


def find_packing(net: Any, device: torch.device) -> Packing:
    """Try whether the model keeps packed sequences apart: another first one must leave the second's logits alone."""
    ids = torch.tensor(_PROBE, device=device)
    positions = torch.arange(ids.shape[1], device=device)[None] % 3

    def keeps_apart(rows: int) -> bool:
        inputs = ({"input_ids": row.expand(rows, -1), "position_ids": positions.expand(rows, -1)} for row in ids)
        one, other = (net(**given, use_cache=False, return_dict=True).logits.float() for given in inputs)
        first, second = (one - other).abs().chunk(2, dim=1)
        return bool(second.max() < _ROUNDING * first.max())

    # Both are always tried, as the ranks of a sharded model must make equally many passes.
    in_rows = keeps_apart(rows=2)
    in_one_row = keeps_apart(rows=1)
    return Packing.IN_ROWS if in_rows else Packing.IN_ONE_ROW if in_one_row else Packing.UNPACKED


@torch.compiler.disable
def _grid_of(ids: torch.Tensor, positions: torch.Tensor, is_real: torch.Tensor, packing: Packing) -> _Grid:
    begins = functional.pad(positions.diff() <= 0, (1, 0), value=True)[is_real]
    lengths = is_real.sum(dim=1)
    positions = positions[is_real]
    # transformers takes a gap in the positions for a new sequence too, unless there is a mask.
    has_gaps = bool(((positions.diff() > 1) & ~begins[1:]).any())
    is_packed = int(begins.sum()) > len(lengths)
    if is_packed and (packing is Packing.UNPACKED or has_gaps):
        lengths = torch.bincount(begins.cumsum(0) - 1)
        is_packed = False
    elif is_packed and packing is Packing.IN_ONE_ROW:
        lengths = lengths.sum(dim=0, keepdim=True)
    places = torch.arange(max(int(lengths.max()), 1), device=ids.device).expand(len(lengths), -1)
    within = places < lengths[:, None]
    # Padding needs no mask, as it comes after all that is real.
    inputs = {"input_ids": torch.zeros_like(places).masked_scatter(within, ids[is_real])}
    positions = places.masked_scatter(within, positions)
    if not torch.equal(positions, places):
        inputs |= {"position_ids": positions} | ({} if is_packed else {"attention_mask": within.long()})
    return _Grid(inputs, within)


@contextlib.contextmanager
def _head_only_on(net: Any, wanted: torch.Tensor) -> Iterator[list[bool]]:
    """Give the last layer only the ``wanted`` positions, as one row. The list stays empty if that did not happen."""
    calls: list[bool] = []

    def select(head: torch.nn.Module, arguments: tuple[Any, ...]) -> Any:
        if not arguments or arguments[0].shape[:-1] != wanted.shape:
            return None
        calls.append(True)
        return arguments[0][wanted][None], *arguments[1:]

    head = None if torch.compiler.is_compiling() else net.get_output_embeddings()
    with contextlib.nullcontext() if head is None else head.register_forward_pre_hook(select):
        yield calls
