"""Export LoRA's adapters by themselves, and average them: the mean of the products is not the product of the means."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from composer_ft.checkpoint.averaging import Mean
from composer_ft.errors import CheckpointError
from composer_ft.utils.logging import first_few, log_info

_OF_AN_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.|original_module\.|trainable_tokens_)")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|token_adapter)\.")


@torch.no_grad()
def merge_mean(model: Any, mean: Mean) -> None:
    """Make each adapted layer the mean of what merging each checkpoint gives, and leave it marked as merged."""
    singles = mean.singles
    for layer, factors in _lora_layers(model):
        weights = list(layer.get_base_layer().parameters())
        originals = [weight.clone() for weight in weights]
        sums = [torch.zeros_like(weight, dtype=torch.float64) for weight in weights]
        for single in singles:
            single.fill(factors)
            for weight, original in zip(weights, originals, strict=True):
                weight.copy_(original)
            layer.merged_adapters.clear()
            layer.merge()
            for total, weight in zip(sums, weights, strict=True):
                total += weight
        for total, weight in zip(sums, weights, strict=True):
            weight.copy_(total.div_(len(singles)))


def join_factors(model: Any, mean: Mean) -> None:
    """Put the checkpoints' factors side by side. An adapter of that higher rank adds exactly their mean update."""
    if (count := len(singles := mean.singles)) == 1:
        return
    config = model.model.active_peft_config
    layers = list(_lora_layers(model))
    has_variants = any(getattr(layer, "lora_variant", None) for layer, _ in layers)
    if has_variants or getattr(config, "use_dora", False) or getattr(config, "target_parameters", None):
        raise CheckpointError(
            "With DoRA, another variant of LoRA or target_parameters, the mean of several adapters is no adapter. "
            "Leave --adapter out to merge the mean into the model, or export one checkpoint."
        )
    factors = {name: weight for _, own in layers for name, weight in own.items()}
    saved = [single.tensors(factors) for single in singles]
    for name, weight in factors.items():
        parts = [tensors.pop(name) for tensors in saved]
        if re.search(r"\.lora_(embedding_)?A\.", name):
            weight.data = torch.cat(parts)
            continue
        joined = torch.cat(parts, dim=1) if weight.ndim > 1 else torch.stack(parts).sum(dim=0)
        # peft divides by the rank, which makes the sum a mean. rsLoRA divides only by its root.
        weight.data = joined / math.sqrt(count) if config.use_rslora else joined
    if layers:
        config.r *= count
        config.rank_pattern = {pattern: rank * count for pattern, rank in config.rank_pattern.items()}


def config_of(net: Any) -> Any:
    config = copy.copy(net.active_peft_config)
    config.inference_mode = True
    return config


def tensors_of(net: Any, load_arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The adapter's weights, and those frozen ones that loading the pretrained model does not give.

    Those are rows of new tokens that did not train, layers that its files lack, and what PiSSA and the like alter.
    """
    import peft

    pretrained = _pretrained_weights(net.get_base_model(), load_arguments)
    others = {}
    seen = set()
    for name, tensor in net.state_dict().items():
        if _OF_AN_ADAPTER.search(name) or tensor.data_ptr() in seen:
            continue
        if not _is_pretrained(net, name, tensor, pretrained.get(_WRAPPERS.sub("", name))):
            others[name] = tensor
            seen.add(tensor.data_ptr())  # Loading one use of a tied weight sets all.
    if others:
        names = first_few(_WRAPPERS.sub("", name) for name in others)
        log_info(f"The adapter holds these weights too, as they are not the pretrained model's: {names}.")
    return {**others, **peft.get_peft_model_state_dict(net, save_embedding_layers=False)}


def _lora_layers(model: Any) -> Iterator[tuple[Any, dict[str, torch.Tensor]]]:
    """Yield each adapted layer with its adapter's parameters, by their names in a checkpoint."""
    from peft.tuners.lora import LoraLayer

    for path, layer in model.named_modules():
        own = layer.named_parameters()
        if isinstance(layer, LoraLayer):
            yield layer, {f"{path}.{name}": weight for name, weight in own if name.startswith("lora_")}


def _pretrained_weights(base: Any, load_arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Load them as the adapter's user will. In the type of their files they are only mapped, and take no memory."""
    arguments = {key: value for key, value in load_arguments.items() if key != "torch_dtype"}
    try:
        net = type(base).from_pretrained(base.name_or_path, **{"use_kernels": False, **arguments, "dtype": "auto"})
    except (OSError, ValueError):  # The model was built from scratch.
        return {}
    if (rows := base.config.get_text_config().vocab_size) != net.config.get_text_config().vocab_size:
        log_info(f"Call resize_token_embeddings({rows}) on the pretrained model before you load the adapter onto it.")
    return dict(net.state_dict())


def _is_pretrained(net: Any, name: str, tensor: torch.Tensor, pretrained: torch.Tensor | None) -> bool:
    """Whether all of a weight is, apart from the rows of tokens for which the adapter has its own."""
    if pretrained is None:
        return False
    holder = net.get_submodule(name.removesuffix(".base_layer.weight")) if name.endswith(".base_layer.weight") else None
    replaced = getattr(holder, "token_indices", {}).get(net.active_adapter)
    if replaced is None or pretrained.shape[1:] != tensor.shape[1:] or len(pretrained) > len(tensor):
        return torch.equal(pretrained.to(tensor.dtype), tensor)
    differing = (pretrained.to(tensor.dtype) != tensor[: len(pretrained)]).any(dim=1).nonzero().flatten().tolist()
    return {*differing, *range(len(pretrained), len(tensor))} <= set(replaced)
