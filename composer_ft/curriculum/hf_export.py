"""Turn a trained Hugging Face model into one that transformers loads and uses as it was trained."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from composer_ft.curriculum.components import BadArgument, Context
from composer_ft.curriculum.components.chat import template_of
from composer_ft.curriculum.config.schema import Curriculum, Stage
from composer_ft.curriculum.config.source import Source


def plain_network(model: Any) -> Any:
    """The model's network, with its adapters merged in."""
    net = _merged(model.model) if model.using_peft else model.model
    for config in {id(config): config for config in (net.config, net.config.get_text_config())}.values():
        if hasattr(config, "use_cache"):
            config.use_cache = True
    return net


def _merged(adapted: Any) -> Any:
    """Adapters may treat the two uses of a tied weight differently, so it is merged as two, and tied again if equal."""
    adapted.float()  # In 16 bits, much of what the adapters add would be rounded away.
    configs = [config for config in (adapted.config, adapted.config.get_text_config()) if _is_tied(config)]
    _untie(adapted)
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


def prepare_to_answer(
    source: Source, curriculum: Curriculum, stages: Sequence[Stage], context: Context, net: Any
) -> None:
    """Give the tokenizer the chat template that ``stages`` trained with last, and make an answer end where it does."""
    if not net.can_generate():
        return
    with contextlib.suppress(OSError):  # New weights come without the settings that lie beside their configuration.
        if curriculum.model.arguments.get("from_scratch"):
            net.generation_config = transformers.GenerationConfig.from_pretrained(net.config.name_or_path)
    settings = net.generation_config
    settings.use_cache = True
    names = [name for stage in stages for name in stage.data if curriculum.kind_of(name) in ("chat", "preferences")]
    if not names:
        return
    try:
        template = template_of(context, curriculum.datasets[names[-1]].arguments.get("template"))
    except BadArgument as error:
        raise source.error(("datasets", names[-1], "template"), str(error)) from None
    ends = [context.tokenizer.eos_token_id]
    if template is not None:
        context.tokenizer.chat_template = copy.copy(template.jinja)
        ends.append(template.end_token())
    own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    ends = [token for token in dict.fromkeys([*own, *ends]) if token is not None]
    if ends != own:
        settings.eos_token_id = ends
