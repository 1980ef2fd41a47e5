"""Add tokens to a tokenizer, and give the network a row for each."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from composer_ft.curriculum.components import BadArgument, Context


class AddedTokens(NamedTuple):
    """The ids of the file's ``add_tokens``, and of those among them that the tokenizer did not have."""

    listed: list[int]
    new: list[int]


def add_tokens(context: Context, tokens: str | Sequence[str]) -> AddedTokens:
    """Add those of ``tokens`` that the tokenizer does not have."""
    listed = [tokens] if isinstance(tokens, str) else tokens
    if not isinstance(listed, list | tuple) or not all(isinstance(token, str) and token.strip() for token in listed):
        raise BadArgument("add_tokens", f'takes a list of texts in quotes, such as ["<tool>"], not {tokens!r:.60}')
    before = len(context.tokenizer)
    if listed:
        context.tokenizer.add_tokens(list(listed))
    ids = sorted(set(context.tokenizer.convert_tokens_to_ids(list(listed))))
    return AddedTokens(ids, list(range(before, len(context.tokenizer))))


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


def lora_arguments(net: Any, tokens: list[int], given: dict[str, Any]) -> dict[str, Any]:
    """Add to the arguments of LoRA what it takes to learn ``tokens`` at both ends of the network."""
    embedding = net.get_input_embeddings()
    head = net.get_output_embeddings()
    names = [name for layer in (embedding, head) for name, module in net.named_modules() if module is layer]
    saved = given.get("modules_to_save") or []
    free = [name for name in names if not _is_among(name, saved) and not _is_among(name, given.get("target_modules"))]
    is_tied = head is not None and head.weight is embedding.weight
    if not tokens or not free or (is_tied and free != names and given.get("ensure_weight_tying")):
        return given
    if is_tied and free == names[:1]:  # peft would tie the rows to the head, which has an adapter already.
        return {**given, "modules_to_save": [*saved, *free]}
    own = given.get("trainable_token_indices") or {}
    rows = dict(own) if isinstance(own, dict) else {names[0]: own}
    layers = free[:1] if is_tied else free
    for name in layers:
        key = next((key for key in rows if _is_among(name, [key])), name)
        rows[key] = sorted({*rows.get(key, ()), *tokens})
    return {**given, "trainable_token_indices": rows}


def _is_among(name: str, modules: Any) -> bool:
    """As peft matches a module: by the end of its name in a list, or by all of it with a regular expression."""
    return bool(re.fullmatch(modules, name)) if isinstance(modules, str) else name.endswith(tuple(modules or ()))
