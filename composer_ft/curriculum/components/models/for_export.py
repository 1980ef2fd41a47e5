"""Turn a trained Hugging Face model into one that transformers loads and uses as it was trained."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import transformers

from composer_ft.curriculum.components.chat.template import ChatTemplate
from composer_ft.utils.patching import ignoring


def plain_network(model: Any, merge: Callable[[], None] = lambda: None) -> Any:
    """The model's network, with its adapters merged in. ``merge`` may merge some of them first, in its own way."""
    net = _merged(model.model, merge) if model.using_peft else model.model
    for config in {id(config): config for config in (net.config, net.config.get_text_config())}.values():
        if hasattr(config, "use_cache"):
            config.use_cache = True
    return net


def _merged(adapted: Any, merge: Callable[[], None]) -> Any:
    """Adapters may treat the two uses of a tied weight differently, so it is merged as two, and tied again if equal."""
    adapted.float()  # In 16 bits, much of what the adapters add would be rounded away.
    configs = [config for config in (adapted.config, adapted.config.get_text_config()) if _is_tied(config)]
    _untie(adapted)
    with ignoring(".*(no longer tied|tie_word_embeddings|already merged)"):
        merge()
        net = adapted.merge_and_unload()
    embedding = net.get_input_embeddings()
    head = net.get_output_embeddings()
    if head is not None and configs:
        is_equal = torch.equal(head.weight, embedding.weight)
        head.weight = embedding.weight if is_equal else head.weight
        for config in configs:
            config.tie_word_embeddings = is_equal
    return net


def _is_tied(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


def _untie(net: Any) -> None:
    of_the_embedding = set(net.get_input_embeddings().parameters())
    if (head := net.get_output_embeddings()) is None:
        return
    for module in head.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in of_the_embedding:
                setattr(module, name, torch.nn.Parameter(weight.detach().clone()))


def load_generation_settings(net: Any, from_scratch: bool) -> None:
    """New weights come without the settings that lie beside their configuration."""
    if from_scratch:
        with contextlib.suppress(OSError):
            net.generation_config = transformers.GenerationConfig.from_pretrained(net.config.name_or_path)
    net.generation_config.use_cache = True


def use_chat_template(net: Any, tokenizer: Any, jinja: Any) -> None:
    """Give the tokenizer a template, and make an answer stop at its end token, without showing that."""
    tokenizer.chat_template = jinja
    end = ChatTemplate(tokenizer, jinja).end_token()
    if end is not None and not (token := tokenizer.added_tokens_decoder[end]).special:
        rules = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
        tokenizer.add_tokens([transformers.AddedToken(token.content, special=True, **rules)], special_tokens=True)
    if net.can_generate():
        settings = net.generation_config
        own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        ends = [number for number in dict.fromkeys([*own, tokenizer.eos_token_id, end]) if number is not None]
        settings.eos_token_id = settings.eos_token_id if ends == own else ends
