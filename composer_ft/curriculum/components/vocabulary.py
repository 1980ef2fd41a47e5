"""Add tokens to a tokenizer, and give the network a row for each."""

from collections.abc import Sequence
from typing import Any

import torch

from composer_ft.curriculum.components import BadArgument, Context


def add_tokens(context: Context, tokens: str | Sequence[str]) -> list[int]:
    """Add those of ``tokens`` that the tokenizer does not have, and return their ids."""
    listed = [tokens] if isinstance(tokens, str) else tokens
    if not isinstance(listed, list | tuple) or not all(isinstance(token, str) and token.strip() for token in listed):
        raise BadArgument("add_tokens", f'takes a list of texts in quotes, such as ["<tool>"], not {tokens!r:.60}')
    before = len(context.tokenizer)
    if listed:
        context.tokenizer.add_tokens(list(listed))
    return list(range(before, len(context.tokenizer)))


def make_room(context: Context, net: Any, added: list[int], is_pretrained: bool) -> None:
    """Give the network a row for every token. In pretrained weights a new row is the mean of the others.

    The mean leaves the predictions of all other tokens nearly as they were.
    """
    rows = net.get_input_embeddings().num_embeddings
    wanted = len(context.tokenizer)
    if wanted > rows:
        net.resize_token_embeddings(wanted, mean_resizing=False)
        context.notes.append(f"Its embeddings grow from {rows:,} to the tokenizer's {wanted:,} tokens.")
    new = sorted({*added, *range(rows, wanted)})
    if not new or not is_pretrained:
        return
    layers = filter(None, (net.get_input_embeddings(), net.get_output_embeddings()))
    with torch.no_grad():
        for weight in {weight for layer in layers for weight in layer.parameters() if not weight.is_meta}:
            weight[new] = weight[: new[0]].mean(dim=0, dtype=torch.float64).to(weight.dtype)


def rows_to_train(net: Any, added: list[int], lora: dict[str, Any]) -> dict[str, list[int]]:
    """The ``trainable_token_indices`` with which LoRA learns added tokens, unless it trains their layers anyway."""
    layers = [net.get_input_embeddings(), net.get_output_embeddings()]
    is_tied = layers[1] is not None and layers[1].weight is layers[0].weight
    names = [name for name, module in net.named_modules() if module in layers[: 1 if is_tied else 2]]
    targets = lora.get("target_modules")
    taken = [*(lora.get("modules_to_save") or ()), *(targets if isinstance(targets, list) else ())]
    if is_tied:
        everywhere = [name for name, module in net.named_modules() if module in layers]
        return {} if any(name.endswith(tuple(taken)) for name in everywhere) else dict.fromkeys(names, added)
    return {name: added for name in names if not name.endswith(tuple(taken))}
